"""Other projects' `config.json` files: what is refused, what is noted, and what is fuzzed."""

import contextlib
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from jaxmodel import InputError, Notice, formats
from jaxmodel.config import Mamba2Config
from jaxmodel.formats import statespaces
from jaxmodel.formats.blackmamba import folder as blackmamba
from jaxmodel.formats.hf.export import FAMILIES as KNOWN
from jaxmodel.formats.hf.folder import read_config
from tests.formats.families import FAMILIES
from tests.formats.strategies import JSON
from tests.helpers import UPSTREAM


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"sliding_window": 1024}, "sliding_window = 1024"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok = 3"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads = 8"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func = 'sigmoid'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate = false"),
        ("qwen3", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config.*quantised"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = true"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, r"rope_scaling\.type must be one of"),
        ("llama", {"rope_scaling": {"type": "linear"}}, r"rope_scaling\.factor is missing"),
        ("llama", {"rope_parameters": {"alpha": 2}}, r"rope_parameters\.alpha = 2"),
        ("llama", {"hidden_act": "mish"}, "hidden_act must be one of"),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps must be a number"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be .* to 4096"),
        ("llama", {"hidden_size": 10**12}, "hidden_size must be"),
        ("mamba2", {"num_heads": 100}, r"num_heads \(100\) times head_dim \(64\)"),
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("nemotron_h", {"hybrid_override_pattern": "MG"}, "hybrid_override_pattern must be"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types has 1 layers"),
        ("gpt2", {}, "model_type must be one of bamba, .*not 'gpt2'"),
    ],
)
def test_what_would_change_the_math_is_refused_by_name(family, keys, message):
    with pytest.raises(InputError, match=message):
        read_config({"model_type": family} | keys)


@pytest.mark.filterwarnings("error")
def test_a_window_that_is_switched_off_is_accepted():
    keys = {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 128}
    assert read_config(keys) == read_config({"model_type": "qwen2"})


def test_unknown_keys_are_noted():
    with pytest.warns(Notice, match="does not use: rope_thetta"):
        read_config({"model_type": "llama", "rope_thetta": 5})


@pytest.mark.parametrize("text", ["Infinity", '{"__float__": "Infinity"}', '"inf"', "1e999"])
def test_every_spelling_of_infinity(text):
    config = read_config(
        json.loads(f'{{"model_type": "mamba2", "time_step_limit": [1e-4, {text}]}}')
    )
    assert config.branch(Mamba2Config).dt_limit == (1e-4, math.inf)


@pytest.mark.filterwarnings("error")
def test_nemotrons_older_and_newer_keys_agree():
    old = {"hybrid_override_pattern": "M*-", "attention_head_dim": 64, "mamba_n_groups": 4}
    new = {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "head_dim": 64}
    family = {"model_type": "nemotron_h"}
    assert read_config(family | old) == read_config(family | new | {"n_groups": 4})


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_millions_of_experts_are_refused_before_any_is_listed(family, tmp_path):
    keys = {"model_type": family, "num_local_experts": 2**24, "num_hidden_layers": 2048}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="too few for the config's 34359738368 experts"):
        formats.open_model(tmp_path)


def paths_of(keys, prefix=()):
    for key, value in keys.items():
        yield (*prefix, key)
        if isinstance(value, dict):
            yield from paths_of(value, (*prefix, key))


def fuzz(reader, keys, examples):
    @settings(max_examples=examples)
    @given(st.lists(st.tuples(st.sampled_from(list(paths_of(keys))), JSON), min_size=1, max_size=2))
    def check(edits):
        edited = json.loads(json.dumps(keys))
        for path, value in sorted(edits, key=lambda edit: -len(edit[0])):
            (edited[path[0]] if len(path) > 1 else edited)[path[-1]] = value
        with contextlib.suppress(InputError):
            reader(edited)

    check()


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize("family", KNOWN)
def test_fuzzed_hf_configs_raise_only_our_error(family):
    unset = dict.fromkeys(("sliding_window", "rope_scaling", "head_dim", "layer_types"))
    fuzz(read_config, unset | {"model_type": family, "hidden_size": 24} | FAMILIES[family], 80)


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
def test_other_fuzzed_configs_raise_only_our_error():
    keys = json.loads((UPSTREAM / "blackmamba_tiny/config.json").read_text())
    fuzz(blackmamba.read_config, keys | {"jaxmodel_activation": "silu"}, 150)
    keys = {
        "d_model": 64,
        "n_layer": 2,
        "d_intermediate": 0,
        "vocab_size": 50,
        "ssm_cfg": {"layer": "Mamba2", "dt_limit": [0, 1], "expand": 2, "d_ssm": 64},
        "attn_layer_idx": [1],
        "attn_cfg": {"causal": True, "num_heads": 2, "rotary_emb_dim": 8},
    }
    fuzz(statespaces.read_config, keys, 150)
