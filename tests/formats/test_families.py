"""Every Hugging Face family against transformers, in and out."""

import functools
import json

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import jaxmodel
import torch_bridge
from jaxmodel import formats
from jaxmodel.config.compare import differences
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.hf.export import FAMILIES as KNOWN
from jaxmodel.formats.hf.folder import read_config
from tests.formats.families import (
    FAMILIES,
    TOKENS,
    build,
    edit_config,
    load_strictly,
    logits,
    their_config,
)
from tests.helpers import assert_close

pytestmark = [
    pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice"),
    pytest.mark.filterwarnings("ignore:longrope uses"),
    pytest.mark.filterwarnings("ignore:transformers 5 never applies the long"),
    pytest.mark.filterwarnings("ignore:(granitemoehybrid|deepseek_v3) differs in moe.shared"),
    pytest.mark.filterwarnings("ignore:.*(transformers 4|vLLM) ignores"),
]
each_family = pytest.mark.parametrize("family", KNOWN)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        model, folder = build(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder, max_shard_size="20KB")
        return model, folder

    return save


def assert_same_weights(got, want):
    for name in weight_specs(want.config):
        np.testing.assert_array_equal(got.read(name), want.read(name), name, strict=True)


@each_family
def test_the_bridge_gives_transformers_logits(saved, family):
    model, folder = saved(family)
    assert_close(logits(torch_bridge.load(folder, device="cpu")), logits(model))


@each_family
def test_jax_gives_transformers_logits(saved, family):
    model, folder = saved(family)
    ours = jax.jit(lambda model: model(TOKENS).logits)(jaxmodel.load(folder))
    assert_close(ours, logits(model))


@each_family
def test_a_trip_through_the_native_format_changes_no_bit(saved, family, tmp_path):
    model, folder = saved(family)
    formats.write_model(formats.open_model(folder), tmp_path / "native")
    formats.write_model(formats.open_model(tmp_path / "native"), tmp_path / "hf", format="hf")
    again = load_strictly(tmp_path / "hf")
    assert type(again) is type(model)
    assert again.config.eos_token_id == 2
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(logits(again), logits(model))


@each_family
def test_the_names_of_transformers_own_state_dict_are_read_too(saved, family, tmp_path):
    model, folder = saved(family)
    model.config.save_pretrained(tmp_path)
    state = {key: weight.clone() for key, weight in model.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert_same_weights(formats.open_model(tmp_path), formats.open_model(folder))


@each_family
def test_absent_keys_take_transformers_defaults(family):
    unusable = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}
    needed = unusable.get(family, {})
    spelled_out = json.loads(their_config(family, **needed).to_json_string())
    terse, full = read_config({"model_type": family} | needed), read_config(spelled_out)
    assert (terse.stack, terse.max_length) == (full.stack, full.max_length)
    assert not differences(terse, full)


@pytest.mark.parametrize("family", [f for f in FAMILIES if "rope_parameters" in FAMILIES[f]])
def test_the_rotary_keys_of_transformers_4_are_read(saved, family):
    keys = json.loads((saved(family)[1] / "config.json").read_text())
    old = dict(keys)
    rope = dict(old.pop("rope_parameters"))
    old |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type").replace("longrope", "su" if family == "phi3" else "longrope")
    old["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    assert read_config(old) == read_config(keys)


_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 3}
VARIANTS = {
    "dense granite without rotation": (
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"},
    ),
    "granite without a shared MLP": ("granitemoehybrid", {"shared_intermediate_size": 0}),
    "granite without Mamba": ("granitemoehybrid", {"layer_types": ["full_attention"] * 2}),
    "falcon without a norm": ("falcon_h1", {"mamba_rms_norm": False, "mamba_d_ssm": None}),
    "falcon gating first": ("falcon_h1", {"mamba_norm_before_gate": False}),
    "one expert of mixtral": ("mixtral", {"num_experts_per_tok": 1}),
    "a window over everything": ("mixtral", {"sliding_window": 64}),
    "a window in mixtral": ("mixtral", {"sliding_window": 3}),
    "a window in phi3": ("phi3", {"sliding_window": 3}),
    "a window with dynamic scaling": ("qwen3_moe", _QWEN_WINDOW),
    "late windows in qwen2": ("qwen2", _QWEN_WINDOW | {"max_window_layers": 1}),
    "listed windows in qwen3": (
        "qwen3",
        _QWEN_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "no window in mistral": ("mistral", {"sliding_window": None}),
    "latent experts": ("nemotron_h", {"moe_latent_size": 8, "num_experts_per_tok": 3}),
    "rotation by halves": ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
    "no shared expert": ("deepseek_v3", {"n_shared_experts": 0, "norm_topk_prob": False}),
    "greedy deepseek": ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 4}),
    "a width beside expand": ("falcon_mamba", {"expand": 16, "intermediate_size": 48}),
    "unscaled minicpm": ("minicpm3", {"scale_depth": None, "dim_model_base": None}),
    "normalised gates": ("qwen3_moe", {"norm_topk_prob": True}),
    "raw sigmoids": ("nemotron_h", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
    "dense jamba": ("jamba", {"num_experts": 1, "num_experts_per_tok": 1}),
    "no conv bias": ("mamba2", {"use_conv_bias": False, "tie_word_embeddings": True}),
    "yarn with mscales": (
        "llama",
        {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
            | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, "beta_fast": 2}
            | {"original_max_position_embeddings": 16}
        },
    ),
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_come_in_and_go_out(variant, tmp_path):
    family, changes = VARIANTS[variant]
    model = build(family, **changes)
    model.save_pretrained(tmp_path / "in")
    twin = torch_bridge.load(tmp_path / "in", device="cpu")
    assert_close(logits(twin), logits(model))
    torch_bridge.save(twin, tmp_path / "out", format="hf")
    assert_close(logits(load_strictly(tmp_path / "out")), logits(model))


def test_rope_length_selects_the_long_factors_as_a_long_input_does(saved):
    model, folder = saved("phi3")
    tokens = np.tile(TOKENS, 2)
    twin = torch_bridge.load(folder, device="cpu", rope_length=tokens.shape[1])
    assert_close(logits(twin, tokens), logits(model, tokens))


def test_bfloat16_pickles_in_shards_keep_their_bits(tmp_path):
    model = build("llama").bfloat16()
    model.config.save_pretrained(tmp_path / "in")
    state = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    homes = {key: f"part {index % 2}.bin" for index, key in enumerate(state)}
    for name in set(homes.values()):
        torch.save({k: v for k, v in state.items() if homes[k] == name}, tmp_path / "in" / name)
    (tmp_path / "in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    formats.write_model(formats.open_model(tmp_path / "in"), tmp_path / "out", format="hf")
    again = load_strictly(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tied_head_that_differs_from_the_embedding_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.raises(jaxmodel.InputError, match=r"ties lm_head\.weight .* but the two differ"):
        formats.open_model(tmp_path)
