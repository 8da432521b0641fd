"""`opdv data make`: from annotations, bare images or PDF pages to rows."""
