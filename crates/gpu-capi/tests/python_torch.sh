#!/bin/sh
# Tests gpurt.torch on a GPU.
set -eu
if ! python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
  echo "needs the Python package torch"
  exit 77
fi
export PYTHONPATH="$GPURT_BUNDLE/share/python${PYTHONPATH:+:$PYTHONPATH}"
export GPURT_CAPI_LIBRARY="$GPURT_BUNDLE/lib/libgpu_capi.so"
python3 "$GPURT_BUNDLE/share/python/tests/on_torch.py"
python3 "$GPURT_BUNDLE/share/python/tests/on_torch_plug_in.py"
python3 "$GPURT_BUNDLE/share/python/tests/on_torch_weights.py"
python3 -m gpurt "$GPURT_BUNDLE/share/python/tests/on_torch_weights.py"
python3 "$GPURT_BUNDLE/share/python/tests/on_torch_shared.py"
python3 "$GPURT_BUNDLE/share/pytorch/training.py" --small
python3 -m gpurt -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 \
    "$GPURT_BUNDLE/share/python/tests/on_launcher.py"
