"""Checkpoints: their folders and tensors, and conversion from and to Hugging Face."""
