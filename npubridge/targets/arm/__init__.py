"""Arm's Ethos-U, and TFLite Micro beside it."""
