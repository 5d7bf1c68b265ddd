#!/usr/bin/env bash
# guest.sh CACHE COMMAND...: runs COMMAND in this folder, in an emulated machine that has the Soft-RoCE device
# rxe0, no network, and this machine's files read-only. Fails if COMMAND fails.
# The first run puts Debian's kernel in CACHE. .ci/rdma.sh lists the packages that this needs.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [ "$(uname -m)" != x86_64 ]; then
    echo "Skipped the Soft-RoCE tests: their guest runs this machine's programs, and is x86_64."
    exit 0
fi
for tool in qemu-system-x86_64 busybox cpio depmod rdma apt-get; do
    command -v $tool >/dev/null || { echo "The guest needs $tool. On Debian, run .ci/rdma.sh as root." >&2; exit 1; }
done
mkdir -p "$1"
cache=$(realpath "$1")
shift
work=$(mktemp -d "$cache/run.XXXXXX")
trap 'rm -rf "$work"' EXIT

fetch_kernel() {
    local package version
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ && !seen++ {print $2}')
    (cd "$work" && apt-get -qq -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg -x "$work"/linux-image*.deb "$work/debian"
    [ -e "$work/debian/lib" ] || ln -s usr/lib "$work/debian/lib"
    version=$(ls "$work/debian/lib/modules")
    depmod -b "$work/debian" "$version"
    mkdir -p "$work/kernel/modules"
    # rdma_rxe asks for crc32 only when a device is added, and the guest has no modprobe to answer it.
    modprobe -d "$work/debian" -S "$version" --show-depends -a \
        virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe |
        awk '/^insmod/ && !seen[$2]++ {printf "%s %02d\n", $2, NR}' |
        while read -r file order; do cp "$file" "$work/kernel/modules/$order-${file##*/}"; done
    cp "$work/debian/boot/vmlinuz-$version" "$work/kernel/vmlinuz"
    mv "$work/kernel" "$cache/kernel"
}
[ -d "$cache/kernel" ] || fetch_kernel

mkdir -p "$work"/root/{bin,host}
cp "$(command -v busybox)" "$work/root/bin/"
cp -r "$cache/kernel/modules" "$work/root/"
cat >"$work/root/job" <<JOB
set -e
ip link set lo up
ip link add fabric type dummy
ip address add 192.0.2.1/24 dev fabric
ip link set fabric up
rdma link add rxe0 type rxe netdev fabric
cd $(printf %q "$PWD")
$(printf '%q ' "$@")
JOB
cat >"$work/root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir -p /host/dev/shm
mount -t tmpfs shm /host/dev/shm
PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/dev/shm LANG=C.UTF-8 /bin/chroot /host /bin/bash -c "$(cat /job)"
echo "guest exit status: $?"
poweroff -f
INIT
chmod +x "$work/root/init"
(cd "$work/root" && find . | cpio -o -H newc --quiet) >"$work/initrd"

# One processor: emulating several brings races of the emulator's own. no_timer_check lets a busy host boot it.
timeout "${GUEST_SECONDS:-600}" qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 1G \
    -nodefaults -nic none -display none -serial stdio -no-reboot \
    -kernel "$cache/kernel/vmlinuz" -initrd "$work/initrd" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    </dev/null | tee "$work/console"
grep -q 'guest exit status: 0' "$work/console"
