#!/usr/bin/env bash
# Usage: with_qt.sh VENV COMMAND...
# On Python 3.11, envpool's Procgen needs Qt 5. If that is missing, root gets it installed, and
# other users get the same packages unpacked into VENV. Then the command runs.
set -euo pipefail
venv=$(cd "$1" && pwd)
shift
qt=$venv/qt
if [ -d "$qt/usr" ]; then
  export LD_LIBRARY_PATH=$qt/usr/lib/$(uname -m)-linux-gnu:$qt/lib/$(uname -m)-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
check='import ctypes, sys; sys.version_info >= (3, 12) or ctypes.CDLL("libQt5Gui.so.5")'
if "$venv/bin/python" -c "$check" 2>/dev/null; then
  exec "$@"
fi
if [ -d "$qt/usr" ] || ! command -v apt-get >/dev/null; then
  echo "The Procgen tests need Qt 5. Install it, or remove .venv and run: make test PYTHON=python3.12" >&2
  exit 1
fi

if [ "$(id -u)" = 0 ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libqt5gui5
  exec "$@"
fi
mkdir -p "$qt"/{lists,archives}/partial
apt=(apt-get -qq -o Debug::NoLocking=1 -o Dir::State::lists="$qt/lists" -o Dir::Cache="$qt")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends libqt5gui5
for package in "$qt"/archives/*.deb; do
  dpkg --extract "$package" "$qt"
done
exec "$0" "$venv" "$@"
