"""Model folders of every format, as configs and named NumPy arrays."""
