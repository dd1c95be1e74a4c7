#!/usr/bin/env bash
# Runs a command whose emulated CUDA kernels are built with sanitizers. It needs GCC on Linux.
#   tools/sanitize_cuda.sh COMMAND...
set -euo pipefail

export CXXFLAGS="-g1 -fsanitize=address,alignment,bounds,shift -fno-sanitize-recover=all"
export ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 OPENBLAS_NUM_THREADS=1
# Python itself is not instrumented, so the runtime is preloaded, with the library whose exceptions
# it intercepts. It cannot always place its shadow memory under wide address randomization.
exec setarch --addr-no-randomize \
  env LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" "$@"
