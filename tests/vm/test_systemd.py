"""The units under real systemd: scripts/test-vm --systemd"""

import os
import re
import shutil
import site
import socket
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import tiled
from tests.support.freezing import freeze
from tests.support.netns import Namespace
from tests.support.waiting import wait_until
from tiled.abi.protocol import Status
from tiled.client import control
from tiled.jit.folder import INSTALLED

pytestmark = [
    pytest.mark.vm,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not Path("/run/systemd/system").exists(), reason="needs --systemd"),
]

ROOT = Path(__file__).parents[2]
PATIENCE = 240
CONFIG = Path("/etc/tiled/tiled.toml")
SERVED = """
[[interface]]
name = "eth0"
provider = "xdp"

[[channel]]
name = "quotes"
ports = [900]
depth = 4096
"""
NEWS = '[[channel]]\nname = "news"\nports = [9001]\ndepth = 64\n'


def run(command, check=True):
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=PATIENCE)
    assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
    return done.stdout + done.stderr if check else done.returncode


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def unit(key):
    return run(f"systemctl show tiled --value --property={key}").strip()


def journal():
    run("journalctl --sync")
    return run("journalctl --unit=tiled* --output=cat")


@pytest.fixture(scope="module")
def installed():
    """As scripts/install leaves a host, but running this checkout, whose code is compiled."""
    if not os.environ.get("TILED_VM"):
        pytest.skip("run by scripts/test-vm")
    for name in "tiled.service", "tiled@.service":
        put(f"/usr/local/lib/systemd/system/{name}", (ROOT / "systemd" / name).read_text())
        shown = " ".join({str(ROOT), sys.base_prefix, sys.prefix, *site.getsitepackages()})
        put(
            f"/etc/systemd/system/{name}.d/checkout.conf",
            f"[Service]\nProtectHome=tmpfs\nBindReadOnlyPaths={shown}\nBindPaths={INSTALLED}\n"
            f"Environment=TILED_CPU={os.environ['TILED_CPU']}\n",
        )
    put("/usr/local/bin/tiled", f'#!/bin/sh\nexec {sys.executable} -m tiled "$@"\n')
    put("/usr/local/share/tiled/docs/operations.md", "")
    os.chmod("/usr/local/bin/tiled", 0o755)
    shutil.copytree(os.environ["TILED_CACHE_DIR"], INSTALLED, dirs_exist_ok=True)
    run(f"chmod -R go=rX {INSTALLED}")
    run(f"systemd-sysusers {ROOT}/systemd/tiled.sysusers")
    run("systemctl daemon-reload")
    yield
    print(journal())


@pytest.fixture
def peer(installed):
    with Namespace() as far:
        run(f"ip link add eth0 type veth peer name wire0 netns {far.path}")
        run("ip address add 192.0.2.1/24 dev eth0")
        run("ip link set eth0 up")
        run("ethtool -K eth0 rxvlan off")
        far.ip("address add 192.0.2.2/24 dev wire0", "link set wire0 up")
        with far.socket() as made:
            made.settimeout(PATIENCE)
            yield made
        run("systemctl stop tiled")


def test_a_consumer_stays_through_reload_watchdog_and_restart(peer):
    numbers = count()

    def send():
        sent = [b"%d" % next(numbers) for _ in range(20)]
        for payload in sent:
            peer.sendto(payload, ("192.0.2.1", 900))
        return sent

    def echo(sent):
        received = [channel.recvfrom(timeout=PATIENCE) for _ in sent]
        assert [data for data, _ in received] == sent
        for data, source in received:
            channel.sendto(data, source)
            channel.flush(PATIENCE)  # a new daemon may fill the ring before we have reconnected
            assert peer.recv(99) == data

    put(CONFIG, SERVED)
    run("systemctl start tiled")
    with tiled.attach("quotes", name="steady", reconnect=PATIENCE) as channel:
        echo(send())
        (tile,) = control.report(None, Status())["tiles"]
        assert (tile["mode"], tile["rx_packets"]["fast"]) == ("copy", 20)
        assert tile["tx_packets"]["fast"]
        supervisor = int(unit("MainPID"))
        assert Path(f"/proc/{supervisor}").stat().st_uid != 0
        assert unit("NFileDescriptorStore") == "2"

        put(CONFIG, SERVED + NEWS)
        run("systemctl reload tiled")
        tiled.attach("news").close()
        assert unit("NFileDescriptorStore") == "4"
        put(CONFIG, SERVED + "[[channel")
        assert run("systemctl reload tiled", check=False)
        put(CONFIG, SERVED)
        run("systemctl reload tiled")
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as other:
            other.bind(("", 9001))  # systemd has let go of it too
        echo(send())
        assert (int(unit("MainPID")), channel.outages) == (supervisor, 0)

        unread = send()
        freeze(supervisor)
        wait_until(lambda: unit("NRestarts") == "1", PATIENCE, "the watchdog")
        assert unit("ActiveState") == "activating"
        echo(unread + send())  # the first from the old ring, the rest from the stored socket
        assert "Watchdog timeout" in journal()
        wait_until(lambda: unit("ActiveState") == "active", PATIENCE, "the restart")

        run("systemctl restart --no-block tiled")
        wait_until(lambda: unit("ActiveState") == "activating", PATIENCE, "the stop")
        echo(send())
        wait_until(lambda: unit("ActiveState") == "active", PATIENCE, "the start")
        assert (channel.lost, channel.outages) == (0, 2)
    run("systemctl stop tiled")
    assert unit("Result") == "success"
    assert "Removed 4 segments" in run("tiled clean")  # kept for the consumer's name
    assert not list(Path("/dev/shm").glob("tiled-*"))
    assert "Traceback" not in journal()
    assert "ready:" in run("journalctl --unit=tiled --priority=info..info --output=cat")


def test_root_compiles_a_handler_at_the_start_and_at_a_reload(peer):
    def write(mark):
        code = "import tiled\n@tiled.handler\ndef mark(packet):\n"
        put("/etc/tiled/edge.py", f"{code}    packet.payload[0] = {mark}\n    return tiled.REPLY\n")

    def answer():
        peer.sendto(b"?", ("192.0.2.1", 900))
        return peer.recv(9)[0]

    write(1)
    put(CONFIG, SERVED + 'handler = "/etc/tiled/edge.py:mark"\n')
    run("systemctl start tiled")
    assert answer() == 1
    write("len([1])")
    assert run("systemctl reload tiled", check=False)
    assert "/etc/tiled/edge.py:4: " in journal() and answer() == 1
    write(2)
    run("systemctl reload tiled")
    assert answer() == 2 and unit("NRestarts") == "0"


def test_an_instance_has_its_own_folder_and_a_bad_config_is_not_retried(installed):
    put("/etc/tiled/second.toml", "[[channel")
    assert run("systemctl start tiled@second", check=False)
    assert run("systemctl show tiled@second --value --property=ActiveState") == "failed\n"
    put("/etc/tiled/second.toml", "[metrics]\nlisten = false\n" + NEWS)
    run("systemctl start tiled@second")
    tiled.attach("news", run_dir="/run/tiled-second").close()
    run("systemctl stop tiled@second")


@pytest.mark.parametrize("name", ["tiled.service", "tiled@second.service"])
def test_systemd_finds_no_fault_and_little_exposure(installed, name):
    assert run(f"systemd-analyze verify {name}") == ""
    exposure = re.search(r"exposure level .*: ([\d.]+)", run(f"systemd-analyze security {name}"))
    print(exposure[0])
    assert float(exposure[1]) <= 2.5
