#!/bin/sh
# Runs PyTorch on the library, and opens a snapshot with PyTorch's viewer.
python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' || exit 77
exec python3 "$GPURT_BUNDLE/share/torch_viewer.py" "$GPURT_BUNDLE/lib/libgpu_capi.so"
