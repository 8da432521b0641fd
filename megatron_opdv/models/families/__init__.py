"""A file for each model family."""
