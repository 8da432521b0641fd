"""Draws responses with the trainer's own model, in whatever layout it has, so no weight is held twice."""
