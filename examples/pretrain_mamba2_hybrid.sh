#!/usr/bin/env bash
# An 8B hybrid of 24 Mamba2, 4 attention and 28 MLP layers, in MindSpeed's flags.
#
#   bash examples/pretrain_mamba2_hybrid.sh --dry-run
#   DATA_PATH=corpus_text_document SAVE_DIR=runs/hybrid bash examples/pretrain_mamba2_hybrid.sh
#
# Flags after the script's name come last, so they override those below.
set -euo pipefail

DATA_PATH=${DATA_PATH:-corpus_text_document}
SAVE_DIR=${SAVE_DIR:-runs/mamba2-hybrid}

MODEL_ARGS=(
    --spec mindspeed_llm.tasks.models.spec.mamba_spec layer_spec
    --num-layers 56
    --hybrid-attention-ratio 0.08
    --hybrid-mlp-ratio 0.5
    --hidden-size 4096
    --ffn-hidden-size 16384
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --mamba-expand 2
    --mamba-state-dim 128
    --mamba-head-dim 64
    --mamba-num-groups 8
    --position-embedding-type none
    --normalization RMSNorm
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --vocab-size 256000
    --max-position-embeddings 4096
)

TRAINING_ARGS=(
    --seq-length 4096
    --micro-batch-size 1
    --global-batch-size 128
    --train-iters 2000
    --lr 3e-4
    --min-lr 3e-5
    --lr-decay-style cosine
    --lr-warmup-fraction 0.01
    --adam-beta2 0.95
    --weight-decay 0.1
    --attention-dropout 0.0
    --hidden-dropout 0.0
    --bf16
)

PARALLEL_ARGS=(
    --tensor-model-parallel-size 8
    --sequence-parallel
    --use-distributed-optimizer
    --overlap-grad-reduce
    --use-flash-attn
    --use-mcore-models
)

jaxmodel pretrain "${MODEL_ARGS[@]}" "${TRAINING_ARGS[@]}" "${PARALLEL_ARGS[@]}" \
    --data-path "$DATA_PATH" --split 98,2,0 \
    --save "$SAVE_DIR" --load "$SAVE_DIR" --save-interval 500 \
    --log-interval 10 --eval-interval 500 --eval-iters 10 \
    "$@"
