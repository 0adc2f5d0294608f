#!/bin/sh
# The training example's loss falls, and two ranks get the losses of a single process.
set -eu
command -v mpirun >/dev/null || { echo "needs mpirun"; exit 77; }
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 CUDA_VISIBLE_DEVICES=0
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo

timeout 90 train >"$logs/one" &
# NCCL lets ranks share a GPU only if they seem to be on different machines.
# shellcheck disable=SC2016 # Each rank's own shell expands it.
timeout 90 mpirun --oversubscribe -n 2 sh -c 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec train' >"$logs/two"
wait $!
tail "$logs"/*
grep -q 'rank 1 of 2' "$logs/two"
awk '$1 != "step" { next }
     NR == FNR { one[$2] = $4; next }
     { seen++; if (($4 - one[$2]) ^ 2 > (0.001 * $4) ^ 2) differ = 1 }
     END { exit differ || seen != 5 || !(one[200] < one[0] / 5) }' "$logs/one" "$logs/two"
