"""A tile lets a steady one-way stream gather, and nothing else."""

import itertools
import socket

import pytest
from msgspec.structs import replace

from tests.daemon.test_echo import warm_up
from tests.support.daemon import PORT, running
from tests.support.programs import echoing, program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.rig_card import MODELS, PLUGGED_IN
from tests.support.traffic import numbered, read_numbers
from tests.support.waiting import wait_until
from tiled.config import InterfaceConfig
from tiled.host.ethtool import line_rate
from tiled.host.links import describe_interface
from tiled.worker.moderation import Moderation

TO = HOST[socket.AF_INET], PORT
ROOMY = {"max_delay": "2 ms", "rx_depth": 8192}
CHANNEL = {"depth": 8192, "max_datagram": 100}
IN_ORDER = """
    from tests.support.traffic import numbered
    with tiled.attach("test") as channel:
        print("ready")
        count = 0
        while (payloads := channel.recv_batch().payloads()) != [b"end"]:
            assert payloads == [numbered(count + each) for each in range(len(payloads))]
            count += len(payloads)
        print(count, channel.lost)
"""


def tile_of(daemon):
    return daemon.status()["tiles"][0]


def stream(daemon, client, numbers, count=500):
    """Returns the tile's status once all have come."""
    for number in itertools.islice(numbers, count):
        client.sendto(numbered(number), TO)
    wait_until(lambda: tile_of(daemon)["received"] == number + 1)
    return tile_of(daemon)


@pytest.mark.parametrize("card", MODELS)
def test_a_real_drivers_line_rate_bounds_the_delay_and_a_stream_comes_whole(card):
    with rig_for(card, **ROOMY) as rig, running(rig, **CHANNEL) as daemon:
        with daemon.attach() as channel, rig.peer.socket() as client:
            tile = stream(daemon, client, itertools.count(), 2000)
            assert read_numbers(channel, 2000) == list(range(2000))
        assert tile["max_delay_seconds"] == 27e-6
        assert "small frames at 100 Gbit/s would fill half of" in daemon.log


# An emulated cable delivers in clumps, further apart than any nap.
@pytest.mark.parametrize("provider", [each for each in PROVIDERS if each not in PLUGGED_IN])
def test_a_stream_gathers_and_comes_whole_and_then_the_tile_sleeps_again(provider):
    with rig_for(provider, **ROOMY) as rig, running(rig, **CHANNEL) as daemon:
        rig.peer.run("ping", "-c1", TO[0])
        with program(daemon, IN_ORDER) as consumer, rig.peer.socket() as client:
            assert consumer.line() == "ready"
            numbers = itertools.count()
            wait_until(lambda: stream(daemon, client, numbers)["naps"] >= 10)
            sleeps = tile_of(daemon)["sleeps"]
            wait_until(lambda: tile_of(daemon)["sleeps"] > sleeps + 1)
            before = tile_of(daemon)
            wait_until(lambda: tile_of(daemon)["sleeps"] > before["sleeps"])
            client.sendto(b"end", TO)
            assert consumer.finish() == f"{next(numbers)} 0"
        after = tile_of(daemon)
    assert after["naps"] == before["naps"]  # none for the first packet after quiet
    assert after["consumer_wakeups"] < after["received"] / 4
    assert (after["max_delay_seconds"], after["missed_wakeups"]) == (0.002, 0)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_requests_that_are_answered_never_gather(provider):
    with rig_for(provider, **ROOMY) as rig, running(rig, **CHANNEL) as daemon:
        with echoing(daemon), rig.peer.socket() as client:
            warm_up(rig, daemon, client, socket.AF_INET)
            for number in range(500):
                client.sendto(numbered(number), TO)
                assert client.recv(10) == numbered(number)
        assert tile_of(daemon)["naps"] <= 5  # for a consumer that lost its core for 20 ms


@pytest.mark.parametrize("keys", [{"max_delay": 0}, {"wait": "spin"}], ids=str)
def test_it_can_be_turned_off(keys):
    with rig_for("socket", **ROOMY | keys) as rig, running(rig, **CHANNEL) as daemon:
        with rig.peer.socket() as client:
            rig.peer.run("ping", "-c1", TO[0])
            tile = stream(daemon, client, itertools.count(), 5000)
    assert tile["naps"] == tile["max_delay_seconds"] == 0


def test_a_shallow_channel_bounds_the_delay_while_it_lasts_and_says_why():
    with rig_for("socket", **ROOMY) as rig, running(rig, **CHANNEL) as daemon:
        with daemon.bind(PORT + 1, depth=1024):
            assert tile_of(daemon)["max_delay_seconds"] == 256e-6
            said = daemon.command("status").stdout
            assert "max_delay is bounded to 256 us" in said and "depth of 1024" in said
        wait_until(lambda: tile_of(daemon)["max_delay_seconds"] == 0.002)
        assert "max_delay" not in daemon.command("status").stdout


@pytest.mark.parametrize(
    ("gigabits", "rx_depth", "micros", "said"),
    [
        (1, 2048, 200, None),
        (10, 2048, 68, "is bounded to 68 us, since in 68 us small frames at 10 Gbit/s"),
        (10, 8192, 200, None),
        (100, 2048, 0, "is off, since in 6 us small frames at 100 Gbit/s would fill half of rx_"),
        (0, 256, 64, "2,000,000 packets a second would fill half of rx_depth. Raise rx_depth."),
    ],
)
def test_a_nap_never_fills_the_receive_queue_at_the_lines_rate(gigabits, rx_depth, micros, said):
    moderation = Moderation(InterfaceConfig("eth0", rx_depth=rx_depth))
    moderation.line_rate, moderation.has_queues = gigabits * 10**9, True
    nanoseconds, why = moderation.nap()
    assert nanoseconds == 1000 * micros and (said in why if said else why is None)


def test_a_small_socket_buffer_bounds_it_too():
    moderation = Moderation(InterfaceConfig("eth0"))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as made:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 100_000)
        moderation.add_socket(made.fileno())
    nanoseconds, why = moderation.nap()
    assert nanoseconds == 40_000 and "net.core.rmem_max" in why


def test_the_line_rate_is_ethtools_but_a_veth_has_none():
    with rig_for("socket") as rig:
        said = rig.host.run("ethtool", rig.interface).stdout
        with rig.host.entered():
            link = describe_interface(rig.interface)
            assert line_rate(link) == 0
            assert f"Speed: {line_rate(replace(link, kind='')) // 10**6}Mb/s" in said
