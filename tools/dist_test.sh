#!/usr/bin/env bash
# tools/dist_test.sh CONFIG CHECKPOINT GPUS [options of tools/test.py]
exec "$(dirname "$0")/dist_run.sh" test "$3" "${1:?usage: $0 CONFIG CHECKPOINT GPUS [options]}" "$2" "${@:4}"
