"""Which mode a device gets, what keeps it from a better one, and the cure for each."""

from collections.abc import Iterator, Sequence
from typing import Final, Literal

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.providers.base import Advice
from tiled.providers.xdp.device import Device
from tiled.providers.xdp.drivers import NEVER, UNKNOWN, dotted
from tiled.providers.xdp.layout import FRAMING, HEADROOM, LARGE_CHUNK

Mode = Literal["zero-copy", "copy", "generic"]

KIB: Final = 1024
TIMESTAMP_HEADER: Final = 16  # that igb and igc may write in front of a frame
SLOWER: Final = {
    "copy": "is in copy mode, which is slower than zero copy",
    "generic": "is in generic mode, which is little faster than a socket",
}


def zero_copy_mtu(device: Device, stride: int) -> int:
    """The largest MTU whose frames the card writes into one chunk. It drops or cuts others."""
    known, room = device.known, stride - HEADROOM
    if known.rounds_chunks or known is UNKNOWN:
        room = room // KIB * KIB - TIMESTAMP_HEADER
    return min(room - FRAMING, known.largest_mtu)


def chains_in_zero_copy(device: Device) -> bool:
    is_trusted = device.kernel >= device.known.zero_copy_multi_buffer
    return is_trusted and device.features.zero_copy_pieces > 1


def _lower_mtu(device: Device, mtu: int, what: str) -> Advice:
    text = f"{device.driver} has {what} only up to an MTU of {mtu}, and this one's is {device.mtu}"
    return Advice(text, f"ip link set {device.quoted} mtu {mtu}")


def _no_redirect(device: Device) -> Advice:
    known, driver = device.known, device.driver or "its driver"
    lack = "drops what XDP redirects" if known.drops_redirects else "has no native XDP"
    if device.kernel < known.native < NEVER:
        return Advice(f"{driver} {lack} in this kernel (Linux {dotted(known.native)} cures that)")
    if driver == "gve":
        return Advice(
            "gve has no native XDP with this machine type's queue format (GQI-QPL has it, and "
            "DQO-RDA in Linux 7.3)"
        )
    if driver == "veth":
        return Advice(
            "a veth needs as many receive queues as its peer has send queues (ethtool -L)"
        )
    return Advice(f"{driver} {lack} (another card cures that)")


def native_obstacles(device: Device) -> Iterator[Advice]:
    known, features, queues = device.known, device.features, device.queues
    if not features.redirects:
        yield _no_redirect(device)
        return
    if device.mtu > known.largest_mtu and not features.multi_buffer:
        yield _lower_mtu(device, known.largest_mtu, "native XDP")
    if known.needs_half_its_queues and 2 * queues.receive > queues.most:
        text = f"{device.driver} needs half of its {queues.most} queues free for native XDP"
        yield Advice(text, device.with_queues(queues.most // 2) if queues.most > 1 else None)
    if known.refuses_merging and device.has_lro:
        text = f"{device.driver} has no native XDP while LRO is on"
        yield Advice(text, f"ethtool -K {device.quoted} lro off")
    if known.refuses_merging and device.has_hardware_gro:
        text = f"{device.driver} has no native XDP while hardware GRO is on"
        yield Advice(text, f"ethtool -K {device.quoted} rx-gro-hw off")


def _zero_copy_obstacles(device: Device) -> Iterator[Advice]:
    known, driver = device.known, device.driver
    if device.kernel < known.zero_copy < NEVER:
        yield Advice(
            f"the zero copy of {driver} is known to work from Linux {dotted(known.zero_copy)}"
        )
    elif not device.features.zero_copy:
        yield Advice(f"{driver} has no zero copy")
    elif known.zero_copy == NEVER:
        yield Advice(
            f"the zero copy of {driver} is not known to be safe (try it with `tiled selftest "
            '--xdp-mode zero-copy`, then set xdp_mode = "zero-copy")'
        )
    if not device.has_dma_api:
        yield Advice(f"{driver} has zero copy only with the hypervisor's iommu_platform=on")
    yield from _too_long_for_zero_copy(device)


def _too_long_for_zero_copy(device: Device) -> Iterator[Advice]:
    mtu = zero_copy_mtu(device, LARGE_CHUNK)
    if device.mtu > mtu and not chains_in_zero_copy(device):
        yield _lower_mtu(device, mtu, "zero copy")


def _reason_for_generic(device: Device) -> Advice | None:
    """Why `auto` stays out of a native mode that the driver would grant."""
    known, driver = device.known, device.driver
    if known.passes_program_on:
        text = f"native XDP on {driver} would leave its VF's frames to the kernel"
        return Advice(f'{text} (with no VF, set xdp_mode = "copy")')
    if known.keeps_old_buffers and device.mtu > known.largest_mtu and device.features.multi_buffer:
        text = (
            f"native XDP on {driver} would drop the host's jumbo frames too, until each queue has "
            'used up its old buffers (to accept that, set xdp_mode = "copy")'
        )
        return Advice(text, f"ip link set {device.quoted} mtu {known.largest_mtu}")
    return None


def obstacles(device: Device, mode: Mode, *, named: bool) -> list[Advice]:
    """Why the mode will not work, or why `auto` does not take it."""
    if mode == "generic":
        return []
    found = list(native_obstacles(device))
    if not named and (reason := _reason_for_generic(device)):
        return [reason]
    return found if found or mode == "copy" else list(_zero_copy_obstacles(device))


def _is_worth_trying(device: Device, mode: Mode, *, named: bool) -> bool:
    """A driver may know better than our table, so it is asked, unless a yes would lose frames."""
    if mode == "generic":
        return True
    if not device.features.redirects and (device.reported or device.known.drops_redirects):
        return False
    if not named:
        is_known_safe = mode == "copy" or not obstacles(device, mode, named=False)
        return is_known_safe and not _reason_for_generic(device)
    return mode == "copy" or not any(_too_long_for_zero_copy(device))


def explain(causes: Sequence[Advice], opening: str) -> Advice:
    """One piece of advice from several causes, whose cures are all needed."""
    cures = dict.fromkeys(each.cure for each in causes if each.cure)
    texts = dict.fromkeys(each.text for each in causes)
    return Advice(f"{opening}: {'; '.join(texts)}.", " && ".join(cures) or None)


def refusal(devices: Sequence[Device], mode: Mode, otherwise: str) -> ResourceError:
    """For a named mode. `otherwise` is the cause if we know of none."""
    causes = [each for device in devices for each in obstacles(device, mode, named=True)]
    names = " and ".join(device.name for device in devices)
    why = explain(causes or [Advice(otherwise)], f"the driver of {names} refuses {mode} mode")
    return ResourceError(f'{why} With xdp_mode = "auto", tiled takes the best mode that it has.')


def modes_to_try(devices: Sequence[Device], settings: InterfaceConfig) -> list[Mode]:
    """The best first. Raises ResourceError for a named one that would lose frames."""
    if (named := settings.xdp_mode) != "auto":
        if not all(_is_worth_trying(device, named, named=True) for device in devices):
            raise refusal(devices, named, "it would lose frames")
        return [named]
    modes: list[Mode] = ["zero-copy", "copy", "generic"]
    return [
        mode
        for mode in modes
        if all(_is_worth_trying(device, mode, named=False) for device in devices)
    ]


def expected_mode(devices: Sequence[Device], settings: InterfaceConfig) -> Mode:
    """The one that the driver is likely to grant."""
    modes = modes_to_try(devices, settings)
    is_named = settings.xdp_mode != "auto"
    return next(
        mode
        for mode in modes
        if is_named or not any(obstacles(device, mode, named=False) for device in devices)
    )


def why_not_better(device: Device, mode: Mode, refused: str) -> Iterator[Advice]:
    """For `auto`. `refused` says what went wrong with the next better mode, if that was tried."""
    could_do_zero_copy = device.known.zero_copy != NEVER or device.features.zero_copy
    if mode == "generic" or (mode == "copy" and could_do_zero_copy):
        better: Mode = "copy" if mode == "generic" else "zero-copy"
        causes = obstacles(device, better, named=False)
        if causes or refused:
            yield explain(causes or [Advice(refused)], f"{device.name} {SLOWER[mode]}")
