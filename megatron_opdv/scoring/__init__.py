"""Whether a response gives the right answer."""

# Stored beside verdicts, so that scores of two rules are never compared. Raise it whenever a verdict changes.
# A record without one was scored by version 1.
RULE_VERSION = 2
