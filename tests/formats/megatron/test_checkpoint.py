import argparse
import itertools
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint as dcp

from jaxmodel.cli.main import main
from jaxmodel.config import LayerConfig, ModelConfig, YarnScaling, preset
from jaxmodel.config.compare import differences
from jaxmodel.formats import open_model, write_model
from jaxmodel.formats.folders import cast
from jaxmodel.formats.megatron import model_config, rope_config
from jaxmodel.support.errors import InputError, Notice
from tests.formats.megatron.models import FLAGS, MODELS, assert_same_weights, drop_arguments, edit
from tests.helpers import random_stored, upstream

GOLDEN_MOE = """--num-layers 1 --hidden-size 16 --num-attention-heads 2 --padded-vocab-size 8
    --position-embedding-type none --disable-bias-linear --swiglu --num-experts 8
    --moe-ffn-hidden-size 6 --moe-shared-expert-intermediate-size 10 --shared-expert-gate"""
GOLDEN_MAMBA = """--num-layers 1 --hidden-size 4 --padded-vocab-size 8 --mamba-expand 2
    --position-embedding-type none --mamba-head-dim 2 --mamba-state-dim 3 --mamba-num-groups 2
    --spec mindspeed_llm.tasks.models.spec.mamba_spec layer_spec"""


def written(folder, config, **layout):
    stored = random_stored(config)
    write_model(stored, folder, format="megatron", **layout)
    return stored


def rank(folder, name):
    return torch.load(
        folder / "release" / f"mp_rank_{name}" / "model_optim_rng.pt", weights_only=False
    )


@pytest.mark.parametrize(("placement", "golden"), [("cut", "plain"), ("tp_extend_ep", "extend")])
def test_mindspeeds_expert_shards_are_read_and_written(tmp_path, placement, golden):
    tensors = upstream("moe")[1]
    layout = {"tp": 2, "ep": 2, "expert_form": "grouped", "tp_extend_ep": golden == "extend"}
    written(tmp_path / "in", model_config(GOLDEN_MOE.split()), **layout)
    drop_arguments(tmp_path / "in")
    shards = {
        f"{tp:02}_{ep:03}": {
            f"decoder.layers.0.mlp.{key}": torch.tensor(
                tensors[f"layer.{golden}.tp{tp}_ep{ep}.{key}"]
            )
            for key in ("experts.weight1", "experts.weight2")
        }
        for tp, ep in itertools.product(range(2), repeat=2)
    }
    for name, shard in shards.items():
        edit(tmp_path / "in", lambda saved, shard=shard: saved["model"].update(shard), name)

    with pytest.raises(InputError, match="--expert-placement"):
        open_model(tmp_path / "in", megatron_flags=GOLDEN_MOE)
    stored = open_model(tmp_path / "in", megatron_flags=GOLDEN_MOE, expert_placement=placement)
    gate, up, down = (stored.read(f"layers.1.moe.experts_{n}") for n in ("gate", "up", "down"))
    for expert in range(8):
        whole = f"layer.experts.local_experts.{expert}.linear_fc"
        assert np.array_equal(np.hstack([gate[expert], up[expert]]).T, tensors[f"{whole}1.weight"])
        assert np.array_equal(down[expert].T, tensors[f"{whole}2.weight"])

    write_model(stored, tmp_path / "out", format="megatron", **layout)
    for name, shard in shards.items():
        for key, tensor in shard.items():
            assert torch.equal(rank(tmp_path / "out", name)["model"][key], tensor)


def test_mamba_ranks_hold_mindspeeds_rows(tmp_path):
    rows = upstream("mamba2")[0]["tp_shards"]
    stored = written(tmp_path / "m", model_config(GOLDEN_MAMBA.split()), tp=2)

    def joined(*names):
        return np.hstack([stored.read(f"layers.0.mamba2.{n}").reshape(4, -1) for n in names]).T

    whole = {
        "in_proj": joined("z_proj", "x_proj", "B_proj", "C_proj", "dt_proj"),
        "conv1d": joined("x_conv", "B_conv", "C_conv")[:, None],
    }
    for tp, (module, weight) in itertools.product(range(2), whole.items()):
        shard = rank(tmp_path / "m", f"{tp:02}")["model"][f"decoder.layers.0.mixer.{module}.weight"]
        assert np.array_equal(shard, weight[rows[f"{module}_rows_per_rank"][tp]])
    assert_same_weights(open_model(tmp_path / "m"), stored)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt2", {}),
        ("gpt2", {"tp": 4, "pp": 2, "virtual_stages": 2, "for_trainer": "mindspeed"}),
        ("hybrid", {"tp": 4, "pp": 4}),
        ("moe", {"ep": 4}),
        ("moe", {"tp": 2, "pp": 2, "expert_form": "grouped"}),
        ("moe", {"tp": 2, "pp": 2, "ep": 2, "expert_form": "te_grouped"}),
        ("moe", {"tp": 4, "ep": 2, "tp_extend_ep": True}),
    ],
)
def test_layouts_come_back_bit_for_bit(tmp_path, name, layout):
    stored = cast(random_stored(MODELS[name]), "bfloat16")
    write_model(stored, tmp_path / "m", format="megatron", **layout)
    again = open_model(tmp_path / "m")
    assert again.config.stack == stored.config.stack
    assert_same_weights(again, stored)
    drop_arguments(tmp_path / "m")
    flags = (tmp_path / "m" / "flags.txt").read_text()
    assert open_model(tmp_path / "m", megatron_flags=flags).config == again.config


@pytest.mark.parametrize(
    "config",
    [
        preset("tiny").model,
        ModelConfig(pattern="M*-E", hidden_size=32),
        ModelConfig(pattern="MM", hidden_size=12, mamba2={"d_inner": 20, "head_dim": 2}),
        model_config(f"{GOLDEN_MAMBA} --mamba-expand 3.5 --mamba-d-ssm 8 --mamba-d-conv 3".split()),
        model_config(f"{GOLDEN_MOE} --num-layers 3 --moe-layer-freq 2 --ffn-hidden-size 6".split()),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
def test_other_models_come_back(tmp_path, config):
    stored = written(tmp_path / "m", config)
    again = open_model(tmp_path / "m")
    assert differences(config, again.config) == []
    assert_same_weights(again, stored)


@pytest.mark.parametrize(
    "case", upstream("rope")[0]["cases"].values(), ids=upstream("rope")[0]["cases"]
)
def test_every_rotation_comes_back(tmp_path, case):
    head_dim, length = case["head_dim"], case["seq_len"]
    rope = rope_config(case["flags"], head_dim=head_dim)
    attention = {"heads": 1, "head_dim": head_dim, "rope": rope}
    config = ModelConfig(pattern="*-", hidden_size=4, attention=attention, rope_length=length)
    written(tmp_path / "m", config)
    again = open_model(tmp_path / "m").config
    table, magnitude = again.attention.rope.table(head_dim, again.rope_seq_len)
    assert np.array_equal(table, rope.table(head_dim, length)[0])
    assert magnitude == pytest.approx(rope.table(head_dim, length)[1], rel=1e-12)
    assert again.attention.rope.interleaved == rope.interleaved


_HYBRID = MODELS["hybrid"]
# Long enough that the ramp spans a pair, so that rounding its ends changes the angles.
_UNTRUNCATED = {"scaling": YarnScaling(factor=2, original_length=256, truncate=False)}
_TWO_BRANCHES = [LayerConfig(branches=[_HYBRID.mlp, _HYBRID.attention])]


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        (_HYBRID.replace(logit_scale=2), {}, "logit_scale"),
        (_HYBRID.replace(final_norm=False), {}, "final_norm"),
        (_HYBRID.replace(mamba2=_HYBRID.mamba2.replace(norm_eps=1e-6)), {}, "norm_eps"),
        (_HYBRID.replace(attention=_HYBRID.attention.replace(rope=_UNTRUNCATED)), {}, "truncate"),
        (ModelConfig(hidden_size=12, layers=_TWO_BRANCHES), {}, r"layers.0 \(mlp\+attention\)"),
        (_HYBRID, {"for_trainer": "mindspeed"}, "dt_limit"),
        (_HYBRID, {"tp": 7}, "tp = 7 does not divide"),
        (_HYBRID, {"pp": 3}, "4 layers"),
        (_HYBRID, {"ep": 2}, "no experts"),
        (_HYBRID, {"tp": 0}, "tp must be"),
        (MODELS["moe"], {"tp": 4, "ep": 4, "tp_extend_ep": True}, "8 experts"),
        (MODELS["moe"], {"tp_extend_ep": True, "expert_form": "sequential"}, "grouped"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, config, layout, message):
    with pytest.raises(InputError, match=message):
        written(tmp_path / "m", config, **layout)
    assert not list(tmp_path.iterdir())


def test_a_model_that_its_trainer_cannot_run_gets_a_notice(tmp_path):
    with pytest.warns(Notice, match="--mamba-d-conv"):
        written(tmp_path / "m", _HYBRID.replace(mamba2=_HYBRID.mamba2.replace(d_conv=3)))


def test_an_odd_vocabulary_is_padded_and_comes_back_unpadded(tmp_path):
    with pytest.warns(Notice, match="padded to 28"):
        stored = written(tmp_path / "m", _HYBRID.replace(vocab_size=27), tp=2)
    assert rank(tmp_path / "m", "01")["model"]["embedding.word_embeddings.weight"].shape == (14, 12)
    assert_same_weights(open_model(tmp_path / "m"), stored)


def test_a_converters_output_needs_flags_and_a_trainer(tmp_path, capsys):
    folder = tmp_path / "m"
    stored = written(folder, _HYBRID, pp=2)
    drop_arguments(folder)
    stale = {"decoder.layers.-1.norm.weight": torch.ones(3)}
    edit(folder, lambda saved: saved["model"].update(stale), "00_001")
    (folder / "release").rename(folder / "iter_0000012")
    (folder / "latest_checkpointed_iteration.txt").write_text("12\n")
    with pytest.raises(InputError, match="--megatron-flags"):
        open_model(folder)
    spec = "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
    flags = FLAGS["hybrid"].replace(spec, "--mamba-expand 2")
    command = ["convert", str(folder), str(tmp_path / "native"), f"--megatron-flags={flags}"]
    assert main(command) == 2
    assert "--trainer mindspeed" in capsys.readouterr().err
    assert main([*command, "--trainer", "mindspeed"]) == 0
    converted = open_model(tmp_path / "native")
    assert converted.config.mamba2.dt_limit == (0.001, 0.1)
    assert_same_weights(converted, stored)


def test_saved_arguments_outrank_launch_flags_on_placement(tmp_path):
    stored = written(tmp_path / "m", MODELS["moe"], tp=2, expert_form="grouped")
    with pytest.warns(Notice, match="read as cut"):
        assert_same_weights(open_model(tmp_path / "m", megatron_flags="--moe-tp-extend-ep"), stored)


def test_whole_experts_with_expert_tensor_parallel_size_one(tmp_path):
    """Each expert rank is then also one tensor rank, so only half of the pairs have a file."""
    stored = written(tmp_path / "m", MODELS["moe"], tp=2, ep=2, tp_extend_ep=True)
    drop_arguments(tmp_path / "m")
    for tp, ep in itertools.product(range(2), repeat=2):
        old = tmp_path / "m" / "release" / f"mp_rank_{tp:02}_{ep:03}"
        shutil.copytree(old, tmp_path / "one" / f"mp_rank_{tp:02}_{2 * ep + tp:03}")
    assert_same_weights(open_model(tmp_path / "one", megatron_flags=FLAGS["moe"]), stored)


def test_a_folded_pipeline_with_a_no_op_layer(tmp_path):
    """Under dualpipev the second chunks run back from the last stage to the first."""
    stored = written(tmp_path / "m", MODELS["moe"], pp=2, virtual_stages=2)
    first, last = (rank(tmp_path / "m", name)["model1"] for name in ("00_000", "00_001"))
    shifted = {key.replace("layers.0.", "layers.1."): value for key, value in first.items()}
    edit(tmp_path / "m", lambda saved: saved.update(model1=last), "00_000")
    edit(tmp_path / "m", lambda saved: saved.update(model1=shifted), "00_001")
    flags = "--num-layers 5 \\\r\n    --noop-layers 2"  # as pasted from a script saved on Windows
    assert_same_weights(open_model(tmp_path / "m", megatron_flags=flags), stored)


_QKV = "decoder.layers.0.self_attention.linear_qkv.weight"
_FC2 = "decoder.layers.0.mlp.experts.local_experts.1.linear_fc2.weight"


@pytest.mark.parametrize(
    ("ranks", "change", "message"),
    [
        ("*", lambda s: s["model"].pop(_QKV), "lacks the tensor .*linear_qkv.weight"),
        ("01_001_001", lambda s: s["model"].pop(_QKV), "layers.2.*tensor rank 1, expert rank 1"),
        ("01_001_001", lambda s: s["model"].pop(_FC2), "local_experts.5.linear_fc2"),
        ("*", lambda s: s["model"].update(extra=torch.ones(1)), "unexpected tensor extra"),
        ("01_000_000", lambda s: s["model"].update({_QKV: torch.ones(2, 2)}), "disagree on .*qkv"),
        ("01_000_000", lambda s: s.update(iteration=5), "different saves"),
        ("00_000_000", lambda s: s.pop("model"), "no 'model'"),
        ("*", lambda s: vars(s["args"]).update(qk_l2_norm=True), "--qk-l2-norm"),
        ("*", lambda s: vars(s["args"]).update(kv_channels=3), "linear_qkv.weight has the shape"),
        ("*", lambda s: vars(s["args"]).update(num_experts=6), "--num-experts"),
        ("*", lambda s: vars(s["args"]).update(untie_embeddings_and_output_weights=False), "untie"),
    ],
)
def test_damage_is_named(tmp_path, ranks, change, message):
    written(tmp_path / "m", MODELS["moe"], tp=2, pp=2, ep=2)
    edit(tmp_path / "m", change, ranks)
    with pytest.raises(InputError, match=message):
        open_model(tmp_path / "m")


@pytest.mark.parametrize("form", ["sequential", "grouped"])
@pytest.mark.parametrize("lost", ["01_001_000", "01_*_001", "*_*_001", "*_001_*", "01_*", "00_*"])
def test_missing_ranks_never_pass(tmp_path, form, lost):
    written(tmp_path / "m", MODELS["moe"], tp=2, pp=2, ep=2, expert_form=form)
    for folder in (tmp_path / "m").glob(f"release/mp_rank_{lost}"):
        shutil.rmtree(folder)
    with pytest.raises(InputError):
        open_model(tmp_path / "m")


@pytest.fixture
def distributed(tmp_path):
    """A hybrid in `torch_dist`, saved by PyTorch, with its mixers stored by section."""
    written(tmp_path / "m", _HYBRID)
    saved = rank(tmp_path / "m", "00")
    state = {"optimizer.state.exp_avg.output_layer.weight": torch.ones(2), "rng_state": b"0"}
    sections = {"z": 24, "x": 24, "B": 20, "C": 20, "dt": 8}
    for key, tensor in saved["model"].items():
        if key.endswith("in_proj.weight") or "conv1d" in key:
            names = ["x", "B", "C"] if "conv1d" in key else list(sections)
            parts = tensor.split([sections[name] for name in names])
            state |= {f"{key}.{name}": part for name, part in zip(names, parts, strict=True)}
        else:
            state[key] = tensor
    dcp.save(state, checkpoint_id=tmp_path / "dist", no_dist=True)
    torch.save({"args": argparse.Namespace(**vars(saved["args"]))}, tmp_path / "dist" / "common.pt")
    return tmp_path / "dist"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
class TestDistributed:
    def test_sections_are_joined(self, distributed):
        assert_same_weights(open_model(distributed), random_stored(_HYBRID))

    def test_a_cut_file_names_the_tensor(self, distributed):
        (path,) = distributed.glob("*.distcp")
        path.write_bytes(path.read_bytes()[:20000])
        with pytest.raises(InputError, match=r"cut off before the end of \w+\."):
            open_model(distributed)

    def test_cut_metadata(self, distributed):
        data = (distributed / ".metadata").read_bytes()
        for length in range(0, len(data), 397):
            (distributed / ".metadata").write_bytes(data[:length])
            with pytest.raises(InputError, match="cut off or damaged"):
                open_model(distributed)

    def test_metadata_stays_in_its_folder_and_calls_nothing(self, distributed):
        class MakesAFolder:
            def __reduce__(self):
                return shutil.copytree, (str(distributed), str(distributed / "called"))

        metadata = pickle.loads((distributed / ".metadata").read_bytes())
        metadata.planner_data = MakesAFolder()
        for place in metadata.storage_data.values():
            place.relative_path = f"../dist/{place.relative_path}"
        (distributed / ".metadata").write_bytes(pickle.dumps(metadata))
        with pytest.raises(InputError, match="outside its folder"):
            open_model(distributed)
        assert not (distributed / "called").exists()
