"""The commands, as a user meets them."""

import json
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tiled
from tests.daemon.test_restarts import in_thread
from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.freezing import frozen
from tests.support.needs import need_tool
from tests.support.providers import rig_for
from tests.support.traffic import send_numbers
from tests.support.waiting import wait_until
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT
from tiled.config import from_dict

SMALL_SHM = 'mount -t tmpfs -o size="$0" tmpfs /dev/shm && exec "$@"'


def with_shm(size):
    return need_tool("unshare"), "--mount", "sh", "-c", SMALL_SHM, size


def assert_one_message(done, status, *words):
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    message = done.stderr.splitlines()[-1]
    assert message.startswith("tiled: ") and all(word in message for word in words), done.stderr


def test_the_demo_accounts_for_every_packet_in_64_mb(host):
    done = host.run(*with_shm("64m"), *TILED, "demo", "--seconds", "0.6", timeout=240)
    assert done.stdout.endswith("Every packet is accounted for.\n") and "packets/s" in done.stdout


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"prots": 1}, 2, ["tiled.toml", "Did you mean 'ports'?"]),
        ({"ports": 7000}, 1, ["port 7000 is in use", "ss -ulpn"]),
        ({"address": "192.0.2.99"}, 1, ["no such address"]),
        ({"interfaces": [{"name": "eth9"}]}, 1, ["'eth9'", "This host has: lo"]),
        ({"interfaces": [{"name": "lo", "cpus": 4000}]}, 1, ["CPU 4000", "Change 'cpus'"]),
        ({"interfaces": [{"name": "lo", "provider": "mlx5"}]}, 1, ["cannot use mlx5 on lo"]),
        ({"daemon": {"trusted": "@no-such"}}, 2, ["daemon.trusted", "no group 'no-such'"]),
        ({"daemon": {"user": 1 << 40}}, 1, [f"no user '{1 << 40}'"]),
    ],
)
def test_a_daemon_that_cannot_start_says_why_and_leaves_nothing(host, options, status, words):
    with prepared(host, **options) as daemon, host.socket() as squatter:
        squatter.bind(("", 7000))
        done = daemon.command("run", "-c", daemon.file, check=False, timeout=240)
        assert_one_message(done, status, *words)
        assert not daemon.segments()


def test_too_little_shared_memory_is_named_and_a_default_depth_shrinks(host):
    def check(daemon):
        command = *with_shm("8m"), *TILED, "check", "-c", daemon.file, "--json"
        return host.run(*command, check=False, timeout=240)

    with prepared(host, depth=16384) as daemon:
        assert_one_message(check(daemon), 1, "too little shared memory", "8.0 MiB", "depth")
    with prepared(host) as daemon:
        report = json.loads(check(daemon).stdout)
    assert report["config"]["channel"][0]["depth"] == 1024
    assert report["memory"]["now"] < report["memory"]["at_worst"] < 8 << 20


def test_check_prints_a_config_that_means_the_same_and_the_memory_that_is_then_used(host):
    keys = {"ports": "9000-9005", "groups": "239.1.1.1", "send_rate": "2 Mbit/s", "depth": 100}
    with running(host, interfaces=[{"name": "lo"}], max_datagram=900, shards=2, **keys) as daemon:
        printed = daemon.command("check", "-c", daemon.file, timeout=240).stdout
        report = json.loads(daemon.command("check", "-c", daemon.file, "--json").stdout)
        assert report["memory"]["now"] == pytest.approx(
            sum(p.stat().st_size for p in daemon.segments()), rel=0.02
        )
    assert from_dict(tomllib.loads(printed)) == from_dict(report["config"])
    assert 'ports = ["9000-9005"]' in printed and "depth = 128" in printed


def test_check_knows_that_the_daemon_could_not_become_its_user(host):
    with prepared(host, daemon={"user": "no-such"}) as daemon:
        done = daemon.command("check", "-c", daemon.file, check=False, timeout=240)
    assert_one_message(done, 1, "no user 'no-such'")


def test_a_name_outside_the_locale_is_printed_with_escapes(host):
    with prepared(host, name="Zoë 👨\u200d🔧") as daemon:
        daemon.environment["PYTHONIOENCODING"] = "ascii"
        assert "Zo\\xeb" in daemon.command("check", "-c", daemon.file, timeout=240).stdout


def test_no_daemon_an_unknown_channel_and_bad_usage(host):
    with prepared(host, depth=64) as daemon:
        assert_one_message(daemon.command("status", check=False), 1, "no tiled daemon", "tiled run")
        with pytest.raises(ConnectionRefusedError):
            daemon.attach()
        with pytest.raises(tiled.UnknownChannel, match="Did you mean 'test'"):
            daemon.start().attach("tset")
        for usage in ["stats"], ["status", "--jsno"], ["check"], ["demo", "--seconds", "x"]:
            done = daemon.command(*usage, check=False)
            assert done.returncode == 2 and "Traceback" not in done.stderr


@pytest.mark.parametrize("provider", ["socket", "xdp", "mlx5"])
def test_auto_takes_the_best_provider_and_says_why(provider):
    with rig_for(provider) as rig:
        name = "lo" if provider == "socket" else rig.interface
        with running(rig, interfaces=[{"name": name}], max_datagram=100) as daemon:
            assert daemon.status()["tiles"][0]["provider"] == provider
            better = ["mlx5", "xdp", "socket"][: ["mlx5", "xdp", "socket"].index(provider)]
            assert all(f"not using {other}: " in daemon.log for other in better)


def samples(text):
    families = text_string_to_metric_families(text)
    return {
        (s.name, *sorted(s.labels.values())): s.value for each in families for s in each.samples
    }


def test_status_and_metrics_show_the_books_and_keep_names_as_text(host):
    name = 'a"b\\[red]{x}'
    with running(host, [{"name": name, "ports": PORT, "depth": 64}], metrics=True) as daemon:
        at_start = samples(daemon.scrape()[1])
        with daemon.attach(name):
            send_numbers(daemon, host, range(70))
            during, shown = samples(daemon.scrape()[1]), daemon.command("status").stdout
        after = samples(daemon.scrape()[1])
        assert [daemon.scrape(path)[0] for path in ("/healthz", "/readyz", "/x")] == [200, 200, 404]
    lost = "tiled_consumer_lost_packets_total", "0", name, "ring_full", "unnamed"
    expected = {
        ("tiled_rx_packets_total", "0", "any", "kernel"): 70,
        ("tiled_rx_bytes_total", "0", "any", "kernel"): 560,
        ("tiled_dropped_packets_total", "0", "any", "ring_full", "rx"): 6,
        ("tiled_channel_packets_total", name): 70,
        ("tiled_channel_consumers", name): 1,
        ("tiled_consumer_lag_packets", "0", name, "unnamed"): 64,
        lost: 6,
    }
    assert {key: during[key] for key in expected} == expected
    assert at_start.keys() == during.keys() and not any(at_start[key] for key in expected)
    assert after[lost] == 6
    assert name in shown and "ring_full" in shown


def test_a_full_socket_buffer_is_counted_upstream(host):
    with running(host, max_datagram=60_000, depth=64) as daemon, host.socket() as sender:
        with frozen(daemon.worker_pid()):
            for _ in range(1000):
                sender.sendto(bytes(60_000), ("127.0.0.1", PORT))

        def counted():
            books = daemon.books()
            return books.received, books.upstream_dropped["socket_full"]

        wait_until(lambda: sum(counted()) == 1000, what=counted)
        assert all(counted())


def test_scrapers_that_hang_block_nothing(host):
    with running(host, depth=64, metrics=True) as daemon, ExitStack() as stack:
        port = int(daemon.status()["metrics"].rpartition(":")[2])
        for _ in range(300):
            silent = stack.enter_context(host.socket(kind=socket.SOCK_STREAM))
            silent.connect(("127.0.0.1", port))
            silent.send(b"GET /metr")
        assert daemon.scrape()[0] == 200
        daemon.attach().close()


def test_a_flood_on_one_channel_leaves_the_others_and_the_control_socket_working(host):
    channels = [
        {"name": "test", "ports": PORT},
        {"name": "flooded", "ports": PORT + 1, "max_consumers": 8},
    ]

    def flood(stop):
        with host.socket() as sender:
            sender.setsockopt(SOL_UDP, UDP_SEGMENT, 1400)
            deadline = time.monotonic() + 60
            while not stop.is_set() and time.monotonic() < deadline:
                sender.sendto(bytes(1400 * 44), ("127.0.0.1", PORT + 1))

    with running(host, channels) as daemon, daemon.attach() as quiet, host.socket() as client:
        for number in range(8):  # eight copies make the tile slower than the sender
            daemon.attach("flooded", name=str(number)).close()
        with in_thread(flood):
            wait_until(lambda: daemon.books().upstream_dropped, timeout=50)
            for number in range(100):
                client.sendto(bytes([number]), ("127.0.0.1", PORT))
                quiet.sendto(*quiet.recvfrom(timeout=10))
                assert client.recv(1) == bytes([number])
            daemon.bind().close()


def test_a_consumer_loads_none_of_the_daemons_libraries(host):
    source = "import sys, tiled; tiled.attach('test').close(); print(*sys.modules)"
    with running(host, depth=64) as daemon:
        done = subprocess.run(
            [sys.executable, "-c", source],
            env=daemon.environment,
            capture_output=True,
            text=True,
            check=True,
        )
    assert not {"pyroute2", "pyverbs", "prometheus_client", "numba"} & set(done.stdout.split())


def test_status_shows_the_share_of_each_tiles_packets_on_the_kernel_path(host):
    def shares():
        lines = daemon.command("status").stdout.splitlines()
        return next(line for line in lines if line.startswith("any/0")).split()[-3:]

    with running(host) as daemon, daemon.attach() as channel, daemon.bind() as neighbour:
        assert shares() == ["-", "/", "-"]
        send_numbers(daemon, host, range(1))
        assert shares() == ["100%", "/", "-"]
        for more, expected in (3, "25%"), (300, "<1%"):
            neighbour.send_batch([b"x"] * more, ("127.0.0.1", PORT))  # by the local path
            assert len(channel.recv_batch(minimum=more + (more == 3), timeout=20)) >= more
            assert shares() == [expected, "/", "0%"]
