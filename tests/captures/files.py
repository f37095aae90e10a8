"""Small capture files, and what tshark makes of one."""

import struct
import subprocess
from contextlib import suppress

import tiled
from tests.support.needs import need_tool

START = 1_700_000_000 * 10**9


def udp_frame(payload, port=9000, source_port=5000, sender=0):
    """From 192.0.2.2, or from one of the hosts that `sender` numbers."""
    source = (0xC6120000 + sender if sender else 0xC0000202).to_bytes(4)
    udp = struct.pack(">HHHH", source_port, port, 8 + len(payload), 0) + payload
    ip = struct.pack(">BxH4xBB2x", 0x45, 20 + len(udp), 64, 17) + source + bytes([192, 0, 2, 1])
    return bytes(12) + b"\x08\x00" + ip + udp


def write_frames(path, timed_frames, link=1, order="<"):
    """Times are nanoseconds from START."""
    with open(path, "wb") as file:
        file.write(struct.pack(f"{order}IHH8xII", 0xA1B23C4D, 2, 4, 262144, link))
        for time, frame in timed_frames:
            when = divmod(START + time, 10**9)
            file.write(struct.pack(f"{order}4I", *when, len(frame), len(frame)) + frame)
    return path


def cooked(ip, interface=None, way=0):
    """As a capture on `any` has an IP packet: with the older header, if there is no interface."""
    kind = 0x0800 if ip[0] >> 4 == 4 else 0x86DD
    if interface is None:
        return struct.pack(">HHH8xH", way, 1, 6, kind) + ip
    return struct.pack(">H2xIHBB8x", kind, interface, 1, way, 6) + ip


def block(order, kind, body, **options):
    """Of pcapng. Each option is named by an underscore and its code."""
    body += bytes(-len(body) % 4)
    for code, value in options.items():
        body += (
            struct.pack(f"{order}HH", int(code[1:]), len(value)) + value + bytes(-len(value) % 4)
        )
    return struct.pack(f"{order}II{len(body)}sI", kind, len(body) + 12, body, len(body) + 12)


def section(*interfaces, program="dumpcap"):
    start = block("<", 0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1), _4=program.encode())
    link = struct.pack("<HHI", 1, 0, 0)
    return start + b"".join(block("<", 1, link, _2=name.encode()) for name in interfaces)


def packet_block(frame, interface=0, dropped=0, way=0):
    head = struct.pack("<5I", interface, 0, 1, len(frame), len(frame))
    return block("<", 6, head + frame, _2=struct.pack("<I", way), _4=struct.pack("<Q", dropped))


def statistics_block(received, dropped, interface=0, began=0):
    counts = {"_2": began, "_4": received, "_5": dropped}
    options = {code: struct.pack("<Q", count) for code, count in counts.items()}
    return block("<", 5, struct.pack("<3I", interface, 0, 1), **options)


def channel_of(path, payloads, **options):
    """Each is bytes, a microsecond after the one before, or (microseconds, bytes)."""
    timed = [each if isinstance(each, tuple) else (n, each) for n, each in enumerate(payloads)]
    frames = ((1000 * time, udp_frame(payload)) for time, payload in timed)
    return tiled.open_pcap(write_frames(path, frames), **options)


def datagrams(channel):
    """Each one's time, source, destination and payload."""
    found = []
    with suppress(EOFError):
        while True:
            batch = channel.recv_batch()
            sources = [batch.source(index) for index in range(len(batch))]
            ends = [tuple(each) for each in sources], [each.local for each in sources]
            found += zip(batch.timestamps.tolist(), *ends, batch.payloads(), strict=True)
    return found


def tshark(path, *fields, options=(), may_be_cut=False):
    command = [need_tool("tshark"), "-n", "-r", path, "-T", "fields", *options]
    command += [f"-e{field}" for field in fields]
    done = subprocess.run(command, capture_output=True, text=True)
    if not (may_be_cut and "cut short" in done.stderr):
        done.check_returncode()
    return [line.split("\t") for line in done.stdout.splitlines()]


def by_tshark(path):
    """The time, ports and payload of each datagram that no ICMP error quotes."""
    fields = "frame.time_epoch", "udp.srcport", "udp.dstport", "udp.payload"
    rows = tshark(path, *fields, options=["-Y", "udp && !icmp && !icmpv6", "-E", "occurrence=f"])
    return [
        (int(time.replace(".", "") or 0), int(source), int(port), bytes.fromhex(payload))
        for time, source, port, payload in rows
    ]


def by_tiled(path, **options):
    with tiled.open_pcap(path, **options) as channel:
        return [(time, source[1], to[1], data) for time, source, to, data in datagrams(channel)]
