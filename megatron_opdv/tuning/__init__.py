"""The parts of `opdv tune`: its rows, its recipe, the trial of teachers, and what it leaves."""
