#!/usr/bin/env bash
# Builds, tests and times everything on a GPU machine that has torch and nvcc, with no network.
#
#     tools/gpu_check.sh FOLDER [STAGE...]
#
# It writes FOLDER/gpu_check.log and FOLDER/cuda.json as it goes, so a run that is cut short keeps
# what it has. The second, copied to benchmarks/results, feeds the manual.
#
#     DEADLINE   seconds for the whole run; 540 by default
#     REHEARSE   1 shrinks the benchmarks, for a slow device. Their figures then mean nothing
#     COMMIT     names the code in a copy without git history; else a digest of the sources does
#     PYTHON     the interpreter
set -u

# What matters most comes first. Each stage may take this percentage of the time that is left.
stages=(build parity targets models tests memcheck racecheck suite)
declare -A share=([build]=100 [parity]=20 [targets]=45 [models]=50 [tests]=55 [memcheck]=35
  [racecheck]=25 [suite]=100)

usage() {
  echo "usage: $0 FOLDER [STAGE...], where the stages are: ${stages[*]}" >&2
  exit 2
}
[ $# -gt 0 ] || usage
for stage in "${@:2}"; do [ -n "${share[$stage]:-}" ] || usage; done
mkdir -p "$1" && RESULTS=$(realpath "$1") || exit 2
[ $# -eq 1 ] || stages=("${@:2}")

cd "$(dirname "$0")/.." || exit 2
export RESULTS PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
deadline=$((${DEADLINE:-540} - 10)) # A stage that is interrupted gets 8 seconds to report.
# Triton compiles some hundreds of kernels for the tests, so they are spread over the cores.
pytest=(env OMP_NUM_THREADS=1 "$python" -m pytest -q -p no:cacheprovider --tb=short
  -n logical --maxprocesses 14 --dist worksteal "--targets=cuda,triton"
  --ignore tests/test_convert_safety.py --ignore tests/test_norm_holder.py) # No target, more imports.
timed=(--device cuda)
[ "${REHEARSE:-0}" = 0 ] || timed+=(--rehearse)

# On SIGINT, unlike SIGTERM, pytest still prints the failures that it has.
limited() {
  [ "$SECONDS" -lt "$stage_end" ] || return 124
  timeout --signal=INT --kill-after=8 $((stage_end - SECONDS)) "$@"
}

build() {
  FUSED_ACT_CUDA=1 limited "$python" setup.py --quiet build_ext --inplace || return
  local info
  info=$(limited "$python" -m fused_act info) || return
  echo "$info"
  [[ $info == *"cpp on cuda"* ]] # Or the benchmarks would time plain ops as ours.
}

parity() {
  limited "${pytest[@]}" tests/test_{values,dropout,batch_norm,softmax,gpu}.py -k \
    "(test_parity and bfloat16) or same_mask or every_dtype_and_mode or inner_dimensions or graph"
}

targets() { limited "$python" benchmarks/suite.py "${timed[@]}" --seconds 0 targets batch_norm tiny; }
models() {
  limited "$python" benchmarks/models.py "${timed[@]}" --seconds 0 --no-compile \
    autocast peers channels_last small_batch
}
tests() { limited "${pytest[@]}"; }

sanitized() {
  local tool=$1 name filters=(--kernel-name kns=fused_act)
  for name in elementwise channels groups softmax merge_summaries; do
    filters+=(--kernel-name "kne=${name}_kernel")
  done
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --target-processes all "${filters[@]}" "${pytest[@]}" "${@:2}"
}
memcheck() { sanitized memcheck tests/test_{layouts,tiles,softmax,fusion,batch_norm}.py; }
racecheck() { sanitized racecheck tests/test_{tiles,softmax}.py; }

suite() {
  limited "$python" benchmarks/suite.py "${timed[@]}" --seconds 0 --no-compile \
    softmax wide variations interfaces scaling
}

run_stages() {
  local stage start outcome outcomes=() failed=0
  for stage in "${stages[@]}"; do
    start=$SECONDS
    stage_end=$((start + (deadline - start) * share[$stage] / 100))
    echo "==== $stage, for up to $((stage_end > start ? stage_end - start : 0)) s"
    "$stage"
    case $? in
      0) outcome=passed ;;
      124 | 137) outcome="ran out of time" failed=1 ;;
      *) outcome="FAILED ($?)" failed=1 ;;
    esac
    outcomes+=("$stage: $outcome after $((SECONDS - start)) s")
    echo "==== ${outcomes[-1]}"
    [ "$stage" != build ] || [ "$outcome" = passed ] || break
  done
  printf '%s\n' "==== summary" "${outcomes[@]}"
  return $failed
}

run_stages 2>&1 | tee -a "$RESULTS/gpu_check.log"
exit "${PIPESTATUS[0]}"
