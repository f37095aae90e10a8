"""Every way for a consumer to come back to other rings: each packet is delivered or counted."""

import signal
import socket

import pytest

import tiled
from tests.client import c_client
from tests.client.talk import is_readable
from tests.daemon.test_supervision import managed
from tests.support.daemon import PORT, prepared, running
from tests.support.programs import program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import LOOPBACK, numbered, read_all, read_numbers, send_numbers
from tests.support.waiting import wait_until
from tiled.abi.protocol import Reload
from tiled.client import control
from tiled.supervisor.resources.run_dir import clean


def change(daemon, **keys):
    daemon.config["channel"][0].update(keys)
    daemon.write_config()


def reload(daemon, **keys):
    change(daemon, **keys)
    control.report(daemon.run_dir, Reload())


def restart(daemon, **keys):
    daemon.stop()
    change(daemon, **keys)
    daemon.start()


def restart_with_more_tiles(daemon, **keys):
    daemon.config["interface"][0]["tiles"] = daemon.config["interface"][0].get("tiles", 1) + 1
    restart(daemon, **keys)


def reload_and_restart(daemon, **keys):
    reload(daemon, **keys)
    restart(daemon)


WAYS = pytest.mark.parametrize(
    "remake", [reload, restart, restart_with_more_tiles, reload_and_restart]
)
ON_LOOPBACK = {"max_datagram": 100, "depth": 64}


def on_loopback(host, **keys):
    return running(host, interfaces=[{"name": "lo", "provider": "socket"}], **ON_LOOPBACK | keys)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c_client.load(tmp_path_factory.mktemp("c"))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_what_comes_before_the_consumers_are_back_waits_for_them(provider):
    to = HOST[socket.AF_INET]
    with rig_for(provider) as rig, running(rig, depth=1024) as daemon:
        with daemon.attach(name="a") as named, daemon.attach() as nameless:
            send_numbers(daemon, rig.peer, range(10), to)
            reload(daemon, depth=2048)
            assert {each["state"] for each in daemon.consumers()} == {"returning"}
            send_numbers(daemon, rig.peer, range(10, 1000), to)
            for channel in named, nameless:
                channel.sendto(b"", (PEER[socket.AF_INET], 7))  # it comes back with ten unread
                assert sorted(read_numbers(channel, 1000)) == list(range(1000))
                assert (channel.lost, channel.outages) == (0, 1)


@WAYS
def test_each_role_goes_on_where_it_was(host, library, remake):
    with (
        on_loopback(host) as daemon,
        daemon.attach() as consumer,
        daemon.attach(observe=True) as observer,
        c_client.Channel(library, daemon.run_dir) as in_c,
    ):
        send_numbers(daemon, host, range(5))
        remake(daemon, depth=128)
        send_numbers(daemon, host, range(5, 100))
        in_c.send(b"", (LOOPBACK, 7))
        for channel in consumer, observer:
            assert read_numbers(channel, 100) == list(range(100)) and channel.lost == 0
        got = in_c.payloads() + in_c.payloads()
        assert got == [*map(numbered, range(100))] and in_c.call("lost") == 0


@WAYS
def test_what_its_new_ring_had_no_room_for_is_counted_and_flagged(host, remake):
    with on_loopback(host, depth=128) as daemon, daemon.attach() as channel:
        remake(daemon, depth=64)
        send_numbers(daemon, host, range(100))
        assert read_numbers(channel, 64) == list(range(64)) and channel.lost == 36
        send_numbers(daemon, host, [100])
        batch = channel.recv_batch(timeout=20)
        assert batch.flags[0] & tiled.AFTER_LOSS and batch.payloads() == [numbered(100)]
        assert sum(daemon.consumers()[0]["lost"].values()) == 36


def test_the_rings_that_it_never_saw_are_counted(host):
    with on_loopback(host) as daemon, daemon.attach() as channel:
        for depth, numbers in (128, range(10)), (256, range(10, 30)):
            reload(daemon, depth=depth)
            send_numbers(daemon, host, numbers)
        batch = channel.recv_batch(timeout=20)
        assert batch.records("<i8").tolist() == list(range(10, 30))
        assert channel.lost == 10 and batch.flags[0] & tiled.AFTER_LOSS


@WAYS
def test_a_name_that_is_away_keeps_its_place_and_learns_what_it_left_behind(host, remake):
    with on_loopback(host) as daemon:
        daemon.attach(name="a").close()
        send_numbers(daemon, host, range(7))
        remake(daemon, depth=128)
        send_numbers(daemon, host, range(7, 20))
        with daemon.attach(name="a") as channel:
            assert (read_all(channel), channel.lost) == (list(range(7, 20)), 7)
        with daemon.attach(name="a") as channel:
            assert channel.lost == 0


def test_what_a_process_leaves_in_a_remade_channel_is_counted_when_it_dies(host):
    source = """
        channel = tiled.attach("test", name="a")
        channel.send_batch([b"x"] * 50, ("127.0.0.1", 7000))
        print("sent")
        input()
    """
    with on_loopback(host, send_rate=1) as daemon:
        with program(daemon, source) as process:
            assert process.line() == "sent"
            send_numbers(daemon, host, range(7))
            reload(daemon, depth=128)
        wait_until(lambda: daemon.consumers()[0]["state"] == "away")
        with daemon.attach(name="a") as channel:
            assert channel.lost == 7
        books = daemon.settled_books()
        assert books.accepted == 50 and books.tx_dropped["consumer_gone"] == 50 - books.sent > 0


@pytest.mark.parametrize("remake", [reload, restart_with_more_tiles])
def test_accepted_datagrams_go_on_in_order(host, library, remake):
    with on_loopback(host, send_rate=1) as daemon, host.socket() as one, host.socket() as other:
        for each in one, other:
            each.bind((LOOPBACK, 0))
        payloads = [*map(numbered, range(300))]
        with daemon.attach() as channel, c_client.Channel(library, daemon.run_dir) as in_c:
            channel.send_batch(payloads, one.getsockname())
            for payload in payloads:
                in_c.send(payload, other.getsockname())
            remake(daemon, depth=128, send_rate=10**6)
            channel.flush(20), in_c.call("flush", 20_000)
            assert channel.send_drops == {} and in_c.call("send_drops") == 0
        for each in one, other:
            assert [each.recv(100) for _ in payloads] == payloads
        assert daemon.settled_books().tx_dropped == {}


def test_a_bound_channel_is_handed_over_when_the_tiles_change(host):
    with on_loopback(host) as daemon, daemon.bind(PORT + 1, **ON_LOOPBACK) as channel:
        send_numbers(daemon, host, [0], port=PORT + 1)
        restart_with_more_tiles(daemon)
        send_numbers(daemon, host, [1], port=PORT + 1)
        assert read_numbers(channel, 2) == [0, 1] and channel.lost == 0


def test_a_descriptor_turns_readable_for_the_new_rings(host):
    with on_loopback(host) as daemon, daemon.attach() as channel:
        assert not is_readable(channel)
        reload(daemon, depth=128)
        send_numbers(daemon, host, [1])
        wait_until(lambda: is_readable(channel) and read_all(channel) == [1])
        wait_until(lambda: not read_all(channel) and not is_readable(channel))


def test_one_that_named_no_shard_is_not_given_a_part_in_silence(host):
    with on_loopback(host) as daemon, daemon.attach() as whole, daemon.attach(shard=0) as part:
        reload(daemon, shards=4)
        with pytest.raises(tiled.ChannelClosed, match="has 4 shards"):
            whole.recvfrom(timeout=20)
        wait_until(lambda: not part.recv_batch(timeout=0) and part.shards == 4)


def test_an_evicted_name_is_told_what_it_missed(host):
    with on_loopback(host, max_consumers=1) as daemon:
        daemon.attach(name="a").close()
        send_numbers(daemon, host, range(5))
        with daemon.attach():
            send_numbers(daemon, host, range(5, 12))
        with daemon.attach(name="a") as channel:
            send_numbers(daemon, host, [12])
            batch = channel.recv_batch(timeout=20)
            assert (len(batch), channel.lost) == (1, 12) and batch.flags[0] & tiled.AFTER_LOSS


def test_one_that_the_daemon_does_not_know_is_told_what_it_missed(host):
    with on_loopback(host) as daemon, daemon.attach() as channel:
        daemon.stop(signal.SIGKILL)
        clean(daemon.run_dir)
        daemon.start()
        send_numbers(daemon, host, range(9))
        wait_until(lambda: not channel.recv_batch(timeout=0) and daemon.consumers())
        wait_until(lambda: not channel.recv_batch(timeout=0) and channel.lost == 9)


def test_what_waited_in_a_socket_that_the_new_config_closes_is_counted(host):
    with prepared(host, **ON_LOOPBACK) as daemon, managed(daemon) as manager:
        with daemon.start().attach() as channel, host.socket() as sender:
            wait_until(lambda: len(manager.stored) == 2)
            daemon.stop()
            for number in range(6):
                sender.sendto(numbered(number), (LOOPBACK, PORT))
            change(daemon, address=LOOPBACK)
            daemon.start()
            wait_until(lambda: not channel.recv_batch(timeout=0) and channel.upstream_lost == 6)


def test_a_consumer_can_leave_the_rings_that_need_no_copy_to_another(host):
    with on_loopback(host) as daemon, daemon.attach(copy=True), daemon.attach():
        assert [each["zero_copy"] for each in daemon.consumers()] == [False, True]
