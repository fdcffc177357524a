#!/usr/bin/env bash
# The launcher for dist_train.sh and dist_test.sh. For several machines, set NNODES, NODE_RANK and
# MASTER_ADDR on each.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" \
    --node-rank="${NODE_RANK:-0}" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" \
    --master-port="${PORT:-29500}" \
    --nproc-per-node="${2:?give the number of GPUs}" \
    "$(dirname "$0")/$1.py" "${@:3}" --launcher pytorch
