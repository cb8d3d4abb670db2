"""The flags that have no effect here and those that are refused, each group with its reason."""

from jaxmodel.formats.megatron.flag_table import Flag
from jaxmodel.formats.megatron.value_types import NUMBER, TEXT, WORDS, ValueType, choice


def _no_effect(
    reason: str, switches: str = "", words: str = "", numbers: str = "", lists: str = ""
) -> list[Flag]:
    groups: tuple[tuple[str, ValueType | None], ...] = (
        (switches, None),
        (words, TEXT),
        (numbers, NUMBER),
        (lists, WORDS),
    )
    return [Flag(name, reason, kind) for names, kind in groups for name in names.split()]


_COMPILER = "XLA chooses kernels, fusion and overlap"
_PLACEMENT = "the mesh decides how work is split and how tokens travel"
_REPORTING = "`metrics.jsonl` has a fixed set of figures for every step"
_PIPELINE = "there is no pipeline"
_DATA = "the data pipeline has no such setting"

NO_EFFECT = (
    *_no_effect(
        _COMPILER,
        """--use-mcore-models --use-flash-attn --use-fused-swiglu
        --use-fused-rotary-pos-emb --use-fused-ring-attention-update --moe-permute-fusion
        --use-fused-moe-token-permute-and-unpermute --moe-grouped-gemm --moe-use-legacy-grouped-gemm
        --moe-permutation-async-comm --moe-alltoall-overlap-comm --moe-allgather-overlap-comm
        --moe-shared-expert-overlap --moe-fb-overlap --gemm-gradient-accumulation-fusion
        --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
        --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-persist-layer-norm
        --overlap-grad-reduce --overlap-param-gather --use-cp-send-recv-overlap --tp-comm-overlap
        --use-ascend-coc --coc-fused-kernel --use-ascend-mc2 --use-mc2 --cross-entropy-loss-fusion
        --moe-pad-expert-input-to-capacity --moe-router-fusion --ddp-average-in-collective
        --mla-fa-without-pad --mla-mm-split --mla-fa-divide-qk --mla-up-proj-tp-overlap
        --enable-mla-absorb --mla-down-proj-fusion --use-triton-gdn --gdn-gated-output-norm-fusion
        --gdn-pre-gated-delta-rule-fusion --skip-bias-add --jit-compile --lora-fusion
        --npu-deterministic""",
        """--transformer-impl --attention-backend --shape-order --loss-compute-mode
        --cross-entropy-fusion-impl --gdn-kernel-backend""",
        """--sparse-mode --loss-chunk-size --output-layer-slice-num --ddp-bucket-size
        --padded-base-length --coc-parallel-num""",
    ),
    *_no_effect(
        "`--recompute-granularity` covers every layer, and nothing is swapped to the host",
        """--reuse-fp32-param --swap-attention --swap-optimizer --recompute-activation-function
        --enable-recompute-layers-per-pp-rank --moe-layer-recompute --recompute-norm
        --distribute-saved-activations --manual-gc --use-cpu-initialization --recompute-in-advance
        --recompute-in-bubble --recompute-mla-up-proj --mla-zero-memory --mla-swap-core-attn-out
        --mtp-mem-efficient-logits --moe-unperm2-mem-optim --moe-unperm2-mem-optim-swap""",
        "--recompute-method --moe-zero-memory",
        """--recompute-num-layers --recompute-activation-function-num-layers --manual-gc-interval
        --swap-optimizer-times --empty-unused-memory-level --recompute-norm-num-layers
        --moe-zero-memory-num-layers""",
        lists="--recompute-modules --lora-register-forward-hook",
    ),
    *_no_effect(
        "`--fp8-format` trains in bfloat16",
        """--fp8-param-gather --fp8-reuse-quantized-weight --fp8-dot-product-attention
        --fp8-multi-head-attention --fp8-output-proj --no-fp8-wgrad --first-last-layers-bf16""",
        "--fp8-recipe --fp8-amax-compute-algo --fp8-quantizer-factory",
        """--fp8-amax-history-len --fp8-margin --fp8-interval --num-layers-at-start-in-bf16
        --num-layers-at-end-in-bf16""",
    ),
    *_no_effect(
        "softmaxes, routing, norms, gradients and moments are always float32, with no loss scale",
        """--attention-softmax-in-fp32 --router-gating-in-fp32 --topk-softmax-in-fp32
        --moe-revert-type-after-topk --rmsnorm-weight-in-fp32 --o2-gradient --o2-optimizer
        --accumulate-allreduce-grads-in-fp32 --apply-query-key-layer-scaling
        --grad-reduce-in-bf16 --input-layernorm-in-fp32 --disable-bf16-reduced-precision-matmul""",
        "--moe-router-dtype --muon-fp32-matmul-prec",
        "--initial-loss-scale --loss-scale --min-loss-scale --loss-scale-window --hysteresis",
    ),
    *_no_effect(
        _PLACEMENT,
        """--sequence-parallel --tp-2d --kv-head-repeat-before-uly-alltoall --disable-gloo-group
        --moe-zerc --hccl-group-buffer-adaptive""",
        """--context-parallel-algo --fsdp2-config-path --distributed-backend --hccl-op-mode
        --hccl-group-buffer --linear-cp-mode --linear-cp-layout""",
        """--ulysses-degree-in-cp --tp-x --tp-y --distributed-timeout-minutes --local-rank
        --cp-window-size --hccl-ep-group-buffer-adaptive-factor""",
    ),
    Flag(
        "--moe-token-dispatcher-type",
        _PLACEMENT,
        choice("allgather", "alltoall", "alltoall_seq", "flex"),
        "allgather",
    ),
    Flag("--attention-mask-type", _PLACEMENT, choice("causal", "general")),
    Flag("--cp-attention-mask-type", _PLACEMENT, choice("causal", "general")),
    Flag("--ai-framework", "JAX runs the model", choice("pytorch", "mindspore")),
    *_no_effect(
        _PIPELINE,
        "--no-overlap-p2p-communication --variable-seq-lengths --dualpipev-dw-detach",
        words="--num-layer-list --schedules-method --pipeline-model-parallel-layout",
        numbers="""--num-layers-per-virtual-pipeline-stage --decoder-first-pipeline-num-layers
        --decoder-last-pipeline-num-layers""",
    ),
    *_no_effect(
        _DATA,
        """--no-shared-storage --no-create-attention-mask-in-dataloader --no-mmap-bin-files
        --tokenizer-not-use-fast --enable-share-memory""",
        "--merge-file --tokenizer-padding-side",
        "--num-workers --workers --num-dataset-builder-threads",
    ),
    *_no_effect(
        "every row is padded to `--seq-length`, and padding is hidden from the loss and routers",
        "--no-pad-to-seq-lengths",
        numbers="--pad-to-multiple-of",
    ),
    *_no_effect(
        "data and weights are read as they are, with no converted copy",
        words="--output-prefix --mg-save-dir --fc-type",
    ),
    *_no_effect("a checkpoint holds only the weights that train", "--lora-ckpt-filter"),
    Flag("--test-data-path", "the test split is never evaluated", WORDS),
    *_no_effect(
        "checkpoints are asynchronous Orbax ones, and always hold the random state",
        """--no-save-rng --async-save --use-dist-ckpt --ckpt-fully-parallel-load
        --auto-detect-ckpt-format --exit-signal-handler""",
        "--ckpt-format --dist-ckpt-strictness",
    ),
    *_no_effect("the flags always give the schedule", "--override-opt_param-scheduler"),
    *_no_effect(
        "the Hugging Face family follows from the model", words="--model-type-hf --hf-cfg-dir"
    ),
    *_no_effect(
        _REPORTING,
        """--log-throughput --log-params-norm --log-num-zeros-in-grad --log-timers-to-tensorboard
        --log-memory-to-tensorboard --log-validation-ppl-to-tensorboard --moe-per-layer-logging
        --log-progress --log-world-size-to-tensorboard""",
        numbers="--tensorboard-log-interval --tensorboard-queue-size --timing-log-level",
    ),
    *_no_effect(
        "upstream's profilers are PyTorch's, NVIDIA's and Ascend's",
        """--profile --use-pytorch-profiler --profile-with-cpu --profile-with-stack
        --profile-with-memory --profile-record-shapes --profile-data-simplification""",
        "--profile-level --profile-export-type --profile-save-path",
        "--profile-step-start --profile-step-end",
        "--profile-ranks",
    ),
    *_no_effect("only the layers of `gemma2_spec` and `grok_spec` read it", "--post-norm"),
    *_no_effect("gated attention never has the matrix it removes", "--no-enable-linear-qkv"),
    *_no_effect("it goes only with positions that add no embedding", "--no-position-embedding"),
    *_no_effect("a benchmark mode; real routing is used", "--fix-router"),
)

_REFUSED = {
    "give the newer --multi-latent-attention, --qk-head-dim and --qk-pos-emb-head-dim": (
        "--multi-head-latent-attention --qk-nope-head-dim --qk-rope-head-dim"
    ),
    "sparse and compressed attention are not supported": """--enable-dsa-indexer --index-*
        --indexer-loss-coeff --use-fused-lightning-indexer* --use-sparse-flash-attn
        --no-use-sparse-c8-indexer --apply-rope-no-in-complex --init-norm-weight-in-fp32
        --kv-compress --compress-* --o-groups --o-lora-rank --original-seq-len --rope-factor
        --sliding-window-size --max-batch-size --swiglu-limit""",
    "hyper-connections are not supported": """--enable-mhc --enable-mhc-connections --hc-mult
        --use-*-mhc --wide-residual*""",
    "multi-token prediction has only its usual block and loss": """--mtp-spec --mtp-hsm --mtp-kd-*
        --mtp-ce-loss-weight --mtp-kl-loss-weight --mtp-normalize-loss-by-main-tokens
        --freeze-base-model-for-mtp""",
    "Kimi's per-channel decay is not supported": "--kda-*",
    "Gemma's layers are not supported": """--geglu --gelu-tanh --input-embeds-norm
        --query-pre-attn-scalar --output-logit-softcapping --attn-logit-softcapping
        --interleave-sliding-window""",
    "Llama 4's layers are not supported": "--no-rope-freq --qk-l2-norm --moe-apply-probs-on-input",
    "gpt-oss's layers are not supported": """--enable-gpt-oss --softmax-type --quick-geglu
        --glu-linear-offset""",
    "clamped activations are not supported": "--activation-func-*clamp-*",
    "maximal update parametrisation is not supported": "--use-mup --mup-*",
    "interleaved gate and up rows are not supported": "--moe-*-glu-interleave-size",
    "shortcut experts are not supported": "--moe-shortcut-*",
    "a norm after latent experts is not supported": "--moe-use-norm-before-up-proj",
    "only flags can describe the layers": "--yaml-cfg --heterogeneous-layers-config-*",
    "a stack without its final norm is not supported": "--no-post-layer-norm",
    "ALiBi is not supported": "--square-alibi-mask --fill-neg-inf",
    "cross-layer attention is not supported": "--cla-share-factor --share-kvstates",
    "this router is not supported": """--num-zero-experts --n-hash-layers
        --moe-num-hash-layers
        --moe-router-topk-limited-devices --moe-router-force-*""",
    "no load is counted across layers; use aux_loss": "--use-global-aux-loss",
    "post-norm residuals are not supported": "--apply-residual-connection-post-layernorm",
    "the legacy model classes are not supported": "--use-legacy-models --openai-gelu",
    "the weight decay is constant and spares norms, and there is one learning rate": """
        --start-weight-decay --end-weight-decay --weight-decay-incr-style --decoupled-*
        --apply-wd-to-qk-layernorm""",
    "a batch size is never rounded; choose sizes that the replicas divide": (
        "--decrease-batch-size-if-needed"
    ),
    "Muon always takes q, k and v apart": "--muon-no-split-qkv",
    "DPO is not supported": "--is-pairwise-dataset --dpo-* --pref-ftx --ref-model",
    "QLoRA and training with quantised weights are not supported; LoRA keeps a bfloat16 base": (
        "--qlora* --qat-*"
    ),
    "LU-LoRA is not supported; without these flags, the script trains LoRA": "--lu-lora-*",
    "MindSpeed's adapters are not read; merge them with its converter and --load the result, or "
    "to go on with a run of jaxmodel, repeat its command": "--lora-load",
    "a sample is at most --seq-length long, and holds only ids, labels and an attention mask": (
        "--no-cut-token --dataset-additional-keys"
    ),
    "each epoch is shuffled apart": "--full-shuffle-instruction-dataset",
    "columns are known by their usual names; rename them, or give MindSpeed's preprocessed files": (
        "--map-keys"
    ),
    "name the weights with --load, and the model with its flags": (
        "--pretrained-checkpoint --use-checkpoint-args"
    ),
    "a run saves and stops on SIGTERM, which timeout(1) can send": (
        "--exit-duration-in-mins --exit-interval"
    ),
    "leave out torchrun's options; for many hosts, add --distributed": """--nproc?per?node --nnodes
        --node?rank --master?addr --master?port --rdzv* --standalone""",
    "there is no mock data; give --data-path": "--mock-data",
}
REFUSED = {pattern: reason for reason, patterns in _REFUSED.items() for pattern in patterns.split()}
"""Shell-style patterns of flag names, and why each is refused."""
