"""The data sets that `opdv data` writes or downloads."""
