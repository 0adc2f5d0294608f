#!/bin/sh
# A program on the CUDA runtime, with graphs and a reset, under `gpurt run`.
set -eu
command -v nvcc >/dev/null || { echo "there is no nvcc"; exit 77; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
nvcc -arch=native -Xcompiler -Wall,-Wextra,-Werror -o "$work/program" "$GPURT_BUNDLE/share/run_runtime.cu"
status=0
GPURT_CACHE_DIR=$work gpurt run --report -- "$work/program" 2>"$work/said" || status=$?
cat "$work/said"
[ "$status" = 0 ] && grep -q '136 allocations' "$work/said" && grep -q '4 copies to the host' "$work/said"
