#!/usr/bin/env bash
# tools/dist_train.sh CONFIG GPUS [options of tools/train.py]
exec "$(dirname "$0")/dist_run.sh" train "$2" "${1:?usage: $0 CONFIG GPUS [options]}" "${@:3}"
