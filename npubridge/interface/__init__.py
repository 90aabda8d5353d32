"""The model's inputs, outputs and states as the file will hold them, and the samples for them."""
