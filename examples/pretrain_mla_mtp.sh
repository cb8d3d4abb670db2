#!/usr/bin/env bash
# DeepSeek-V3's shape: multi-latent attention with yarn, and one depth of multi-token prediction.
# Its 256 experts are spread, unsplit, over TP x EP = 256 devices.
#
#   bash examples/pretrain_mla_mtp.sh --dry-run
#   DATA_PATH=corpus_text_document SAVE_DIR=runs/mla bash examples/pretrain_mla_mtp.sh
#
# Flags after the script's name come last, so they override those below.
set -euo pipefail

DATA_PATH=${DATA_PATH:-corpus_text_document}
SAVE_DIR=${SAVE_DIR:-runs/mla}

MODEL_ARGS=(
    --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec
    --num-layers 61
    --hidden-size 7168
    --ffn-hidden-size 18432
    --swiglu
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --padded-vocab-size 129280
    --mtp-num-layers 1
    --mtp-loss-scaling-factor 0.3
)

ATTENTION_ARGS=(
    --multi-latent-attention
    --num-attention-heads 128
    --q-lora-rank 1536
    --kv-lora-rank 512
    --qk-head-dim 128
    --qk-pos-emb-head-dim 64
    --v-head-dim 128
    --qk-layernorm
    --position-embedding-type rope
    --max-position-embeddings 163840
    --rope-scaling-type yarn
    --rope-scaling-factor 40
    --rope-scaling-original-max-position-embeddings 4096
    --rope-scaling-mscale 1.0
    --rope-scaling-mscale-all-dim 1.0
)

MOE_ARGS=(
    --num-experts 256
    --first-k-dense-replace 3
    --moe-ffn-hidden-size 2048
    --n-shared-experts 1
    --moe-router-topk 8
    --moe-router-num-groups 8
    --moe-router-group-topk 4
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 2.5
    --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 0.0001
    --moe-tp-extend-ep
    --moe-grouped-gemm
    --moe-permutation-async-comm
    --moe-token-dispatcher-type alltoall_seq
)

TRAINING_ARGS=(
    --seq-length 4096
    --micro-batch-size 1
    --global-batch-size 3072
    --train-iters 10000
    --lr 2.2e-4
    --min-lr 2.2e-5
    --lr-decay-style cosine
    --lr-warmup-iters 2000
    --adam-beta2 0.95
    --weight-decay 0.1
    --attention-dropout 0.0
    --hidden-dropout 0.0
    --bf16
)

PARALLEL_ARGS=(
    --tensor-model-parallel-size 4
    --expert-model-parallel-size 64
    --sequence-parallel
    --use-distributed-optimizer
    --use-flash-attn
)

jaxmodel pretrain "${MODEL_ARGS[@]}" "${ATTENTION_ARGS[@]}" "${MOE_ARGS[@]}" \
    "${TRAINING_ARGS[@]}" "${PARALLEL_ARGS[@]}" \
    --data-path "$DATA_PATH" --split 100,0,0 \
    --save "$SAVE_DIR" --load "$SAVE_DIR" --save-interval 500 \
    --log-interval 10 --eval-iters 0 \
    "$@"
