"""Several files as one set of rows: finding shards, joining and weighting them, and splitting the set."""
