#!/usr/bin/env bash
# in.sh SCRATCH COMMAND...: runs COMMAND on the cluster's head, with a scratch HOME. Of the caller's
# environment it gets only PYTHONPATH and OTPTORCH_*. It is a child of this process, and is killed with it.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
scratch=$(realpath "$1")
shift
box_alive "$scratch/box.pid" || die "no cluster is up in $scratch"
mapfile -t variables <"$scratch/env"
for name in ${PYTHONPATH+PYTHONPATH} "${!OTPTORCH_@}"; do variables+=("$name=${!name}"); done
exec nsenter --target "$(cat "$scratch/box.pid")" --all setpriv --pdeathsig KILL \
    env -C "$PWD" -i LANG=C.UTF-8 HOME="$scratch/home" USER=root "${variables[@]}" "$@"
