#!/usr/bin/env bash
# Makes a cluster's keys in a folder that all its hosts can read, unless they are there already.
# Usage: keys.sh FOLDER
set -euo pipefail
folder=${1:?give a folder for the keys}

umask 077
mkdir -p "$folder"
for name in host user; do
    [ -f "$folder/$name" ] || ssh-keygen -q -t ed25519 -N "" -C "$name" -f "$folder/$name"
done
echo "* $(cat "$folder/host.pub")" > "$folder/known_hosts"
