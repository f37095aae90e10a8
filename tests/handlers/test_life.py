"""A handler through reloads, restarts and its own faults."""

import os
import signal
import socket

import numpy as np
import pytest

import tiled
from tests.daemon.test_restarts import in_thread
from tests.handlers import edge
from tests.handlers.test_verdicts import name_of_edge, verdicts_of
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.traffic import LOOPBACK, numbered, send_numbers
from tests.support.waiting import wait_until
from tiled.jit.folder import cache_folder

MARKING = """
import numpy as np, tiled

@tiled.handler(state=np.dtype([({field!r}, "u8")]))
def mark(packet, state):
    state.{field} += 1
    packet.write(np.uint8, 7, {mark})
    return tiled.REPLY
"""


def marking(mark, field="seen"):
    path = cache_folder() / f"mark_{mark}_{field}.py"  # so that it stays compiled
    if not path.exists():
        (new := path.with_suffix(f".{os.getpid()}")).write_text(MARKING.format(**locals()))
        new.chmod(0o600)
        new.replace(path)
    return f"{path}:mark"


def reload(daemon, **keys):
    daemon.config["channel"][0] = {"name": "test", "ports": PORT, **keys}
    daemon.write_config()
    return daemon.command("reload").stdout


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_reload_swaps_it_and_loses_nothing(provider):
    marks = []
    with rig_for(provider) as rig, running(rig, handler=marking(1)) as daemon:

        def traffic(stop):
            with rig.peer.socket() as peer:
                peer.settimeout(20)
                while not stop.wait(0.001) and len(marks) < 2_000_000:
                    numbers = range(len(marks), len(marks) + 20)
                    for number in numbers:
                        peer.sendto(numbered(number), (HOST[socket.AF_INET], PORT))
                    answers = sorted((peer.recv(8) for _ in numbers), key=lambda each: each[6::-1])
                    assert [each[:7] for each in answers] == [numbered(n)[:7] for n in numbers]
                    marks.extend(each[7] for each in answers)

        def comes(mark):
            wait_until(lambda: marks[-1:] == [mark])

        worker = daemon.worker_pid()
        with daemon.attach() as channel:
            with in_thread(traffic):
                comes(1)
                state = channel.state
                assert "changed: test" in reload(daemon, handler=marking(2))
                comes(2)
                assert "remade: test" in reload(daemon, handler=marking(1), depth=128)
                comes(1)
            assert state.seen.sum() == channel.state.seen.sum() == len(marks)
            with in_thread(traffic):
                reload(daemon, handler=marking(3, "other"), depth=128)
                comes(3)
            assert channel.state.other.sum() == marks.count(3)
            assert daemon.worker_pid() == worker and daemon.settled_books().sent == len(marks)

            reload(daemon, depth=128)
            send_numbers(daemon, rig.host, [5])
            assert channel.recv(timeout=20) == numbered(5)
            with pytest.raises(tiled.ConfigError, match="has no handler"):
                _ = channel.state
        assert not [path for path in daemon.segments() if "handler" in path.name]


def test_a_reload_takes_up_a_changed_file_and_keeps_the_old_code_if_it_is_bad(host, tmp_path):
    file = tmp_path / "edge.py"
    file.write_text(MARKING.format(field="seen", mark=1))
    with running(host, handler=f"{file}:mark") as daemon, host.socket() as peer:

        def mark():
            peer.sendto(bytes(8), (LOOPBACK, PORT))
            return peer.recv(8)[7]

        peer.settimeout(20)
        assert "No channel changed" in daemon.command("reload").stdout
        file.write_text(MARKING.format(field="seen", mark="len([1, 2])"))
        refused = daemon.command("reload", check=False)
        assert refused.returncode and f"{file}:7: this allocates" in refused.stderr
        assert mark() == 1
        file.write_text(MARKING.format(field="seen", mark=9))
        assert "changed: test" in daemon.command("reload").stdout
        assert mark() == 9


@pytest.mark.parametrize(
    ("provider", "kind", "why"),
    [(each, edge.HANG, "did not return") for each in PROVIDERS]
    + [(PROVIDERS[0], edge.CRASH, "SIGSEGV")],
)
def test_one_that_never_returns_costs_one_restart_and_is_switched_off(provider, kind, why):
    channels = [
        {"name": "test", "ports": PORT, "handler": name_of_edge()},
        {"name": "other", "ports": PORT + 1, "handler": marking(1)},
    ]
    with (
        rig_for(provider) as rig,
        running(rig, channels, metrics=True) as daemon,
        rig.peer.socket() as peer,
    ):
        to = HOST[socket.AF_INET]
        peer.settimeout(20)
        peer.sendto(bytes([kind, 0]), (to, PORT))
        wait_until(lambda: daemon.status()["interfaces"][0]["restarts"], timeout=90)
        first, second = (each["handler"]["off_because"] for each in daemon.status()["channels"])
        assert why in first and second is None and "is switched off" in daemon.log
        for _ in range(10):
            peer.sendto(bytes([kind, 0]), (to, PORT))
        peer.sendto(bytes(8), (to, PORT + 1))
        assert peer.recv(8)[7] == 1
        wait_until(lambda: verdicts_of(daemon) == {"off": 10})
        books = daemon.settled_books()
        assert books.rx_dropped == {"handler_off": 10, "restart": 1}
        page = daemon.scrape()[1]
        assert 'tiled_handler_off{channel="test"} 1.0' in page
        assert 'tiled_handler_packets_total{channel="other",verdict="reply"} 1.0' in page
        assert "switched off" in daemon.command("status").stdout
        assert "HANDLER OF" in daemon.command("top", "--once").stdout
        assert daemon.status()["interfaces"][0]["restarts"] == 1

        daemon.command("reload")
        peer.sendto(bytes([edge.ECHO]), (to, PORT))
        assert peer.recv(8) == bytes([edge.ECHO])


def test_answers_that_wait_outlive_their_worker_and_are_sent_once(host):
    with running(host, handler=marking(1), send_rate=100) as daemon, host.socket() as peer:
        peer.settimeout(30)
        for number in range(100):
            peer.sendto(numbered(number), (LOOPBACK, PORT))
        wait_until(lambda: verdicts_of(daemon)["reply"] == 100)
        os.kill(daemon.worker_pid(), signal.SIGKILL)
        answers = [peer.recv(8)[0]]
        while answers[-1] != 99:
            answers.append(peer.recv(8)[0])
        assert answers == sorted(set(answers))
        assert len(answers) + daemon.settled_books().tx_dropped["restart"] >= 100
        assert daemon.status()["channels"][0]["handler"]["off_because"] is None


def is_wanted(daemon, value):
    before = verdicts_of(daemon)
    with daemon.host.socket() as peer:
        peer.sendto(bytes([edge.IF_WANTED, value]), (LOOPBACK, PORT))
    return "pass" in wait_until(lambda: verdicts_of(daemon) - before)


def test_a_table_outlives_its_writer_and_the_daemon(host):
    with running(host, handler=name_of_edge()) as daemon:
        with daemon.attach(send_only=True) as channel:
            channel.table.wanted[5] = True
        daemon.stop()
        daemon.start()
        assert is_wanted(daemon, 5) and not is_wanted(daemon, 6)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_arrays_that_a_consumer_keeps_go_on_after_a_restart(host, how):
    with running(host, handler=name_of_edge()) as daemon, daemon.attach() as channel:
        wanted, state = channel.table.wanted, channel.state
        assert not is_wanted(daemon, 1)
        daemon.stop(how)
        wanted[1] = True
        daemon.start()
        send_numbers(daemon, host, [edge.PASS])
        assert channel.recv(timeout=20) == numbered(edge.PASS)
        wait_until(
            lambda: (
                not channel.recv_batch(timeout=0)
                and channel.outages
                and daemon.consumers()[0]["state"] == "attached"
            )
        )
        wanted[2] = True
        assert [is_wanted(daemon, value) for value in (1, 2, 3)] == [True, True, False]
        assert state.seen.sum() == 5
        with pytest.raises(ValueError, match="read-only"):
            state.seen[0] = 0


VANDAL = """
from tiled.abi.protocol import Share
from tiled.client import control
try:
    _, (segment, table) = control.ask(control.connect(None)[0], Share("test"))
except tiled.AccessDenied:
    print("denied")
    sys.exit()
for harm in lambda: os.ftruncate(table, 0), lambda: os.write(segment, b"x"):
    try:
        harm()
    except OSError:
        print("refused")
for _ in sys.stdin:
    os.pwrite(table, b"\\1" * 256, 0)
    print("written")
"""


def test_only_the_channels_users_write_its_table_and_none_can_shrink_it(host):
    keys = {"handler": name_of_edge(), "allow": ["1234"]}
    with running(host, **keys) as daemon:
        with program(daemon, VANDAL, uid=4321, imports="import sys") as stranger:
            assert stranger.line() == "denied"
        with program(daemon, VANDAL, uid=1234, imports="import sys") as user:
            assert [user.line(), user.line()] == ["refused", "refused"]
            user.tell("now")
            assert user.line() == "written" and is_wanted(daemon, 1)
            reload(daemon, **keys | {"allow": ["4321"]})
            with daemon.attach() as channel:
                channel.table.wanted[2] = False
            user.tell("again")
            assert user.line() == "written"
            assert is_wanted(daemon, 1) and not is_wanted(daemon, 2)


def test_bind_cannot_name_one(host):
    with running(host) as daemon, pytest.raises(tiled.ConfigError, match="only its config"):
        daemon.bind(handler=name_of_edge())


def test_an_embedded_daemon_takes_the_function_itself(host):
    step = 3

    @tiled.handler(state=np.dtype([("total", "u8")]))
    def add(packet, state):
        state.total += step
        return tiled.PASS

    config = {"channel": [{"name": "test", "ports": PORT, "handler": add}]}
    with host.entered(), tiled.embedded(config) as daemon, daemon.attach("test") as channel:
        channel.sendto(b"x", (LOOPBACK, PORT))
        assert channel.recv(timeout=20) == b"x" and channel.state.total.tolist() == [3]
