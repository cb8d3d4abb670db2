"""A model cut over several ranks."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import json
import os
import pickle
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torch_bridge
from jaxmodel import formats
from jaxmodel.config import LoraConfig, ModelConfig
from jaxmodel.config.branches import KINDS
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats import StoredModel
from jaxmodel.formats.adapters import Adapter
from jaxmodel.formats.stored import PartReader
from jaxmodel.support.errors import InputError, Notice, notice, require
from jaxmodel.terminal.console import run_command
from tests.helpers import assert_close, random_stored, random_weight
from tests.torch_bridge.gloo import model_of_kind, on_ranks
from tests.torch_bridge.models import CONFIGS, build, held_bytes, random_tokens
from torch_bridge import Model
from torch_bridge.cli.main import main
from torch_bridge.ops import experts
from torch_bridge.ranks import torchrun_group

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.filterwarnings("ignore:.*ranks do not divide"),
]

DENSE = ModelConfig(
    pattern="M-*-",
    hidden_size=128,
    vocab_size=512,
    mamba2={"head_dim": 32, "d_state": 16},
    attention={"heads": 4, "kv_heads": 2},
)


def results(config, quantize, group=None):
    """Generated tokens, and every float that a padded call and a draft give."""
    model, tokens = build(config, quantize=quantize, group=group), random_tokens(2, 7)
    mask = np.arange(7) >= np.array([[0], [2]])
    out = model(tokens, mask=mask, taps=True)
    floats = out.aux | {"logits": out.logits}
    if config.mtp:
        floats["draft"] = model.draft(out.aux["mtp_input"], tokens, mask=mask).logits
    return model.generate(tokens, mask=mask, max_new_tokens=4), floats


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_two_and_four_ranks_give_what_one_does(kind, quantize):
    run = functools.partial(results, model_of_kind(kind), quantize)
    want_tokens, want = run()
    for tokens, floats in on_ranks(2, run) + on_ranks(4, run):
        assert tokens.equal(want_tokens)
        assert floats.keys() == want.keys()
        for name in want:
            assert_close(floats[name], want[name], 2e-5, name)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_each_of_two_ranks_holds_little_over_half_of_a_dense_hybrid(quantize):
    def sizes(group=None):
        model = build(DENSE, quantize=quantize, group=group)
        states = [x for layer in model.init_cache(1, 64).states for x in layer.values()]
        return held_bytes(model), sum(x.nbytes for state in states for x in state.values())

    assert (np.array(on_ranks(2, sizes)) < 0.55 * np.array(sizes())).all()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_rank_asks_for_its_own_part_and_nothing_else(quantize):
    stored = random_stored(DENSE)

    def load(group):
        parts = {}

        def part(name, slices):
            parts[name] = stored.read(name)[slices]
            return parts[name]

        reader = PartReader(lambda name: pytest.fail(f"read all of {name}"), part)
        model = Model.from_stored(
            StoredModel(DENSE, reader), device="cpu", quantize=quantize, group=group
        )
        assert all(model.weights()[name].shape == x.shape for name, x in parts.items())
        return model

    ranks, whole = on_ranks(2, load), build(DENSE, quantize=quantize)
    for name, axis in (("embedding", 0), ("layers.1.mlp.up", 1), ("layers.0.mamba2.out_proj", 0)):
        joined = torch.cat([rank.float_weight(name) for rank in ranks], axis)
        assert joined.equal(whole.float_weight(name)), name


def test_a_rank_multiplies_only_its_own_experts_rows(monkeypatch):
    config = CONFIGS["hybrid"].replace(pattern="E")
    multiply, rows = experts.cpu_grouped_matmul, []
    monkeypatch.setattr(
        experts, "cpu_grouped_matmul", lambda x, *rest: rows.append(len(x)) or multiply(x, *rest)
    )
    on_ranks(3, lambda group: build(config, group=group)(random_tokens(2, 7)))
    projections, top_k = 2, 2
    assert sum(rows) == projections * 2 * 7 * top_k


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.usefixtures("ascend")
def test_rows_that_a_fused_kernel_leaves_unwritten_reach_no_token(quantize):
    def run(group=None):
        config = model_of_kind("moe").replace(layers=model_of_kind("moe").layers[:1])
        model = build(config, dtype="float16", quantize=quantize, group=group)
        logits = [model(random_tokens(*shape)).logits for shape in ((1, 1), (1, 6))]
        assert all(path.fused for path in model.ops.paths() if "matmul" in path.operator)
        return torch.cat(logits, 1)

    for logits in on_ranks(4, run):
        assert_close(logits, run(), 5e-3)


def test_what_stays_whole_is_named_and_what_cannot_work_is_refused(tmp_path):
    with pytest.warns(Notice, match=r"4 ranks do not divide attention \(6 heads.*vocabulary of 37"):
        model, *_ = on_ranks(4, lambda group: build("hybrid", group=group))
    with pytest.raises(InputError, match="load without a group to save"):
        torch_bridge.save(model, tmp_path / "part")
    with pytest.raises(InputError, match="gradients do not cross ranks"):
        model.requires_grad_()(random_tokens(1, 3))
    with pytest.raises(InputError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(InputError, match="use this model's init_cache"):
        model([[1]], cache=build("hybrid").init_cache(1, 4))


def test_a_copy_keeps_its_group_and_can_use_the_originals_cache():
    def run(group=None):
        model = build("hybrid", group=group)
        return copy.deepcopy(model)([[1, 2]], cache=copy.deepcopy(model.init_cache(1, 2))).logits

    for logits in on_ranks(2, run):
        assert_close(logits, run(), 2e-5)


@pytest.mark.parametrize("row", [0, -1])
def test_int8_does_not_hide_a_nan_that_one_rank_holds(row):
    stored = random_stored(CONFIGS["hybrid"].replace(pattern="-"))

    def read(name):
        weight = stored.read(name).copy()
        if name.endswith("down"):
            weight[row, 0] = np.nan
        return weight

    def run(group):
        options = {"device": "cpu", "quantize": "int8", "group": group}
        with pytest.raises(InputError, match="finite"):
            Model.from_stored(StoredModel(stored.config, read), **options).generate([[1]])

    on_ranks(2, run)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_ranks_load_a_hugging_face_folder_and_merge_its_adapter(quantize, tmp_path):
    moe = {"experts": 4, "expert": {"width": 12}}
    config = ModelConfig(pattern="*E", hidden_size=16, vocab_size=40, moe=moe)
    formats.write_model(random_stored(config), tmp_path / "base", format="hf")
    base = formats.open_model(tmp_path / "base")
    lora = LoraConfig(rank=2, targets=["q_proj", "out_proj", "experts_down"])
    specs = Tuning(lora=lora).apply(weight_specs(base.config))
    adapter = Adapter.of(specs, lambda name: random_weight(name, specs[name]))
    tuned = dataclasses.replace(base, read=adapter.merged(base.read, specs), adapter=adapter)
    formats.write_model(tuned, tmp_path / "adapter", format="peft")
    options, tokens = {"device": "cpu", "quantize": quantize}, [[1, 22, 39]]

    def run(group):
        model = torch_bridge.load(
            tmp_path / "base", adapter=tmp_path / "adapter", group=group, **options
        )
        return model(tokens).logits

    for logits in on_ranks(2, run):
        assert_close(logits, Model.from_stored(tuned, **options)(tokens).logits)


def torchrun(count, *words):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*command, *words], env=environment, capture_output=True, text=True, timeout=240
    )


@pytest.mark.slow
@pytest.mark.parametrize(("count", "flags"), [(2, []), (4, ["--quantize", "int8"])])
def test_torchrun_generates_the_tokens_of_one_process(folder, capsys, count, flags):
    words = ["generate", folder, "--prompt", "One", "--prompt", "A longer one", "--json"]
    words += ["--temperature", "0.7", "--device", "cpu", *flags]
    assert main(words) == 0
    job = torchrun(count, "-m", "torch_bridge", *words)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count(f"experts over {count} ranks") == 1
    two, one = (map(json.loads, out.splitlines()) for out in (job.stdout, capsys.readouterr().out))
    assert list(two) == list(one)


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--no-such-flag"], ["--prompt", "a"]], ids=["flag", "model"])
def test_torchrun_prints_an_error_of_all_ranks_once(words, tmp_path):
    job = torchrun(4, "-m", "torch_bridge", "generate", str(tmp_path / "missing"), *words)
    assert job.returncode
    assert job.stderr.count("torch-bridge: error:") == 1


@pytest.mark.slow
def test_torchrun_prints_what_only_the_second_rank_meets(folder, tmp_path):
    script = """
import os, torch, torch_bridge
from jaxmodel.support.errors import notice
from torch_bridge.cli.main import main
if os.environ["RANK"] == "1":
    torch_bridge.Model.project = lambda *_: notice("mine alone") or torch.empty(2**58)
raise SystemExit(main())
"""
    (tmp_path / "script.py").write_text(script)
    job = torchrun(2, tmp_path / "script.py", "generate", folder, "--prompt=a", "--device=cpu")
    for line in ("note: mine alone", "error: cpu has no memory"):
        assert job.stderr.count(f"torch-bridge: {line}") == 1, job.stderr


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """`attempt(rank, message)` runs a command that fails, as torchrun would start it."""

    def run(rank, message, folder="attempt_0"):
        own = tmp_path / folder / str(rank)
        own.mkdir(parents=True)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(own / "error.json"))
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert run_command("x", lambda: notice("shared") or require(False, message)) == 2

    return run


@pytest.mark.filterwarnings("always:shared")
def test_ranks_print_each_line_once_in_each_attempt(attempt, capfd):
    for rank, message in ((1, "all"), (0, "all"), (2, "own"), (3, "all")):
        attempt(rank, message)
    assert capfd.readouterr().err == "x: note: shared\nx: error: all\nx: error: own\n"
    attempt(0, "all", "attempt_1")
    assert capfd.readouterr().err == "x: note: shared\nx: error: all\n"


@pytest.mark.filterwarnings("ignore:shared")
def test_a_rank_with_its_own_log_prints_there_too(attempt, tmp_path):
    for rank in range(2):
        with (tmp_path / f"{rank}.log").open("w") as log, contextlib.redirect_stderr(log):
            attempt(rank, "all")
        assert (tmp_path / f"{rank}.log").read_text() == "x: error: all\n"


def test_ranks_on_one_host_share_its_memory(monkeypatch):
    def run(group):
        return build("hybrid", group=group)

    model, _ = on_ranks(2, run)
    row = sum(x.nbytes for x in model.init_cache(1, 9).tensors_of(0, 9))
    monkeypatch.setattr("torch_bridge.ranks.host_memory", lambda: 1.5 * held_bytes(model))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")  # Each rank has a host of its own.
    on_ranks(2, run)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match=r"weights on this host's 2 ranks .* more hosts"):
        on_ranks(2, run)

    weights = sum(x.nbytes for x in model.weights().values())
    monkeypatch.setattr("torch_bridge.ranks.host_memory", lambda: 3 * row + 2 * weights)
    model.init_cache(1, 9)
    with pytest.raises(
        InputError, match="2 x 9 tokens, which with the weights on this host's 2 ranks"
    ):
        model.init_cache(2, 9)


def test_a_rank_that_loads_slowly_does_not_end_the_others(monkeypatch):
    """Each new kind or size of collective connects anew, within 120 s on the ranks' own clocks."""
    groups = [types.SimpleNamespace(rank=rank, links=set(), clock=0) for rank in range(2)]
    together = threading.Barrier(2, timeout=60)

    def collective(kind):
        def call(tensor, *, group, **_):
            together.wait()
            clocks, link = [each.clock for each in groups], (kind, tensor.numel())
            together.wait()
            if link not in group.links and max(clocks) - min(clocks) > 120:
                raise RuntimeError("HCCL timed out while connecting")
            group.links.add(link)
            group.clock = max(clocks)

        return call

    monkeypatch.setattr(dist, "get_rank", lambda group: group.rank)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    for kind in ("all_reduce", "broadcast"):
        monkeypatch.setattr(dist, kind, collective(kind))
    stored = random_stored(CONFIGS["hybrid"].replace(pattern="E"))

    def run(group):
        def read(name):
            group.clock += 60 * group.rank
            return stored.read(name)

        model = Model.from_stored(StoredModel(stored.config, read), device="cpu", group=group)
        return model.generate([[1, 2]], max_new_tokens=2).shape

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, groups)) == [(1, 4)] * 2


@pytest.mark.parametrize(
    ("given", "used"), [({}, "3600"), ({"HCCL_CONNECT_TIMEOUT": "200"}, "200")]
)
def test_hccl_waits_long_for_a_rank_that_starts_late(monkeypatch, given, used):
    seen = []
    monkeypatch.setattr(os, "environ", {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2"} | given)
    monkeypatch.setattr(dist, "init_process_group", lambda _: seen.append(dict(os.environ)))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    with torchrun_group(types.SimpleNamespace(type="npu")):
        assert seen[0].get("HCCL_CONNECT_TIMEOUT") == used
