#!/usr/bin/env bash
# Builds, tests and times everything on a GPU machine that has torch and nvcc, with no network.
#
#     tools/gpu_check.sh [build] [tests] [sanitizer] [benchmarks] [models]
#
# With no argument it runs all five. Each has a time limit, and a failure does not stop the rest.
# The results, ready to commit, are benchmarks/results/cuda*. Logs go to build/gpu_check.
# In a copy without git history, set COMMIT.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export COMMIT=${COMMIT:-$(git log -1 --format=%h -- csrc fused_act)}

# Triton compiles some hundreds of kernels for the tests, so they are spread over the cores.
workers=$($python -c "import os, xdist; print(f'-n{min(os.cpu_count(), 14)}')" 2>/dev/null)

build() {
  FUSED_ACT_CUDA=1 timeout 200 "$python" setup.py build_ext --inplace && "$python" -m fused_act info
}

tests() {
  OMP_NUM_THREADS=1 timeout 300 "$python" -m pytest -q $workers --targets=cuda,triton
}

sanitizer() {
  local status=0
  for tool in memcheck racecheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 60 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      --kernel-name kns=fused_act "$python" -m pytest -q --targets=cuda tests/test_{fusion,softmax,batch_norm}.py \
      -k "bias_and_its_gradient or inner_dimensions or test_shapes or test_glu" || status=1
  done
  return $status
}

benchmarks() {
  timeout 300 "$python" benchmarks/suite.py --device cuda --seconds 0
}

models() {
  timeout 150 "$python" benchmarks/models.py --device cuda --seconds 0.3 --no-compile
}

[ $# -gt 0 ] || set -- build tests sanitizer benchmarks models
mkdir -p build/gpu_check
failed=0
for stage in "$@"; do
  start=$SECONDS
  case $stage in
    build | tests | sanitizer | benchmarks | models) "$stage" >"build/gpu_check/$stage.log" 2>&1 ;;
    *) echo "unknown stage: $stage" >&2; exit 2 ;;
  esac
  status=$?
  [ $status -eq 0 ] && outcome=passed || { outcome="FAILED ($status)"; failed=1; }
  tail -n 12 "build/gpu_check/$stage.log"
  echo "$stage: $outcome in $((SECONDS - start)) s at $COMMIT" |
    tee "benchmarks/results/cuda_$stage.txt"
done
exit $failed
