"""One module for each implementation. Only these import a framework."""
