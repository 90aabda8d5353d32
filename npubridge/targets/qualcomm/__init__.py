"""Qualcomm's Hexagon NPU, in Snapdragon chips."""
