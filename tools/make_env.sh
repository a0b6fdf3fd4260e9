#!/bin/sh
# Build an environment from a list of pins: make_env.sh FOLDER LIST
set -eu
venv=$1
lock=$2
name=$(basename "$venv")

echo "==> Setting up the $name environment"
uv venv --quiet --clear --python 3.11 "$venv"
# The CPU build of torch: from the configured index or wheel folder if that has it, or else from PyTorch's own index.
torch=$(grep '^torch==' "$lock")
uv pip install --quiet --python "$venv" --no-deps "$torch" 2>/dev/null ||
    uv pip install --quiet --python "$venv" --no-deps --torch-backend cpu "$torch"
uv pip install --quiet --python "$venv" --no-deps --requirements "$lock"
if grep -q '^vllm\|^sglang\|^unsloth' "$lock"; then
    # Multimodal models import torchvision. Its usual build imports beside the CPU build of torch once this file,
    # which describes two GPU operators, is out of the way.
    uv pip install --quiet --python "$venv" --no-deps torchvision==0.28.0
    registrations=$venv/lib/python3.11/site-packages/torchvision/_meta_registrations.py
    rm "$registrations" && touch "$registrations"
fi
# OpenRLHF installs its own tests, and they would be imported in place of ours.
rm -rf "$venv/lib/python3.11/site-packages/tests"
case $name in
fastchat | official | sglang*) ;;
*) uv pip install --quiet --python "$venv" --no-deps --editable . ;;
esac
