"""`jaxmodel plan`: compiling the training step for a TPU slice, on any machine."""
