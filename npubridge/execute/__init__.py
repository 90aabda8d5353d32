"""Running programs on samples. Nothing else in the search starts an interpreter."""
