"""The steps of a conversion, and their order."""
