"""Models defined here, served by transformers."""

import dataclasses
import json

import pytest
import transformers

import torch_bridge
from jaxmodel import InputError, ModelConfig, Notice, formats
from jaxmodel.config import preset
from jaxmodel.formats.tokenizer import byte_assets
from tests.formats.families import load_strictly, logits
from tests.helpers import assert_close, random_stored

ATTENTION = {"heads": 3, "kv_heads": 1}
MIXER = {"head_dim": 8, "d_state": 5, "groups": 2}
EXPERTS = {"experts": 5, "expert": {"width": 12}}
PLAIN = {"gated": False, "activation": "relu2", "width": 12}
FACTORS = {"long_factors": [2, 3, 5, 7], "short_factors": [1, 1.5, 2, 2.5], "long_magnitude": 1.3}


def model(pattern="*-", *, attention=None, mamba2=None, moe=None, **fields):
    return ModelConfig(
        pattern=pattern,
        hidden_size=24,
        vocab_size=53,
        attention=ATTENTION | (attention or {}),
        mamba2=MIXER | (mamba2 or {}),
        moe=EXPERTS | (moe or {}),
        **fields,
    )


def scaled(kind, **fields):
    return {"rope": {"base": 50, "scaling": {"kind": kind, "original_length": 16, **fields}}}


EXPORTS = {
    "transformer": (model(), "llama"),
    "qkv bias": (model(attention={"qkv_bias": True}), "qwen2"),
    "partial rotation": (model(attention={"rope": {"width": 6}}), "phi3"),
    "interleaved": (model(attention={"rope": {"width": 6, "interleaved": True}}), "glm"),
    "pairs moved to glm": (model(attention={"rope": {"width": 6}, "qkv_bias": True}), "glm"),
    "pairs moved to qwen3": (
        model(attention={"rope": {"interleaved": True}, "qk_norm": {}, "qkv_bias": True}),
        "qwen3",
    ),
    "zero-centred": (model(norm={"zero_centered": True}), "llama"),
    "long factors": (model(attention=scaled("longrope", **FACTORS), rope_length=64), "llama"),
    "stretched base": (model(attention=scaled("dynamic", factor=2), max_length=64), "llama"),
    "experts": (model("*E"), "mixtral"),
    "renormalised": (
        model("*E", moe={"router": {"score": "pre_softmax", "normalize": True}}),
        "mixtral",
    ),
    "no shared MLP": (model("ME*E"), "granitemoehybrid"),
    "dense hybrid": (model("M-*-"), "granitemoehybrid"),
    "half rotation": (model("M-*-", attention={"rope": {"width": 4}}), "bamba"),
    "mindspeed's clamp": (model("MM", mamba2={"dt_limit": (0.001, 0.1)}), "mamba2"),
    "odd width": (model("M*", mamba2={"d_inner": 32}, attention={"rope": None}), "nemotron_h"),
    "megatron's hybrid": (
        model(
            "MM*-E",
            attention={"rope": None},
            mlp=PLAIN,
            moe={"expert": PLAIN, "router": {"score": "sigmoid"}},
            tied_head=True,
        ),
        "nemotron_h",
    ),
}


@pytest.mark.filterwarnings("ignore:.*weights were rewritten")
@pytest.mark.parametrize("case", EXPORTS)
def test_transformers_computes_what_we_do(case, tmp_path):
    config, family = EXPORTS[case]
    stored = random_stored(config)
    formats.write_model(stored, tmp_path, format="hf")
    theirs = load_strictly(tmp_path)
    assert theirs.config.model_type == family
    assert_close(logits(theirs), logits(torch_bridge.Model.from_stored(stored, device="cpu")))


@pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice")
def test_the_tiny_preset_exports_with_its_tokenizer(tmp_path):
    stored = dataclasses.replace(random_stored(preset("tiny").model), assets=byte_assets())
    formats.write_model(stored, tmp_path, format="hf")
    theirs, tokenizer = (
        load_strictly(tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    assert theirs.config.model_type == "granitemoehybrid"
    assert_close(logits(theirs), logits(torch_bridge.Model.from_stored(stored, device="cpu")))
    text = "naïve  bytes ,\n\x00😀"
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == theirs.config.eos_token_id == 256
    assert theirs.generate(**inputs, max_new_tokens=2).shape[1] > len(text.encode())


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (model(norm={"type": "layer"}), "norm.type is layer"),
        (model(learned_positions=True, max_length=8), "learned_positions is true"),
        (model(head_bias=True), "head_bias is true"),
        (model(final_norm=False), "final_norm is none"),
        (model(mlp={"gated": False}), "mlp.gated is false"),
        (model("MM", mamba2={"d_per_channel": True}), "mamba2.d_per_channel is true"),
        (model("MM", mamba2={"d_ssm": 32}), "mamba2.d_ssm is 32"),
        (model("MM", mamba2={"norm_group_size": 8}), "mamba2.norm_group_size is 8"),
        (model("MM", norm={"eps": 1e-6}), "mamba2.norm_eps is 1e-05"),
        (model("M*-"), "attention.rope is set"),
        (model("*E", moe={"router": {"capacity_factor": 1}}), "moe.router.capacity_factor"),
        (model("*E", moe={"latent": 8}), "moe.latent is 8"),
    ],
)
def test_the_setting_in_the_way_is_named(config, setting, tmp_path):
    with pytest.raises(InputError, match=f"no Hugging Face family can express.*{setting}"):
        formats.write_model(random_stored(config), tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


def test_a_hybrid_without_attention_runs_without_a_cache(tmp_path):
    stored = random_stored(model("M-M-"))
    with pytest.warns(Notice, match="use_cache=False"):
        formats.write_model(stored, tmp_path, format="hf")
    theirs = load_strictly(tmp_path)
    assert_close(logits(theirs), logits(torch_bridge.Model.from_stored(stored, device="cpu")))


def test_layers_that_differ_among_themselves_are_refused(tmp_path):
    layers = [
        {"branches": [branch]}
        for width in (20, 22)
        for branch in ({"kind": "attention"}, {"kind": "mlp", "width": width})
    ]
    config = ModelConfig(hidden_size=24, layers=layers)
    with pytest.raises(InputError, match=r"mlp\.width is 22, where it has 20"):
        formats.write_model(random_stored(config), tmp_path, format="hf")


def test_a_family_can_be_asked_for(tmp_path):
    stored = random_stored(model())
    with pytest.warns(Notice, match=r"qwen2 differs in attention\.qkv_bias"):
        formats.write_model(stored, tmp_path / "a", format="hf", family="qwen2")
    assert json.loads((tmp_path / "a/config.json").read_text())["model_type"] == "qwen2"
    with pytest.raises(InputError, match="for mamba2, it has no attention or mlp layers"):
        formats.write_model(stored, tmp_path / "b", format="hf", family="mamba2")
    with pytest.raises(InputError, match="did you mean 'llama'"):
        formats.write_model(stored, tmp_path / "b", format="hf", family="lama")
