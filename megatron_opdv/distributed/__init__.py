"""The processes of a run: their groups, their collectives, and how they fail together."""
