"""Consumers are not trusted."""

import ctypes
import os
import random
import socket
import struct
from contextlib import ExitStack, suppress

import pytest

import tiled
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import LOOPBACK, numbered, read_numbers, send_numbers
from tests.support.waiting import wait_until
from tiled.abi import protocol
from tiled.abi.formats import pack_address
from tiled.abi.layout import TileControl
from tiled.client import control
from tiled.client.address import HEADER

ALLOWED, TRUSTED, STRANGER, GROUP = 61001, 61002, 61003, 61100
CHANNELS = [
    {"name": "test", "ports": PORT, "depth": 64, "allow": [ALLOWED, TRUSTED, f"@{GROUP}"]},
    {"name": "secret", "ports": PORT + 1, "depth": 64},
]
TRY = """
def outcome(action):
    try:
        kept.append(action())
    except tiled.TiledError as error:
        return type(error).__name__
    return "ok"
kept = []
"""


def outcomes(daemon, *actions, **who):
    source = TRY + "".join(f"print(outcome(lambda: {action}))\n" for action in actions)
    with program(daemon, source, **who) as user:
        return user.finish().split()


def test_only_those_allowed_may_attach(host):
    both = 'tiled.attach("test")', 'tiled.attach("secret", observe=True)'
    with running(host, CHANNELS, daemon={"trusted": TRUSTED}) as daemon:
        assert outcomes(daemon, *both, uid=STRANGER) == ["AccessDenied", "AccessDenied"]
        assert outcomes(daemon, *both, uid=STRANGER, groups=[GROUP]) == ["ok", "AccessDenied"]
        assert outcomes(daemon, *both, uid=ALLOWED) == ["ok", "AccessDenied"]
        assert outcomes(daemon, *both, uid=TRUSTED) == ["ok", "ok"]
        reload = "tiled.client.control.report(None, tiled.abi.protocol.Reload())"
        assert outcomes(daemon, reload, "tiled.bind()", uid=TRUSTED) == ["AccessDenied"] * 2


@pytest.mark.parametrize(("uid", "sees_all"), [(ALLOWED, False), (TRUSTED, True)])
@pytest.mark.parametrize("observe", [False, True])
def test_only_a_trusted_user_can_see_the_bytes_of_another_channel(host, uid, sees_all, observe):
    source = f"""
        channel = tiled.attach("test", observe={observe})
        print("ready")
        batch = channel.recv_batch()
        print(batch.payloads(), b"top secret" in batch.pool.tobytes())
    """
    with running(host, CHANNELS, daemon={"trusted": TRUSTED}) as daemon:
        with program(daemon, source, uid=uid) as user, host.socket() as sender:
            assert user.line() == "ready"
            sender.sendto(b"top secret", (LOOPBACK, PORT + 1))
            wait_until(lambda: daemon.books().published)
            sender.sendto(b"mine", (LOOPBACK, PORT))
            assert user.finish() == f"[b'mine'] {sees_all and not observe}"  # it has copies


def test_a_user_can_write_only_its_control_block(host):
    source = """
        from tiled.client import control
        link, _ = control.connect(None)
        _, fds = control.ask(link, tiled.abi.protocol.Attach("test"))

        def works(action):
            try:
                action()
            except OSError:
                return False
            return True

        for fd in fds[0], fds[1], fds[-1]:  # the status, the control and the ring
            print([
                works(lambda: mmap.mmap(fd, 4096)),
                works(lambda: os.ftruncate(fd, 0)),
                works(lambda: os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_TRUNC)),
                works(lambda: os.open(os.readlink(f"/proc/self/fd/{fd}"), os.O_RDONLY)),
            ])
    """
    with running(host, CHANNELS) as daemon:
        with program(daemon, source, uid=ALLOWED, imports="import mmap") as user:
            nothing, only_write = str([False] * 4), str([True, False, False, False])
            assert user.finish().splitlines() == [nothing, only_write, nothing]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_tile_sends_only_from_the_channels_own_ports_and_the_hosts_addresses(provider):
    to = pack_address(PEER[socket.AF_INET])
    with rig_for(provider) as rig, running(rig, CHANNELS) as daemon, daemon.attach() as channel:
        rig.host.run("ping", "-c1", PEER[socket.AF_INET])
        with rig.peer.socket() as peer:
            peer.bind(("", 7000))
            with pytest.raises(tiled.BadAddress):
                channel.sendto(b"checked", (PEER[socket.AF_INET], 7000), source=("", PORT + 1))
            # Past the client's own check, as another client could go.
            channel._send_one(b"wrong port", HEADER.pack(to, bytes(16), 7000, PORT + 1, 0))
            channel._send_one(
                b"wrong host", HEADER.pack(to, pack_address("192.0.2.77"), 7000, 0, 0)
            )
            channel.sendto(b"right", (PEER[socket.AF_INET], 7000))
            assert peer.recvfrom(20) == (b"right", (HOST[socket.AF_INET], PORT))
        books = daemon.settled_books()
    assert (books.sent, books.tx_dropped.total()) == (1, 2) and books.tx_dropped["bad_source"]


def test_limits_for_each_user(host):
    limits = {
        "bind_allow": ALLOWED,
        "user_channels": 2,
        "user_consumers": 3,
        "user_memory": "8 MiB",
    }
    with running(host, CHANNELS, daemon=limits) as daemon:
        bind, attach = "tiled.bind(depth=64)", 'tiled.attach("test")'
        assert outcomes(daemon, bind, bind, bind, uid=ALLOWED) == ["ok", "ok", "InUse"]
        assert outcomes(daemon, *[attach] * 4, uid=ALLOWED) == ["ok", "ok", "ok", "InUse"]
        large, fitted = "tiled.bind(depth=16384)", "tiled.bind()"
        assert outcomes(daemon, large, fitted, uid=ALLOWED) == ["InUse", "ok"]
        theft = f'tiled.bind({PORT + 1}, address="127.0.0.1")'
        assert outcomes(daemon, theft, "tiled.bind(53)", uid=ALLOWED) == ["InUse", "AccessDenied"]


def test_a_name_belongs_to_its_user_and_a_reload_takes_rights_away(host):
    named = 'tiled.attach("test", name="feed")'
    source = TRY + f"channel = {named}; print('ready'); print(outcome(channel.recvfrom))"
    with running(host, CHANNELS) as daemon:
        assert outcomes(daemon, named, uid=ALLOWED) == ["ok"]
        assert outcomes(daemon, named, uid=TRUSTED) == ["InUse"]
        with program(daemon, source, uid=ALLOWED) as user:
            assert user.line() == "ready"
            daemon.config["channel"] = [{**CHANNELS[0], "allow": []}]
            daemon.write_config()
            daemon.command("reload")
            assert user.line() == "AccessDenied"


def scribble(rng, channel):
    """Write over the control: with noise, or with records that are nearly right."""
    view = channel._connection.view
    (sink,), control = view.sinks, view._control_memory
    mine = TileControl.at(sink.control)
    tail = view._tile_status(0).send_tail.load()
    if rng.random() < 0.3:
        ctypes.memmove(control.address, rng.randbytes(control.size), control.size)
    else:
        position = tail
        for _ in range(rng.randint(1, 20)):
            length = rng.choice([0, 10, 1472, 1473, 65535, 65536, -1, -48, rng.getrandbits(63)])
            to = pack_address(
                rng.choice([LOOPBACK, PEER[socket.AF_INET], PEER[socket.AF_INET6], "::"])
            )
            source = rng.choice([bytes(16), rng.randbytes(16)])
            words = (
                rng.choice([0, 7]),
                rng.choice([0, 0, PORT + 1]),
                rng.choice([0, rng.getrandbits(32)]),
            )
            record = HEADER.pack(to, source, *words) + struct.pack("q", length)
            ctypes.memmove(sink.ring + position % sink.size, record, len(record))
            position += (48 + length % 70_000 + 15) & -16
        mine.send_head.store(
            rng.choice([position, position, position - 16, tail + sink.size, tail - 16])
        )
        mine.cursor.store(rng.choice([-1, rng.randrange(500), rng.getrandbits(63)]))
    with suppress(BlockingIOError):
        view.descriptors.doorbells[0].send(
            rng.randbytes(rng.choice([1, 5000])), socket.MSG_DONTWAIT
        )


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_consumer_that_writes_junk_harms_no_one_else(provider):
    rng, to = random.Random(provider), (HOST[socket.AF_INET], PORT)
    with rig_for(provider) as rig, running(rig, depth=64) as daemon, rig.peer.socket() as client:
        worker, vandal = daemon.worker_pid(), daemon.attach()
        with daemon.attach() as honest:
            for number in range(300):
                scribble(rng, vandal)
                client.sendto(numbered(number), to)
                honest.sendto(*honest.recvfrom(timeout=10))
                assert client.recv(10) == numbered(number)
                if number == 250:
                    vandal._connection.view.descriptors.doorbells[0].shutdown(socket.SHUT_RD)
            vandal._port.close(flush=False)
            assert (honest.lost, honest.send_drops) == (0, {})
        assert daemon.worker_pid() == worker and daemon.settled_books().tx_dropped["malformed"]


def junk_requests(rng):
    requests = [
        b'{"type":"attach","version":2,"channel":"test","role":"consumer","name":"a","shard":0}',
        b'{"type":"bind","version":2,"keys":{"ports":[0],"depth":64,"groups":[],"shard_by":"flow"}}',
        b'{"type":"attach","version":2,"channel":"test","resume":"00"}',
        b'{"type":"route","version":2,"address":"127.0.0.1","source":null}',
    ]
    oddities = [
        b"null",
        b"-1",
        b"1e999",
        b"[" * 5000,
        b'"\\ud800"',
        b'"\\u0000"',
        b"{}",
        b"9" * 30,
        b"\xff",
    ]
    for _ in range(400):
        body = bytearray(rng.choice(requests))
        if rng.random() < 0.7:  # another value for one key
            at = rng.choice([index + 1 for index, byte in enumerate(body) if byte == ord(":")])
            body[at : min(body.find(b",", at) % len(body), len(body) - 1)] = rng.choice(oddities)
        else:
            body[rng.randrange(len(body))] = rng.getrandbits(8)
        length = rng.choice([len(body)] * 8 + [0, len(body) + 1, 2**32 - 1])
        yield struct.pack("<II", length, rng.choice([0] * 8 + [1, 999])) + body


def test_junk_or_silence_on_the_control_socket_harms_no_one_else(host):
    with running(host, depth=64) as daemon, daemon.attach() as honest, ExitStack() as stack:
        daemon.command("route", LOOPBACK, timeout=240)  # the mirror's descriptors stay

        def descriptors():
            """Beyond one for each segment: some junk leaves a name with its place."""
            return len(os.listdir(f"/proc/{daemon.process.pid}/fd")) - len(daemon.segments())

        before = descriptors()
        for _ in range(50):
            stack.enter_context(control.connect(daemon.run_dir)[0])
        for request in junk_requests(random.Random(4)):
            with control.connect(daemon.run_dir)[0] as link, suppress(ConnectionError):
                link.settimeout(20)
                socket.send_fds(link, [request], [0])
                link.shutdown(socket.SHUT_WR)
                link.recv(1000)
        send_numbers(daemon, host, range(5))
        assert read_numbers(honest, 5) == list(range(5))
        assert daemon.status()["refused_requests"] > 100
        # The silent ones are shown the door too.
        wait_until(lambda: descriptors() <= before)


def test_another_protocol_version_is_named(host):
    with (
        running(host, depth=64) as daemon,
        pytest.raises(tiled.VersionMismatch, match="protocol 3"),
    ):
        control.report(daemon.run_dir, protocol.Status(version=3))
