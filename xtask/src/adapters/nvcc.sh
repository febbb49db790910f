#!/bin/sh
# Stands in for NVIDIA's compiler, which candle's build runs even when its code is only type-checked.
# It leaves each output empty.
set -eu
folder=
while [ $# -gt 0 ]; do
  case $1 in
    --version) echo "Cuda compilation tools, release 12.8, V12.8.0" ;;
    -o) : >"$2" ;;
    --output-directory) folder=$2 ;;
    *.cu) source=$1 ;;
  esac
  shift
done
[ -z "$folder" ] || : >"$folder/$(basename "$source" .cu).ptx"
