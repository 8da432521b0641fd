"""The run folder: who may use it, what is recorded in it, and when a run stops."""
