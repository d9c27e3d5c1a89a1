#!/usr/bin/env bash
# Runs the GPU tests and benchmarks, each under a time limit, and writes their results to a folder.
# Usage: OPTAX_TS_DATA=DIR benchmarks/gpu.sh OUT
set -uo pipefail
out=$(realpath -m "${1:?Give a folder for the results.}")
: "${OPTAX_TS_DATA:?Set it to a copy of CIFAR-10.}"
cd "$(dirname "$0")/.."
python -c 'import sys, jax; jax.default_backend() == "gpu" or sys.exit("JAX sees no GPU.")' || exit
mkdir -p "$out"
# JAX would otherwise take most of the memory, and PyTorch shares the device.
export XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONUNBUFFERED=1

status=0
part() {
    local name=$1 seconds=$2
    shift 2
    timeout "$seconds" python "$@" 2>&1 | tee "$out/$name.log" || status=1
}
part tests 270 -m pytest -m gpu -o junit_family=legacy --junitxml "$out/tests.xml" tests
part networks 270 benchmarks/networks.py --out "$out"
part optimizers 50 benchmarks/optimizers.py --trees "40M in 40 leaves" --rounds 5 --out "$out"
exit $status
