"""Adapters to and from PEFT, against PEFT itself."""

import dataclasses
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxmodel
import torch_bridge
from jaxmodel import formats
from jaxmodel.config import LoraConfig
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapters import Adapter
from jaxmodel.formats.adapting import resized
from jaxmodel.support.errors import InputError, Notice
from tests.formats.families import FAMILIES, TOKENS, build, load_strictly, logits
from tests.helpers import assert_close, random_weight

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tuned(folder, **lora):
    """The model in the folder, with random adapters."""
    base = formats.open_model(folder)
    specs = Tuning(lora=LoraConfig(rank=2, alpha=0.5, **lora)).apply(weight_specs(base.config))
    adapter = Adapter.of(specs, lambda name: random_weight(name, specs[name]))
    return dataclasses.replace(base, read=adapter.merged(base.read, specs), adapter=adapter)


def check_export(folder, stored):
    formats.write_model(stored, folder / "adapter", format="peft")
    expected = logits(torch_bridge.Model.from_stored(stored, device="cpu"))
    base = load_strictly(folder / "base")
    assert abs(logits(base) - expected).max() > 0.01 * abs(expected).max()
    assert_close(logits(peft.PeftModel.from_pretrained(base, folder / "adapter")), expected, 1e-4)
    ours = torch_bridge.load(folder / "base", adapter=folder / "adapter", device="cpu")
    assert_close(logits(ours), expected, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_computes_what_was_trained(family, tmp_path):
    build(family).save_pretrained(tmp_path / "base")
    check_export(tmp_path, tuned(tmp_path / "base"))


@pytest.mark.parametrize(
    ("family", "changes", "lora"),
    [
        ("phi3", {}, {"targets": ["layers.1.*.k_proj", "up"]}),
        ("mixtral", {}, {"targets": ["experts_up", "router"]}),
        ("qwen3_moe", {}, {"targets": ["experts_down"], "train": ["*_scale", "head"]}),
        ("llama", {"tie_word_embeddings": True}, {"train": ["embedding"]}),
        ("bamba", {}, {"train": ["A_log"]}),
    ],
)
def test_some_targets_and_weights_that_train_in_full(family, changes, lora, tmp_path):
    build(family, **changes).save_pretrained(tmp_path / "base")
    check_export(tmp_path, tuned(tmp_path / "base", **lora))


def test_what_peft_cannot_adapt_is_named(tmp_path):
    build("mamba2").save_pretrained(tmp_path / "base")
    with pytest.warns(Notice, match=r"no adapter in PEFT is stored whole: mixer\.out_proj"):
        formats.write_model(tuned(tmp_path / "base"), tmp_path / "adapter", format="peft")
    with pytest.raises(InputError, match="no LoRA adapters"):
        formats.write_model(formats.open_model(tmp_path / "base"), tmp_path / "b", format="peft")
    with pytest.raises(InputError, match=r"is a PEFT adapter; name its base.*To train on it"):
        formats.open_model(tmp_path / "adapter")
    (tmp_path / "run.json").touch()
    with pytest.raises(InputError, match=r"is a training run; .* --to peft"):
        formats.open_model(tmp_path / "base", adapter=tmp_path)


def test_an_adapter_of_a_padded_vocabulary_fits_its_base(tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    base = formats.open_model(tmp_path / "base")
    formats.write_model(resized(base, 64), tmp_path / "padded")
    stored = tuned(tmp_path / "padded", train=["head"])
    adapter = dataclasses.replace(stored.adapter, base_config=base.config, base=f"{tmp_path}/base")
    stored = dataclasses.replace(stored, adapter=adapter)
    formats.write_model(stored, tmp_path / "adapter", format="peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    expected = logits(torch_bridge.Model.from_stored(stored, device="cpu"))
    assert_close(logits(theirs), expected[..., :53], 1e-4)
    twice = formats.folders.with_adapter(resized(stored, 53), tmp_path / "adapter")
    with pytest.raises(InputError, match="holds the frozen weights"):
        formats.write_model(twice, tmp_path / "base", overwrite=True)


def from_peft(folder, family, changes=None, **options):
    base = build(family, **changes or {})
    base.save_pretrained(folder / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    model = peft.get_peft_model(base, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(folder / "adapter")
    return logits(model)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("phi3", {}, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        ("qwen2", {}, {"bias": "all", "modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("nemotron_h", {}, {"target_modules": ["in_proj"], "rank_pattern": {"in_proj": 2}}),
        (
            "mixtral",
            {},
            {"target_parameters": ["experts.gate_up_proj"], "alpha_pattern": {"1.*v_proj": 9}},
        ),
    ],
)
def test_an_adapter_that_peft_saved(family, changes, options, tmp_path):
    expected = from_peft(tmp_path, family, changes, **options)
    ours = torch_bridge.load(tmp_path / "base", adapter=tmp_path / "adapter", device="cpu")
    assert_close(logits(ours), expected, 1e-4)


def test_jax_loads_an_adapter_with_a_module_for_each_expert(tmp_path):
    """That is how PEFT saved them before transformers stacked its experts."""
    expected = from_peft(tmp_path, "qwen3_moe", target_parameters=["down_proj"], target_modules=[])
    path, tensors = tmp_path / "adapter" / "adapter_model.safetensors", {}
    for key, x in load_file(path).items():
        parts = x.split(3) if "lora_A" in key else x.unflatten(1, (3, -1)).unbind(2)
        for expert, part in enumerate(parts):
            tensors[key.replace("experts", f"experts.{expert}.down_proj")] = (
                part.clone().contiguous()
            )
    save_file(tensors, path)
    model = jaxmodel.load(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_close(model(TOKENS).logits, expected, 1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json"),
        ({}, r"lora_A.weight is \(3, 24\), and the model needs \(3, 48\)"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(keys, message, tmp_path):
    from_peft(tmp_path, "llama")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    build("llama", hidden_size=48).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match=message):
        formats.open_model(tmp_path / "other", adapter=tmp_path / "adapter")
