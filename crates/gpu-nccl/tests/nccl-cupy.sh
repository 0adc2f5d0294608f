#!/bin/sh
# A Rust rank and a CuPy rank share one communicator, on one GPU.
set -eu
python3 -c 'import importlib.util as u; exit(not u.find_spec("cupy"))' || { echo "needs CuPy"; exit 77; }
GPURT_TEST_FOLDER=$(mktemp -d)
trap 'rm -rf "$GPURT_TEST_FOLDER"' EXIT
export GPURT_TEST_FOLDER NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0

NCCL_HOSTID=python timeout 60 python3 "$GPURT_BUNDLE/share/cupy_rank.py" "$GPURT_TEST_FOLDER" &
python=$! status=0
NCCL_HOSTID=rust "$GPURT_BUNDLE/tests/gpu-nccl.it" --ignored --exact launched::beside_cupy || status=1
[ $status = 0 ] || kill $python
wait $python
exit $status
