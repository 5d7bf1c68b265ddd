#!/usr/bin/env bash
# The Debian packages that build the verbs module and run `make test-rdma`. Needs root.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
packages=(libibverbs-dev ibverbs-providers)
if [ "$(uname -m)" = x86_64 ]; then
    packages+=(qemu-system-x86 busybox-static cpio kmod iproute2)
fi
apt=(apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=120)
"${apt[@]}" update
"${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null
