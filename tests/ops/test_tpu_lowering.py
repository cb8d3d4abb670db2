"""The programs that the TPU compiler's tests compile, lowered without that compiler.

Lowering turns each Pallas kernel into Mosaic's dialect, so it finds an operation or a block shape
that a TPU lacks. It checks neither layouts nor VMEM.
"""

import re

import jax
import pytest

from jaxmodel import train
from jaxmodel.config import LayerConfig, Mamba2Config, MeshConfig
from jaxmodel.config.branches import KINDS
from jaxmodel.sharding import adopt_mesh, make_mesh
from tests.moe import tpu_programs
from tests.ops.tpu import chips
from tests.plan.compile_for_tpu import RUN, cached_step
from tests.ssm.compile_for_tpu import pallas_programs

# `auto` does not choose the Pallas scan, so one more layer asks for it.
PALLAS = RUN.model.branch(Mamba2Config).replace(implementation="pallas")
MODEL = RUN.model.replace(layers=[*RUN.model.layers, LayerConfig(branches=[PALLAS])])
SCAN = {"ssd_forward", "ssd_backward"}
SPLASH = {"splash_mha_fwd", "splash_mha_dkv", "splash_mha_dq"}
MEGABLOX = {"gmm", "tgmm"}
EXCHANGE = {"ragged_all_to_all"}


def tpu_calls(traced):
    """The names of the kernels in the lowered program, and of its other custom calls."""
    found = set()
    for function in traced.lower(lowering_platforms=("tpu",)).as_text().split("func.func")[1:]:
        found |= set(re.findall(r"custom_call @(ragged_all_to_all)", function))
        for kernel in re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', function):
            # Megablox does not name its kernels, but each has a function of its own.
            name = re.search(r"@([a-z]+)", function)[1] if kernel == "kernel" else kernel
            found.add("_".join(name.split("_")[:3]))
    return found


def test_the_model_has_every_kind_of_branch():
    present = {type(branch) for layer in RUN.model.stack for branch in layer.branches}
    assert present == set(KINDS.values())


@pytest.mark.parametrize(
    ("sizes", "remat", "exchange"),
    [(RUN.mesh, "none", EXCHANGE), (MeshConfig(fsdp=2, cp=2), "full", set())],
    ids=str,
)
def test_a_training_step(sizes, remat, exchange):
    run = RUN.replace(model=MODEL, mesh=sizes, train=RUN.train.replace(remat=remat))
    mesh = make_mesh(**sizes.to_dict(), devices=chips())
    state, batch = train.abstract_state(run, mesh=mesh), train.abstract_batch(run, mesh=mesh)
    step = train.make_train_step(run).trace(state, batch)
    assert tpu_calls(step) == SCAN | SPLASH | MEGABLOX | exchange


def test_a_step_of_adapters_under_muon_on_a_callers_explicit_mesh():
    run = RUN.replace(lora={"rank": 8}, optimizer={"name": "muon"})
    ours = make_mesh(**run.mesh.to_dict(), devices=chips())
    names = {role: f"own_{role}" for role in ours.axis_names}
    types = (jax.sharding.AxisType.Explicit,) * len(names)
    mesh = adopt_mesh(ours.update(axis_names=tuple(names.values()), axis_types=types), **names)
    state, batch = train.abstract_state(run, mesh=mesh), train.abstract_batch(run, mesh=mesh)
    assert tpu_calls(train.make_train_step(run).trace(state, batch)) == SPLASH | MEGABLOX | EXCHANGE


@pytest.mark.parametrize(
    ("length", "mixers"),
    [(64, {"ssd_forward", "splash_mha_fwd"}), (1, set())],
    ids=["prefill", "decode"],
)
def test_a_step_on_a_cache(length, mixers):
    mesh = make_mesh(**RUN.mesh.to_dict(), devices=chips())
    assert tpu_calls(cached_step(MODEL, mesh, length)) == {"gmm"} | mixers | EXCHANGE


def test_a_mesh_of_cpus_takes_no_tpu_path():
    mesh = make_mesh(**RUN.mesh.to_dict(), devices=jax.devices())
    assert tpu_calls(cached_step(MODEL, mesh, 1)) == set()


def test_the_scan_under_cp_and_with_its_largest_blocks():
    assert [tpu_calls(program) for program in pallas_programs(chips())] == [SCAN, SCAN]


def test_experts_that_tp_cuts():
    assert tpu_calls(tpu_programs.traced(chips(), "cut")) == MEGABLOX | EXCHANGE
