#!/usr/bin/env bash
# Runs the nvFuser tests in their own environment, .venv-nvfuser, which the first run makes.
# Arguments go to pytest. nvFuser's wheels need Python 3.12 and torch 2.10.
set -euo pipefail
cd "$(dirname "$0")/.."

venv="$PWD/.venv-nvfuser"
packages="torch==2.10.0 nvfuser-cu128-torch210 networkx numpy pytest pytest-xdist transformers"

find_python() {
    local candidate
    for candidate in python3.12 python3 "$(pyenv root 2>/dev/null)"/versions/3.12*/bin/python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "The nvFuser tests need Python 3.12. Put python3.12 on PATH, or run: pyenv install 3.12" >&2
    return 1
}

if [[ "$(cat "$venv/installed" 2>/dev/null)" != "$packages" ]]; then
    python=$(find_python)
    "$python" -m venv "$venv"
    # shellcheck disable=SC2086
    "$venv/bin/python" -m pip install --quiet --no-compile $packages
    echo "$packages" > "$venv/installed"
fi

if ! "$venv/bin/python" -c 'import ctypes, sys; sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0))' 2>/dev/null; then
    echo "No GPU: kernels are built for a mock device, and values come from nvFuser's evaluator."
    "${CXX:-c++}" -std=c++17 -shared -fPIC -o "$venv/mock_device.so" tests/nvfuser/mock_device.cpp -ldl \
        -I "$venv/lib/python3.12/site-packages/triton/backends/nvidia/include"
    export LD_LIBRARY_PATH="$venv${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"  # LD_PRELOAD cannot hold a space.
    export LD_PRELOAD=mock_device.so
fi

unset PYTHONDONTWRITEBYTECODE  # The packages were installed without bytecode.
"$venv/bin/python" -m pytest tests/nvfuser "$@"
