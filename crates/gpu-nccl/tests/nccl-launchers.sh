#!/bin/sh
# One example runs unchanged under torchrun and mpirun, and ranks regroup through torchrun's store.
set -eu
for launcher in torchrun mpirun; do
  command -v $launcher >/dev/null || { echo "needs $launcher"; exit 77; }
done
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 CUDA_VISIBLE_DEVICES=0
# NCCL lets ranks share a GPU only if they seem to be on different machines.
# shellcheck disable=SC2016 # Each rank's own shell expands it.
own_host='NCCL_HOSTID=rank${RANK:-$OMPI_COMM_WORLD_RANK} exec "$0" "$@"'

under_torchrun() {
  port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  timeout 90 torchrun --no-python --nproc-per-node 3 --master-addr 127.0.0.1 --master-port "$port" \
    sh -c "$own_host" "$@"
}
under_torchrun all_reduce >"$logs/torchrun" 2>&1 &
jobs=$!
under_torchrun "$GPURT_TEST_PROGRAMS/gpu-nccl.it" --ignored --exact launched::regrouping >"$logs/regroup" 2>&1 &
jobs="$jobs $!"
OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo \
  timeout 90 mpirun --oversubscribe -n 3 sh -c "$own_host" all_reduce >"$logs/mpirun" 2>&1 &
jobs="$jobs $!"

status=0
for job in $jobs; do wait "$job" || status=1; done
tail -n 40 "$logs"/*
for launcher in torchrun mpirun; do
  [ "$(grep -o 'of 3 on cuda: the sum is 6' "$logs/$launcher" | wc -l)" = 3 ] || status=1
done
[ "$(grep -o '1 passed' "$logs/regroup" | wc -l)" = 3 ] || status=1
exit $status
