#!/usr/bin/env bash
# Runs the GPU tests from a checkout, which need not be installed. They need no network and no plugin of pytest's.
# Usage: [PYTHON=python3] scripts/test_gpu.sh [pytest's arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
# The settings in pyproject.toml that are for plugins are left out. Without a GPU it fails, rather than skip all.
exec "${PYTHON:-python3}" -m pytest tests/gpu -m gpu --require-gpu -ra --tb=short -p no:cacheprovider \
    -o addopts="--strict-markers --import-mode=importlib" -W "ignore:Unknown config option" "$@"
