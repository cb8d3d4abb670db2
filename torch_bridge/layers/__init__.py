"""The branches and the layer. They compute only through the operator table and plain tensors."""
