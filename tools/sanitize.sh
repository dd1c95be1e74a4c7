#!/usr/bin/env bash
# Builds the kernels with sanitizers, apart from the installed ones, and runs their tests.
#   tools/sanitize.sh PYTHON address,undefined|thread [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 sanitizers=$2
build=$PWD/build/sanitize-${sanitizers%%,*}

"$python" -m pip install --quiet --disable-pip-version-check --upgrade --no-deps \
  --target "$build/site" . \
  --config-settings="build-dir=$build/cmake" \
  --config-settings=install.strip=false \
  --config-settings="cmake.define.TRUETOKEN_SANITIZE=$sanitizers"

# Python itself is not instrumented, so the runtime is preloaded, with the library whose exceptions
# it intercepts. -S keeps an editable install from taking the place of this build.
runtime=$([ "$sanitizers" = thread ] && echo libtsan.so || echo libasan.so)
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export PYTHONPATH=$build/site:$packages OPENBLAS_NUM_THREADS=1
export ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1"
# ThreadSanitizer cannot place its shadow memory under wide address randomization.
exec setarch --addr-no-randomize \
  env LD_PRELOAD="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)" \
  "$python" -S -m pytest -q --capture=sys "${@:3}"
