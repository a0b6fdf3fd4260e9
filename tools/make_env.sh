#!/bin/sh
# Build .venvs/NAME from requirements/NAME.txt.
set -eu
name=$1
venv=.venvs/$name
lock=requirements/$name.txt

echo "==> Setting up the $name environment"
uv venv --quiet --clear --python 3.11 "$venv"
# The CPU build of torch: from the configured index or wheel folder if that has it, or else from PyTorch's own index.
torch=$(grep '^torch==' "$lock")
uv pip install --quiet --python "$venv" --no-deps "$torch" 2>/dev/null ||
    uv pip install --quiet --python "$venv" --no-deps --torch-backend cpu "$torch"
uv pip install --quiet --python "$venv" --no-deps --requirements "$lock"
grep -q '^vllm' "$lock" || uv pip install --quiet --python "$venv" --no-deps --editable .
