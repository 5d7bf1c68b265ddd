#!/usr/bin/env bash
# k8s-up.sh SCRATCH [NODES=2]: a private Kubernetes cluster with real kubelets. Needs root, cgroup v1, and on
# PATH what .ci/clusters.sh installs. There is no pod network, so pods need hostNetwork. The images are
# local.test/pause:1 and local.test/host:1, which is empty until the host's /usr is mounted in it.
#   Use it:           in.sh SCRATCH kubectl ...
#   Boot n2 again:    in.sh SCRATCH k8s-up.sh SCRATCH 2 node
#   Stop it:          down.sh SCRATCH
set -euo pipefail
here=$(dirname "$(realpath "$0")")
. "$here/lib.sh"
mkdir -p "$1"
scratch=$(realpath "$1")

# child_cgroup PID NAME: moves this shell to a new child of PID's cgroup in each hierarchy, so that the
# caller's limits still apply. Prints the new cgroups.
child_cgroup() {
    local controller path cgroup
    while IFS=: read -r _ controller path; do
        controller=${controller#name=}
        cgroup=/sys/fs/cgroup/${controller:-unified}${path%/}/$2
        mkdir -p "$cgroup"
        echo "$cgroup"
        if [ "$controller" = cpuset ]; then
            cat "$cgroup/../cpuset.cpus" >"$cgroup/cpuset.cpus"
            cat "$cgroup/../cpuset.mems" >"$cgroup/cpuset.mems"
        fi
        echo 0 >"$cgroup/cgroup.procs"
    done <<<"$(cat "/proc/$1/cgroup")"
}

# In a box with a cgroup namespace: shows only its own subtree under /sys/fs/cgroup.
remount_cgroups() {
    local controller
    umount --lazy /sys
    mount -t sysfs sysfs /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controller _; do
        case $controller in
        "") mount --mkdir -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
        name=*) mount --mkdir -t cgroup -o "none,$controller" cgroup "/sys/fs/cgroup/${controller#name=}" ;;
        *) mount --mkdir -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller" ;;
        esac
    done </proc/self/cgroup
}

# The kubelet would write these machine-wide settings. It gets private files that already hold its values.
mask_sysctls() {
    local setting name file
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        name=${setting%=*}
        file=/run/sysctl.${name##*/}
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/$name"
    done
}

make_credentials() {
    local token
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -keyout tls.key -out tls.crt -subj /CN=head \
        -addext "subjectAltName=IP:$HEAD_ADDRESS,IP:127.0.0.1,DNS:head" 2>/dev/null
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens.csv
    cat >"$KUBECONFIG" <<END
apiVersion: v1
kind: Config
current-context: test
clusters:
  - name: test
    cluster: {server: "https://$HEAD_ADDRESS:6443", certificate-authority-data: $(base64 -w0 tls.crt)}
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin, namespace: default}}]
END
}

# image_config COMMAND_AS_JSON
image_config() {
    cat <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/usr/sbin:/usr/bin"], "Cmd": $1},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <img/layer.tar | cut -c1-64)"]}}
END
}

# Two images, as `docker save` writes them, from one layer: a static busybox, and links into /usr.
make_images() {
    local link
    mkdir -p img/root/{usr,tmp,etc,root,bb}
    cp "$(command -v busybox)" img/root/bb/busybox
    for link in bin sbin lib lib64; do ln -s "usr/$link" "img/root/$link"; done
    chmod 1777 img/root/tmp
    echo root:x:0:0::/root:/bin/sh >img/root/etc/passwd
    tar -C img/root -cf img/layer.tar .
    image_config '["/bb/busybox", "sleep", "2147483647"]' >img/pause.json
    image_config '["/bb/busybox", "sh"]' >img/host.json
    cat >img/manifest.json <<END
[{"Config": "pause.json", "RepoTags": ["local.test/pause:1"], "Layers": ["layer.tar"]},
 {"Config": "host.json", "RepoTags": ["local.test/host:1"], "Layers": ["layer.tar"]}]
END
    tar -C img -cf images.tar manifest.json pause.json host.json layer.tar
}

configure_nodes() {
    mkdir -p cni
    # No pod uses this network, but a node without one never turns Ready.
    echo '{"cniVersion": "0.3.1", "name": "lo", "plugins": [{"type": "loopback"}]}' >cni/10-lo.conflist
    cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "local.test/pause:1"
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    conf_dir = "$scratch/cni"
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
volumePluginDir: /var/lib/kubelet/flex
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
nodeStatusUpdateFrequency: 2s
nodeLeaseDurationSeconds: 8
END
}

# In the node's box.
start_kubelet() {
    local folder=$scratch/n$1 path
    remount_cgroups
    mount -t tmpfs -o mode=755 tmpfs /run
    for path in /var/lib /var/log; do
        mkdir -p "$folder$path"
        mount --bind "$folder$path" "$path"
    done
    mount --make-rshared /
    mask_sysctls
    daemon "$folder/containerd.log" containerd --config "$scratch/containerd.toml"
    until_ok 30 ctr version
    ctr -n k8s.io images import "$scratch/images.tar" >/dev/null
    daemon "$folder/kubelet.log" kubelet --config "$scratch/kubelet.yaml" --kubeconfig "$KUBECONFIG" \
        --node-ip "$(node_address "$1")" --cert-dir /var/lib/kubelet/pki
}

start_node() (
    child_cgroup 1 "n$1" >/dev/null
    node_box "$scratch" "$1" --cgroup
    enter "$scratch/n$1/pid" "$here/k8s-up.sh" "$scratch" "$1" kubelet
)

all_ready() {
    [ "$(kubectl get nodes --no-headers | grep -cw Ready)" = "$1" ] &&
        [ -z "$(kubectl get nodes -o 'jsonpath={..taints}')" ] &&
        kubectl get serviceaccount default
}

start_head() {
    remount_cgroups
    head_setup "$scratch" "$1"
    cd "$scratch"
    rm -rf etcd img n[0-9]*
    make_credentials
    daemon etcd.log etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379
    daemon apiserver.log kube-apiserver --etcd-servers http://127.0.0.1:2379 \
        --advertise-address "$HEAD_ADDRESS" --bind-address "$HEAD_ADDRESS" \
        --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv \
        --authorization-mode RBAC --service-account-key-file tls.crt \
        --service-account-signing-key-file tls.key --service-account-issuer https://head \
        --service-cluster-ip-range 10.78.0.0/24 --kubelet-preferred-address-types InternalIP \
        --default-not-ready-toleration-seconds 5 --default-unreachable-toleration-seconds 5
    make_images
    configure_nodes
    until_ok 120 kubectl get --raw /readyz
    daemon scheduler.log kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
    daemon controller.log kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false \
        --secure-port 0 --service-account-private-key-file tls.key --root-ca-file tls.crt \
        --flex-volume-plugin-dir "$scratch/flex" --node-monitor-period 1s --node-monitor-grace-period 10s
    for i in $(seq "$1"); do start_node "$i"; done
    until_ok 120 all_ready "$1"
}

case ${3:-} in
"")
    ! box_alive "$scratch/box.pid" || die "a cluster is already up in $scratch"
    [ -d /sys/fs/cgroup/memory ] || die "this needs cgroup v1"
    kubelet=$(command -v kubelet) || die "kubelet is not on PATH"
    mkdir -p "$scratch/home/.kube"
    printf '%s\n' "PATH=${kubelet%/*}:/usr/sbin:/usr/bin:/sbin:/bin" "KUBECONFIG=$scratch/home/.kube/config" \
        >"$scratch/env"
    child_cgroup $$ "k8s-test-$$" >"$scratch/cgroups"
    box "$scratch/box.pid" --cgroup
    exec "$here/in.sh" "$scratch" "$here/k8s-up.sh" "$scratch" "${2:-2}" head
    ;;
head) start_head "$2" ;;
node) start_node "$2" ;;
kubelet) start_kubelet "$2" ;;
*) die "usage: k8s-up.sh SCRATCH [NODES]" ;;
esac
