#!/usr/bin/env bash
# Runs a host's ssh server in the foreground. It admits the key from keys.sh, and nothing else.
# Usage: node.sh KEY_FOLDER [ADDRESS]
set -euo pipefail
keys=$(realpath "${1:?give the folder that keys.sh filled}")

mkdir -p /run/sshd
exec /usr/sbin/sshd -D -e -f /dev/null \
    -o "ListenAddress=${2:-0.0.0.0}" \
    -o "HostKey=\"$keys/host\"" \
    -o "AuthorizedKeysFile=\"$keys/user.pub\"" \
    -o "SetEnv=\"PATH=$PATH\"" \
    -o AuthenticationMethods=publickey \
    -o DisableForwarding=yes \
    -o PermitUserRC=no \
    -o StrictModes=no \
    -o PidFile=none \
    -o LogLevel=ERROR
