#!/usr/bin/env bash
# Waits for the hosts' ssh servers, then runs experiments on them.
# Usage: head.sh KEY_FOLDER HOSTFILE NAME [OPTIONS...]
set -euo pipefail
[ $# -ge 3 ] || { echo "Usage: head.sh KEY_FOLDER HOSTFILE NAME [OPTIONS...]" >&2; exit 2; }
keys=$(realpath "$1") hostfile=$(realpath "$2")
shift 2

# horovodrun and mpirun call plain `ssh`. This one reads and writes nothing of the user's.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cat > "$scratch/config" <<END
IdentityFile "$keys/user"
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile "$keys/known_hosts"
UpdateHostKeys no
BatchMode yes
ConnectTimeout 5
END
printf '#!/bin/sh\nexec %q -F %q "$@"\n' "$(command -v ssh)" "$scratch/config" > "$scratch/ssh"
chmod +x "$scratch/ssh"
export PATH="$scratch:$PATH"

deadline=$((SECONDS + 60))
while read -r host _ || [ -n "$host" ]; do
    [[ -n "$host" && "$host" != \#* ]] || continue
    until ssh -n -- "$host" true 2> "$scratch/error"; do
        if ((SECONDS > deadline)); then
            echo "head.sh: no ssh to $host in 60 s ($(cat "$scratch/error")). Start node.sh there." >&2
            exit 1
        fi
        sleep 0.5
    done
done < "$hostfile"

PYTHONPATH="$(dirname "$(realpath "$0")")/.." python -m experiments "$@" --hostfile "$hostfile"
