"""The Containerfile and the Kubernetes manifests: scripts/test-install container"""

import re
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

import tiled
from tests.deploy.image import Store
from tests.deploy.pods import Node, first_process, manifests
from tests.support.netns import Namespace
from tests.support.waiting import wait_until
from tests.vm.roots import inside
from tiled.host.capabilities import mask
from tiled.shm.segment import SHM

pytestmark = pytest.mark.timeout(3600)

NODE = "192.0.2.1"
PATIENCE = 60
CONSUMERS, RECEIVED = "tiled_channel_consumers", "tiled_rx_packets_total"
FAST = f'{RECEIVED}.*path="fast"'


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("image")).build().unpacked()


@pytest.fixture
def peer(host):
    with Namespace() as far:
        host.ip(f"link add eth0 type veth peer name wire0 netns {far.path}")
        host.ip(f"address add {NODE}/24 dev eth0", "link set eth0 up")
        far.ip("address add 192.0.2.2/24 dev wire0", "link set wire0 up")
        yield far


@pytest.fixture
def node(image, host, peer, tmp_path):
    before = set(SHM.glob("tiled-*"))
    yield Node(image, host, tmp_path)
    for segment in set(SHM.glob("tiled-*")) - before:
        if segment.stat().st_uid == 9750:  # what the pods kept for their consumer
            segment.unlink()


@pytest.fixture
def template():
    return manifests()["DaemonSet"]["spec"]["template"]


def get(asking, port, path, host="127.0.0.1"):
    """The body, if the answer is 200."""
    with asking.entered(), closing(HTTPConnection(host, int(port), timeout=PATIENCE)) as link:
        try:
            link.request("GET", path)
            answer = link.getresponse()
        except ConnectionError:
            return None
        return answer.read().decode() if answer.status == 200 else None


@contextmanager
def daemon_on(node, spec):
    (container,) = spec["containers"]

    def passes(probe):
        assert pod.poll() is None, "the daemon has ended"
        request = container[probe]["httpGet"]
        return get(node.host, request["port"], request["path"], request["host"])

    with node.pod(spec) as pod:
        wait_until(lambda: passes("startupProbe"), PATIENCE, "the start-up probe")
        assert passes("readinessProbe") and passes("livenessProbe")
        yield pod
    assert pod.returncode == 0


def is_ready(pod):
    """Reads its log until it is ready, or ends."""
    for line in pod.stderr:
        print(line, end="")
        assert "compiling" not in line and "Traceback" not in line
        if "ready:" in line:
            return True
    return False


def total(node, series):
    text = get(node.host, 9750, "/metrics")
    return sum(map(float, re.findall(rf"^{series}.* (\S+)$", text, re.MULTILINE)))


def test_a_consumer_pod_is_served_on_the_fast_path_and_outlives_the_daemons(node, peer, template):
    with ExitStack() as stack, peer.socket() as sender:
        consumer = None
        for word in "first", "second":
            with daemon_on(node, template["spec"]) as pod:
                consumer = consumer or stack.enter_context(
                    node.pod(manifests()["Pod"]["spec"], stdout=subprocess.PIPE)
                )
                wait_until(lambda: total(node, CONSUMERS), PATIENCE, "the consumer")
                before = total(node, FAST)
                for number in range(100):
                    sender.sendto(f"{word} {number}".encode(), (NODE, 9000))
                    assert consumer.stdout.readline() == f"{word} {number}\n"
                assert total(node, FAST) == before + 100
                assert get(peer, 9750, "/metrics", NODE) is None

                lines = Path(f"/proc/{first_process(pod)}/status").read_text().splitlines()
                status = dict(line.split(":", 1) for line in lines)
                assert set(status["Uid"].split()) == {"9750"}
                assert not int(status["CapPrm"], 16) & mask(["chown", "setuid", "setgid"])


@pytest.mark.parametrize(
    "name", ["CHOWN", "SETUID", "SETGID", "NET_RAW", "NET_ADMIN", "BPF", "IPC_LOCK"]
)
def test_without_one_capability_there_is_no_fast_path(node, peer, template, name):
    template["spec"]["containers"][0]["securityContext"]["capabilities"]["add"].remove(name)
    with node.pod(template["spec"], stderr=subprocess.PIPE) as pod, peer.socket() as sender:
        if is_ready(pod):
            sender.sendto(b"hello", (NODE, 9000))
            wait_until(lambda: total(node, RECEIVED), PATIENCE, "the datagram")
            assert total(node, FAST) == 0
        else:
            assert pod.wait() == 1


def test_the_image_has_the_bytecode_of_what_the_command_imports(image):
    verbose = "env", "PYTHONVERBOSE=1", "PYTHONDONTWRITEBYTECODE=1", *image.entrypoint, "run", "-h"
    said = subprocess.run(inside(image.root, [], verbose), capture_output=True, text=True).stderr
    assert "/tiled/cli/run.py" in said
    assert re.findall(r"(?m)^# code object from (\S+\.py)$", said) == []


def test_the_image_serves_as_it_is_with_no_capability(node):
    bare = {"hostNetwork": True, "containers": [{"securityContext": {}}]}
    bare["containers"][0]["securityContext"]["capabilities"] = {"drop": ["ALL"]}
    with node.pod(bare, stderr=subprocess.PIPE) as pod:
        assert is_ready(pod)
        folder = f"/proc/{first_process(pod)}/root/run/tiled"
        with tiled.attach("quotes", run_dir=folder) as channel, node.host.socket() as sender:
            sender.sendto(b"hello", ("127.0.0.1", 9000))
            assert channel.recvfrom(timeout=PATIENCE)[0] == b"hello"
