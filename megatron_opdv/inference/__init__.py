"""Using a trained model: how it is meant to be asked, its model card, and its answers to new images."""
