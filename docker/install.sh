#!/bin/sh
# Installs Suffice and vLLM into a new virtual environment: install.sh gpu|cpu DIRECTORY
# It needs only uv, which provides the Python version in .python-version.
set -eu
extra=${1:?usage: install.sh gpu|cpu DIRECTORY}
environment_directory=$(realpath -m "${2:?usage: install.sh gpu|cpu DIRECTORY}")
cd "$(dirname "$0")/.."

case $extra in
  gpu) set -- ;;
  cpu) set -- --overrides cpu-overrides.txt ;;
  *) echo "unknown extra '$extra': expected gpu or cpu" >&2; exit 2 ;;
esac

uv venv --python "$(cat .python-version)" "$environment_directory"
export VIRTUAL_ENV="$environment_directory"
if [ "$extra" = cpu ]; then
  uv pip install "$(grep ^torch== cpu-overrides.txt)" --torch-backend cpu ||
    echo "PyTorch's CPU index is unreachable: installing the larger build from PyPI."
fi
uv pip install ".[$extra]" "$@"
