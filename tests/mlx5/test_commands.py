"""`tiled devices` and `tiled selftest`."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.mlx5.bench import open_bench
from tests.mlx5.test_devices import many_cards

TILED = Path(sys.executable).with_name("tiled")


def tiled(host, environment, *arguments):
    done = host.run(TILED, *arguments, env={**os.environ, **environment}, check=False, timeout=120)
    assert "Traceback" not in done.stderr
    return done


def on(bench, *arguments):
    return tiled(bench.rig.host, bench.rig.environment, *arguments)


def results(done):
    return {check["check"]: check["result"] for check in json.loads(done.stdout)["checks"]}


def test_devices_shows_the_card_and_what_auto_would_pick(bench):
    bench.rig.host.ip("link add eth7 type veth peer name eth8")
    listed = json.loads(on(bench, "devices", "--json").stdout)
    (card,) = listed["devices"]
    assert re.fullmatch("[0-9a-f]{16}", card["guid"])
    assert (card["name"], card["pci"], card["numa_node"]) == ("mlx5_0", "0000:3b:00.0", 0)
    assert card["capabilities"]["gre"] and card["capabilities"]["clock_khz"] == 1_000_000
    assert [(port["interface"], port["state"]) for port in card["ports"]] == [("mlx0", "active")]
    picks = {each["name"]: each["provider"] for each in listed["interfaces"]}
    assert picks == {"lo": "socket", "mlx0": "mlx5", "eth7": "xdp", "eth8": "xdp"}
    text = on(bench, "devices").stdout
    assert card["guid"] in text and "22.39.1002" in text and re.search(r"mlx0 +1500  mlx5", text)
    assert "compressed completions, striding queues, multi-packet sends" in text


def test_devices_explains_cards_that_it_cannot_open(tmp_path):
    with many_cards(tmp_path) as host:
        text = tiled(host, {"SYSFS_PATH": str(tmp_path)}, "devices").stdout
        several = tiled(host, {"SYSFS_PATH": str(tmp_path)}, "selftest")
        none = tiled(host, {"SYSFS_PATH": str(tmp_path / "empty")}, "selftest")
    assert "rep0, Ethernet, active, the representor of pf0vf0" in text
    assert "a virtual function of 0000:3b:00.0" in text and "modprobe ib_uverbs" in text
    assert re.search(r"ib0 .*not mlx5: port 1 of mlx5_3 is an InfiniBand port", text)
    assert (several.returncode, none.returncode) == (1, 1)
    assert "several cards" in several.stderr and "no mlx5 card" in none.stderr


def received_by_kernel(host):
    names, values = host.run("cat", "/proc/thread-self/net/snmp").stdout.splitlines()[:2]
    return values.split()[names.split().index("InReceives")]


def test_the_selftest_passes_and_nothing_leaves_the_card(each_bench):
    bench = each_bench
    # Every physical function that manages the e-switch has this, in legacy mode too.
    function = Path(bench.rig.environment["SYSFS_PATH"], "bus/pci/devices/0000:3b:00.0")
    (function / "net/mlx0/phys_switch_id").write_text("0a1b2c\n")
    before = received_by_kernel(bench.rig.host)
    done = on(bench, "selftest", "3b:00.0", "--json")
    assert done.returncode == 0, done.stdout
    lacks = {check for check, result in results(done).items() if result != "ok"}
    assert lacks == (set() if bench.nic.profile.multi_packet else {"multi-packet"})
    assert len(results(done)) == 20
    bench.cable.setblocking(False)
    with pytest.raises(BlockingIOError):
        while True:
            assert not bench.cable.recv(99).startswith(bench.link.mac)
    assert received_by_kernel(bench.rig.host) == before


def test_the_selftest_skips_what_a_card_lacks_and_prints_a_report():
    with open_bench("bare", mtu=9000) as bench:
        done = on(bench, "selftest")
    assert done.returncode == 0, done.stdout
    assert re.findall(r"^(\S+) +skipped", done.stdout, re.M) == [
        "gre",
        "checksums",
        "timestamps",
        "compression",
        "strides",
        "multi-packet",
        "send-ring",
    ]
    for fact in "firmware 12.28.2006", "libmlx5", "inline-header", "60 to 9014 bytes", "a second":
        assert fact in done.stdout


def test_the_selftest_does_without_a_pyverbs_that_does_not_load(bench, tmp_path):
    (tmp_path / "pyverbs").mkdir()
    for name in "__init__.py", "device.so":
        (tmp_path / "pyverbs" / name).touch()
    environment = bench.rig.environment | {"PYTHONPATH": str(tmp_path)}
    done = tiled(bench.rig.host, environment, "selftest")
    assert done.returncode == 0, done.stdout
    assert re.search(
        r"^pyverbs +skipped .* does not match this host's libibverbs", done.stdout, re.M
    )


def test_the_selftest_sends_nothing_in_switchdev_mode(bench):
    bench.nic.enter_switchdev(own=1, source=1)
    assert "switchdev mode" in on(bench, "selftest").stderr
    assert bench.nic.counters()["sent"] == 0


def test_the_selftest_fails_on_a_card_that_misbehaves(bench):
    bench.nic.break_promises()
    done = on(bench, "selftest", "mlx0", "--json")
    assert done.returncode == 1
    failed = {check for check, result in results(done).items() if result == "FAILED"}
    assert failed == {"spreading", "gre", "checksums"}
    bench.rig.host.ip("link set mlx0 down")
    assert "mlx0 has no link" in on(bench, "selftest", "mlx5_0").stderr
