"""Arrays by tap name, and functions that return them."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parity
from jaxmodel.support.errors import InputError
from tests.parity.models import model, nudged, twin, with_layouts, with_weights

NAMES = ["embedding", *(f"layers.{index}" for index in range(5))]
FAULTY = with_weights(model(), {"layers.3.mlp.up": nudged})


def taps_of(stored, tokens, mask=None, segment_ids=None):
    out = twin(stored)(tokens, mask=mask, segment_ids=segment_ids, taps=True)
    return {name: out.aux[name] for name in NAMES} | {"logits": out.logits}


def replay(arrays, **options):
    return parity.replay(with_layouts(), arrays, **options)


def test_a_router_is_blamed_only_if_its_input_was_right():
    def first_fault(weight):
        out = twin(with_weights(model(), {weight: np.negative}))(with_layouts().tokens, taps=True)
        return replay(
            {name: out.aux[name] for name in (*NAMES, "layers.2.moe.experts")}
        ).first_fault

    assert first_fault("layers.0.mamba2.out_proj").name == "layers.0"
    assert first_fault("layers.2.moe.router")[1:3] == ("layers.2.moe", "experts")


def test_the_input_can_be_had_without_running_jax():
    np.testing.assert_equal(parity.make_inputs(model(), seq_len=21), with_layouts().inputs)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.clone().requires_grad_(),
        lambda x: jnp.asarray(x.numpy()),
        lambda x: x.double().numpy().swapaxes(0, 1),
        torch.Tensor.tolist,
    ],
)
def test_arrays_of_any_framework(convert):
    def arrays(stored):
        return {k: convert(x) for k, x in taps_of(stored, with_layouts().tokens).items()}

    report = replay(arrays(model()))
    assert report.verdict == "PASS: the two agree at 7 of 14 tap points; not run padded or packed."
    assert replay(arrays(FAULTY)).first_fault[:3] == (3, "layers.3", "accumulated")


def test_a_file_of_arrays(tmp_path):
    np.savez(tmp_path / "taps.npz", **taps_of(FAULTY, with_layouts().tokens))
    with np.load(tmp_path / "taps.npz") as arrays:
        assert replay(arrays).first_fault.layer == 3


def test_arrays_for_each_run():
    inputs = with_layouts().inputs
    arrays = {run: taps_of(model(), **call) for run, call in inputs.items()}
    arrays["padded"]["layers.2"][~inputs["padded"]["mask"]] = np.nan
    assert replay(arrays).verdict == "PASS: the two agree at 7 of 14 tap points."
    report = replay(arrays | {"packed": arrays["plain"]})
    assert report.first_fault[:3] == (0, "layers.0", "packed accumulated")
    assert "packed accumulated" in replay({"packed": arrays["packed"]}).to_html()


def test_the_earliest_layer_is_named_whichever_run_shows_it():
    inputs = with_layouts().inputs
    report = replay({run: taps_of(FAULTY, call["tokens"]) for run, call in inputs.items()})
    assert report.first_fault[:3] == (0, "layers.0", "padded accumulated")


def test_a_function_is_given_what_it_declares():
    assert replay(functools.partial(taps_of, model())).inputs == ["plain", "padded", "packed"]
    report = replay(lambda tokens, mask: twin()(tokens, mask=mask).logits)
    assert (report.passed, list(report.not_given)) == (True, ["packed"])


def test_a_single_layer_on_jaxs_input():
    x = with_layouts().input_of("layers.3")
    assert replay({"layers.3": twin().layers[3](x)}, layer="layers.3").passed
    report = replay({"layers.3": twin(FAULTY).layers[3](x)}, layer="layers.3")
    assert report.first_fault[:3] == (3, "layers.3", "alone")
    assert "on identical input" in report.verdict
    report = replay(lambda x, mask: twin().layers[3](x), layer="layers.3")
    assert report.first_fault.check == "padded"


def test_the_tolerance_follows_their_type():
    embedding = taps_of(model(), with_layouts().tokens)["embedding"].bfloat16()
    assert replay({"embedding": embedding}).passed
    assert not replay({"embedding": embedding.float()}).passed
    assert replay({"embedding": embedding.float()}, dtype="bfloat16").passed


def test_nothing_judged_is_no_pass():
    report = replay({"logits": with_layouts().runs["full"]["logits"]})
    unjudged = [dataclasses.replace(point, errors={"accumulated": None}) for point in report.points]
    assert report.passed
    assert dataclasses.replace(report, points=unjudged).first_fault.check == "coverage"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no arrays"),
        ({"padded": {}}, "no arrays"),
        (lambda tokens: {}, "no arrays"),
        (lambda tokens: None, "must have the shape"),
        ({"layers.2.moe.experts": np.zeros((2, 21, 2), int)}, "no arrays"),
        ({"logit": 0}, "did you mean 'logits'"),
        ({"paded": {"logits": 0}}, "did you mean 'padded'"),
        ({"logits": np.zeros((2, 75, 23))}, r"shape \(2, 21, 23\).*make_inputs"),
        ({"logits": "logits.npy"}, "must be an array"),
    ],
)
def test_bad_arrays(arrays, message):
    with pytest.raises(InputError, match=message):
        replay(arrays)
