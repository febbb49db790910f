#!/bin/sh
# Runs distworld's GPU checks and benchmark, and writes gpu-report.txt. `run --help` lists the options.
#
# It needs NVIDIA's driver and NCCL. Unless DIST_NCCL_LIB names one, it takes the NCCL that
# python3 has, as it does with PyTorch installed, and else the system's.
if [ -z "${DIST_NCCL_LIB:-}" ]; then
  DIST_NCCL_LIB=$(python3 -c '
import os, sys
files = [os.path.join(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path]
print(next(filter(os.path.exists, files), ""))' 2>/dev/null)
  export DIST_NCCL_LIB
fi
# A failed check shows its ranks' output, and so NCCL's reasons.
export NCCL_DEBUG="${NCCL_DEBUG:-WARN}"
program=$(dirname "$0")/gpu
# A launcher starts each rank through this script.
[ "${1:-}" != rank ] || exec "$program" "$@"
GPU_TEST_MACHINE="NCCL: ${DIST_NCCL_LIB:-from the system}
$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null)"
export GPU_TEST_MACHINE
exec "$program" --report gpu-report.txt "$@"
