"""The cards that the model can be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    part: int  # the PCI device id
    firmware: tuple[int, int, int]
    inline_header: int  # how many of a frame's bytes the work request must hold
    entry_size: int  # of a completion. The host picks it, through MLX5_CQE_SIZE.
    catches_first_fragment: bool
    clock_khz: int  # 0 for a card that gives no timestamps
    checksums: bool = True
    tunnels: bool = True
    compression: bool = True
    strides: bool = True
    multi_packet: bool = True  # in its enhanced form
    spares_loopback: bool = True  # it turns frames round only while it is open twice
    is_virtual_function: bool = False
    pins_for_writing: bool = False  # the virtual NIC's kernel does, like Linux 6.1


PROFILES = {
    "older": Profile(
        *(0x1015, (14, 32, 1010), 18, 64, True, 156_250),
        multi_packet=False,
        spares_loopback=False,
        pins_for_writing=True,
    ),
    "newer": Profile(0x101D, (22, 39, 1002), 0, 128, False, 1_000_000),
    "bare": Profile(0x1014, (12, 28, 2006), 18, 64, False, 0, *[False] * 6),
}

# Those of the lab. Each catches first fragments, which is the harder case.
LAB_PROFILES = {
    "connectx": Profile(0x1017, (16, 35, 4030), 0, 64, True, 156_250),
    "connectx4lx": PROFILES["older"],
    "connectx_vf": Profile(0x1018, (16, 35, 4030), 0, 64, True, 156_250, is_virtual_function=True),
}
