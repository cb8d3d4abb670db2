"""What all branches build on: weights, linear maps, norms, the MLP, caches and the call context."""
