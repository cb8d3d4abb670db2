"""Compile for a TPU and print what the tests assert. libtpu wants a process of its own."""

import json
import sys

import jax
import jax.numpy as jnp

import jaxmodel
from jaxmodel.config import MeshConfig, RunConfig
from jaxmodel.plan import hlo
from jaxmodel.plan.collectives import collectives_of
from jaxmodel.plan.compiling import compile_plan
from jaxmodel.plan.flops import instruction_flops
from jaxmodel.plan.topology import Topology
from tests.model.support import abstract_model

EXPERT_WIDTH = 384  # No other axis has this size.
BRANCHES = [
    {"kind": "mamba2", "groups": 2},
    {"kind": "mamba1"},
    {"kind": "attention", "heads": 2},
    {"kind": "attention", "heads": 2, "window": 100, "latent": {"q_rank": 64}, "gate": True},
    {"kind": "delta", "key_heads": 2},
    {"kind": "mlp"},
    {"kind": "moe", "expert": {"width": EXPERT_WIDTH}},
]
RUN = RunConfig.from_dict(
    {
        "model": {"hidden_size": 256, "layers": [{"branches": [b]} for b in BRANCHES]},
        "train": {"batch_size": 2, "seq_len": 256, "dtype": "bfloat16"},
        "mesh": MeshConfig(tp=2, ep=2),
    }
)


def summary(text):
    instructions = list(hlo.executed(text))
    collectives = collectives_of(instructions, RUN.mesh)
    widths = [
        (one.kind, any(EXPERT_WIDTH in shape.dims for shape in instruction.results))
        for one, instruction in collectives
    ]
    return {
        "kernels": [x.name for x, _ in instructions if "tpu_custom_call" in x.rest],
        "collectives": [[one.kind, *one.axes] for one, _ in collectives],
        "moving_experts": [kind for kind, has_width in widths if has_width],
    }


def replicated(mesh, shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))


def cached_step(config, mesh, length):
    """A traced call that adds `length` tokens to each row of a cache."""
    model = abstract_model(config, mesh=mesh, dtype="bfloat16")
    cache = jax.eval_shape(lambda: model.init_cache(8, 128))
    step = jax.jit(lambda model, tokens, cache: model(tokens, cache=cache))
    return step.trace(model, replicated(mesh, (8, length), jnp.int32), cache)


def main(name):
    topology = Topology.parse(name)
    mesh = jaxmodel.make_mesh(tp=2, ep=2, devices=topology.devices())
    decoding = cached_step(RUN.model, mesh, 1).lower().compile().as_text()

    def looped(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.einsum("bij,bjk->bik", x, w), None), x, weights)[0]

    operands = [replicated(mesh, x, jnp.bfloat16) for x in ((3, 256, 128), (7, 3, 128, 128))]
    loop = hlo.executed(jax.jit(looped).lower(*operands).compile().as_text())
    result = {
        "training": summary(compile_plan(RUN, topology).hlo),
        "decoding": summary(decoding),
        "loop_flops": sum(count * instruction_flops(x) for x, count in loop),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
