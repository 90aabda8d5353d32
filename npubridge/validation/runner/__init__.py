"""The program that checks a model on a device.

`npubridge.validation.script` joins these modules into one file, which boards run. So they keep to
Python 3.7, import only each other, numpy and a TFLite runtime, and share no top-level name.
"""
