"""What is written for XLA's CPU backend is seen by no other platform."""

import re

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

import jaxmodel
from jaxmodel import train
from jaxmodel.config import LayerConfig, Mamba1Config, Mamba2Config
from jaxmodel.sharding import mesh_sizes
from tests.helpers import assert_close
from tests.model.support import HYBRID, abstract_model, build, some_tokens
from tests.ops.tpu import chips
from tests.plan.compile_for_tpu import RUN

PACKAGE = f"{jaxmodel.__path__[0]}/"
# Every kind, and the scans that "auto" does not take.
NAMED = [
    RUN.model.branch(Mamba1Config).replace(implementation="sequential"),
    RUN.model.branch(Mamba2Config).replace(implementation="associative"),
    RUN.model.branch(Mamba2Config).replace(implementation="pallas"),
]
MODEL = RUN.model.replace(layers=[*RUN.model.layers, *(LayerConfig(branches=[b]) for b in NAMED)])


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner)


def cpu_forms(traced, platform):
    """The signs of the CPU's workarounds in a program, as traced and as lowered."""
    found = set()
    for equation in equations(traced.jaxpr.jaxpr):
        inputs = equation.invars
        if equation.params.get("name") == "_where" and len(inputs) == 3 and inputs[1] is inputs[2]:
            found.add("where(True, w, w)")
        # The lowered program has other barriers, which `jax.checkpoint` needs everywhere.
        if equation.primitive.name == "optimization_barrier":
            found.add("barrier")
    text = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
    if "ops/cpu.py" in text:
        found.add("ops.cpu")
    # Ours has one float32 matmul and its two gradients: the router's, with 8 experts.
    text = "".join(f for f in text.split("func.func") if not f.startswith(" private @_splash"))
    dots = re.findall(r"dot_general .* : (\(.*xf32>.*\) -> \S*)", text)
    # The delta rule's inverse, of a chunk of 64, is float32 on purpose.
    dots = [types for types in dots if not re.match(r"\(tensor<[\dx]*64x64xf32>", types)]
    if len(dots) > 3 or not all(re.search(r"[<x]8x(256x)?f32>", types) for types in dots):
        found.add("float32 matmul")
    return found


def training_step(mesh):
    run = RUN.replace(model=MODEL, mesh=mesh_sizes(mesh))
    state, batch = train.abstract_state(run, mesh=mesh), train.abstract_batch(run, mesh=mesh)
    return train.make_train_step(run).trace(state, batch)


def test_a_step_for_a_mesh_of_tpus():
    mesh = jaxmodel.make_mesh(**RUN.mesh.to_dict(), devices=chips())
    assert cpu_forms(training_step(mesh), "tpu") == set()


def test_a_step_for_the_default_backend_shares_no_trace_between_platforms(monkeypatch):
    everything = {"ops.cpu", "where(True, w, w)", "barrier", "float32 matmul"}
    assert cpu_forms(training_step(None), "cpu") == everything
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert cpu_forms(training_step(None), "tpu") == set()


def test_decoding_one_row_on_a_tpu():
    model = abstract_model(RUN.model, mesh=jaxmodel.make_mesh(devices=chips()), dtype="bfloat16")
    cache = jax.eval_shape(lambda: model.init_cache(1, 128))
    step = jax.jit(lambda model, cache: model(some_tokens(1, 1), cache=cache)).trace(model, cache)
    assert cpu_forms(step, "tpu") <= {"float32 matmul"}  # Mamba2 reads its float32 state by one.


def test_a_tpu_keeps_only_the_gradient_rules_that_save_memory_or_belong_to_a_kernel():
    model = abstract_model(MODEL, mesh=jaxmodel.make_mesh(devices=chips()), dtype="bfloat16")
    batch = {"tokens": jnp.zeros((1, 256), int)}
    traced = jax.jit(lambda model: jaxmodel.loss(model, batch)).trace(model)
    rules = {
        equation.params["call_jaxpr"].jaxpr.debug_info.func_filename
        for equation in equations(traced.jaxpr.jaxpr)
        if equation.primitive.name == "custom_vjp_call"
    }
    ours = {name.removeprefix(PACKAGE) for name in rules if name.startswith(PACKAGE)}
    assert ours == {
        "moe/permutation.py",
        "moe/grouped/megablox.py",
        "ssm/delta/xla.py",
        "ssm/mamba1/xla.py",
        "ssm/mamba2/pallas/call.py",
        "ssm/mamba2/xla.py",
    }


def test_the_plain_forms_give_the_cpus_loss_and_gradients(monkeypatch):
    kinds = [HYBRID.mamba2, Mamba1Config(d_state=5, chunk_size=4, implementation="sequential")]
    config = jaxmodel.ModelConfig(
        hidden_size=24, vocab_size=44, layers=[{"branches": [k]} for k in kinds]
    )
    model = build(config)
    batch = {"tokens": some_tokens(2, 9), "segment_ids": jnp.array([[0] * 9, [0] * 3 + [1] * 6])}

    def results():
        return jax.tree.leaves(
            jax.jit(jax.value_and_grad(lambda m: jaxmodel.loss(m, batch)[0]))(model)
        )

    want = results()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for got, expected in zip(results(), want, strict=True):
        assert_close(got, expected, 1e-4)
