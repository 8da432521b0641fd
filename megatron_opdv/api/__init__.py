"""What the commands do, as Python functions. The package exports the public ones."""
