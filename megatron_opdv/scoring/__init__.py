"""Whether a response gives the right answer."""
