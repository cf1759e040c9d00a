#!/bin/bash
# setup.sh FOLDER: Kokoro's voices, from its makers' npm package. One download gives all 54.
set -euo pipefail

if ! command -v npm >/dev/null; then
    apt-get update -qq
    apt-get install -qq -y nodejs npm
fi
mkdir -p "$1"
cd "$1"
archive=$(npm pack --silent --no-update-notifier kokoro-js@1.2.1)
tar -xzf "$archive" --strip-components 1 package/voices
rm "$archive"
