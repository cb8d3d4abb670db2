"""Compiles the Mamba2 scan and its gradients for a TPU slice, and prints what the compiler made.

It is a program of its own, since the TPU compiler must load before JAX starts a backend.
"""

import json
import re
import sys

import jax

from jaxmodel import ssm
from jaxmodel.plan.topology import Topology
from jaxmodel.sharding import make_mesh


def traced(mesh, dtype, batch, length, heads, groups, **options):
    def shaped(*shape, dtype=dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    def run(inputs, segment_ids, cotangents):
        def scan(inputs):
            return ssm.ssd(**inputs, segment_ids=segment_ids, mesh=mesh, **options)

        results, pullback = jax.vjp(scan, inputs)
        return results, pullback(cotangents)

    x, state = shaped(batch, length, heads, 64), shaped(batch, heads, 64, 128, dtype="float32")
    inputs = {"x": x, "dt": shaped(batch, length, heads), "initial_state": state}
    inputs |= dict.fromkeys("BC", shaped(batch, length, groups, 128))
    inputs |= dict.fromkeys("AD", shaped(heads, dtype="float32"))
    return jax.jit(run).trace(inputs, shaped(batch, length, dtype="int32"), (x, state))


def pallas_programs(devices):
    one, four = make_mesh(devices=devices), make_mesh(cp=2, tp=2, devices=devices)
    return [
        traced(four, "bfloat16", 2, 1000, 32, 1, implementation="pallas"),
        # The largest blocks that the kernels take, which must fit in VMEM.
        traced(one, "float32", 1, 1024, 16, 2, implementation="pallas", chunk_size=1024),
    ]


def kernels(program):
    calls = [line for line in program.as_text().splitlines() if '"tpu_custom_call"' in line]
    return sorted({name for line in calls for name in re.findall(r"ssd_[a-z]+ward", line)})


def main(topology, task):
    devices = Topology.parse(topology).devices()
    if task == "memory":
        program = traced(make_mesh(devices=devices), "float32", 2, 4096, 64, 8, chunk_size=256)
        return program.lower().compile().memory_analysis().temp_size_in_bytes
    return [kernels(program.lower().compile()) for program in pallas_programs(devices)]


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
