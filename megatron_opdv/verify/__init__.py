"""What the trainer is compared with: a plain implementation, float64 formulas and random models."""
