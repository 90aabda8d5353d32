"""The C and C++ files that run a .tflite file under TFLite Micro, and test it there."""
