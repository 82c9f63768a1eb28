#!/bin/sh
# Usage: install_uv.sh PYTHON DIRECTORY. Installs DIRECTORY/bin/uv with any Python 3.
set -eu
python=$1 directory=$2
case $python in [!/]*/*) python=$PWD/$python ;; esac
# Inside the project, a pyenv shim obeys .python-version, and fails if that version is missing.
cd /

install_uv() { "$@" install --quiet --upgrade --target "$directory" "uv>=0.14,<0.15"; }

if "$python" -m pip --version >/dev/null 2>&1; then
  install_uv "$python" -m pip
elif "$python" -m venv "$directory/venv" >/dev/null 2>&1; then
  install_uv "$directory/venv/bin/python" -m pip
else # Debian's python3 has neither pip nor ensurepip. The zipapp is pip's own standalone build.
  mkdir -p "$directory"
  "$python" -c "import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])" \
    "${PIP_ZIPAPP_URL:-https://bootstrap.pypa.io/pip/pip.pyz}" "$directory/pip.pyz"
  install_uv "$python" "$directory/pip.pyz"
fi
