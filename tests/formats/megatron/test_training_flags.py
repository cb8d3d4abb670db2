"""The flags of tuning, LoRA, Muon, the schedule and the batch size."""

import json

import numpy as np
import pytest

from jaxmodel.checkpoint.record import Order
from jaxmodel.config.data import InstructionConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.megatron import run_config
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.run import read_run
from jaxmodel.support.errors import InputError, Notice
from tests.data.helpers import bpe_assets
from tests.formats.megatron.models import FLAGS

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")

SFT = "--stage sft --is-instruction-dataset --micro-batch-size 2 --global-batch-size 8"
PACKED = "--reset-attention-mask"
RAW = "--handler-name AlpacaStyleInstructionHandler"
LORA = "--lora-target-modules"


def config(flags, model="gpt2"):
    return run_config(f"{FLAGS[model]} {flags}".split())


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--prompt-type qwen3", {}),
        ("--prompt-type glm4", {"cut": "turns_and_eos"}),
        ("--prompt-type glm4 --cut-max-seqlen", {"cut": "end"}),
        (f"{PACKED} --neat-pack", {"cut": "end"}),
        (PACKED, {"cut": "end", "ends": "eod"}),
        ("--no-shuffle --padded-samples", {"shuffle": False, "epoch_multiple": 8}),
        ("--calculate-per-token-loss", {"mean_over": None}),
    ],
)
def test_the_tuning_flags_say_how_instructions_are_read(flags, keys):
    data = config(f"{SFT} {flags}").data
    assert data.instructions == InstructionConfig(**{"mean_over": 2} | keys)
    assert (data.reset_attention, data.pack) == (PACKED in flags, False)


def test_raw_chats_are_packed_on_request_and_their_template_is_named():
    with pytest.warns(Notice, match="tokenizer's chat template"):
        assert config(f"{SFT} {RAW} --pack").data.pack
    assert not config(f"{SFT} {RAW} {PACKED} --neat-pack").data.pack


def test_flags_that_mindspeeds_tuning_never_reads_are_reported():
    unread = "--eod-mask-loss --reset-position-ids --pack --lora-r"
    with pytest.warns(Notice, match=f"no effect here: {unread}$"):
        data = config(f"{SFT} {unread} 4").data
    assert (data.mask_eod_loss, data.reset_positions) == (False, False)


def test_a_prompt_type_may_choose_the_token_that_ends_a_sample(tmp_path):
    for name, data in bpe_assets().files:
        (tmp_path / name).write_bytes(data)
    own = {"name": "own", "replace_eos": True, "stop_words": ["<|im_start|>"]}
    (tmp_path / "templates.json").write_text(json.dumps([{"name": "other"}, own]))

    def eod_id(prompt_type):
        words = f"""{FLAGS["gpt2"]} {SFT} {PACKED} --seq-length 8 --lr 1 --train-iters 1
            --data-path set --tokenizer-name-or-path {tmp_path} --prompt-type {prompt_type}"""
        return read_run(Flags(words.split()), launch=True).data.eod_id

    listed = f"--prompt-type-path {tmp_path}/templates.json"
    assert (eod_id("llama2"), eod_id(f"own {listed}"), eod_id(f"other {listed}")) == (2, 1, 2)
    with pytest.raises(InputError, match=r"<\|eot_id\|>; give --eod-id"):
        eod_id("llama3")
    with pytest.raises(InputError, match="lists no template named qwen"):
        eod_id(f"qwen {listed}")


def tuned(flags, model):
    """The matrices that get an adapter, and the other weights that train."""
    run = config(flags, model)
    plain = weight_specs(run.model)
    run.tuning.check(plain)
    specs = run.tuning.apply(plain)
    adapted = {name for name in plain if f"{name}_lora_a" in specs}
    return adapted, {name for name in plain if specs[name].trains}


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("gpt2", "linear_qkv linear_fc2", "q_proj k_proj v_proj down"),
        ("hybrid", "in_proj", "z_proj x_proj B_proj C_proj dt_proj"),
        ("moe", "linear_fc1", "experts_gate experts_up shared_gate shared_up"),
        ("moe", "shared_experts.linear_fc2", "shared_down"),
        ("moe", "linear_proj --moe-grouped-gemm", "out_proj experts_gate experts_up experts_down"),
        ("latent", "linear_qkv eh_proj", "q_down kv_down k_rope embedding_proj hidden_proj"),
    ],
)
def test_a_module_gets_an_adapter_on_each_of_its_sections(model, flags, expected):
    adapted, whole = tuned(f"{LORA} {flags}", model)
    assert {name.rpartition(".")[2] for name in adapted} == set(expected.split())
    assert not whole


def test_modules_are_told_apart_by_their_whole_path():
    flags = f"{LORA} layers.1.mlp.linear_fc2 --lora-modules-to-save input_layernorm output_layer"
    adapted, whole = tuned(f"{flags} --untie-embeddings-and-output-weights --num-layers 2", "gpt2")
    assert adapted == {"layers.3.mlp.down"}
    assert whole == {"head", *(f"layers.{i}.norm_{x}" for i in (0, 2) for x in ("scale", "bias"))}


def test_loras_sizes_and_a_module_that_the_model_lacks():
    with pytest.warns(Notice, match="no effect on in_proj; .* can take linear_qkv"):
        lora = config(f"{LORA} linear_proj in_proj --lora-r 8").lora
    assert (lora.rank, lora.scale, lora.targets) == (8, 4, ("attention.out_proj",))


def test_muon_has_upstreams_defaults_and_scales():
    def muon(flags=""):
        c = config(f"--optimizer muon {flags}").optimizer
        return c.name, c.muon_momentum, c.muon_nesterov, c.muon_polynomials, c.muon_rms

    assert muon() == ("muon", 0.95, False, "quintic", 1)
    changed = "--muon-momentum 0.9 --muon-use-nesterov --muon-coefficient-type simple"
    assert muon(f"{changed} --muon-extra-scale-factor 0.2") == ("muon", 0.9, True, "simple", 0.2)
    assert muon("--muon-scale-mode shape_scaling")[-1] is None
    with pytest.warns(Notice, match="no effect here: --muon-momentum"):
        assert config("--muon-momentum 0.5").optimizer.name == "adamw"


def test_wsd_takes_its_length_in_the_runs_unit():
    flags = "--lr-decay-style WSD --global-batch-size 4"
    in_steps = config(f"{flags} --train-iters 10 --lr-wsd-decay-iters 3").optimizer
    assert in_steps == config(f"{flags} --train-samples 40 --lr-wsd-decay-samples 12").optimizer
    assert (in_steps.final_decay, in_steps.final_decay_steps) == ("exponential", 3)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--rampup-batch-size 2 2 15 --global-batch-size 8", [2, 2, 2, 4, 6, 8, 8]),
        ("--rampup-batch-size 4 2 2 --global-batch-size 10", [4, 10, 10]),
        ("--rampup-batch-size 4 2 0 --global-batch-size 10", [10, 10]),
        ("--step-batch-size-schedule 0:2 0.1K:8,64:4 --seq-length 16", [2, 2, 4, 8, 8]),
    ],
)
def test_the_batch_grows_with_the_samples_consumed(flags, sizes):
    order = Order.fresh(config(flags))
    assert np.diff([order.consumed(step) for step in range(len(sizes) + 1)]).tolist() == sizes


def test_skipped_iterations_are_those_of_the_log():
    with pytest.warns(Notice, match="0.12.1 counts them from 0"):
        assert config("--iterations-to-skip 3 7").train.skip_steps == (3, 7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stage dpo", "--stage dpo is refused"),
        ("--is-pairwise-dataset --dpo-beta 0.1", "--dpo-beta are refused: DPO"),
        ("--qlora", "--qlora is refused: QLoRA"),
        ("--lora-load x", "--lora-load is refused: .* merge them"),
        ("--stage sft", "--stage can go only with --is-instruction-dataset"),
        (f"--no-shuffle {RAW}", "--no-shuffle and --handler-name Alpaca"),
        (f"{SFT} --neat-pack", "--neat-pack needs --reset-attention-mask"),
        (f"{SFT} --handler-name GeneralPretrainHandler", "cannot go with --is-instruction"),
        (f"{SFT} {RAW} --enable-thinking False", "--enable-thinking false is refused"),
        (f"{SFT} --prompt-type qwen33", "did you mean 'qwen3'"),
        (f"{SFT} --dataloader-type cyclic", "--dataloader-type cyclic is refused"),
        ("--handler-name GeneralPretrainHandler --pad-to-multiple-of 8", "--pad-to-multiple-of"),
        (f"{LORA} q_proj router", "names no module of this model; it can take linear_qkv"),
        (f"{LORA} linear_v", "--mla-mm-split"),
        ("--lr-decay-style WSD --train-iters 9 --lr-wsd-decay-samples 3", "--lr-wsd-decay-iters"),
        ("--optimizer muon --muon-num-ns-steps 500", "--muon-num-ns-steps"),
        ("--optimizer muon --muon-tp-mode blockwise --tensor-model-parallel-size 2", "duplicated"),
        (
            "--optimizer muon --muon-scale-mode shape_scaling --muon-extra-scale-factor 2",
            "spectral",
        ),
        ("--rampup-batch-size 2 2", "--rampup-batch-size needs the first"),
        ("--rampup-batch-size 2 4 9 --global-batch-size 8", "cannot get from 2 to"),
        (f"{SFT} --rampup-batch-size 2 3 9", r"a batch of --rampup-batch-size \(5\)"),
        ("--step-batch-size-schedule 0:2 1K", "needs pairs"),
        ("--step-batch-size-schedule 1K:2", "must begin at 0"),
        ("--step-batch-size-schedule 0:4 1K:2", "must end with its largest"),
        ("--step-batch-size-schedule 0:4 --global-batch-size 8", "remove --global-batch-size"),
        ("--step-batch-size-schedule 0:4 --rampup-batch-size 1 1 1", "not both"),
        ("--iterations-to-skip 3 0", "counted from 1, not '0'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags, message):
    with pytest.raises(InputError, match=message):
        config(flags)
