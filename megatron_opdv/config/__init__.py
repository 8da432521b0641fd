"""The trainer's flags and settings. Importing them needs no torch."""
