"""Triton kernels for the mixers, from one source for Ascend NPUs and GPUs.

Each module imports Triton, which is optional, so it is imported only when it is first used. Each
public function has the arguments and results of the plain one of its name in `torch_bridge.ops`.

The kernels follow the rules of the Ascend compiler. A program's tiles fit the 192 KiB unified
buffer. A mask cuts only the end of an axis, so that a load is one strided copy. Integers that are
compared as vectors are first made floats. All arithmetic is float32.
"""
