"""Mixtures of experts: their layer, their sizes and weights, and the forms in which files hold those."""
