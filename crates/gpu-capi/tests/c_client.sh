#!/bin/sh
# Builds client.c against the header and the library, and runs it. Needs the CUDA toolkit.
set -eu
command -v nvcc >/dev/null || exit 77
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
nvcc "$GPURT_BUNDLE/share/client.c" -o "$work/client" -I"$GPURT_BUNDLE/share/include" \
    -L"$GPURT_BUNDLE/lib" -lgpu_capi
LD_LIBRARY_PATH="$GPURT_BUNDLE/lib:${LD_LIBRARY_PATH:-}" "$work/client"
