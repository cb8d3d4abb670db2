"""The command's output and its errors, on the stored recording."""

import dataclasses
import html.parser
import json
import subprocess
import sys

import numpy as np
import pytest

import parity
from jaxmodel import formats
from jaxmodel.support.errors import InputError
from parity.cli import main
from tests.parity.models import MODEL, RECORDING, model, nudged, recording, with_weights


def run(*words):
    return main([str(word) for word in words])


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_a_passing_table(capsys):
    assert run(MODEL, "--replay", RECORDING, "--device", "cpu") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == "PASS: the two agree."
    assert "jax associative  jax sequential" in lines[1]
    assert not any("!" in line for line in lines)


@pytest.mark.parametrize("damage", [nudged, lambda weight: weight * np.nan])
def test_a_corrupted_weight_in_every_kind_of_output(tmp_path, capsys, damage):
    folder, page = tmp_path / "bad copy", tmp_path / "report.html"
    formats.write_model(with_weights(model(), {"layers.1.attention.k_proj": damage}), folder)
    assert run(folder, "--replay", RECORDING, "--html", page) == 1
    assert "FAIL: the first fault is at layers.1.attention" in capsys.readouterr().out

    assert run(folder, "--replay", RECORDING, "--html", page, "--json") == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (report["passed"], report["first_fault"]["layer"]) == (False, 1)
    assert [weight["name"] for weight in report["weights"]] == ["layers.1.attention.k_proj"]

    tags = Page(page.read_text(encoding="utf-8")).tags
    assert not any(tag == "script" or {"src", "href"} & set(given) for tag, given in tags)
    (band,) = [given["x1"] for _, given in tags if given.get("class") == "fault"]
    alone = [given for tag, given in tags if tag == "circle"][8:]
    assert [dot["cx"] for dot in alone if dot.get("class") == "over"] == [band]


def test_only_an_inherited_failure_in_16_bits_points_to_float32():
    def blames_rounding(candidate):
        report = parity.replay(recording(grads=True), candidate, dtype="bfloat16", tolerance=0.03)
        assert not report.passed
        return any("may add up" in note for note in report.notes)

    assert blames_rounding(model())
    assert not blames_rounding(with_weights(model(), {"layers.1.attention.k_proj": nudged}))


def test_a_recordings_text_stays_text():
    odd = dataclasses.replace(recording(), description="<script>alert(1)</script>")
    assert "<script>" not in parity.replay(odd, model()).to_html()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing", "--replay", RECORDING], "no folder"),
        ([MODEL, "--replay", "missing"], "no file"),
        ([MODEL, "--replay", RECORDING, "--mesh", "tp=2"], "--mesh has no effect"),
        ([MODEL, "--replay", RECORDING, "--against", "transformers"], "bridge only"),
        ([MODEL, "--replay", RECORDING, "--record", "r"], "not allowed"),
        ([MODEL, "--record", "r", "--html", "page"], "--html has no effect"),
        ([MODEL, "--record", "missing/r"], "cannot write"),
        ([MODEL, "--record", "gs://bucket/r"], "local or mounted disk"),
        ([MODEL, RECORDING], "give it to --replay"),
        ([MODEL, "--html", "mine.txt"], "exists"),
        ([MODEL, "--html", "."], "exists"),
        ([MODEL, "--mesh", "ep=3"], "does not divide"),
        ([MODEL, "--device", "tpu"], "device must be"),
        ([MODEL, "--tolerance", "nan"], "tolerance"),
        ([MODEL, "--seq-len", "257"], "at most the model's 256"),
        ([MODEL, "--batch-size", str(10**15)], "would take"),
        ([MODEL, "--seed", "-1"], "--seed"),
        ([MODEL, "--prompt", "a", "--seed", "1"], "--seed has no effect"),
        ([MODEL, "--prompt", "some text"], "no tokenizer"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxmodel.cli.runtime.prepare", lambda devices: None)
    (tmp_path / "mine.txt").write_text("mine")
    assert run(*words) == 2
    out, err = capsys.readouterr()
    assert not out
    assert len(err.splitlines()) == 1
    assert message in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("tokens", [[1, 2], [[1.0, 2.0]], [[1]], [[1, 23]], [[1, 2], [3]]])
def test_bad_tokens(tokens):
    with pytest.raises(InputError, match="token"):
        parity.compare(model(), tokens=tokens)


@pytest.mark.parametrize("tolerance", ["tight", "1e-3", [1e-3], True, 0])
def test_a_bad_tolerance(tolerance):
    with pytest.raises(InputError, match="tolerance must be a finite number"):
        parity.compare(model(), tolerance=tolerance)


def test_a_numpy_tolerance_gives_a_report_that_can_be_written():
    report = parity.replay(RECORDING, MODEL, tolerance=np.float32(0.5))
    assert json.loads(report.to_json())["passed"]


def test_two_different_models_are_refused():
    config = model().config
    other = dataclasses.replace(model(), config=config.replace(layers=config.stack[::-1]))
    with pytest.raises(InputError, match=r"layer 1 \(attention and mamba1\+mlp\)"):
        parity.compare(model(), other)


def test_without_pytorch_the_error_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; from parity.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, str(MODEL)], capture_output=True, text=True)
    assert done.returncode == 2
    assert "'torch' extra" in done.stderr
