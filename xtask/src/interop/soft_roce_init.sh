#!/bin/busybox sh
# The first process of the guest: makes two software RoCE devices, runs the job, and powers off.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

mkdir /host
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm /host/dev/job
mount -t tmpfs tmpfs /host/dev/shm
mount -t 9p -o trans=virtio job /host/dev/job

# There is no network card. The addresses are from the ranges that are kept for documentation.
ip link set lo up
index=0
for address in 192.0.2.1 198.51.100.1; do
    ip link add "cable$index" type dummy
    ip link set "cable$index" mtu 9000 up
    ip address add "$address/24" dev "cable$index"
    PATH=/usr/bin:/usr/sbin chroot /host env rdma link add "rxe$index" type rxe netdev "cable$index"
    index=$((index + 1))
done

# The second serial port is the emulator's standard output.
exec >/host/dev/ttyS1 2>&1
stty raw <&1
code=0
chroot /host /bin/bash -c 'mapfile -d "" words </dev/job/command; exec "${words[@]}"' \
    </host/dev/null || code=$?
echo "$code" >/host/dev/job/code
# Changing the port's settings waits until all output has left.
stty raw <&1
poweroff -f
