"""Rows, their images and views, and the prompts built from them."""
