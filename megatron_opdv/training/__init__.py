"""The training loop and all that it drives."""
