"""Slow tests of installing and of AArch64, for scripts/test-install and scripts/test-arm64.

Their files are named check_*, so that a plain pytest does not collect them.

    package     Debian 12 with Linux 6.18 and systemd, under QEMU: install; serve by xdp on veth,
                from hugetlbfs; upgrade under traffic with nothing lost; remove; purge
    system      the same guest: scripts/install; pools kept across a restart; --uninstall
    container   the image, as buildah builds it; both pods in namespaces, with their manifests'
                users, capabilities and volumes; what each capability is needed for
    kubernetes  that image on Kubernetes 1.34 with containerd: the probes; Prometheus; an echo from
                a pod with no privilege; a rolling update under traffic
    tutorial    the tutorial as it is typed, in a fresh Debian 12: from a wheel and from a git
                URL. Its last step boots that Debian, with systemd and a virtio card

Emulation is slow, so the first two copy compiled code from a build outside the guest.

On AArch64 the guest's clock counts instructions, so that slow emulation sets off no time-out, and
its two CPUs take turns. --wall-clock runs both at once, as the test of threads needs. Tests that
need PyPI or Linux 6.3 are left out, and so are merged datagrams from the virtual NIC's peer.
"""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
HOME = CHECKOUT / ".tools" / "deploy"
PACKAGES, WHEELS = HOME / "packages", HOME / "wheels"
