"""Multi-token prediction and the vision wrapper, in folders laid out as on the hub."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import jaxmodel
import torch_bridge
from jaxmodel import formats
from jaxmodel.cli.main import main
from tests.formats.families import TOKENS, build, edit_config, logits
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(transformers 4|vLLM) ignores")

_DEEPSEEK = ("enorm", "hnorm", "eh_proj")
# The blocks of the model that stand in for the new ones, their new names, and the other tensors.
LAYOUTS = {
    "deepseek_v3": (
        {"model.layers.2.": "model.layers.3."},
        [f"model.layers.3.{name}" for name in (*_DEEPSEEK, "shared_head.norm")],
    ),
    "qwen3_next": (
        {"model.layers.1.": "mtp.layers.0."},
        ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
    ),
    "nemotron_h": (
        {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."},
        [*(f"mtp.layers.0.{name}" for name in _DEEPSEEK), "mtp.layers.1.final_layernorm"],
    ),
}
LAYOUTS |= {"glm4_moe": LAYOUTS["deepseek_v3"]} | dict.fromkeys(
    ("qwen3_5", "qwen3_5_moe"), LAYOUTS["qwen3_next"]
)


def save_with_mtp(family, folder):
    model, (blocks, others) = build(family), LAYOUTS[family]
    model.save_pretrained(folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    tensors = {key.replace(".language_model.", "."): x for key, x in tensors.items()}
    for old, new in blocks.items():
        tensors |= {
            new + k.removeprefix(old): x.flip(0) for k, x in tensors.items() if k.startswith(old)
        }
    for name in others:
        shape = (24, 48) if name.endswith(("fc", "proj")) else (24,)
        tensors[f"{name}.weight"] = torch.randn(shape, generator=generator) / 4 + (len(shape) == 1)
    if family in ("deepseek_v3", "glm4_moe"):
        tensors["model.layers.3.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.3.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    if family != "qwen3_next":
        key = "mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers"
        edit_config(folder, **{key: 1})
    return model, tensors


def hub_names(tensors):
    return {
        key.replace("embedding.weight", "embeddings.weight")
        if key.startswith("backbone")
        else key: x
        for key, x in tensors.items()
    }


@pytest.mark.parametrize("family", LAYOUTS)
def test_every_tensor_comes_back_with_its_bits(family, tmp_path):
    model, tensors = save_with_mtp(family, tmp_path / "in")
    ours = jaxmodel.load(tmp_path / "in")
    assert ours.config.mtp.depth == 1
    jaxmodel.save(ours, tmp_path / "native")
    twin = torch_bridge.load(tmp_path / "native", device="cpu")
    assert_close(logits(twin), logits(model))
    torch_bridge.save(twin, tmp_path / "out", format="hf")
    again = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(hub_names(again), hub_names(tensors), rtol=0, atol=0)
    assert formats.open_model(tmp_path / "out").config.mtp == ours.config.mtp


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_drafts_equal_those_of_transformers(family, tmp_path):
    model, _ = save_with_mtp(family, tmp_path)
    model.config.name_or_path, model.config.dtype = str(tmp_path), torch.float32
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # It knows only layer 61.
    tokens = torch.from_numpy(TOKENS).long()
    with torch.no_grad():
        hidden = model.model(tokens).last_hidden_state[:, :-1]
        positions = torch.arange(1, tokens.shape[1]).expand(2, -1)
        theirs = MtpModel.from_pretrained(model).eval()
        want = model.lm_head(theirs.forward_layer(0, hidden, positions, None, tokens[:, 1:]))
    for ours in (jaxmodel.load(tmp_path), torch_bridge.load(tmp_path, device="cpu")):
        hidden = ours(TOKENS).aux["mtp_input"][:, :-1]
        assert_close(ours.draft(hidden, TOKENS[:, 1:]).logits, want)


def describe(folder, capsys):
    assert main(["describe", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_blocks_that_only_the_config_names_are_left_out(tmp_path, capsys):
    model = build("deepseek_v3", num_nextn_predict_layers=1)
    model.save_pretrained(tmp_path)
    assert formats.open_model(tmp_path).config.mtp is None
    whole = describe(tmp_path, capsys)
    assert (whole["parameters"], whole["mtp_parameters"]) == (model.num_parameters(), 0)
    (tmp_path / "model.safetensors").unlink()
    assert describe(tmp_path, capsys) == whole


def test_a_block_with_a_tensor_missing_is_refused(tmp_path):
    _, tensors = save_with_mtp("qwen3_next", tmp_path)
    del tensors["mtp.fc.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(jaxmodel.InputError, match=r"lacks the tensor mtp\.fc\.weight"):
        formats.open_model(tmp_path)


def test_a_wrapped_model_with_stacked_experts_beside_separate_ones(tmp_path):
    model, tensors = save_with_mtp("qwen3_5_moe", tmp_path)
    want = formats.open_model(tmp_path).read("mtp.0.layers.1.moe.experts_up")
    wrapped = {
        k.replace("model.", "model.language_model.", 1): x.clone()
        for k, x in model.state_dict().items()
    }
    wrapped |= {k: x for k, x in tensors.items() if k.startswith("mtp.")}
    save_file(
        wrapped | {"model.visual.pos_embed.weight": torch.ones(2)}, tmp_path / "model.safetensors"
    )
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": {"depth": 1}}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"image_token_id": 7}))
    with pytest.warns(UserWarning, match="vision tower") as caught:
        twin = torch_bridge.load(tmp_path, device="cpu")
    assert len(caught) == 1
    assert_close(logits(twin), logits(model))
    np.testing.assert_array_equal(twin.weights()["mtp.0.layers.1.moe.experts_up"], want)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("kimi_linear", "each channel"),
        ("lfm2_moe", "LFM"),
        ("gemma3_text", "Gemma"),
        ("deepseek_v32", "sparse"),
    ],
)
def test_other_layers_are_refused_by_name(name, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name}))
    with pytest.raises(jaxmodel.InputError, match=f"{name}.*{cause}.*not supported"):
        formats.open_model(tmp_path)
