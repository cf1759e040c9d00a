#!/bin/bash
# setup.sh FOLDER: Asterisk and the baresip softphone, unpacked from Debian unstable into FOLDER.
# Stable has no Asterisk. Apt works on a state of its own here, so nothing is installed on the
# machine, and the programs start through the loader of the C library that came with them.
set -euo pipefail
folder=$1
state=$folder/apt

mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p) || {
    echo "These tests need a Debian machine, whose apt sources name a mirror." >&2
    exit 1
}
rm -rf "$folder"
mkdir -p "$state"/{lists/partial,archives/partial,none} "$folder/root" "$folder/bin"
touch "$state/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror unstable main" >"$state/sources.list"

private_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/none" \
        -o Dir::State="$state" -o Dir::State::Status="$state/status" -o Dir::Cache="$state" \
        -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 "$@"
}
private_apt update
private_apt install --download-only --no-install-recommends -y asterisk baresip-core
for package in "$state"/archives/*.deb; do
    dpkg-deb -x "$package" "$folder/root"
done
rm -rf "$state"

libraries=$(echo "$folder"/root/usr/lib/*-linux-gnu)
loader=$(echo "$libraries"/ld-linux-*)
for program in sbin/asterisk bin/baresip; do
    printf '#!/bin/sh\nexec %q --library-path %q %q "$@"\n' \
        "$loader" "$libraries:$folder/root/usr/lib" "$folder/root/usr/$program" >"$folder/bin/${program#*/}"
done
chmod +x "$folder"/bin/*
