import json
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmodel.config import MeshConfig, MoEConfig, count_parameters
from jaxmodel.data.rows import Row, to_example
from jaxmodel.formats.megatron import model_config, reference, run_config
from jaxmodel.formats.megatron.flag_table import SECTIONS
from jaxmodel.formats.megatron.flags import FLAGS, refusal
from jaxmodel.formats.megatron.unsupported_flags import NO_EFFECT
from jaxmodel.support.errors import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")

GPT = """--num-layers 4 --hidden-size 96 --num-attention-heads 4 --vocab-size 300
    --max-position-embeddings 64 """
MOE = GPT + "--num-experts 8 --disable-bias-linear --swiglu "
TP, PP, EP = (f"--{axis}-model-parallel-size" for axis in ("tensor", "pipeline", "expert"))
SPLIT = f"{MOE} {TP} 2 {EP} 2 --sequence-parallel "
EXTEND = SPLIT + "--moe-tp-extend-ep "
COMPANIONS = "--moe-grouped-gemm --moe-permutation-async-comm "
MINDSPEED = GPT + "--spec mindspeed_llm.tasks.models.spec.mamba_spec layer_spec "
MINDSPEED += "--mamba-head-dim 8 --mamba-num-groups 2 "
BALANCE = "--moe-router-load-balancing-type"


def run(text, **options):
    return run_config(text.split(), **options)


def test_fixed_intervals_cut_attention_while_positions_follow_the_documents():
    flags = "--reset-attention-mask --reset-position-ids --eod-id 0 --fix-sub-seq-length 4"
    zeros = np.zeros(9)
    example = to_example(Row(zeros, zeros, zeros, np.arange(9) == 5), run(GPT + flags).data)
    assert example["segment_ids"].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2]
    assert example["positions"].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]


def notices(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        run(text)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("mixed", ["--first-k-dense-replace 1 ", "--n-shared-experts 1 "])
def test_experts_as_wide_as_the_dense_mlp_beside_them_get_a_notice(mixed):
    flags = MOE + "--ffn-hidden-size 200 "
    assert run(flags + mixed).model.moe.expert.width == 200
    (said,) = notices(flags + mixed)
    assert "no --moe-ffn-hidden-size" in said
    assert "(200)" in said
    assert notices(flags) == notices(MOE + mixed + "--moe-ffn-hidden-size 20") == []


def test_the_flag_page_is_current():
    page = Path(__file__).parents[3] / "docs" / "megatron-flags.md"
    assert page.read_text() == reference.markdown() + "\n", "regenerate it; its head says how"


def test_each_flag_has_one_status():
    names = [flag.name for group in (*SECTIONS.values(), NO_EFFECT) for flag in group]
    assert len(names) == len(set(names))
    assert not [name for name in names if refusal(name)]


def test_upstreams_defaults_give_gpt2():
    flags = """--num-layers 12 --hidden-size 768 --num-attention-heads 12
        --max-position-embeddings 1024 --padded-vocab-size 50257"""
    assert count_parameters(model_config(flags.split())) == 124_439_808


def test_a_line_end_of_windows_never_joins_a_path():
    with pytest.raises(InputError, match="LF line ends"):
        model_config([*GPT.split(), "--save", "runs/a\r"])


def test_rotary_flags_that_say_the_same_thing_go_together():
    rope = GPT + "--position-embedding-type rope "
    assert notices(rope + "--use-rotary-position-embeddings") == []
    assert run(rope + "--no-position-embedding") == run(rope)


def test_syntax():
    config = run(MOE + "--lr=1e-1 --min-lr .001 --seed 1 --seed 2 --moe-layer-freq -1")
    assert (config.optimizer.lr, config.optimizer.min_lr, config.train.seed) == (0.1, 0.001, 2)
    paths = run(GPT + "--data-path 0.3 a 0.7 b --split 9,1").data
    assert (paths.paths, paths.split) == (("0.3", "a", "0.7", "b"), (9, 1, 0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (GPT + "--num-layer 2", "did you mean '--num-layers'"),
        (GPT + "--swig", "unknown flag '--swig'"),
        (GPT + "--a --geglu --b --gelu-tanh", "--geglu --gelu-tanh are refused.*'--a'.*'--b'"),
        ("--nproc_per_node 8 --node-rank 0 pretrain_gpt.py " + GPT, "--node-rank .* torchrun's"),
        (GPT + "--data-path a \N{EM DASH}swiglu", "write plain hyphens"),
        (GPT + "--no-position-embedding", "goes only with rope"),
        ("pretrain_gpt.py " + GPT, "pretrain_gpt.py"),
        (GPT + "--dataloader-type cyclic", "; use single$"),
        (GPT + "--lr", "--lr needs"),
        (GPT + "--lr nan", "--lr needs"),
        (GPT + "--swiglu true", "--swiglu is a switch"),
        (GPT + "--enable-dsa-indexer", "--enable-dsa-indexer is refused: sparse"),
        (GPT + "--spec a.gemma2_spec layer_spec --post-norm", "gemma2_spec' is refused: Gemma"),
        (GPT + "--position-embedding-type alibi", "alibi is refused"),
        (GPT + "--spec os.path join", "--spec 'os.path' is refused"),
        ("--num-layers 2", "--hidden-size"),
        (GPT.replace("--vocab-size 300", ""), "--vocab-size"),
        (GPT + "--num-attention-heads 5", "--num-attention-heads"),
        (GPT + "--group-query-attention --num-query-groups 3", "--num-query-groups"),
        (GPT + "--swiglu --squared-relu", "--squared-relu"),
        (GPT + "--bf16 --fp16", "--fp16"),
        (GPT + "--seq-length 65", "--seq-length"),
        (GPT + "--noop-layers 4", "--noop-layers"),
        (GPT + "--hybrid-mlp-ratio 0.5", "--spec"),
        (GPT + "--micro-batch-size 2 --global-batch-size 3", "--global-batch-size"),
        (GPT + "--train-samples 10 --lr-warmup-iters 2", "mix iterations and samples"),
        (GPT + "--lr-warmup-fraction 0.1 --lr-warmup-iters 2", "--lr-warmup-fraction"),
        (GPT + "--train-iters 5 --lr-warmup-iters 5", "warm-up"),
        (GPT + "--lr 0.1 --min-lr 1", "--min-lr"),
        (GPT + "--data-path a --train-data-path b", "--train-data-path"),
        (GPT + f"{TP} 8", "--num-attention-heads"),
        (GPT + f"{PP} 3", "--num-layers"),
        (GPT + f"{EP} 2", "--num-experts"),
        (MINDSPEED + f"{TP} 4", "--mamba-num-groups"),
        (MINDSPEED + "--mamba-head-dim 7", "--mamba-head-dim"),
        (MINDSPEED + "--hybrid-override-pattern M+MM", "--hybrid-override-pattern"),
        (MINDSPEED + f"--hybrid-override-pattern M|M|MM {PP} 2", "3 segments"),
        (GPT + "--num-experts 4", "--disable-bias-linear"),
        (MOE + f"{EP} 3", EP),
        (MOE + "--moe-router-topk 9", "--moe-router-topk"),
        (MOE + "--moe-router-topk 1", "--moe-router-pre-softmax"),
        (MOE + "--moe-router-group-topk 1", "--moe-router-num-groups"),
        (MOE + "--moe-router-group-topk 1 --moe-router-num-groups 3", "--moe-router-num-groups"),
        (MOE + "--moe-router-enable-expert-bias", "sigmoid"),
        (MOE + f"{BALANCE} sinkhorn --moe-aux-loss-coeff 0.1", "--moe-aux-loss-coeff"),
        (MOE + "--n-shared-experts 1 --moe-shared-expert-intermediate-size 7", "--n-shared"),
        (MOE + "--moe-layer-freq [1,0]", "--moe-layer-freq"),
        (MOE + "--moe-layer-freq [len('x')]*4", "--moe-layer-freq"),
        (EXTEND + COMPANIONS + "--num-experts 6", "--moe-tp-extend-ep needs --num-experts"),
        (EXTEND + "--moe-grouped-gemm", "--moe-permutation-async-comm"),
        (EXTEND + "--moe-permutation-async-comm", "--moe-grouped-gemm"),
        (EXTEND + COMPANIONS + "--moe-expert-capacity-factor 1", "--moe-expert-capacity-factor"),
        (EXTEND + COMPANIONS + "--moe-shared-expert-overlap", "--moe-shared-expert-overlap"),
    ],
)
def test_errors_name_the_flag(flags, message):
    with pytest.raises(InputError, match=message):
        run(flags)


def test_flags_without_effect_are_reported_once():
    unused = "--use-flash-attn --num-query-groups 2 --mamba-state-dim 4 --use-flash-attn"
    assert notices(GPT + unused) == [
        "these flags have no effect here: --use-flash-attn --num-query-groups --mamba-state-dim"
    ]
    assert run(GPT + unused) == run(GPT)
    assert notices(GPT) == []
    assert "real routing" in notices(MOE + "--fix-router")[0]
    assert "bfloat16" in notices(GPT + "--fp16")[0]


@pytest.mark.parametrize(
    ("base", "flags"),
    [
        (GPT + f"{PP} 2 ", "--num-layer-list 1,2"),
        (GPT + f"{PP} 2 ", "--num-layers-per-virtual-pipeline-stage 3"),
        (GPT, "--ai-framework mindspore --profile --profile-ranks 0 1 --post-norm"),
        (GPT, "--fix-sub-seq-length 16"),
        (GPT + "--reset-attention-mask ", "--fix-sub-seq-length 65"),
        (MOE + f"{TP} 2 ", "--moe-pad-expert-input-to-capacity --moe-alltoall-overlap-comm"),
        (MOE + "--n-shared-experts 1 ", "--moe-shared-expert-overlap"),
        (EXTEND + COMPANIONS, "--moe-alltoall-overlap-comm --moe-token-dispatcher-type flex"),
    ],
)
def test_a_flag_without_effect_refuses_nothing(base, flags):
    assert run(base + flags) == run(base)
    names = [word for word in flags.split() if word.startswith("--")]
    assert notices(base + flags)[-1].endswith(" ".join(names))


def test_eight_bits_train_in_bfloat16():
    flags = GPT + "--fp8-format e4m3 --fp8-recipe mxfp8"
    assert run(flags) == run(GPT + "--bf16")
    assert "--fp8-format trains in bfloat16" in notices(flags)[0]


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (GPT + "--noop-layers 0,3", "*-*-"),
        (MOE + "--moe-layer-freq 2", "*E*-*E*-"),
        (MOE + "--moe-layer-freq 1 --first-k-dense-replace 1 --noop-layers 3", "*-*E*E"),
        (MOE + "--moe-layer-freq -1 --first-k-dense-replace -1", "*E*E*E*E"),
        (MOE + "--moe-layer-freq ([0]*3+[1])", "*-*-*-*E"),
        (MINDSPEED + "--hybrid-attention-ratio 0.5", "M**M"),
        (MINDSPEED + "--hybrid-override-pattern --M*", "--M*"),
        (GPT.replace("--num-layers 4", "--hybrid-layer-pattern *-|-"), "*--"),
    ],
)
def test_layers(flags, pattern):
    assert run(flags).model.pattern == pattern


def test_the_spec_chooses_the_trainers_mixer():
    def mixer(flags):
        found = run(flags).model.stack[0].branches[0]
        return found.d_inner, found.chunk_size, found.dt_limit, found.norm_eps

    assert mixer(MINDSPEED + "--norm-epsilon 1e-6") == (96, 256, (0.001, 0.1), 1e-5)
    megatron = MINDSPEED + "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
    assert mixer(megatron) == (192, 128, (0, math.inf), 1e-5)


def test_derived_sizes():
    assert run(GPT).model.vocab_size == 384
    assert run(GPT + f"{TP} 2").model.vocab_size == 512
    assert run(GPT + "--swiglu --hidden-size 128").model.mlp.width == 320
    assert run(MOE + "--moe-intermediate-size 10 --n-shared-experts 3").model.moe.shared.width == 30


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--moe-router-pre-softmax", ("pre_softmax", False, 2.5)),
        ("--moe-router-pre-softmax --norm-topk-prob", ("pre_softmax", True, 1)),
        (f"{BALANCE} softmax_topk --norm-topk-prob", ("pre_softmax", True, 2.5)),
        (f"{BALANCE} none --moe-router-pre-softmax --norm-topk-prob", ("pre_softmax", False, 2.5)),
        ("--moe-router-score-function sigmoid", ("sigmoid", True, 2.5)),
        (f"{BALANCE} sinkhorn", ("pre_softmax", False, 1)),
        (f"{BALANCE} sinkhorn --moe-router-topk 1", ("sigmoid", False, 1)),
    ],
)
def test_gates(flags, expected):
    model = run(f"{MOE} --moe-router-topk-scaling-factor 2.5 {flags}").model
    router = model.branch(MoEConfig).router
    assert (router.score, router.normalize, router.scale) == expected


@pytest.mark.parametrize(
    ("flags", "devices", "mesh", "accumulation"),
    [
        (SPLIT, None, "ep=2,tp=2", 16),
        (SPLIT, 16, "dp=4,ep=2,tp=2", 4),
        (SPLIT + f"{PP} 2", 16, "dp=2,fsdp=2,ep=2,tp=2", 4),
        (SPLIT + "--use-distributed-optimizer", 16, "fsdp=4,ep=2,tp=2", 4),
        (SPLIT + f"{EP} 8 --expert-tensor-parallel-size 1", None, "ep=4,tp=2", 8),
        (SPLIT + f"{EP} 4 --context-parallel-size 2", 8, "cp=2,ep=2,tp=2", 16),
    ],
)
def test_layouts(flags, devices, mesh, accumulation):
    config = run(flags + " --micro-batch-size 2 --global-batch-size 64", devices=devices)
    assert (config.mesh, config.train.accumulation) == (MeshConfig.parse(mesh), accumulation)
    assert config.model.moe.router.micro_batch == 2


def test_placement_and_device_count():
    assert run(SPLIT).model.moe.placement == "cut"
    assert run(EXTEND + COMPANIONS).model.moe.placement == "tp_extend_ep"
    with pytest.raises(InputError, match="multiple of 4 devices, not 6"):
        run(SPLIT, devices=6)


def test_schedules():
    config = run(GPT + "--global-batch-size 8 --train-samples 100 --lr-warmup-samples 20")
    optimizer = config.optimizer
    assert (config.train.steps, optimizer.warmup_steps, optimizer.decay_steps) == (12, 2.5, 12.5)
    assert (optimizer.decay, optimizer.beta2, optimizer.weight_decay) == ("linear", 0.999, 0.01)
    fraction = run(GPT + "--train-iters 100 --lr-decay-iters 50 --lr-warmup-fraction 0.1")
    assert fraction.optimizer.warmup_steps == 5


def test_rotary_positions_restart_only_with_the_mask():
    rope = GPT + "--position-embedding-type rope --reset-position-ids "
    assert not run(rope).data.reset_positions
    assert run(rope + "--reset-attention-mask").data.reset_positions
    assert run(GPT + "--reset-position-ids").data.reset_positions


def test_tokenizer_files_give_the_vocabulary(tmp_path):
    def size(*flags):
        words = [*GPT.replace("--vocab-size 300", "").split(), "--make-vocab-size-divisible-by=1"]
        return model_config([*words, "--tokenizer-type", *map(str, flags)]).vocab_size

    path = tmp_path / "tokens"
    path.write_text(json.dumps({"a": 0, "b": 1, "<|endoftext|>": 2}))
    assert size("GPT2BPETokenizer", "--vocab-file", path) == 3
    with pytest.raises(InputError, match="not a SentencePiece model"):
        size("Llama2Tokenizer", "--tokenizer-model", path)
    piece = b"\x0a\x08" + b"\x0a\x01a" + b"\x15\0\0\0\0"
    path.write_bytes(200 * piece + b"\x12\x03\xd0\x02\x07")
    assert size("Llama2Tokenizer", "--tokenizer-model", path) == 200
    assert size("PretrainedFromHF", "--tokenizer-name-or-path", "bytes") == 257


_WORDS = ("0", "1", "2", "3", "8", "-1", "0.5", "1e-300", "1e30", "inf", "1,2", "[1]*4", "M*E-", "")


_LAYERS = (
    MOE + "--multi-latent-attention --rotary-scaling-factor 4 --mtp-num-layers 1",
    MOE + "--full-attention-interval 2 --window-size 3,0 --window-attn-skip-freq 4",
    MINDSPEED + "--hybrid-override-pattern M*-*/*- --window-size 3,0",
)


@st.composite
def _flag(draw):
    flag = draw(st.sampled_from([flag for flag in FLAGS.values() if "token" not in flag.name]))
    if flag.value_type is None:
        return [flag.name]
    options = flag.value_type.wording.removeprefix("one of ").split(", ")
    return [flag.name, draw(st.sampled_from((*options, *_WORDS)) | st.text(max_size=4))]


@settings(max_examples=400)
@given(st.sampled_from([GPT, MOE, MINDSPEED, SPLIT, *_LAYERS]), st.lists(_flag(), max_size=4))
def test_any_flags_give_a_config_or_an_input_error(base, extra):
    words = [*base.split(), "--position-embedding-type=rope", *(w for flag in extra for w in flag)]
    try:
        run_config(words)
    except InputError as error:
        assert "\n" not in str(error)  # noqa: PT017
