#!/usr/bin/env bash
# Runs `pip install`, but fails rather than replace what an image has built for its own CUDA.
# Usage: deploy/install-in-image.sh ARGUMENTS_OF_PIP...
set -euo pipefail

keep=$(mktemp)
trap 'rm "$keep"' EXIT
built='torch|torchvision|(pytorch.)?triton|transformer.engine[a-z0-9_-]*|flash.attn|apex|numpy'
python -m pip list --format=freeze | grep -iE "^($built)==" >"$keep"
# These two have the same files, so no version of the one may join the other.
if grep -qi '^pytorch.triton==' "$keep" && ! grep -qi '^triton==' "$keep"; then echo 'triton<0' >>"$keep"; fi

# This takes the place of the image's own constraints, which may hold back packages that we need newer.
PIP_CONSTRAINT=$keep python -m pip install --no-cache-dir "$@"
