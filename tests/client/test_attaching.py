"""attach, bind and embedded."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tiled
from tests.client.talk import Talk, numbered
from tests.support.daemon import prepared, running, to_toml
from tests.support.programs import program
from tests.support.waiting import wait_until
from tiled.shm.segment import Store

CONFIG = {"channel": [{"name": "test", "ports": [9000], "depth": 64}]}

SHORT_OF_DESCRIPTORS = """
import resource
tiled.attach("test").close()
errors, (_, most) = set(), resource.getrlimit(resource.RLIMIT_NOFILE)
for limit in range(3, 100):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, most))
    try:
        tiled.attach("test").close()
        break
    except OSError as error:
        errors.add(type(error).__name__)
print("attached after", *errors)
"""


def test_each_refusal_is_named(shared, tmp_path):
    with pytest.raises(tiled.NoDaemon, match="tiled run") as raised:
        tiled.attach("test", run_dir=tmp_path)
    assert isinstance(raised.value, ConnectionRefusedError)
    refusals = [
        (tiled.UnknownChannel, "'test'", {"channel": "tset"}),
        (tiled.UnknownChannel, "no shard 1", {"shard": 1}),
        (tiled.ConfigError, "observer", {"observe": True, "name": "me"}),
        (tiled.ConfigError, "not both", {"observe": True, "send_only": True}),
        (TypeError, "strings", {"channel": 9000}),
        (ValueError, "timeout", {"timeout": -1}),
        (tiled.TiledError, "", {"channel": "\ud800"}),
        (tiled.TiledError, "", {"shard": 1 << 70}),
    ]
    for error, cause, options in refusals:
        with pytest.raises(error, match=cause or None):
            shared.attach(**options)


def test_what_the_host_refuses_while_attaching_is_a_resource_error(shared, tmp_path):
    with pytest.raises(tiled.ResourceError, match="too long"):
        tiled.attach("test", run_dir=tmp_path / ("x" * 300))
    with program(shared, SHORT_OF_DESCRIPTORS) as process:
        assert process.line() == "attached after ResourceError"


def test_bind_takes_ports_from_any_iterable(shared):
    for ports in np.array([9100, 9101]), iter([9100, "9101"]), range(9100, 9102):
        with shared.bind(ports) as bound:
            assert bound.ports == (9100, 9101)


def test_attach_can_wait_for_a_daemon(host):
    with prepared(host) as daemon, ThreadPoolExecutor() as pool:
        attaching = pool.submit(daemon.attach, timeout=200)
        daemon.start()
        with attaching.result() as channel:
            assert (channel.name, channel.ports, channel.closed) == ("test", (9000,), False)


def test_a_name_resumes_and_a_killed_one_gets_its_last_batch_again(host):
    source = """
        channel = tiled.attach("test", name="me")
        print(len(channel.recv_batch(3)), len(channel.recv_batch(3)))
        input()
    """
    packets = numbered(12)
    with running(host) as daemon, Talk(daemon) as talk:
        talk.send(b"before anyone attached")
        with daemon.attach(name="me") as channel:
            talk.send(*packets)
            assert channel.recv_batch(2).payloads() == packets[:2]
        with program(daemon, source) as process:
            assert process.line() == "3 3"
            with pytest.raises(tiled.InUse, match=str(process.pid)):
                daemon.attach(name="me")
        with daemon.attach(name="me") as channel:
            assert (channel.recv_batch().payloads(), channel.lost) == (packets[5:], 0)


def test_a_bound_channel_goes_when_it_is_closed(shared, talk):
    with shared.bind(address="127.0.0.1", max_datagram=100) as channel:
        assert channel.max_datagram == 100 and channel.ports[0] > 1024
        talk.send(b"hello", to=channel.getsockname())
        channel.sendto(*channel.recvfrom())
        assert talk.socket.recvfrom(100) == (b"hello", channel.getsockname())
        with pytest.raises(tiled.InUse):
            shared.bind(channel.ports[0], address="127.0.0.1")
    with shared.host.socket() as plain:
        plain.bind(channel.getsockname())
    with shared.bind(range(9100, 9103), name="three"), shared.attach("three") as second:
        assert second.ports == (9100, 9101, 9102)
    for keys in {"dept": 64}, {"depth": object()}, {"port": 70_000}:
        with pytest.raises(tiled.ConfigError):
            shared.bind(**keys)


def test_a_mistake_in_the_keys_of_bind_is_a_config_error_and_a_clash_is_not(host):
    host.ip("link add one type veth peer name two", "link set one up", "link set two up")
    interfaces = [{"name": name, "provider": "socket"} for name in ("one", "two")]
    groups = [f"239.1.1.{number}" for number in range(50)]
    with running(host, interfaces=interfaces, depth=64) as daemon:
        for cause, port, keys, is_mistake in [
            ("Add 'interface'", 9100, {"groups": groups[:1]}, True),
            ("4096 ports", "9100-9199", {"groups": groups, "interface": "one"}, True),
            ("port 9000", 9000, {}, False),
            ("named 'test'", 9100, {"name": "test"}, False),
        ]:
            with pytest.raises(
                tiled.ConfigError if is_mistake else tiled.InUse, match=cause
            ) as raised:
                daemon.bind(port, **keys)
            assert isinstance(raised.value, tiled.InUse) != is_mistake, cause


def test_a_bound_channel_keeps_its_port_and_a_removed_one_closes(host):
    with running(host) as daemon, Talk(daemon) as talk:
        with daemon.bind() as bound, daemon.attach() as removed:
            port = bound.ports[0]
            daemon.stop(signal.SIGKILL)
            daemon.config["channel"][0].update(name="other")
            daemon.write_config()
            daemon.start()
            with pytest.raises(tiled.ChannelClosed, match="removed"):
                removed.recvfrom()
            bound.sendto(b"still here", talk.address)
            bound.flush()
            assert talk.socket.recvfrom(100) == (b"still here", ("127.0.0.1", port))


@pytest.mark.parametrize("from_file", [False, True])
def test_an_embedded_daemon_leaves_nothing_behind(host, tmp_path, from_file):
    (file := tmp_path / "tiled.toml").write_text(to_toml(CONFIG))
    with host.entered(), tiled.embedded(file if from_file else CONFIG) as daemon:
        channel, other = daemon.attach("test", name="me"), daemon.bind()
        other.sendto(b"hello", ("127.0.0.1", 9000))
        assert channel.recvfrom(timeout=10) == (b"hello", ("127.0.0.1", other.ports[0]))
        assert not daemon.status()["metrics"] and Store(daemon.run_dir).paths()
    assert channel.closed and other.closed
    assert not daemon.run_dir.exists() and not Store(daemon.run_dir).paths()


def test_an_embedded_daemon_says_why_it_cannot_start(host):
    with pytest.raises(tiled.ConfigError, match="ports"):
        tiled.embedded({"channel": [{"name": "test", "port": [9000]}]})
    with host.entered(), host.socket() as squatter:
        squatter.bind(("0.0.0.0", 9000))
        with pytest.raises(tiled.TiledError, match="9000"):
            tiled.embedded(CONFIG)


def test_an_embedded_daemon_ends_with_a_program_that_is_killed(host):
    source = f"""import os, tiled
daemon = tiled.embedded({CONFIG})
print(daemon.run_dir, flush=True)
os.kill(os.getpid(), 9)"""
    run_dir = Path(host.run(sys.executable, "-c", source, check=False).stdout.strip())
    assert run_dir.name.startswith("tiled-")
    wait_until(lambda: not run_dir.exists() and not Store(run_dir).paths())


def test_a_consumer_loads_nothing_heavy(shared):
    source = "import sys, tiled; tiled.attach('test').recv_batch(timeout=0); print(*sys.modules)"
    environment = {**os.environ, "TILED_RUN_DIR": str(shared.run_dir)}
    loaded = subprocess.check_output([sys.executable, "-c", source], env=environment, text=True)
    assert not {"numba", "pyroute2", "pyverbs", "prometheus_client"} & set(loaded.split())
