#!/usr/bin/env bash
# Runs the checks that need a GPU, and writes one log per check. No model weights are needed.
#
#   benchmarks/gpu_checks.sh OUTPUT_DIRECTORY [CHECK...]
#
# CHECK is one of the following. The default is all of them, in this order.
#   tests      the tests of `make test-gpu`, in parallel (needs pytest-xdist)
#   offline    the offline example's test, which `tests` skips because it needs the whole GPU
#   reenact    benchmarks.reenact: the baseline, `off` and `auto` on recorded GSM8K responses
#   decode     benchmarks.decode: a server on the Softmax1 decode kernel against FlashAttention
#   kernels    `suffice frost kernels`: the kernels' accuracy and speed
#
# The variables below can be set in the environment. The defaults fit an 80 GB GPU and 16 cores.
set -uo pipefail

: "${PYTHON:=.venv/bin/python}"
: "${MODEL:=HuggingFaceTB/SmolLM3-3B}"
: "${RECORDING:=recordings/smollm3-3b-evaluation.jsonl}"
: "${PROBLEMS:=gsm8k@0:300}"
: "${LOADS:=256:768 32:96 1:6}"
: "${KV_CACHE_BYTES:=24000000000}"
: "${SERVER_FLAGS:=--max-model-len 8192 --max-num-seqs 512 --gpu-memory-utilization 0.1}"
: "${TEST_WORKERS:=12}"
: "${CHECK_TIMEOUT:=420}"

mkdir -p "${1:?usage: gpu_checks.sh OUTPUT_DIRECTORY [CHECK...]}" || exit
output_directory=$(realpath "$1")
shift
(($#)) || set -- tests offline reenact decode kernels
cd "$(dirname "$0")/.." || exit
export PYTHONUNBUFFERED=1
read -ra server_flags <<<"$SERVER_FLAGS"
read -ra loads <<<"$LOADS"

# SIGINT lets a check stop its servers and print its results so far.
run_python() {
  timeout --signal INT --kill-after 20 "$CHECK_TIMEOUT" "$PYTHON" "$@"
}

run_gpu_suite() {
  local name_filter=$1
  shift
  run_python -m pytest @tests/gpu_suite.txt -v -rfEP --tb short --durations 0 "$@" \
    -k "$(tail -n 1 tests/gpu_suite.txt) and $name_filter"
}

check_tests() {
  run_gpu_suite "not offline" -n "$TEST_WORKERS"
}

check_offline() {
  run_gpu_suite offline
}

check_reenact() {
  run_python -m benchmarks.reenact "$RECORDING" "$MODEL" "$PROBLEMS" "${loads[@]}" \
    -- "${server_flags[@]}" --kv-cache-memory-bytes "$KV_CACHE_BYTES"
}

check_decode() {
  run_python -m benchmarks.decode kernel "$MODEL" --tokens 128 --context 4096 \
    --load-format dummy "${server_flags[@]}" --kv-cache-memory-bytes "$KV_CACHE_BYTES"
}

check_kernels() {
  run_python -m suffice frost kernels
}

for check in "$@"; do
  if ! declare -F "check_$check" >/dev/null; then
    echo "unknown check '$check': expected tests, offline, reenact, decode or kernels" >&2
    exit 2
  fi
done

{
  nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader
  "$PYTHON" -m pip list 2>/dev/null | grep -iE '^(vllm|torch|transformers|triton)(-cpu)? '
  "$PYTHON" --version
} 2>&1 | tee "$output_directory/environment.log"

exit_status=0
for check in "$@"; do
  start_seconds=$SECONDS
  if "check_$check" >"$output_directory/$check.log" 2>&1; then
    result=passed
  else
    result="failed with status $?"
    exit_status=1
  fi
  echo "$check: $result after $((SECONDS - start_seconds)) s"
done
exit "$exit_status"
