#!/bin/sh
# A Rust rank and a CuPy rank share one communicator, on one GPU.
set -eu
python3 -c 'import importlib.util as u; exit(not u.find_spec("cupy"))' || { echo "needs CuPy"; exit 77; }
GPURT_TEST_FOLDER=$(mktemp -d)
trap 'rm -rf "$GPURT_TEST_FOLDER"' EXIT
export GPURT_TEST_FOLDER NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0

NCCL_HOSTID=python timeout 60 python3 "$GPURT_BUNDLE/share/cupy_rank.py" "$GPURT_TEST_FOLDER" &
python=$! status=0
until [ -f "$GPURT_TEST_FOLDER/id" ]; do
  kill -0 $python || exit 1
  sleep 0.1
done
# NCCL refuses ranks of different versions, and CuPy prefers pip's to the system's.
GPURT_NCCL_LIBRARY=$(cat "$GPURT_TEST_FOLDER/library")
export GPURT_NCCL_LIBRARY
NCCL_HOSTID=rust "$GPURT_TEST_PROGRAMS/gpu-nccl.it" --ignored --exact launched::beside_cupy || status=1
[ $status = 0 ] || kill $python
wait $python
exit $status
