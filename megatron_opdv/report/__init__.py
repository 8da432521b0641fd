"""The HTML report of a run, and the warnings that it shares with the log."""
