"""The checks of `opdv doctor`. Each gives a row of its table, and none stops the others."""
