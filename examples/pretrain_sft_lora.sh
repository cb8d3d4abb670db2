#!/usr/bin/env bash
# Supervised tuning of a model of Qwen3-8B's shape with LoRA, on MindSpeed's packed instruction
# files. DATA_PATH is what their names begin with, as in alpaca_packed_labels_document.bin.
#
#   bash examples/pretrain_sft_lora.sh --dry-run
#   DATA_PATH=alpaca LOAD_DIR=qwen3-8b SAVE_DIR=runs/lora bash examples/pretrain_sft_lora.sh
#
# Flags after the script's name come last, so they override those below.
set -euo pipefail

DATA_PATH=${DATA_PATH:-alpaca}
LOAD_DIR=${LOAD_DIR:-qwen3-8b}
SAVE_DIR=${SAVE_DIR:-runs/lora}

MODEL_ARGS=(
    --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec
    --num-layers 36
    --hidden-size 4096
    --ffn-hidden-size 12288
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --qk-layernorm
    --swiglu
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --padded-vocab-size 151936
    --position-embedding-type rope
    --rotary-base 1000000
    --max-position-embeddings 40960
)

TUNING_ARGS=(
    --finetune
    --stage sft
    --is-instruction-dataset
    --reset-attention-mask
    --neat-pack
    --lora-r 16
    --lora-alpha 32
    --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2
)

TRAINING_ARGS=(
    --seq-length 4096
    --micro-batch-size 1
    --global-batch-size 16
    --train-iters 2000
    --lr 1e-4
    --lr-decay-style WSD
    --lr-wsd-decay-iters 400
    --lr-wsd-decay-style linear
    --lr-warmup-fraction 0.02
    --weight-decay 0
    --attention-dropout 0.0
    --hidden-dropout 0.0
    --bf16
)

PARALLEL_ARGS=(
    --tensor-model-parallel-size 2
    --sequence-parallel
    --use-flash-attn
)

jaxmodel pretrain "${MODEL_ARGS[@]}" "${TUNING_ARGS[@]}" "${TRAINING_ARGS[@]}" "${PARALLEL_ARGS[@]}" \
    --data-path "$DATA_PATH" --split 99,1,0 \
    --load "$LOAD_DIR" --save "$SAVE_DIR" --save-interval 500 \
    --log-interval 10 --eval-interval 500 --eval-iters 4 \
    "$@"
