#!/bin/bash
# setup.sh FOLDER: Debian's Chromium and Firefox, and Playwright, which downloads no browser.
# The tests import Playwright from FOLDER, so it is installed for the Python that runs them.
set -euo pipefail
folder=$1
here=$(cd "$(dirname "$0")" && pwd)

if ! type "${CHROMIUM:-chromium}" firefox-esr pulseaudio &>/dev/null; then
    apt-get update -qq
    apt-get install -qq -y --no-install-recommends chromium firefox-esr pulseaudio fonts-inter
fi
uv pip install --quiet --compile-bytecode --python python3 --target "$folder" -r "$here/requirements.txt"
