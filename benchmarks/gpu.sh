#!/usr/bin/env bash
# Runs the GPU tests and benchmarks for up to 9 minutes. Repeat the command to go on.
# Usage: OPTAX_TS_DATA=DIR benchmarks/gpu.sh OUT [--help]. See docs/gpu.md.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu.py" "$@"
