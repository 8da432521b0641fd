"""--positive-view search: finds each row's crop for its own question, once, before training."""
