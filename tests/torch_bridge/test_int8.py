"""Weights in int8."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel.config import ModelConfig
from jaxmodel.config.branches import KINDS
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats import StoredModel, Tokenizer
from jaxmodel.support.errors import InputError
from tests.helpers import assert_close, random_stored
from tests.torch_bridge.gloo import model_of_kind
from tests.torch_bridge.models import CONFIGS, build, held_bytes, random_tokens
from torch_bridge import Model
from torch_bridge.cli.main import main
from torch_bridge.layers import quantization
from torch_bridge.ops import int8

KEPT = ("router", "shared_router", "positions")


def rounded(config):
    """The model whose floats are what int8 should make of the weights, computed apart from it."""
    stored, specs = random_stored(config), weight_specs(config)

    def read(name):
        weight, spec = stored.read(name), specs[name]
        if spec.role in ("conv", "vector") or spec.absorbed or name.rpartition(".")[2] in KEPT:
            return weight
        inputs = (1,) if spec.role == "embedding" else tuple(map(spec.axes.index, spec.inputs))
        step = np.abs(weight).max(inputs, keepdims=True) / np.float32(127)
        return np.round(weight / step) * step

    return StoredModel(config, read)


@pytest.mark.parametrize("kind", KINDS)
def test_it_computes_what_floats_of_the_rounded_weights_do(kind, monkeypatch):
    monkeypatch.setattr(quantization, "_PIECE_SIZE", 200)
    config, tokens = model_of_kind(kind), random_tokens(2, 9)
    model, want = build(config, quantize="int8"), Model.from_stored(rounded(config), device="cpu")
    for name, weight in want.weights().items():
        assert model.float_weight(name).equal(weight), name
    assert_close(model(tokens).logits, want(tokens).logits, 2e-5)
    assert model.generate(tokens, max_new_tokens=4).equal(want.generate(tokens, max_new_tokens=4))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_a_weight_is_within_half_a_step_and_small_weights_keep_their_types(dtype):
    stored = random_stored(CONFIGS["hybrid"])
    model, floats = (build("hybrid", dtype=dtype, quantize=q) for q in ("int8", None))
    name = "layers.1.moe.experts_down"
    step = np.abs(stored.read(name)).max(1, keepdims=True) / 127
    assert (np.abs(model.float_weight(name).numpy() - stored.read(name)) <= 0.505 * step).all()
    for leaf in ("0.mamba2.A_log", "0.mamba2.x_conv", "1.moe.router", "1.moe.shared_router"):
        assert model.weights()[f"layers.{leaf}"].equal(floats.weights()[f"layers.{leaf}"])
    assert model.generate([[1, 2]], max_new_tokens=2).shape == (1, 4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_weight_of_zeros_stays_so_and_one_that_is_not_finite_shows(dtype):
    stored = random_stored(CONFIGS["hybrid"].replace(pattern="-"))

    def with_down(factor):
        def read(name):
            return stored.read(name) * (factor if name.endswith("down") else 1)

        options = {"device": "cpu", "dtype": dtype, "quantize": "int8"}
        return Model.from_stored(StoredModel(stored.config, read), **options)

    assert not with_down(0)([[1]], taps=True).aux["layers.0.mlp"].any()
    for factor in (np.nan, np.inf):
        with pytest.raises(InputError, match="finite"):
            with_down(factor).generate([[1]])


def test_it_holds_little_over_a_quarter_of_float32():
    config = ModelConfig(pattern="M*E", hidden_size=256, moe={"expert": {"width": 128}})
    assert held_bytes(build(config, quantize="int8")) < 0.27 * held_bytes(build(config))


@pytest.mark.parametrize("seed", range(24))
def test_the_plain_matmuls_match_float64_at_any_size(seed, monkeypatch):
    monkeypatch.setattr(int8, "_BLOCK_SIZE", 2**10)
    torch.manual_seed(seed)
    inputs, outputs = (int(torch.randint(1, most, ())) for most in (400, 600))
    counts = torch.randint(0, 3 if seed % 2 else 12, (3,))
    values = torch.randint(-127, 128, (3, inputs, outputs), dtype=torch.int8)
    weights = int8.packed(values) if seed % 4 < 3 else values
    scales, x = torch.rand(3, outputs), torch.randn(int(counts.sum()) + 2, 2 * inputs)[:, ::2]
    exact = values.double() * scales[:, None]
    assert_close(int8.matmul(x[None], weights[1], scales[1])[0], x.double() @ exact[1], 1e-5)
    want = [run.double() @ w for run, w in zip(x[:-2].split(counts.tolist()), exact, strict=True)]
    foreign = torch.arange(len(x))[:, None] >= counts.sum()
    got = int8.grouped_matmul(x, weights, scales, counts, foreign)
    assert_close(got, torch.cat([*want, torch.zeros(2, outputs)]), 1e-5)


@pytest.mark.usefixtures("ascend")
@pytest.mark.parametrize("name", CONFIGS)
def test_the_fused_kernels_give_the_plain_logits(name):
    fused, plain = (build(name, dtype="float16", quantize="int8", plain=p) for p in ((), "all"))
    tokens = random_tokens(1, 5)
    assert_close(fused(tokens).logits, plain(tokens).logits, 1e-2)
    paths = {(path.operator, path.fused) for path in fused.ops.paths() if "matmul" in path.operator}
    assert paths == {("int8_matmul", True), ("int8_grouped_matmul", True)}


@pytest.mark.usefixtures("ascend")
def test_a_vocabulary_beyond_the_kernels_limit_is_split():
    config = ModelConfig(pattern="-", hidden_size=8, vocab_size=66_000, tied_head=True)
    model, tokens = build(config, dtype="float16", quantize="int8"), [[3, 65_999]]
    assert_close(model(tokens).logits, build(config, quantize="int8")(tokens).logits, 5e-3)
    assert all(path.fused for path in model.ops.paths() if path.operator == "int8_matmul")


def test_it_can_be_copied_moved_and_restored():
    model, tokens = build("hybrid", quantize="int8"), random_tokens(1, 3)
    other = Model.from_stored(random_stored(CONFIGS["hybrid"], 1), device="cpu", quantize="int8")
    other.load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model).to("cpu"), pickle.loads(pickle.dumps(model))):
        assert twin(tokens).logits.equal(model(tokens).logits)
    assert model.to("meta")(tokens).logits.is_meta
    assert model.embedding.dtype == torch.int8


def test_what_int8_cannot_do_is_refused(tmp_path):
    model = build("hybrid", quantize="int8")
    for call, message in (
        (lambda: build("hybrid", quantize="int4"), "quantize must be None or one of"),
        (lambda: torch_bridge.save(model, tmp_path / "model"), "load without quantize to save"),
        (model.requires_grad_, "int8 weights have no gradients"),
        (lambda: model.load_state_dict(build("hybrid").state_dict()), "the same quantize"),
        (lambda: model.float_weight("embeding"), "no weight 'embeding'.*embedding"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_the_commands_take_the_flag(folder, tmp_path, capsys):
    (text := tmp_path / "a.txt").write_text("the state of the scan")
    losses = []
    for flags in ([], ["--quantize", "int8"]):
        assert main(["perplexity", folder, str(text), "--json", "--device", "cpu", *flags]) == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert 0 < abs(losses[1] / losses[0] - 1) < 0.02
    assert main(["generate", folder, "--prompt", "a", "--quantize", "int8", "--report-ops"]) == 0
    assert "int8_grouped_matmul" in capsys.readouterr().err


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity(request):
    source, text = "HuggingFaceTB/SmolLM2-135M-Instruct", request.config.rootpath / "LICENSE"
    models = [torch_bridge.load(source, device="cpu", quantize=q) for q in (None, "int8")]
    ids = Tokenizer(models[0].assets).encode(text.read_text())[:1025]
    floats, quantized = (torch_bridge.perplexity(model, ids).perplexity for model in models)
    assert quantized == pytest.approx(floats, rel=0.02)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["hybrid", "odd"])
def test_a_model_made_under_inference_mode_works_in_and_out_of_it(name, quantize):
    tokens = random_tokens(2, 5)
    want = build(name, quantize=quantize).generate(tokens)
    with torch.inference_mode():
        loaded = build(name, quantize=quantize)
        models = [loaded, build(name, quantize=quantize).to("cpu"), copy.deepcopy(loaded)]
        assert all(torch.equal(model.generate(tokens), want) for model in models)
    for model in models:
        assert torch.equal(model.generate(tokens), want)
        assert torch.equal(model(tokens).logits, loaded(tokens).logits)
