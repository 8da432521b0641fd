"""Turns a record, as a file holds it, into a Row."""
