"""The DaemonSet, as far as it can be checked with no image and no cluster."""

import os
import signal
import tomllib
from pathlib import Path

import pytest
import yaml

import tiled
from tests.client.talk import Talk, numbered
from tests.deploy.pods import first_process
from tests.support import daemon as daemons
from tests.support.needs import need_tool
from tiled.shm import segment

MANIFEST = Path(__file__).parents[2] / "packaging/kubernetes/daemon.yaml"
_, CONFIG_MAP, DAEMON_SET = yaml.safe_load_all(MANIFEST.read_text())
POD = DAEMON_SET["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
MIB = 1 << 20
# containerd's default seccomp profile allows these calls only to a container with that capability.
GUARDED_CALLS = {"mbind": "SYS_NICE", "bpf": "BPF"}


def test_the_default_seccomp_profile_lets_the_daemon_make_its_calls():
    assert set(GUARDED_CALLS.values()) <= set(CONTAINER["securityContext"]["capabilities"]["add"])


def test_the_images_have_this_version():
    for file in MANIFEST.parent.iterdir():
        assert f"image: localhost/tiled:{tiled.__version__}\n" in file.read_text()


def test_metrics_stay_on_loopback_where_the_probes_look():
    listen = tomllib.loads(CONFIG_MAP["data"]["tiled.toml"])["metrics"]["listen"]
    probes = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert {f"{each['host']}:{each['port']}" for each in probes} == {listen} == {"127.0.0.1:9750"}
    assert POD["hostNetwork"] and "ports" not in CONTAINER


def test_a_daemon_in_a_new_pod_finds_the_rings(host, monkeypatch):
    """Each daemon has process ids and IPC of its own, and only the manifest's two host paths."""
    paths = {each["name"]: each.get("hostPath", {}).get("path") for each in POD["volumes"]}
    kept = {each["mountPath"] for each in CONTAINER["volumeMounts"] if paths[each["name"]]}
    assert kept == {"/run/tiled", "/dev/shm"} <= set(paths.values())

    def end_pod():
        os.kill(first_process(daemon.process), signal.SIGTERM)
        assert daemon.process.wait(30) == 0

    apart = need_tool("unshare"), "--pid", "--ipc", "--kill-child", "--mount-proc"
    monkeypatch.setattr(daemons, "TILED", (*apart, *daemons.TILED))
    with daemons.prepared(host) as daemon, Talk(daemon.start()) as talk:
        daemon.attach(name="away").close()
        with daemon.attach() as attached:
            talk.send(*numbered(10))
            end_pod()
            daemon.start()
            with daemon.attach(name="away") as returned:
                talk.send(*numbered(10, 10))
                for channel in attached, returned:
                    assert [channel.recv(timeout=20) for _ in range(20)] == numbered(20)
                    assert channel.lost == 0
        end_pod()


@pytest.mark.parametrize(
    ("limit", "total", "free"),
    [
        ("max", 8192, 8000),
        (8192 * MIB, 8192, 8000),
        (4096 * MIB, 3584, 3484),
        (512 * MIB, 256, 156),
    ],
)
def test_the_nodes_shared_memory_is_planned_within_the_pods_limit(
    monkeypatch, tmp_path, limit, total, free
):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text(f"anon 4096\nshmem {100 * MIB}\n")
    sizes = os.statvfs_result((MIB, MIB, 8192, 8000, 8000, 0, 0, 0, 0, 0))
    monkeypatch.setattr(segment, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "statvfs", lambda _: sizes)
    assert segment.space() == (total * MIB, free * MIB)
