#!/bin/sh
# What makes the guest a node: node.sh FOLDER ADDRESS
# FOLDER has the settings that cluster.py wrote, and in bin/ the programs. The disk has the images.
set -eu
folder=$1 address=$2
[ "$TILED_VM" ]
export PATH=$folder/bin:/usr/sbin:/usr/bin

modprobe --all virtio_net virtio_blk ext4 veth
ip address add "$address/24" dev eth0
ip link set eth0 up
hostname node
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --mkdir /dev/vda /var/lib/containerd
mount --mkdir -t tmpfs kubelet /var/lib/kubelet
mount --make-rshared /

containerd --config "$folder/containerd.toml" &
until ctr version >/dev/null 2>&1; do sleep 1; done
exec kubelet --config "$folder/kubelet.yaml" --kubeconfig "$folder/kubeconfig" \
    --node-ip "$address" --hostname-override node --housekeeping-interval 60s
