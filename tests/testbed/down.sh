#!/usr/bin/env bash
# down.sh SCRATCH: stops a cluster of any kind and removes its cgroups. Leaves the logs.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
scratch=$(realpath "$1")
box_kill "$scratch/box.pid"
if [ -f "$scratch/cgroups" ]; then
    while read -r cgroup; do
        [ ! -d "$cgroup" ] || until_ok 20 find "$cgroup" -depth -type d -delete
    done <"$scratch/cgroups"
    rm "$scratch/cgroups"
fi
