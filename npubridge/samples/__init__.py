"""Calibration samples, from arrays, files and folders of images."""
