#!/usr/bin/env bash
# Installs mcore-bridge into a virtual environment, without CUDA on a machine that has no GPU.
# Usage: scripts/install.sh [EXTRAS]     for example: scripts/install.sh dev
# VENV names the environment (default .venv), and PYTHON the interpreter (default python3).
set -euo pipefail

project=$(cd "$(dirname "$0")/.." && pwd)
venv=${VENV:-$project/.venv}
tested_torch=2.13.0

[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/pip" install --quiet "$@"; }

if ! "$venv/bin/pip" show --quiet torch 2>/dev/null && [ "$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then
    echo "Installing torch for the CPU" >&2
    install "torch==$tested_torch+cpu" 2>/dev/null ||
        install --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu torch 2>/dev/null ||
        echo "No CPU build of torch was found. The usual build works too, but brings gigabytes of CUDA." >&2
fi

echo "Installing mcore-bridge into $venv" >&2
install --editable "$project${1:+[$1]}"

# From Python 3.12 on, pip picks a megatron-core that imports triton, which torch's CPU build does not bring.
lacks_triton='import importlib.util as u, sys; sys.exit(sys.version_info < (3, 12) or bool(u.find_spec("triton")))'
if [ "$(uname)" = Linux ] && "$venv/bin/python" -c "$lacks_triton"; then install triton; fi
