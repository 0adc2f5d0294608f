#!/bin/sh
# Tests gpurt.torch on a GPU.
set -eu
if ! python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
  echo "needs the Python package torch"
  exit 77
fi
export PYTHONPATH="$GPURT_BUNDLE/share/python${PYTHONPATH:+:$PYTHONPATH}"
export GPURT_CAPI_LIBRARY="$GPURT_BUNDLE/lib/libgpu_capi.so"
tests=$GPURT_BUNDLE/share/python/tests status=0
for name in on_torch on_torch_plug_in on_torch_weights on_torch_shared; do
  python3 "$tests/$name.py" || status=1
done
python3 -m gpurt "$tests/on_torch_weights.py" || status=1
python3 "$GPURT_BUNDLE/share/pytorch/training.py" --small || status=1
python3 -m gpurt -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 \
    "$tests/on_launcher.py" || status=1
exit $status
