# shellcheck shell=bash
# Shared by the scripts beside it. A cluster lives in one "box": private net, mount, pid, uts and ipc
# namespaces with no route out. Killing the box's pid 1 ends every process, mount and link in it.
# Each node is a box within it, with its own host name, address and pid 1, on the bridge br0.
NET=10.77.0
HEAD_ADDRESS=$NET.1
HEAD_MAC=02:00:00:77:00:01
INIT='while :; do sleep 3600 & wait; done' # As pid 1, bash reaps orphans.

node_address() { echo "$NET.$((10 + $1))"; }
node_mac() { printf '02:00:00:77:01:%02x\n' "$1"; }

die() {
    echo "$*" >&2
    exit 1
}

# until_ok SECONDS COMMAND...
until_ok() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "timed out: $*" >&2; return 1; }
        sleep 0.1
    done
}

# daemon LOG COMMAND...
daemon() { setsid -f "${@:2}" </dev/null >>"$1" 2>&1; }

# box PIDFILE [UNSHARE FLAGS...]: starts a box. PIDFILE gets its pid 1, as the caller sees it.
box() {
    local file=$1 outer inner
    shift
    setsid unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc "$@" \
        bash -c "$INIT" "box:$file" </dev/null >/dev/null 2>&1 &
    outer=$!
    disown
    until inner=$(pgrep -P "$outer") && [ "$(cat "/proc/$inner/comm")" = bash ]; do
        kill -0 "$outer" 2>/dev/null || die "could not make namespaces"
        sleep 0.02
    done
    echo "$inner" >"$file"
}

# enter PIDFILE COMMAND...
enter() { nsenter --target "$(cat "$1")" --all "${@:2}"; }

# The command line is checked so that a stale file cannot name another process.
box_alive() { [ -f "$1" ] && grep -qaF "box:$1" "/proc/$(cat "$1")/cmdline" 2>/dev/null; }

box_kill() {
    box_alive "$1" || return 0
    local pid
    pid=$(cat "$1")
    kill -9 "$pid"
    until_ok 30 test ! -e "/proc/$pid"
    rm -f "$1"
}

# head_setup SCRATCH NODES, in the cluster's box: the bridge, the hosts' names and a private /run.
# Neighbours are permanent, since a failed ARP would turn a silent cut into "No route to host".
head_setup() {
    local scratch=$1 nodes=$2 i
    hostname head
    ip link set lo up
    ip link add br0 type bridge
    ip addr add "$HEAD_ADDRESS/24" dev br0
    ip link set br0 address "$HEAD_MAC" up
    # A bridge whose last port goes loses its carrier.
    ip link add keep0 type veth peer name keep1
    ip link set keep0 master br0 up
    ip link set keep1 up
    printf '%s\n' "127.0.0.1 localhost" "$HEAD_ADDRESS head" >"$scratch/hosts"
    echo "neigh replace $HEAD_ADDRESS lladdr $HEAD_MAC dev eth0" >"$scratch/neighbours"
    for i in $(seq "$nodes"); do
        echo "$(node_address "$i") n$i" >>"$scratch/hosts"
        echo "neigh replace $(node_address "$i") lladdr $(node_mac "$i") dev eth0" >>"$scratch/neighbours"
        ip neigh replace "$(node_address "$i")" lladdr "$(node_mac "$i")" dev br0
    done
    echo "nameserver 127.0.0.1" >"$scratch/resolv.conf"
    mount --bind "$scratch/hosts" /etc/hosts
    mount --bind "$scratch/resolv.conf" /etc/resolv.conf
    mount -t tmpfs -o mode=755 tmpfs /run
}

# node_box SCRATCH I [UNSHARE FLAGS...], in the cluster's box: makes the node nI, whose port on the bridge is vI.
node_box() {
    local scratch=$1 i=$2 file=$1/n$2/pid
    ! box_alive "$file" || die "n$i is already up"
    mkdir -p "$scratch/n$i"
    box "$file" "${@:3}"
    ip link del "v$i" 2>/dev/null || true
    ip link add "v$i" type veth peer name eth0 address "$(node_mac "$i")" netns "$(cat "$file")"
    ip link set "v$i" master br0 up
    enter "$file" hostname "n$i"
    printf '%s\n' "link set lo up" "addr add $(node_address "$i")/24 dev eth0" "link set eth0 up" |
        cat - "$scratch/neighbours" | enter "$file" ip -batch -
}
