"""Captures as channels. Scapy makes the frames, editcap the files, and tshark is the oracle."""

import asyncio
import gzip
import random
import struct
import subprocess
from contextlib import suppress

import numba
import numpy as np
import pytest
from scapy.contrib.mpls import MPLS
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import (
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    PadN,
    fragment6,
)
from scapy.layers.l2 import GRE, LLC, SNAP, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Dot3, Ether
from scapy.packet import Raw

import tiled
from tests.captures.files import (
    START,
    block,
    by_tiled,
    by_tshark,
    channel_of,
    cooked,
    datagrams,
    packet_block,
    section,
    statistics_block,
    tshark,
    udp_frame,
    write_frames,
)
from tests.client.talk import is_readable, numbered
from tests.support.needs import need_tool, size

MACS = {"src": "02:00:00:00:00:02", "dst": "02:00:00:00:00:01"}
FOUR, SIX = IP(src="192.0.2.2", dst="192.0.2.1"), IPv6(src="2001:db8::2", dst="2001:db8::1")


def udp(length):
    return UDP(sport=40000, dport=17000) / Raw(random.Random(length).randbytes(length))


def ip_packets():
    """Ten datagrams."""
    pieces = fragment(FOUR / udp(5000), 1000) + fragment6(
        SIX / IPv6ExtHdrFragment(id=7) / udp(4001), 1280
    )
    random.Random(1).shuffle(pieces)
    with_options = FOUR.copy()
    with_options.options = [IPOption_NOP()] * 8
    long_header = IPv6ExtHdrDestOpt(options=[PadN(optdata=bytes(250))] * 2)
    return [
        *(FOUR / udp(0), FOUR / udp(1), SIX / udp(100), with_options / udp(9)),
        *(SIX / IPv6ExtHdrHopByHop() / udp(10), SIX / long_header / udp(11)),
        *(FOUR / GRE(key_present=1) / SIX / udp(12), SIX / FOUR / udp(13)),
        *(FOUR / TCP(), FOUR / ICMP(type=3) / FOUR / udp(14), *pieces),
    ]


def ethernet_frames():
    """Sixteen datagrams."""
    return [
        *(bytes(Ether(**MACS) / packet).ljust(60, b"\0") for packet in ip_packets()),
        bytes(Ether(**MACS) / Dot1Q(vlan=5) / FOUR / udp(20)),
        bytes(Ether(**MACS) / Dot1AD(vlan=4) / Dot1Q(vlan=5) / SIX / udp(21)),
        bytes(Ether(**MACS) / MPLS(label=99, s=0) / MPLS(label=98) / FOUR / udp(22)),
        bytes(Ether(**MACS, type=0x894F))
        + bytes.fromhex("0fc20201 00000101")
        + bytes(FOUR / udp(24)),
        bytes(Ether(**MACS, type=0x88E5))
        + bytes.fromhex("0000 00000001 0800")
        + bytes(FOUR / udp(25))
        + bytes(16),
        bytes(Dot3(**MACS) / LLC() / SNAP() / FOUR / udp(23)),
    ]


def wrapped_frames():
    """Behind switches' timestamps and tags, and in tunnels. Each has one datagram."""
    macs, inner = bytes(Ether(**MACS))[:12], bytes(Ether(**MACS) / FOUR / udp(30))

    def tunnel(port, header):
        return bytes(Ether(**MACS) / SIX / UDP(sport=50000, dport=port) / bytes.fromhex(header))

    tags = "d28b 0001 0010 6553f100 00000007", "d28b 0001 0120 f100 00000007", "8926 80010002"
    tags += "893f 000000010002", "8909 0101 0001 0005", "f1c1 00000009", "892f 00340001"
    bridges = "88e7 00000101", "22f3 0020 00010002", "8847 00063140 00000000"
    return [
        *(macs + bytes.fromhex(tag) + inner[12:] for tag in tags),
        *(macs + bytes.fromhex(header) + inner for header in bridges),
        tunnel(4789, "08000000 00000700" + inner.hex()),
        tunnel(4790, "0c000001 00000700" + inner[14:].hex()),
        tunnel(6081, "02006558 00000700 01020301 00000000" + inner.hex()),
        tunnel(6081, "00000800 00000700" + inner[14:].hex()),
        bytes(Ether(**MACS) / IP(src="192.0.2.2", dst="192.0.2.1", proto=97) / (b"\x30\0" + inner)),
    ]


def timed(frames):
    return [(1_234_567_891 * number // 10, frame) for number, frame in enumerate(frames)]


def converted(path, kind):
    subprocess.run([need_tool("editcap"), "-F", kind, path, f"{path}.{kind}"], check=True)
    return path.with_name(f"{path.name}.{kind}")


@pytest.mark.parametrize("kind", ["nsecpcap", "pcap", "modpcap", "pcapng", "big", "gzip"])
def test_each_file_format_gives_what_tshark_finds(kind, tmp_path):
    path = write_frames(
        tmp_path / "f", timed(ethernet_frames()), order=">" if kind == "big" else "<"
    )
    if kind == "gzip":
        path.write_bytes(gzip.compress(converted(path, "pcapng").read_bytes()))
    elif kind != "big":
        path = converted(path, kind)
    assert by_tiled(path) == by_tshark(path) and len(by_tiled(path)) == 16


def test_sections_of_either_byte_order_with_any_resolution_and_blocks_of_any_kind(tmp_path):
    content, frame = b"", udp_frame(b"odd")
    for order, resolution, ticks in (
        (">", 0x8A, 5 << 38 | 512),
        ("<", 3, 1234567),
        (">", 12, 10**16),
    ):
        content += block(order, 0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))
        content += block(order, 1, struct.pack(f"{order}HHI", 101, 0, 0))
        options = struct.pack(f"{order}HHB3xHHq4x", 9, 1, resolution, 14, 8, 1000)
        content += block(order, 1, struct.pack(f"{order}HHI", 1, 0, 0) + options)
        content += block(order, 0x777, bytes(3 << 20))
        rest = struct.pack(f"{order}4I", *divmod(ticks, 1 << 32), len(frame), len(frame)) + frame
        content += block(order, 6, struct.pack(f"{order}I", 1) + rest)
        content += block(order, 2, struct.pack(f"{order}HH", 1, 0) + rest)
    (tmp_path / "f").write_bytes(content)
    assert by_tiled(tmp_path / "f") == by_tshark(tmp_path / "f")
    assert len(by_tiled(tmp_path / "f")) == 6


@pytest.mark.parametrize("link", [0, 101, 105, 113, 239, 258, 276])
def test_links_other_than_ethernet(link, tmp_path):
    def framed(packet):
        kind, family = (0x800, 2) if packet.version == 4 else (0x86DD, 24)
        heads = {113: CookedLinux(proto=kind), 276: CookedLinuxV2(proto=kind), 101: b""}
        heads[105] = b"\x88\x02" + bytes(24) + bytes(LLC() / SNAP(code=kind))
        heads[239] = struct.pack(
            "<B3xHH4xHH", 2 if kind == 0x800 else 10, 5, 10, 4 + len(packet), 9
        )
        heads[258] = struct.pack("<III96x", 108, 1, 1) + bytes(Ether(**MACS, type=kind))
        return bytes(heads.get(link, struct.pack("<I", family))) + bytes(packet)

    path = write_frames(tmp_path / "f", timed(map(framed, ip_packets())), link)
    assert by_tiled(path) == by_tshark(path) and len(by_tiled(path)) == 10
    with tiled.open_pcap(path) as channel:
        batch = channel.recv_batch()
        assert bytes(Ether(bytes(batch.frame(2)))[UDP].payload) == batch.payloads()[2]


def test_switch_headers_and_tunnels_are_read_through(tmp_path):
    path = write_frames(tmp_path / "f", timed(wrapped_frames()))
    theirs = tshark(
        path, "udp.payload", options=["-E", "occurrence=l", "-d", "mpls.label==99,pwethcw"]
    )
    found = [row[3] for row in by_tiled(path)]
    assert found == [bytes.fromhex(row[0]) for row in theirs] == [bytes(udp(30).payload)] * 15


def test_a_tunnels_port_gives_its_own_packets_if_asked_for_or_if_they_are_no_tunnel(tmp_path):
    path = write_frames(tmp_path / "f", timed([*wrapped_frames(), udp_frame(bytes(40), 4789)]))
    assert [len(row[3]) for row in by_tiled(path, ports=4789)] == [80, 40]
    assert by_tiled(path)[-1][2:] == (4789, bytes(40))


def test_frames_that_cannot_be_looked_into_are_named_and_are_no_empty_capture(tmp_path, caplog):
    hidden = [bytes(12) + b"\x88\xb5" + udp_frame(b"x")[14:]] * 3
    hidden += [bytes(Ether(**MACS) / IP(src="192.0.2.2", dst="192.0.2.1", proto=50) / bytes(20))]
    plain = [bytes(Ether(**MACS) / FOUR / TCP())]
    with pytest.raises(tiled.BadCapture, match="3 frames of EtherType 0x88b5, 1 frame of IPsec"):
        by_tiled(write_frames(tmp_path / "f", timed(hidden + plain)))
    caplog.clear()
    with tiled.open_pcap(
        write_frames(tmp_path / "f", timed([*hidden, *plain, udp_frame(b"")]))
    ) as channel:
        assert len(datagrams(channel)) == 1
        assert channel.passed_over == {"EtherType 0x88b5": 3, "IPsec ESP": 1, "TCP": 1}
    assert "EtherType 0x88b5" in caplog.text and "TCP" not in caplog.text
    assert (
        not by_tiled(write_frames(tmp_path / "f", timed(plain))) and "1 frame of TCP" in caplog.text
    )


def test_ports_and_groups_choose_by_destination(tmp_path):
    places = [(host, port) for host in ("239.1.1.1", "239.1.1.2", "192.0.2.1") for port in (7, 8)]
    frames = [bytes(Ether(**MACS) / IP(src="192.0.2.2", dst=h) / UDP(dport=p)) for h, p in places]
    path = write_frames(tmp_path / "f", timed(frames))

    def chosen(**keys):
        with tiled.open_pcap(path, **keys) as channel:
            found = [places.index(row[2]) for row in datagrams(channel)]
            assert channel.stats()["filtered"] == 6 - len(found)
            return found

    assert chosen(ports=[8]) == chosen(ports=np.array([8])) == chosen(ports="8-9") == [1, 3, 5]
    assert chosen(groups=["239.1.1.1+1"]) == [0, 1, 2, 3]
    assert chosen(groups=["239.1.1.1:8", "239.1.1.2"], ports=7) == [1, 2]
    assert chosen(groups={"group": "239.1.1.2", "source": "192.0.2.2"}) == [2, 3]
    assert chosen(groups={"group": "239.1.1.2", "source": "192.0.2.3"}) == []
    assert chosen(sources="192.0.2.0/30", ports=7) == [0, 2, 4]
    assert chosen(sources=["192.0.2.3", "2001:db8::/32"]) == []
    for wrong in {"ports": [70000]}, {"ports": 0}, {"groups": []}, {"sources": []}:
        with pytest.raises(tiled.ConfigError, match="open_pcap"):
            chosen(**wrong)
    named = {"groups": {"group": "239.1.1.2", "interface": "eth0"}}
    for unanswerable in named, {"interface": "eth0"}, {"interface": 1}, {"direction": "out"}:
        with pytest.raises(tiled.ConfigError, match="does not"):
            chosen(**unanswerable)


@pytest.mark.parametrize("kind", ["pcap", "pcapng", "gzip"])
def test_a_file_that_is_cut_short_gives_its_whole_packets_and_then_says_so(kind, tmp_path):
    payloads = [random.Random(number).randbytes(1000) for number in range(3000)]
    path = write_frames(tmp_path / "f", timed(map(udp_frame, payloads)))
    content = (
        gzip.compress(path.read_bytes()) if kind == "gzip" else converted(path, kind).read_bytes()
    )
    path.write_bytes(content[:-500])
    found = []
    with tiled.open_pcap(path) as channel, pytest.raises(tiled.BadCapture, match="cut short"):
        while True:
            found += channel.recv_batch().payloads()
    assert found == payloads[:2999]


@pytest.mark.parametrize(
    "content",
    [b"", b"ab", b"some words, and no packets", gzip.compress(b"x" * 99)],
    ids=["empty", "short", "text", "compressed"],  # gzip's bytes hold the time
)
def test_what_is_no_capture_is_refused_by_name(content, tmp_path):
    (tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(tiled.BadCapture, match=r"notes\.txt' is no capture"):
        tiled.open_pcap(tmp_path / "notes.txt")


def test_what_cannot_be_read_is_counted_and_said(tmp_path, caplog):
    with pytest.raises(tiled.BadCapture, match="link type 7,"):
        tiled.open_pcap(write_frames(tmp_path / "arcnet", [], 7))
    half = bytes(Ether(**MACS) / fragment(FOUR / udp(100), 64)[0])
    lying = udp_frame(b"abc").replace(b"\x00\x0b", b"\x00\x0c")
    path = write_frames(tmp_path / "f", timed([udp_frame(bytes(200)), half, lying, udp_frame(b"")]))
    subprocess.run([need_tool("editcap"), "-s", "128", path, tmp_path / "cut"], check=True)
    with tiled.open_pcap(tmp_path / "cut") as channel:
        assert len(datagrams(channel)) == 1
        counted = {key for key, count in channel.stats().items() if count == 1}
    assert counted == {"datagrams", "truncated", "fragments", "incomplete", "malformed"}
    assert "1 frame cut short" in caplog.text and "lack fragments" in caplog.text


def test_a_long_file_of_the_smallest_and_of_fragmented_datagrams(tmp_path):
    large = [bytes(each) for each in fragment(FOUR / udp(65000), 9000)]
    frames = [udp_frame(b"")[14:]] * 70_000 + large * 60
    found = by_tiled(write_frames(tmp_path / "f", enumerate(frames), 101))
    assert [row[3] for row in found] == [b""] * 70_000 + [bytes(udp(65000).payload)] * 60


def test_code_for_a_channel_runs_on_a_capture_and_its_sends_are_kept(tmp_path):
    sent, payloads = [], numbered(3000, size=1000)
    with channel_of(tmp_path / "f", payloads, sent=sent) as channel:
        assert is_readable(channel) and tiled.wait([channel]) == [channel]
        data, address = channel.recvfrom(timeout=0)
        channel.sendto(data, address)
        with pytest.raises(EOFError):
            while True:
                channel.reply(channel.recv_batch(700, minimum=500))
    assert sent == [(payload, ("192.0.2.2", 5000)) for payload in payloads]
    with pytest.raises(tiled.ChannelClosed):
        channel.recv_batch()


def test_a_capture_in_numba_and_in_asyncio(tmp_path):
    @numba.njit(nogil=True)
    def add_up(channel, totals):
        while True:
            batch = channel.recv_batch(timeout=0.0)
            for index in range(len(batch)):
                totals[0] += batch.read(index, np.int64)
                totals[1] = batch.timestamp(index)

    totals = np.zeros(2, np.int64)
    with channel_of(tmp_path / "f", numbered(50_000)) as channel, pytest.raises(EOFError):
        add_up(channel, totals)
    assert totals.tolist() == [sum(range(50_000)), START + 49_999_000]

    async def collect():
        found, ended = [], asyncio.get_running_loop().create_future()

        class Collecting(asyncio.DatagramProtocol):
            connection_lost = ended.set_result

            def datagram_received(self, data, _):
                found.append(data)

        await tiled.aio.create_datagram_endpoint(Collecting, tiled.open_pcap(tmp_path / "f"))
        assert await asyncio.wait_for(ended, 60) is None
        return found

    assert asyncio.run(collect()) == numbered(50_000)


def test_fuzzed_files_give_only_bytes_that_are_there(tmp_path):
    path, chance, delivered = (
        write_frames(tmp_path / "f", timed(ethernet_frames())),
        random.Random(1),
        0,
    )
    seeds = [path.read_bytes(), converted(path, "pcapng").read_bytes()]
    seeds.append(write_frames(path, timed(wrapped_frames())).read_bytes())
    on_any = [cooked(frame[14:], n) for frame in ethernet_frames()[:8] for n in (2, 3)]
    seeds.append(write_frames(path, enumerate(on_any), 276).read_bytes())
    noted = [packet_block(udp_frame(b"x"), dropped=3, way=1), statistics_block(9, 9)] * 5
    seeds.append(section("eth0", program="tiled 1") + b"".join(noted))
    for _ in range(size(1000, 30_000)):
        content = bytearray(chance.choice(seeds))
        for _ in range(chance.choice([1, 10, 200])):
            at = int(len(content) * chance.random() ** 3)
            content[at] = chance.choice(
                [0, 255, 17, 44, 47, content[at] ^ 1 << chance.randrange(8)]
            )
        path.write_bytes(content)
        with suppress(tiled.BadCapture, EOFError), tiled.open_pcap(path) as channel:
            while True:
                batch = channel.recv_batch()
                delivered += len(batch.sources)
                assert all(len(each) > 900 or each in content for each in batch.payloads())
    assert delivered > 2000
