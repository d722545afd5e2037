#!/bin/sh
# usage: install.sh VENV [TORCH_INDEX]
# Installs the checkout that holds this file into a new virtual environment, and checks that it loads.
set -eu
venv=$1
index=${2:-}
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

python -m venv "$venv"
if [ -n "$index" ]; then
    "$venv/bin/pip" install --index-url "$index" torch torchvision
fi
# If the index's torch is too old, stop: pip would otherwise replace it with PyPI's.
"$venv/bin/pip" freeze | sed -n '/^torch/p' > "$venv/torch.txt"
"$venv/bin/pip" install --constraint "$venv/torch.txt" "$(cd "$(dirname "$0")/.." && pwd)"

# The check must leave nothing in HOME that another user id could not replace.
scratch=$(mktemp -d)
HOME=$scratch TMPDIR=$scratch "$venv/bin/lightning_xai" sweep smoke.yaml --dry_run
rm -r "$scratch"
