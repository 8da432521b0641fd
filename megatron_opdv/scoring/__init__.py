"""Whether a response gives the right answer."""

# Stored beside verdicts, so that scores of two rules are never compared. Raise it whenever a verdict changes.
RULE_VERSION = 2
