"""Longrope and dynamic scaling go by each sequence's length, unless `rope_length` pins them."""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import jaxmodel
import torch_bridge
from jaxmodel import formats
from jaxmodel.config import AttentionConfig, LongRopeScaling, ModelConfig
from jaxmodel.config.compare import differences, obstacles
from tests.formats.families import build, load_strictly, logits
from tests.helpers import assert_close, random_stored

STORED = Path(__file__).parents[1] / "fixtures" / "stored"
ORIGINAL = 16
TOKENS = np.random.default_rng(1).integers(3, 53, size=(2, 40)).astype(np.int32)
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 3.0}
UPSTREAM = {
    "longrope": ("phi3", {}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": ORIGINAL}),
}


@pytest.fixture(scope="module", params=UPSTREAM)
def imported(request, tmp_path_factory):
    """A folder of transformers', and its logits for one row of tokens."""
    family, changes = UPSTREAM[request.param]
    model, folder = build(family, **changes), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    # A copy, since with dynamic scaling the model remembers its longest input.
    return folder, lambda row: logits(copy.deepcopy(model), np.array([row], np.int32))[0]


@pytest.fixture(params=["jax", "torch"])
def load(request):
    if request.param == "jax":
        return jaxmodel.load
    return lambda folder, **options: torch_bridge.load(folder, device="cpu", **options)


def test_a_row_goes_by_its_real_length(imported, load):
    folder, upstream = imported
    model = load(folder)
    assert_close(model(TOKENS).logits[1], upstream(TOKENS[1]))
    mask = np.arange(40) >= 40 - np.array([[ORIGINAL], [ORIGINAL + 1]])
    for row, real, ours in zip(TOKENS, mask, model(TOKENS, mask=mask).logits, strict=True):
        assert_close(np.asarray(ours)[real], upstream(row[real]))


def test_a_packed_document_goes_by_its_own_length_wherever_it_lies(imported, load):
    folder, upstream = imported
    places = np.tile(np.arange(40), (2, 1))
    ids, mask = (places >= [[22], [20]]).astype(np.int32), places < [[40], [36]]
    ours = np.asarray(load(folder)(TOKENS, segment_ids=ids, mask=mask, positions=places).logits)
    for row, start, stop in ((0, 0, 22), (0, 22, 40), (1, 20, 36)):
        assert_close(ours[row, start:stop], upstream(TOKENS[row, start:stop]))


def test_a_bare_cache_goes_by_its_capacity(imported, load):
    folder, upstream = imported
    model = load(folder)
    ours = model(TOKENS[:1, :9], cache=model.init_cache(1, 40)).logits
    assert_close(ours[0], upstream(TOKENS[0])[:9])


def test_a_request_goes_by_its_own_prompt_and_new_tokens(imported, load):
    folder, upstream = imported
    prompts, new = np.concatenate([TOKENS, TOKENS[:1]])[:, :25], 9
    lengths = np.array([ORIGINAL - new, ORIGINAL - new + 1, 25])
    mask = np.arange(25) >= 25 - lengths[:, None]
    result = np.asarray(load(folder).generate(prompts, mask=mask, max_new_tokens=new))
    assert result.shape == (3, 25 + new)
    for row, length in zip(result, lengths, strict=True):
        alone = row[25 - length :]
        np.testing.assert_array_equal(upstream(alone).argmax(-1)[length - 1 : -1], alone[length:])


@pytest.mark.parametrize("imported", ["longrope"], indirect=True)
def test_a_model_trained_past_its_original_length_agrees_with_its_export(imported, tmp_path):
    folder, upstream = imported
    model, batch = jaxmodel.load(folder), {"tokens": TOKENS[:1]}
    (loss, _), gradients = jax.jit(jax.value_and_grad(jaxmodel.loss, has_aux=True))(model, batch)
    scores, targets = torch.from_numpy(upstream(TOKENS[0])[:-1]), torch.tensor(TOKENS[0, 1:])
    assert_close(loss, torch.nn.functional.cross_entropy(scores, targets.long()), 1e-5)
    model = jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, model, gradients)
    jaxmodel.save(model, tmp_path / "out", format="hf")
    assert_close(model(TOKENS).logits, logits(load_strictly(tmp_path / "out"), TOKENS))


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize("pin", [ORIGINAL, 40])
def test_a_pin_survives_saving_and_export(imported, tmp_path, pin):
    folder, upstream = imported
    torch_bridge.save(torch_bridge.load(folder, device="cpu", rope_length=pin), tmp_path / "ours")
    twin = torch_bridge.load(tmp_path / "ours", device="cpu")
    torch_bridge.save(twin, tmp_path / "out", format="hf")
    for tokens in (TOKENS, TOKENS[:, :9]):
        assert_close(logits(twin, tokens)[0, :9], upstream(TOKENS[0, :pin])[:9])
        assert_close(logits(load_strictly(tmp_path / "out"), tokens), logits(twin, tokens))


def test_a_pin_lifts_the_limit_where_dynamic_scaling_starts(tmp_path):
    rope = {"scaling": {"kind": "dynamic", "factor": 2, "original_length": 64}}
    config = ModelConfig(pattern="*", hidden_size=8, attention={"rope": rope}, max_length=64)
    formats.write_model(random_stored(config), tmp_path / "m")
    twin = torch_bridge.load(tmp_path / "m", device="cpu", rope_length=256)
    assert twin.generate(np.ones((1, 101), int), max_new_tokens=2).shape == (1, 103)


def test_a_pin_that_changes_nothing_gets_a_notice(load):
    with pytest.warns(jaxmodel.support.errors.Notice, match="rope_length .* has no effect"):
        load(STORED / "model-v1", rope_length=9)


def test_dynamic_scaling_keeps_a_window_past_its_original_length(tmp_path):
    keys = {"rope_parameters": DYNAMIC, "sliding_window": 70, "head_dim": 4}
    build("mixtral", **keys).save_pretrained(tmp_path)
    config = formats.open_model(tmp_path).config
    assert (config.max_length, config.attention.window) == (None, 70)


def as_version_1(folder, **changes):
    path = folder / "config.json"
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(settings | {"version": 1, "model": settings["model"] | changes}))


def test_an_import_stored_in_version_1_is_not_pinned(imported, tmp_path):
    folder, upstream = imported
    stored = formats.open_model(folder)
    formats.write_model(stored, tmp_path / "m")
    dynamic = stored.config.branch(AttentionConfig).rope.scaling.kind == "dynamic"
    as_version_1(tmp_path / "m", **{"max_length" if dynamic else "rope_length": ORIGINAL})
    twin = torch_bridge.load(tmp_path / "m", device="cpu")
    assert twin.config == stored.config
    assert_close(logits(twin, TOKENS)[0], upstream(TOKENS[0]))


LONGROPE = LongRopeScaling(long_factors=(2, 5), short_factors=(1, 1.2), original_length=ORIGINAL)


def own(scaling=LONGROPE, *, interleaved=False, **fields):
    attention = {"heads": 2, "rope": {"scaling": scaling, "interleaved": interleaved}}
    return ModelConfig(pattern="*-", hidden_size=8, attention=attention, **fields)


@pytest.mark.parametrize(
    ("fields", "length"),
    [({"max_length": 64}, 64), ({"max_length": 64, "rope_length": 16}, 16), ({}, 16)],
)
def test_any_other_model_of_version_1_keeps_its_tables(tmp_path, fields, length):
    formats.write_model(random_stored(own(**fields)), tmp_path / "m")
    as_version_1(tmp_path / "m")
    assert formats.open_model(tmp_path / "m").config == own(**fields | {"rope_length": length})


@pytest.mark.parametrize(("name", "pin"), [("model-v1-longrope", None), ("model-v2", ORIGINAL)])
def test_the_stored_samples_of_both_versions_open(name, pin):
    """Both hold the Phi-3 of `build`, and both say that `rope_length` is its original length."""
    twin = torch_bridge.load(STORED / name, device="cpu")
    assert twin.config.rope_length == pin
    expected = np.load(STORED / "phi3-logits.npy")  # transformers', on 40 tokens and on 16.
    assert_close(logits(twin, TOKENS)[0, :ORIGINAL], expected[0 if pin is None else 1])


@pytest.mark.parametrize(
    "scaling", [LONGROPE, {"kind": "dynamic", "factor": 2, "original_length": ORIGINAL}]
)
def test_configs_differ_if_they_do_at_any_length(scaling):
    free = own(scaling, max_length=64)
    assert differences(free, own(scaling)) == []
    assert differences(own(scaling, rope_length=3), own(scaling, rope_length=ORIGINAL)) == []
    for length in (ORIGINAL, 64):
        for other in (own(scaling, rope_length=length, interleaved=x) for x in (False, True)):
            assert [d.setting for d in obstacles(free, other)] == ["rope_length"]
            assert [d.setting for d in obstacles(other, free)] == ["rope_length"]


def test_a_list_counts_unless_a_pin_rules_it_out():
    for field, unused in (("long_factors", ORIGINAL), ("short_factors", 64)):
        other = LONGROPE.replace(**{field: (3, 4)})
        assert [d.setting for d in differences(own(), own(other))] == [
            f"attention.rope.scaling.{field}"
        ]
        assert differences(own(rope_length=unused), own(other, rope_length=unused)) == []
    assert differences(own(), own(LONGROPE.replace(original_length=ORIGINAL + 1)))


def test_what_a_capacity_drops_is_part_of_the_function():
    def model(**router):
        return ModelConfig(pattern="E", hidden_size=8, moe={"router": router})

    for change in ({"drop_policy": "position"}, {"micro_batch": 2}):
        assert not differences(model(), model(**change))
        assert differences(model(capacity_factor=1), model(capacity_factor=1, **change))
