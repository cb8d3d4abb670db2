"""One thin module for each command. Each imports JAX only after its flags are read."""
