"""All that is decided and checked before weights load."""
