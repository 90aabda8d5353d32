"""Judging a written file: its error against the source, its placement, and a compiler's verdict."""
