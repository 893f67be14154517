#!/bin/bash
# Creates .venv, builds and installs this checkout into it, and runs examples/digits.py.
#   --install-only   also install what development needs, and run nothing
# PYTHON names the interpreter for a new .venv. An existing one is reused.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "error: $1" >&2
  exit "${2:-1}"
}

case "$*" in
  "") extras=examples ;;
  --install-only) extras=dev ;;
  -h | --help) sed -n '2,4s/^# //p' "scripts/setup.sh" && exit ;;
  *) fail "usage: scripts/setup.sh [--install-only]" 2 ;;
esac

command -v "${CXX:-c++}" >/dev/null ||
  fail "the emulator needs a C++17 compiler. On Debian or Ubuntu: sudo apt-get install g++"

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$python is missing or older than 3.10. Name another with PYTHON=python3.12"
  "$python" -m venv .venv ||
    fail "cannot create .venv. On Debian or Ubuntu: sudo apt-get install python3-venv"
fi

pip=(.venv/bin/python -m pip --disable-pip-version-check install --quiet)
# The oldest supported pair. ExecuTorch 1.6 would replace this torch, even a CPU build, with 2.15.
torch=torch==2.13.0 executorch=executorch==1.5.1
# On its own first, or pip downloads one torch after another to suit ExecuTorch and torchao.
echo "== Installing PyTorch (a few GB, the first time)"
"${pip[@]}" "$torch"
echo "== Building and installing torch-ethosu"
"${pip[@]}" "$torch" "$executorch" --editable ".[$extras]"

if [[ $extras == examples ]]; then
  echo "== Training, compiling and running examples/digits.py"
  .venv/bin/python examples/digits.py
  echo
  echo "Next: source .venv/bin/activate && torch-ethosu --help"
fi
