#!/usr/bin/env bash
# sky-up.sh SCRATCH [NODES=3]: a private Slurm cluster, with sshd and a SkyPilot API server on its head.
# Needs sky-prepare.sh, what slurm-up.sh needs, and Debian's openssh-server and rsync.
#   Use it:           in.sh SCRATCH sky launch --infra slurm ...
#   Boot n2 again:    in.sh SCRATCH sky-up.sh SCRATCH 2 node
#   Stop it:          down.sh SCRATCH
set -euo pipefail
here=$(dirname "$(realpath "$0")")
. "$here/lib.sh"
mkdir -p "$1"
scratch=$(realpath "$1")
tools=$(realpath "$here/../../.vendor/sky")

start_slurm() {
    # A host downloads uv unless it is in HOME, which is new for each SkyPilot cluster.
    cat >"$scratch/prolog" <<END
#!/bin/sh
cd "$scratch/home/.sky_clusters/\$SLURM_JOB_NAME" 2>/dev/null || exit 0
mkdir -p .local/bin && ln -s "$tools/skyvenv/bin/uv" .local/bin/ 2>/dev/null
exit 0
END
    chmod +x "$scratch/prolog"
    EXTRA_CONF="TaskProlog=$scratch/prolog" "$here/slurm-up.sh" "$scratch" "$1"
    cat >"$scratch/env" <<END
PATH=$tools/skyvenv/bin:/usr/sbin:/usr/bin:/sbin:/bin
SLURM_CONF=$scratch/slurm.conf
SKYPILOT_DISABLE_USAGE_COLLECTION=1
SKYPILOT_POD_CPU_CORE_LIMIT=2
SKYPILOT_POD_MEMORY_GB_LIMIT=6
PIP_NO_INDEX=1
PIP_FIND_LINKS=$tools/wheels
END
}

# sshd and ~root ignore HOME, and must not lead to the real one.
move_home() { enter "$scratch/n$1/pid" mount --bind "$scratch/passwd" /etc/passwd; }

start_sshd() {
    mkdir -p ~/.ssh /run/sshd
    ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/host
    ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/login
    cp ~/.ssh/login.pub ~/.ssh/authorized_keys
    cat >"$scratch/uv.toml" <<END
no-index = true
offline = true
python-downloads = "never"
find-links = ["$tools/wheels"]
END
    local variables=(
        "SLURM_CONF=$scratch/slurm.conf" SKYPILOT_DISABLE_USAGE_COLLECTION=1
        "PATH=/usr/sbin:/usr/bin:/sbin:/bin:$tools/py310/bin"
        "UV_CONFIG_FILE=$scratch/uv.toml" "UV_PYTHON_SEARCH_PATH=$tools/py310/bin:/usr/bin"
    )
    cat >"$scratch/sshd_config" <<END
ListenAddress 127.0.0.1:2222
HostKey $HOME/.ssh/host
PidFile /run/sshd.pid
StrictModes no
PasswordAuthentication no
MaxSessions 100
SetEnv ${variables[*]}
END
    /usr/sbin/sshd -f "$scratch/sshd_config" -E "$scratch/sshd.log"
}

start_skypilot() {
    mkdir -p ~/.slurm ~/.sky/catalogs/v8/common
    printf '%s\n' "Host test" "HostName 127.0.0.1" "Port 2222" "User root" "IdentityFile $HOME/.ssh/login" \
        >~/.slurm/config
    echo '{allowed_clouds: [slurm], slurm: {cluster_configs: {test: {tmpdir: /var/tmp}}}}' >~/.sky/config.yaml
    # SkyPilot would download these two: the newest release's number, and the names of accelerators.
    echo "{\"release_version\": null, \"cached_at\": $(date +%s)}" >~/.sky/version_cache.json
    printf '%s\n' AcceleratorName,Clouds "H100,\"['Slurm']\"" >~/.sky/catalogs/v8/common/accelerators.csv
    { sky api start && sky check slurm; } </dev/null >"$scratch/sky-start.log" 2>&1 ||
        die "$(cat "$scratch/sky-start.log")"
}

case ${3:-} in
"")
    ! box_alive "$scratch/box.pid" || die "a cluster is already up in $scratch"
    rm -rf "$scratch/home"
    start_slurm "${2:-3}"
    exec "$here/in.sh" "$scratch" "$here/sky-up.sh" "$scratch" "${2:-3}" head
    ;;
head)
    sed "/^root:/s|:/root:|:$HOME:|" /etc/passwd >"$scratch/passwd"
    mount --bind "$scratch/passwd" /etc/passwd
    for i in $(seq "$2"); do move_home "$i"; done
    start_sshd
    start_skypilot
    ;;
node) "$here/slurm-up.sh" "$scratch" "$2" node ;; # It inherits the head's mounts.
*) die "usage: sky-up.sh SCRATCH [NODES]" ;;
esac
