#!/usr/bin/env bash
# Installs what tests/testbed needs to run Slurm and Kubernetes. Needs root. Starts no service.
set -euo pipefail
cd "$(dirname "$0")/.."

debian() (
    export DEBIAN_FRONTEND=noninteractive
    # Debian starts a daemon when it is installed, unless this program forbids it.
    policy=/usr/sbin/policy-rc.d
    [ ! -e $policy ] || mv $policy $policy.saved
    trap 'rm $policy; [ ! -e $policy.saved ] || mv $policy.saved $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
    apt=(apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=120)
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge \
        containerd runc busybox-static openssl iproute2 procps >/dev/null
)

kubernetes() {
    [ ! -e .vendor/kubernetes.done ] || return 0
    rm -rf .vendor/kubernetes
    timeout 300 micromamba create --quiet --yes --prefix "$PWD/.vendor/kubernetes" --channel conda-forge \
        kubernetes-server=1.34 kubernetes-client=1.34 etcd
    touch .vendor/kubernetes.done
}

mkdir -p .vendor
debian
kubernetes
