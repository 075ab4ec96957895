#!/bin/sh
# Makes a virtual environment with the Python that .python-version names. uv finds that Python, or downloads it.
#   make-venv.sh DIRECTORY    from the directory that contains .python-version
set -eu
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
version=$(cat .python-version)
# In another directory, because pyenv runs no Python where .python-version names one that is not installed.
(cd "$tools" && python3 -m venv . && bin/python -m pip install --quiet uv)
"$tools/bin/uv" run --quiet --no-project --isolated --python "$version" python -m venv --clear "$1"
