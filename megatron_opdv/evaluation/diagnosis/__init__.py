"""`opdv diagnose`: whether zooming helps on a data file, and whether its views carry signal."""
