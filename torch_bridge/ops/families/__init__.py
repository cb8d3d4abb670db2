"""The operators by family: what a model calls, the fused calls, and the limits of their kernels.

A fused call has the arguments and results of its plain twin. It passes leading tensors by
position, since the schemas name them differently from the manuals.
"""
