"""The flags that are honoured. The parser and the flag page of the docs both read this table."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxmodel.formats.megatron.value_types import (
    AMOUNT,
    BATCH_STEPS,
    COUNT,
    COUNTS,
    FACTORS,
    INTEGER,
    LAYER_FREQUENCY,
    LENGTH,
    NUMBER,
    POSITIVE,
    RAMP,
    RATE,
    SHARE,
    SIZE,
    SPLIT,
    STEPS,
    TEXT,
    WINDOW,
    WORDS,
    ValueType,
    choice,
)


@dataclasses.dataclass(frozen=True)
class Flag:
    """One flag; with no `value_type` it is a switch.

    Attributes:
        refused: Values that upstream takes and jaxmodel does not, each with the reason.
        negates: The saved argument that this switch turns off.
        renamed: The name under which newer releases save it.
    """

    name: str
    meaning: str
    value_type: ValueType | None = None
    default: Any = None
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict)
    negates: str = ""
    renamed: str = ""

    @property
    def key(self) -> str:
        return self.name[2:].replace("-", "_")


# fmt: off
STACK = (
    Flag("--spec", "a Mamba spec gives one branch a layer, and any other, or none, gives "
         "attention and an MLP; it is never imported", WORDS),
    Flag("--num-layers", "layers, counting the no-op ones", SIZE),
    Flag("--noop-layers", "layers to leave out, counted from 0", COUNTS),
    Flag("--hidden-size", "width of the residual", SIZE),
    Flag("--ffn-hidden-size", "MLP width; 4 x hidden, or about 8/3 x hidden with SwiGLU", SIZE),
    Flag("--swiglu", "gated SiLU in place of GELU"),
    Flag("--squared-relu", "squared ReLU in place of GELU"),
    Flag("--no-bias-gelu-fusion", "exact GELU after a bias, where upstream's fused kernel has "
         "the tanh form", negates="bias_gelu_fusion"),
    Flag("--normalization", "every norm", choice("LayerNorm", "RMSNorm"), "LayerNorm"),
    Flag("--norm-epsilon", "every norm but Mamba's gated one", POSITIVE, 1e-5,
         renamed="layernorm_epsilon"),
    Flag("--apply-layernorm-1p", "norms multiply by 1 + weight",
         renamed="layernorm_zero_centered_gamma"),
    Flag("--add-rmsnorm-offset", "MindSpeed's name for it, with RMSNorm"),
    Flag("--fp32-residual-connection", "a float32 residual"),
    Flag("--disable-bias-linear", "no bias in attention or MLPs", negates="add_bias_linear"),
    Flag("--untie-embeddings-and-output-weights", "a head of its own"),
    Flag("--add-output-layer-bias", "a bias on the logits"),
    Flag("--embedding-multiplier-scale", "factor on the token embedding; 0 is off", AMOUNT, 1.0),
    Flag("--output-multiplier-scale", "factor on a GPT stack's logits; 0 is off", AMOUNT),
    Flag("--scale-emb", "MiniCPM's factor on the embedding; 0 is off", AMOUNT),
    Flag("--scale-depth", "each branch is multiplied by this / sqrt(layers); 0 is off", AMOUNT),
    Flag("--dim-model-base", "the logits are multiplied by this / hidden; 0 is off", AMOUNT),
    Flag("--padded-vocab-size", "rows of the embedding, as given", SIZE),
    Flag("--vocab-size", "stands in for the tokenizer's size", SIZE),
    Flag("--make-vocab-size-divisible-by", "pads to a multiple of this x TP", SIZE, 128),
    Flag("--hidden-dropout", "on the embedding and each branch", RATE, 0.1),
    Flag("--init-method-std", "deviation of the initial weights", POSITIVE, 0.02),
)

ATTENTION = (
    Flag("--num-attention-heads", "query heads", SIZE),
    Flag("--kv-channels", "width of a head; hidden / heads if unset", SIZE),
    Flag("--group-query-attention", "turns `--num-query-groups` on"),
    Flag("--num-query-groups", "key and value heads", SIZE, 1),
    Flag("--add-qkv-bias", "a bias on q, k and v despite `--disable-bias-linear`"),
    Flag("--add-dense-bias", "the same for attention's output"),
    Flag("--qk-layernorm", "a norm on each query and key head, or on each latent"),
    Flag("--softmax-scale", "factor on the scores; 1 / sqrt(head width) if unset", POSITIVE),
    Flag("--attention-output-gate", "a sigmoid gate on the heads' output"),
    Flag("--window-size", "a sliding window, one token longer with the query; -1,0 is off", WINDOW),
    Flag("--window-attn-skip-freq", "every n-th layer has no window, or a list with 1 for a window",
         LAYER_FREQUENCY),
    Flag("--sliding-window", "MindSpeed's window in every layer: the tokens before a query", SIZE),
    Flag("--attention-dropout", "on the attention weights", RATE, 0.1),
)

LATENT_ATTENTION = (
    Flag("--multi-latent-attention", "keys and values come from one latent"),
    Flag("--kv-lora-rank", "width of that latent", SIZE, 32),
    Flag("--q-lora-rank", "width of the queries' latent, if they have one", SIZE),
    Flag("--qk-head-dim", "channels of a query or key that do not rotate", SIZE, 128),
    Flag("--qk-pos-emb-head-dim", "channels that rotate", SIZE, 64),
    Flag("--v-head-dim", "width of a value head", SIZE, 128),
    Flag("--enable-mla-scale-q-lora", "multiplies the queries' latent by sqrt(hidden / rank)"),
    Flag("--enable-mla-scale-kv-lora", "the same for the other latent"),
    Flag("--rope-type", "Megatron's rotation of the latent heads; yarn if unset",
         choice("rope", "yarn")),
    Flag("--rotary-scaling-factor", "Megatron's yarn: its factor", POSITIVE, 1.0),
    Flag("--mscale", "Megatron's yarn: numerator of the magnitude", NUMBER, 1.0),
    Flag("--mscale-all-dim", "Megatron's yarn: its denominator, whose square scales the scores",
         AMOUNT, 0.0),
)

DELTA = (
    Flag("--full-attention-interval",
         "MindSpeed: every n-th layer is gated attention, and the rest the delta rule", COUNT, 0),
    Flag("--experimental-attention-variant", "Megatron: turns the next flag on",
         choice("gated_delta_net", "gdn"), None,
         dict.fromkeys(("gdn2", "kda"), "a per-channel decay such as Kimi's")
         | dict.fromkeys(("dsa", "dsv4_hybrid"), "sparse attention")),
    Flag("--linear-attention-freq",
         "every n-th layer is attention, or a list with 1 for the delta rule", LAYER_FREQUENCY),
    Flag("--linear-num-value-heads", "value heads", COUNT, 32),
    Flag("--linear-num-key-heads", "query and key heads", COUNT, 16),
    Flag("--linear-value-head-dim", "width of a value head", COUNT, 128),
    Flag("--linear-key-head-dim", "width of a query or key head", COUNT, 128),
    Flag("--linear-conv-kernel-dim", "taps of the convolution; MindSpeed reads `--mamba-d-conv`",
         SIZE, 4),
)

MULTI_TOKEN = (
    Flag("--mtp-num-layers", "depths; in a GPT stack, each is like the last layer", COUNT),
    Flag("--mtp-hybrid-override-pattern", "the layers of a depth in a Mamba stack", TEXT),
    Flag("--mtp-loss-scaling-factor", "weight of the depths' mean loss", AMOUNT, 0.1),
    Flag("--mtp-use-repeated-layer", "all depths share one block"),
    Flag("--mtp-detach-heads", "that loss trains neither the stack nor the embedding and head"),
    Flag("--mtp-after-norm", "MindSpeed reads the state after the final norm, as Megatron does"),
)

POSITIONS = (
    Flag("--position-embedding-type", "how positions enter",
         choice("learned_absolute", "rope", "none"), "learned_absolute",
         dict.fromkeys(("alibi", "relative", "mrope", "deepseek4"), "another position scheme")
         | {"yarn": "Megatron's own form of `--rope-scaling-type yarn`"}),
    Flag("--use-rotary-position-embeddings", "forces `rope`"),
    Flag("--max-position-embeddings", "the longest sequence", LENGTH),
    Flag("--seq-length", "tokens in a sample; selects longrope's list", LENGTH),
    Flag("--rotary-base", "base of the frequencies", POSITIVE, 10000),
    Flag("--rotary-percent", "share of a head that rotates", SHARE, 1.0),
    Flag("--partial-rotary-factor", "the same; 0 is off", SHARE, 0.0),
    Flag("--rotary-interleaved", "pairs neighbouring channels"),
    Flag("--use-glm-rope", "the same"),
    Flag("--rotary-seq-len-interpolation-factor", "linear interpolation", POSITIVE),
    Flag("--dynamic-factor", "dynamic NTK, when above 1", AMOUNT, 1.0),
    Flag("--rope-scaling-type", "`plm` is unscaled", choice("llama3", "yarn", "longrope", "plm")),
    Flag("--use-rope-scaling", "llama3 with its published constants"),
    Flag("--rope-scaling-factor", "llama3's factor, and yarn's in latent attention", POSITIVE, 8.0),
    Flag("--original-max-position-embeddings",
         "original length of llama3, and of Megatron's yarn (4096 if unset)", POSITIVE),
    Flag("--low-freq-factor", "llama3: fewer turns than this are slowed fully", POSITIVE),
    Flag("--high-freq-factor", "llama3: more turns than this are kept", POSITIVE),
    Flag("--rope-scaling-original-max-position-embeddings",
         "original length of yarn and longrope", LENGTH),
    Flag("--beta-fast", "yarn: more turns than this are kept", POSITIVE, 32),
    Flag("--beta-slow", "yarn: fewer turns than this are slowed fully", POSITIVE, 1),
    Flag("--rope-scaling-beta-fast", "older name of `--beta-fast`; it wins", POSITIVE),
    Flag("--rope-scaling-beta-slow", "older name of `--beta-slow`; it wins", POSITIVE),
    Flag("--rope-scaling-mscale", "yarn: numerator of the magnitude", NUMBER, 1.0),
    Flag("--rope-scaling-mscale-all-dim",
         "yarn: its denominator, whose square scales the scores of latent attention", AMOUNT, 0.0),
    Flag("--longrope-freqs-type", "two orders of the same product", choice("mul", "outer"), "mul"),
    Flag("--long-factor", "longrope's divisors beyond the original length", FACTORS),
    Flag("--short-factor", "longrope's divisors within it", FACTORS),
    Flag("--long-mscale", "magnitude with the long list", AMOUNT),
    Flag("--short-mscale", "magnitude with the short list", AMOUNT),
)

MAMBA = (
    Flag("--hybrid-attention-ratio", "share of attention layers", SHARE, 0.0),
    Flag("--hybrid-mlp-ratio", "share of MLP layers", SHARE, 0.0),
    Flag("--hybrid-override-pattern",
         "the layers, such as `MG*-E`; each `/*E` adds an MTP depth", TEXT),
    Flag("--hybrid-layer-pattern", "the same; it also gives the layer count", TEXT),
    Flag("--mamba-state-dim", "state width", SIZE, 128),
    Flag("--mamba-head-dim", "width of a head", SIZE, 64),
    Flag("--mamba-num-groups", "groups of B and C", SIZE, 8),
    Flag("--mamba-num-heads", "heads, in place of `--mamba-expand`", SIZE),
    Flag("--mamba-expand", "inner width / hidden; 1 in MindSpeed, 2 in Megatron", POSITIVE),
    Flag("--mamba-d-ssm", "the scanned part of the inner width", SIZE),
    Flag("--mamba-d-conv", "taps of the convolution", SIZE, 4),
    Flag("--mamba-chunk-size", "256 in MindSpeed, 128 in Megatron; only rounding changes", SIZE),
    Flag("--use-fused-rmsnorm", "MindSpeed's gated norm spans a tensor rank, so it has TP groups"),
    Flag("--mamba-norm-groups", "jaxmodel's own: groups of the gated norm, whatever TP is", SIZE),
)

EXPERTS = (
    Flag("--num-experts", "experts in a layer", SIZE),
    Flag("--moe-ffn-hidden-size", "width of an expert; the MLP's if unset", SIZE),
    Flag("--moe-intermediate-size", "its older name", SIZE),
    Flag("--moe-latent-size", "the routed experts work at this width", SIZE),
    Flag("--moe-layer-freq", "every n-th layer has experts, or a list of 0 and 1",
         LAYER_FREQUENCY, 1),
    Flag("--first-k-dense-replace", "leading layers that stay dense", INTEGER),
    Flag("--moe-router-topk", "experts for each token", SIZE, 2),
    Flag("--moe-router-load-balancing-type",
         "how the load is kept even; `global_aux_loss` only describes a checkpoint",
         choice("aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn", "softmax_topk",
                "pai_megatron_aux_loss", "group_limited_greedy", "sparsemixer_topk", "none"),
         "aux_loss", {"quantile_balancing": "another router"}),
    Flag("--moe-router-score-function", "how logits become scores", choice("softmax", "sigmoid"),
         "softmax", {"sqrtsoftplus": "another router"}),
    Flag("--moe-router-pre-softmax", "softmax before top-k"),
    Flag("--norm-topk-prob",
         "gates sum to 1, under `aux_loss`, `softmax_topk` and `group_limited_greedy`"),
    Flag("--moe-router-topk-scaling-factor", "factor on the gates; 0 is off", AMOUNT),
    Flag("--moe-router-num-groups",
         "groups of experts; EP if unset under `group_limited_greedy`", SIZE),
    Flag("--moe-router-group-topk", "groups that a token may use", SIZE),
    Flag("--moe-router-enable-expert-bias", "a bias on the choice that evens the load"),
    Flag("--moe-router-bias-update-rate", "its step", AMOUNT, 1e-3),
    Flag("--moe-aux-loss-coeff", "weight of the balance loss", AMOUNT, 0.0),
    Flag("--seq-aux", "the balance loss is `seq_aux_loss`, with a notice"),
    Flag("--moe-device-level-aux-loss-coeff",
         "`group_limited_greedy`: weight of the loss on the groups' load", AMOUNT, 0.0),
    Flag("--moe-comm-aux-loss-coeff",
         "`group_limited_greedy`: weight of the loss on the tokens sent to each", AMOUNT, 0.0),
    Flag("--moe-z-loss-coeff", "weight of the z-loss", AMOUNT),
    Flag("--moe-input-jitter-eps", "noise on the router's input, in training", RATE),
    Flag("--input-jitter", "turns that noise off, despite its name", negates="input_jitter"),
    Flag("--moe-expert-capacity-factor", "drops tokens above it; negative is off", NUMBER),
    Flag("--moe-token-drop-policy", "which tokens stay", choice("probs", "position"), "probs"),
    Flag("--n-shared-experts", "shared width, in experts", COUNT),
    Flag("--moe-shared-expert-intermediate-size", "shared width, in channels", SIZE),
    Flag("--shared-expert-gate", "a sigmoid gate on the shared expert"),
    Flag("--moe-shared-expert-gate", "Megatron's name for it"),
)

PARALLELISM = (
    Flag("--tensor-model-parallel-size", "the mesh's `tp`", SIZE, 1),
    Flag("--pipeline-model-parallel-size", "folded into the mesh's `fsdp`", SIZE, 1),
    Flag("--context-parallel-size", "the mesh's `cp`", SIZE, 1),
    Flag("--expert-model-parallel-size", "the mesh's `ep`", SIZE, 1),
    Flag("--expert-tensor-parallel-size", "1 keeps experts whole; TP if unset", SIZE),
    Flag("--moe-tp-extend-ep", "whole experts over TP x EP"),
    Flag("--use-distributed-optimizer", "data parallelism goes on `fsdp` in place of `dp`"),
    Flag("--use-torch-fsdp2", "the same"),
)

TRAINING = (
    Flag("--micro-batch-size", "sequences on a replica at a time, and in a balance loss", SIZE),
    Flag("--global-batch-size", "sequences in a step; micro x DP if unset", SIZE),
    Flag("--rampup-batch-size", "the batch grows in equal stages to the global one", RAMP),
    Flag("--step-batch-size-schedule", "its newer form; the last size is the global one",
         BATCH_STEPS),
    Flag("--train-iters", "steps", LENGTH),
    Flag("--iterations-to-skip", "their data is passed over, with no update", STEPS),
    Flag("--lr-decay-iters", "step at which the decay ends; the last if unset", LENGTH),
    Flag("--lr-warmup-iters", "steps of linear warm-up", COUNT, 0),
    Flag("--train-samples", "length of the run in samples", COUNT),
    Flag("--lr-decay-samples", "end of the decay in samples", COUNT),
    Flag("--lr-warmup-samples", "warm-up in samples", COUNT, 0),
    Flag("--lr-warmup-fraction", "warm-up as a share of the decay", SHARE),
    Flag("--lr", "peak learning rate", AMOUNT),
    Flag("--min-lr", "rate after the decay", AMOUNT, 0.0),
    Flag("--lr-warmup-init", "rate before the warm-up", AMOUNT, 0.0),
    Flag("--lr-decay-style", "shape of the decay",
         choice("linear", "cosine", "constant", "inverse-square-root", "WSD"), "linear"),
    Flag("--lr-wsd-decay-iters", "WSD: the last steps of the decay, in which the rate falls",
         LENGTH),
    Flag("--lr-wsd-decay-samples", "the same in samples", COUNT),
    Flag("--lr-wsd-decay-style", "WSD: the shape of that fall",
         choice("exponential", "linear", "cosine", "minus_sqrt"), "exponential"),
    Flag("--optimizer", "AdamW, or Muon for the matrices and AdamW for the rest",
         choice("adam", "muon", "dist_muon"), "adam",
         dict.fromkeys(("sgd", "lion", "soap", "adaptive_muon"), "another optimiser")),
    Flag("--adam-beta1", "decay of the first moment", RATE, 0.9),
    Flag("--adam-beta2", "decay of the second moment", RATE, 0.999),
    Flag("--adam-eps", "Adam's epsilon", POSITIVE, 1e-8),
    Flag("--weight-decay", "not on biases, norms, `A_log`, `D` or `dt_bias`", AMOUNT, 0.01),
    Flag("--clip-grad", "limit on the global norm; 0 is off", AMOUNT, 1.0),
    Flag("--seed", "weights, dropout and sample order", COUNT, 1234),
    Flag("--bf16", "bfloat16 compute over float32 weights"),
    Flag("--fp16", "trains in bfloat16, with a notice"),
    Flag("--fp8-format", "the same", TEXT),
    Flag("--recompute-granularity", "rematerialisation", choice("full", "selective")),
    Flag("--recompute-activations", "the same as `selective`"),
    Flag("--eval-interval", "steps between validations", COUNT, 1000),
    Flag("--eval-iters", "batches in a validation; 0 is off", COUNT, 100),
    Flag("--no-check-for-nan-in-loss-and-grad", "a non-finite loss does not stop the run"),
    Flag("--log-interval", "steps between progress lines", LENGTH, 100),
    Flag("--tensorboard-dir", "where TensorBoard events go", TEXT),
    Flag("--wandb-project", "logs to this project of Weights & Biases", TEXT),
    Flag("--wandb-exp-name", "the run's name there", TEXT),
    Flag("--wandb-entity", "its team", TEXT),
    Flag("--wandb-save-dir", "where its local files go", TEXT),
    Flag("--use-wandb", "needs `--wandb-project`, which alone is enough"),
)

MUON = (
    Flag("--muon-momentum", "decay of the momentum", RATE, 0.95),
    Flag("--muon-nesterov", "Nesterov's momentum"),
    Flag("--muon-use-nesterov", "its older name"),
    Flag("--muon-num-ns-steps", "Newton-Schulz iterations", SIZE, 5),
    Flag("--muon-coefficient-type", "their polynomials", choice("quintic", "simple"), "quintic",
         dict.fromkeys(("polar_express", "aol", "custom"), "another set of polynomials")),
    Flag("--muon-scale-mode", "the update is multiplied by sqrt(the longer side), or by "
         "sqrt(max(1, outputs / inputs))", choice("spectral", "shape_scaling"), "spectral",
         dict.fromkeys(("unit_rms_norm", "rms"), "another scale")),
    Flag("--muon-extra-scale-factor", "a further factor under `spectral`", POSITIVE, 1.0),
    Flag("--muon-tp-mode", "both orthogonalise whole matrices; `blockwise` goes only with TP 1",
         choice("duplicated", "distributed", "blockwise")),
    Flag("--muon-scalar-optimizer", "for the other weights", choice("adam"), "adam",
         {"lion": "another optimiser"}),
)

TUNING = (
    Flag("--stage", "supervised tuning; it needs the next flag", choice("sft"), None,
         {"dpo": "tuning on preferences"}
         | dict.fromkeys(("orm", "prm"), "the training of a reward model")),
    Flag("--is-instruction-dataset", "`--data-path` names instruction files, or chats"),
    Flag("--neat-pack", "the attention mask numbers the samples of a packed row"),
    Flag("--pack", "chats that `--handler-name` reads share rows"),
    Flag("--cut-max-seqlen", "a long sample loses its end, not a part of a prompt"),
    Flag("--no-shuffle", "each epoch has the order of the files"),
    Flag("--padded-samples", "an epoch is filled up to whole batches with its first samples"),
    Flag("--calculate-per-token-loss", "all of a step's labels count alike, not its micro-batches"),
    Flag("--prompt-type", "says how a long sample is cut, and which token ends one", TEXT),
    Flag("--prompt-type-path", "a `templates.json` that describes it", TEXT),
    Flag("--enable-thinking", "`false` is refused for chats that `--handler-name` reads", TEXT),
    Flag("--lora-target-modules", "freezes the model, and adapts these linear modules", WORDS),
    Flag("--lora-r", "rank of an adapter", SIZE, 16),
    Flag("--lora-alpha", "an adapter is multiplied by this / rank", POSITIVE, 32),
    Flag("--lora-modules-to-save", "modules that are trained in full beside them", WORDS),
)

DATA = (
    Flag("--data-path", "`.bin/.idx` prefixes, each after its weight or all without", WORDS),
    Flag("--split", "shares of training, validation and test", SPLIT, (969, 30, 1)),
    Flag("--train-data-path", "training data, in place of the two above", WORDS),
    Flag("--valid-data-path", "its validation data", WORDS),
    Flag("--handler-name", "`--data-path` may be raw text, or raw chats",
         choice("GeneralPretrainHandler", "AlpacaStyleInstructionHandler",
                "SharegptStyleInstructionHandler"), None,
         dict.fromkeys(("AlpacaStylePairwiseHandler", "SharegptStylePairwiseHandler"),
                       "tuning on preferences")),
    Flag("--dataloader-type", "samples are read in their order", choice("single"), "single",
         dict.fromkeys(("cyclic", "external"), "another order of the samples")),
    Flag("--data-cache-path", "where text is kept as tokens, and large orders of samples", TEXT),
    Flag("--reset-attention-mask", "neither attention nor Mamba state crosses a document's end"),
    Flag("--reset-position-ids", "positions restart; rotary ones need the flag above too"),
    Flag("--fix-sub-seq-length", "attention stops at this interval, in place of those ends",
         NUMBER, -1),
    Flag("--eod-mask-loss", "no loss where the input token ends a document"),
    Flag("--eod-id", "jaxmodel's own: stands in for the tokenizer's end of document", COUNT),
    Flag("--tokenizer-type", "which of the next three is read", TEXT),
    Flag("--tokenizer-name-or-path", "a Hugging Face folder or hub id", TEXT),
    Flag("--tokenizer-model", "a SentencePiece model; for `HuggingFaceTokenizer`, a folder", TEXT),
    Flag("--vocab-file", "the JSON vocabulary of `GPT2BPETokenizer`", TEXT),
)

CHECKPOINTS = (
    Flag("--save", "the run folder", TEXT),
    Flag("--save-interval", "steps between checkpoints; all are kept", LENGTH),
    Flag("--load", "a run folder to continue, or weights in any format", TEXT),
    Flag("--ckpt-step", "which of its checkpoints; the newest if unset", LENGTH),
    Flag("--exit-on-missing-checkpoint", "an empty `--load` is an error"),
    Flag("--finetune", "loads only the weights, and starts at step 0"),
    Flag("--no-load-optim", "continues with fresh Adam moments"),
    Flag("--no-load-rng", "continues with the random state of `--seed`"),
    Flag("--no-save-optim", "checkpoints leave out Adam's moments"),
    Flag("--enable-hf2mg-convert", "`--load` must hold weights; their format is detected"),
    Flag("--enable-mg2hf-convert", "exports the last step to `hf_STEP` in the run folder"),
)
# fmt: on

MODEL_SECTIONS = {
    "Stack": STACK,
    "Attention": ATTENTION,
    "Latent attention": LATENT_ATTENTION,
    "Positions": POSITIONS,
    "Mamba2": MAMBA,
    "Gated delta rule": DELTA,
    "Experts": EXPERTS,
    "Multi-token prediction": MULTI_TOKEN,
}
SECTIONS = MODEL_SECTIONS | {
    "Parallelism": PARALLELISM,
    "Training": TRAINING,
    "Muon": MUON,
    "Data": DATA,
    "Tuning": TUNING,
    "Checkpoints": CHECKPOINTS,
}
