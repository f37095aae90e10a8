"""What is known of each driver's XDP.

A row comes from the functions that `source` names, under drivers/net in Linux 5.10, 6.1, 6.12 and
7.3, and from running it in the lab where QEMU has the card. A version is the oldest in which the
feature was read or run, which may be later than the first that had it.
"""

from typing import Final, NamedTuple

Version = tuple[int, ...]

ALWAYS: Final[Version] = (5, 10)
NEVER: Final[Version] = (1 << 16,)
ANY_MTU: Final = 1 << 16


class Driver(NamedTuple):
    source: str
    native: Version = ALWAYS  # it runs a program, and can redirect to a socket
    drops_redirects: bool = False  # before `native`, it takes the program and drops those frames
    largest_mtu: int = ANY_MTU  # for native mode with each frame in one buffer
    multi_buffer: Version = NEVER  # native mode takes any MTU

    zero_copy: Version = NEVER
    zero_copy_multi_buffer: Version = NEVER
    rounds_chunks: bool = False  # the card uses only a chunk's whole KiB, so it needs large ones
    sends_when_polled: bool = False  # a busy poll of the receive queue sends too
    needs_dma_api: bool = False  # the hypervisor must offer VIRTIO_F_ACCESS_PLATFORM

    needs_half_its_queues: bool = False  # it keeps the other half for XDP to send on
    adds_queues: bool = False  # a pair for each CPU while it has a program, if it has that many
    # In native mode it drops frames above `largest_mtu` that land in buffers from before that.
    keeps_old_buffers: bool = False
    forgets_program: bool = False  # at each reset, though the kernel still lists it
    refuses_merging: bool = False  # LRO and hardware GRO must be off
    passes_program_on: bool = False  # to a VF, whose frames our sockets reject with no count

    # With rx-vlan-filter on, it refuses VLANs that were not added. i40e and ice, for example, do
    # so only from the first that is.
    filters_vlans: bool = False

    unfinished_checksums: bool = False  # they come only from this machine, and are accepted
    paravirtual: bool = False  # it may bring unfinished checksums and bad ones alike
    # In copy mode the kernel gives a frame no header offsets, and most drivers need them for this.
    sums_copied_frames: bool = False
    # In zero copy it reads the request for a checksum only from the first frame of each few.
    sums_by_session: bool = False
    has_clock: bool = True  # False if it offers timestamps that come from no clock of its own


UNKNOWN: Final = Driver("")

_INTEL_3K: Final = 3072 - 26
_INTEL_MULTI_BUFFER: Final = Driver(
    "",
    largest_mtu=_INTEL_3K,
    multi_buffer=(6, 12),
    zero_copy=ALWAYS,
    zero_copy_multi_buffer=(6, 12),  # 6.1 caps the card at one buffer, and it drops longer frames
    sends_when_polled=True,
)
_NO_XDP: Final = Driver("no ndo_bpf", native=NEVER)

DRIVERS: Final = {
    "bnxt_en": Driver("bnxt_xdp_set", largest_mtu=3502, multi_buffer=(6, 1)),
    "e1000": _NO_XDP,
    "e1000e": _NO_XDP._replace(filters_vlans=True),
    "ena": Driver(
        "ena_xdp_allowed, ena_xdp_execute",
        native=(5, 11),
        drops_redirects=True,
        largest_mtu=3498,
        needs_half_its_queues=True,
    ),
    "gve": Driver(
        "gve_verify_xdp_configuration, gve_set_netdev_xdp_features",
        native=(6, 12),
        largest_mtu=2032,
        needs_half_its_queues=True,
        refuses_merging=True,
    ),
    "hv_netvsc": Driver(
        "netvsc_bpf, netvsc_xdp_set, netvsc_run_xdp",
        native=(6, 1),
        drops_redirects=True,
        largest_mtu=3506,
        refuses_merging=True,
        passes_program_on=True,
        paravirtual=True,
    ),
    "i40e": _INTEL_MULTI_BUFFER._replace(source="i40e_xdp_setup, i40e_configure_rx_ring"),
    "ice": _INTEL_MULTI_BUFFER._replace(source="ice_xdp_setup_prog, ice_setup_rx_ctx"),
    "igb": Driver(
        "igb_xdp_setup, igb_setup_srrctl, igb_xsk_wakeup",
        largest_mtu=_INTEL_3K,
        zero_copy=(6, 18),
        rounds_chunks=True,
        filters_vlans=True,
    ),
    "igc": Driver(
        "igc_xdp_set_prog, igc_configure_rx_ring",
        native=(6, 1),
        largest_mtu=1500,
        zero_copy=(6, 1),
        rounds_chunks=True,
    ),
    "ixgbe": Driver(
        "ixgbe_xdp_setup, ixgbe_configure_srrctl",
        largest_mtu=3072 - 22,
        zero_copy=ALWAYS,
        rounds_chunks=True,
        sends_when_polled=True,
        refuses_merging=True,
        filters_vlans=True,
    ),
    "ixgbevf": Driver("ixgbevf_run_xdp", native=NEVER, drops_redirects=True),
    "mlx4_en": Driver("mlx4_en_process_rx_cq", native=(6, 1), drops_redirects=True),
    "mlx5_core": Driver(
        "mlx5e_xdp_allowed, mlx5e_validate_xsk_param, mlx5e_xmit_xdp_frame_mpwqe",
        largest_mtu=3498,
        multi_buffer=(6, 12),  # 6.1 refuses it on a striding queue, which is the default
        zero_copy=(6, 1),  # 5.10 numbers those queues apart, and sends no traffic to them
        sends_when_polled=True,
        refuses_merging=True,
        sums_copied_frames=True,
        sums_by_session=True,
        filters_vlans=True,
    ),
    "nfp": Driver("nfp_nfd3_rx", native=NEVER, drops_redirects=True),
    "nicvf": Driver("nicvf_xdp_rx", native=NEVER, drops_redirects=True),
    "veth": Driver(
        "veth_xdp_set, veth_xdp_rx_timestamp",
        largest_mtu=3506,
        multi_buffer=(6, 1),
        unfinished_checksums=True,
        sums_copied_frames=True,
        has_clock=False,
    ),
    "vif": Driver("xennet_run_xdp", paravirtual=True),
    "virtio_net": Driver(
        "virtnet_xdp_set, mergeable_xdp_get_buf, virtnet_xsk_{pool_enable,pool_disable,wakeup}",
        largest_mtu=3506,
        multi_buffer=(6, 12),
        zero_copy=(6, 18),
        needs_dma_api=True,
        adds_queues=True,
        keeps_old_buffers=True,
        unfinished_checksums=True,
    ),
    "vmxnet3": Driver(
        "vmxnet3_xdp_set, vmxnet3_rq_cleanup_all",
        native=(6, 12),
        largest_mtu=3494,
        forgets_program=True,
        filters_vlans=True,
    ),
}


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
