"""Padding and packed documents: the input itself, and faults that only they show."""

import copy

import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxmodel
import parity
import torch_bridge
from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError, Notice
from parity.layouts import Layout, own_layouts
from tests.helpers import random_stored
from tests.parity.models import failures, model, recording, twin, with_layouts

SMALL = random_stored(
    ModelConfig(pattern="*", hidden_size=8, vocab_size=11, attention={"heads": 2})
)


@given(batch=st.integers(1, 9), length=st.integers(2, 300))
def test_every_size_has_padding_and_several_documents(batch, length):
    padded, packed = own_layouts(batch, length)
    assert padded.mask.any(1).all()
    assert not padded.mask[0, 0]
    assert length < 3 or not padded.mask[:, -1].all()
    assert (
        np.abs(np.diff(padded.mask, prepend=False, append=False)).sum(1) == 2
    ).all()  # No holes.
    assert (packed.segment_ids[:, -1] > packed.segment_ids[:, 0]).all()


def test_the_default_has_a_short_document_and_one_that_begins_at_a_chunks_edge():
    ids = parity.make_inputs(model())["packed"]["segment_ids"]
    assert [np.bincount(row).tolist() for row in ids] == [[25, 2, 48], [19, 45, 11]]


def test_positions_skip_padding_and_restart():
    layout = Layout(np.array([[0, 1, 1, 0, 1, 1, 1]], bool), np.array([[9, 4, 4, 7, 4, 2, 2]]))
    assert layout.positions((1, 7)).tolist() == [[0, 0, 1, 0, 2, 0, 1]]


def test_the_bridge_passes_all_of_them():
    report = parity.replay(with_layouts(), model())
    assert report.verdict == "PASS: the two agree."
    assert report.inputs == ["plain", "padded", "packed"]
    assert all({"padded", "padded cached", "packed"} <= p.errors.keys() for p in report.points)
    assert "no padding or packed documents" in str(parity.replay(recording(), model()))


def without_documents(_, args):
    if args[1].segment_ids is None:
        return args
    call = copy.copy(args[1])
    vars(call).update(segment_ids=None, starts=None, visible=None, shared={})
    return args[0], call, *args[2:]


@pytest.mark.parametrize("name", ["layers.1.attention", "layers.3.mamba1", "layers.4.mamba2"])
def test_a_branch_that_reads_across_documents(name):
    faulty = twin()
    faulty.get_submodule(name).register_forward_pre_hook(without_documents)
    assert parity.replay(recording(), faulty).passed
    report = parity.replay(with_layouts(), faulty)
    assert report.first_fault[1:3] == (name, "packed")
    assert failures(report, "packed") == [name, name.rpartition(".")[0]]
    assert not failures(report, "alone", "cached", "padded", "accumulated")
    assert 'class="packed"' in report.to_html()


def test_a_state_that_takes_in_padding():
    def without_lengths(_, args):
        call = copy.copy(args[1])
        vars(call).update(lengths=None, mask=None, shared={})
        return args[0], call, *args[2:]

    faulty = twin()
    faulty.layers[4].mamba2.register_forward_pre_hook(without_lengths)
    report = parity.replay(with_layouts(), faulty)
    assert report.first_fault[1:3] == ("layers.4.mamba2", "padded cached")
    assert not failures(report, "alone", "cached", "padded", "packed", "decoding")


def test_what_padding_holds_is_not_judged():
    def spoil(_, args, y):
        return y if args[1].mask is None else torch.where(args[1].mask[..., None], y, 1e3)

    sound = twin()
    sound.layers[1].attention.register_forward_hook(spoil)
    assert parity.replay(with_layouts(), sound).passed


def test_a_subclass_that_takes_no_mask_is_compared_without():
    class Narrow(torch_bridge.Model):
        def forward(self, tokens, *, cache=None, taps=False):
            return super().forward(tokens, cache=cache, taps=taps)

    report = parity.replay(with_layouts(), Narrow.from_stored(model(), device="cpu"))
    assert report.verdict == "PASS: the two agree; not run padded or packed."
    assert report.not_given["padded"] == "Narrow.forward takes no mask"


def test_the_same_in_jax():
    class Narrow(jaxmodel.Model):
        def __call__(self, tokens, *, cache=None, taps=False):
            return super().__call__(tokens, cache=cache, taps=taps)

    ours = Narrow(SMALL.config.replace(pattern="-"), rngs=nnx.Rngs(0))
    with pytest.warns(Notice, match="must pass on mask="):
        assert list(parity.record(ours, seq_len=2).inputs) == ["plain"]
    with pytest.raises(InputError, match="must pass on mask="):
        parity.record(ours, tokens=[[1, 2]], mask=[[0, 1]])


def test_a_callers_own_holes_and_documents_run_together(tmp_path):
    call = {
        "tokens": [[3, 1, 4, 1, 5]],
        "mask": [[1, 0, 1, 1, 1]],
        "segment_ids": [[7, 7, 7, 2, 2]],
    }
    parity.record(SMALL, **call).save(tmp_path / "r")
    made = parity.Recording.load(tmp_path / "r")
    np.testing.assert_equal(made.inputs["packed"], {k: np.array(x) for k, x in call.items()})
    assert parity.replay(made, SMALL).inputs == ["plain", "packed"]
    assert parity.replay(made, SMALL).passed
    # Arrays belong to the mask and the documents that come with the tokens.
    logits = twin(SMALL)(**made.inputs["packed"]).logits
    assert parity.compare(SMALL, {"logits": logits}, **call).passed
    assert not parity.compare(SMALL, {"logits": logits}, tokens=call["tokens"]).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": [[1, 1]]}, "give tokens too"),
        ({"tokens": [[1, 2]], "mask": [[1, 1, 1]]}, "mask must be"),
        ({"tokens": [[1, 2]], "mask": [[0.0, -1e9]]}, "mask must be"),
        ({"tokens": [[1, 2]], "mask": [[0, 0]]}, "false on all"),
        ({"tokens": [[1, 2]], "segment_ids": [[0], [0, 1]]}, "equally long"),
        ({"tokens": [[1, 2]], "seed": 1}, "seed has no effect"),
        ({"seq_len": 7.5}, "seq_len must be"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        parity.compare(model(), **options)
