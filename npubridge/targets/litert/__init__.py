"""LiteRT's own CPU delegate."""
