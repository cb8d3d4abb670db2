"""Planning from the traced step, against what XLA compiles for simulated CPU devices."""

import json

import pytest

import jaxmodel
from jaxmodel import train
from jaxmodel.cli.main import main
from jaxmodel.config import MeshConfig, ModelConfig, RunConfig
from jaxmodel.config.chips import CHIPS
from jaxmodel.plan.estimating import estimate_plan
from jaxmodel.plan.topology import Topology


def run_of(pattern, mesh, **train):
    model = ModelConfig(
        pattern=pattern,
        hidden_size=256,
        vocab_size=2048,
        mamba2={"groups": 2, "d_state": 64},
        attention={"heads": 4},
        moe={"expert": {"width": 256}},
    )
    train = {"batch_size": 8, "seq_len": 512} | train
    return RunConfig(model=model, mesh=MeshConfig.parse(mesh), train=train)


@pytest.mark.parametrize(
    "config",
    [
        run_of("*-*-", "fsdp=2,tp=4"),
        run_of("MMMM", "fsdp=8"),
        *(
            pytest.param(config, marks=pytest.mark.slow)
            for config in (
                run_of("M*-M*-", "fsdp=4,tp=2", remat="full"),
                run_of("ME*E", "ep=4,tp=2"),
                run_of("MEME", "fsdp=2,ep=2", remat="selective", accumulation=2),
                run_of("M*-", "cp=4,tp=2", batch_size=2, seq_len=2048),
                run_of("----", "dp=8", seq_len=64),
            )
        ),
    ],
    ids=lambda config: f"{config.model.pattern} {config.mesh}",
)
def test_memory_is_within_a_fifth_of_xlas(config):
    mesh = jaxmodel.make_mesh(**config.mesh.to_dict())
    arguments = train.abstract_state(config, mesh=mesh), train.abstract_batch(config, mesh=mesh)
    sizes = train.make_train_step(config).lower(*arguments).compile().memory_analysis()
    expected = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    assert estimate_plan(config, Topology.parse("v5e-8")).memory == pytest.approx(expected, rel=0.2)


def test_flops_follow_the_model_and_what_is_recomputed():
    def ratio(remat):
        config = run_of("M*E-" * 2, "fsdp=2,ep=2,tp=2", dtype="bfloat16", seq_len=4096, remat=remat)
        plan = estimate_plan(config, Topology.parse("v5e-8"))
        assert not plan.has_unknowns
        assert "ragged-all-to-all" in [one.kind for one in plan.collectives]
        return plan.flops / plan.model_flops

    assert 1 < ratio("none") < ratio("full") < 2


@pytest.mark.parametrize(
    ("topology", "mesh", "fits"), [("tpu7x-8", "fsdp=8", True), ("v5e-4", "dp=4", False)]
)
def test_the_command_needs_no_compiler(topology, mesh, fits, capsys, monkeypatch):
    monkeypatch.setattr("jaxmodel.cli.plan.has_compiler", lambda: False)
    words = f"plan --preset mamba2-2.7b --topology {topology} --mesh {mesh} --batch-size 8 --json"
    assert main(words.split()) == (0 if fits else 1)
    plan = json.loads(capsys.readouterr().out)
    assert (plan["method"], plan["fits"]) == ("estimated", fits)
    assert (plan["bytes_per_device"] < plan["memory"]["chip"]) == fits
    if fits:  # Each weight is gathered forward and backward, in bfloat16.
        gathers = next(one for one in plan["collectives"] if one["kind"] == "all-gather")
        assert gathers["bytes"] == pytest.approx(2 * 2 * plan["parameters"] * 7 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("size", "advice"),
    [
        ("--vocab-size 16000000 --seq-length 1", "--use-distributed-optimizer"),
        ("--vocab-size 128 --seq-length 4096 --micro-batch-size 4096", "--micro-batch-size"),
    ],
)
def test_a_script_is_advised_in_its_own_flags_and_ours_may_follow_it(size, advice, capsys):
    script = f"""--num-layers 1 --hidden-size 512 --num-attention-heads 4 {size}
        --max-position-embeddings 4096"""
    assert main(f"plan --megatron {script} --topology v5e-4 --estimate".split()) == 1
    assert advice in capsys.readouterr().out
    assert main(f"plan --preset tiny {script} --topology v5e-4".split()) == 2
    assert "unrecognized arguments: --num-layers" in capsys.readouterr().err


def test_slices_count_cores_and_links_count_one_direction():
    slices = [Topology.parse(name) for name in ("v5p-12288", "tpu7x-128", "v6e-256")]
    assert [(s.chips, s.device_count) for s in slices] == [(6144, 6144), (64, 128), (256, 256)]
    assert CHIPS["v5p"].link_bandwidth == 1200e9 / 2
