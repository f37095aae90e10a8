"""The image and the manifests on a real Kubernetes: scripts/test-install kubernetes"""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import quote

import pytest
import yaml

from tests.deploy import CHECKOUT
from tests.deploy.check_container import get
from tests.deploy.cluster import NODE, cluster
from tests.deploy.image import Store
from tests.deploy.pods import manifests

pytestmark = pytest.mark.timeout(5400)

MANIFESTS, TO = CHECKOUT / "packaging/kubernetes", (NODE, 9000)
DAEMONS = "pods", "--selector=app.kubernetes.io/name=tiled"
MOST_DATAGRAMS = 10_000
# The usual way to follow a pod's annotations.
SCRAPING = """
global: {scrape_interval: 10s}
scrape_configs:
  - job_name: tiled
    kubernetes_sd_configs: [{role: pod, kubeconfig_file: kubeconfig}]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape]
        regex: "true"
        action: keep
      - source_labels:
          - __meta_kubernetes_pod_ip
          - __meta_kubernetes_pod_annotation_prometheus_io_port
        separator: ":"
        target_label: __address__
"""


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("image")).build().archives()


def echoing_pod():
    """consumer.yaml's pod under another name, with the echo example as its program."""
    pod = manifests()["Pod"]
    pod["metadata"]["name"] = "echo"
    python = 'exec /usr/local/lib/tiled/env-*/bin/python -c "$0" quotes'
    source = (CHECKOUT / "examples/echo.py").read_text().replace("[1])", "[1], reconnect=None)")
    pod["spec"]["containers"][0] |= {"command": ["sh", "-c", python, source], "args": []}
    return yaml.safe_dump(pod)


def with_patient_probes(text):
    """The node's CPU is emulated."""
    *others, daemons = yaml.safe_load_all(text)
    (container,) = daemons["spec"]["template"]["spec"]["containers"]
    container["startupProbe"]["periodSeconds"] *= 5
    for kind in "startup", "readiness", "liveness":
        container[f"{kind}Probe"]["timeoutSeconds"] = 30
    return yaml.safe_dump_all([*others, daemons])


def with_metrics_opened(text):
    """As the comment in daemon.yaml says."""
    return text.replace('"127.0.0.1:9750"', '":9750"').replace("# annotations:", "annotations:")


def ready_daemon(kubernetes, other_than=None):
    """Its pod's name, once the kubelet's start-up and readiness probes have passed."""

    def name():
        for pod in kubernetes.get(*DAEMONS):
            for container in pod["status"].get("containerStatuses", ()):
                assert not container["restartCount"], kubernetes.kubectl("logs", "daemonset/tiled")
                if container["ready"] and pod["metadata"]["name"] != other_than:
                    return pod["metadata"]["name"]
        return None

    return kubernetes.wait_until(name, "the daemon's pod")


def read_in(kubernetes, pod, path):
    return kubernetes.kubectl("exec", pod, "--", "cat", path)


def rights_of(kubernetes, pod):
    status = read_in(kubernetes, pod, "/proc/1/status")
    return dict(re.findall(r"(?m)^(Uid|CapPrm|Seccomp|NoNewPrivs):\s+(\w+)", status))


def refused_by_the_node(kubernetes, pod):
    """Datagrams to a port that nothing held, by the kernel's count."""
    return int(re.search(r"(?m)^Udp: \d+ (\d+)", read_in(kubernetes, pod, "/proc/net/snmp"))[1])


def scraped(kubernetes, query):
    answer = get(kubernetes.host, 9090, f"/api/v1/query?query={quote(query)}")
    return sum(float(each["value"][1]) for each in json.loads(answer)["data"]["result"])


def is_echoed(client, payload):
    client.sendto(payload, TO)
    with suppress(TimeoutError):
        while client.recv(99) != payload:
            pass
        return True
    return False


def stream(client, stop):
    """Numbered datagrams, 5 a second. Returns how many."""
    for number in range(MOST_DATAGRAMS):
        if stop.wait(0.2):
            return number
        client.sendto(b"%d" % number, TO)
    raise AssertionError("the update did not end")


def test_probes_scraping_echoes_and_a_rolling_update(archives, tmp_path):
    def was_printed(line):
        return line in kubectl("logs", "quotes", check=False).splitlines()

    with cluster(tmp_path, archives) as kubernetes, kubernetes.host.socket() as client:
        kubectl, wait_until = kubernetes.kubectl, kubernetes.wait_until
        kubectl("label", "node", "node", "tiled=true", "--overwrite")
        shipped = (MANIFESTS / "daemon.yaml").read_text()
        kubectl("apply", "-f", "-", input=with_patient_probes(shipped))
        first = ready_daemon(kubernetes)
        kubectl("apply", "-f", MANIFESTS / "consumer.yaml")
        kubectl("apply", "-f", "-", input=echoing_pod())
        client.settimeout(2)
        wait_until(lambda: is_echoed(client, b"hello"), "an echo")
        wait_until(lambda: is_echoed(client, b"seen") and was_printed("seen"), "the shipped one")
        assert get(kubernetes.host, 9750, "/metrics", NODE) is None
        confined = {"Seccomp": "2", "NoNewPrivs": "1"}
        assert rights_of(kubernetes, "echo") == confined | {"Uid": "10001", "CapPrm": 16 * "0"}
        assert rights_of(kubernetes, first).items() > (confined | {"Uid": "9750"}).items()
        print(log := kubectl("logs", first))
        assert "compiling" not in log and "Traceback" not in log

        refused, stop = refused_by_the_node(kubernetes, first), threading.Event()
        (tmp_path / "prometheus.yml").write_text(SCRAPING)
        kubernetes.start(
            "prometheus",
            *(f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/series"),
        )
        with ThreadPoolExecutor() as pool, kubernetes.host.socket() as streamer:
            sending = pool.submit(stream, streamer, stop)
            try:
                kubectl("apply", "-f", "-", input=with_patient_probes(with_metrics_opened(shipped)))
                second = ready_daemon(kubernetes, other_than=first)
                wait_until(lambda: is_echoed(client, b"back"), "an echo from the new pod")
                wait_until(lambda: scraped(kubernetes, "tiled_channel_consumers"), "a scrape")
            finally:
                stop.set()
            sent, echoed = sending.result(), []
            streamer.settimeout(60)
            streamer.sendto(b"end", TO)
            while (payload := streamer.recv(99)) != b"end":
                echoed.append(int(payload))
        lost = sorted({*range(sent)} - {*echoed})
        refused = refused_by_the_node(kubernetes, second) - refused
        print(kubectl("logs", second))
        print(f"{sent} sent, {len(lost)} lost from {lost[:1]} to {lost[-1:]}, {refused} refused")
        assert len(echoed) == sent - len(lost)
        assert lost[0] > 0 and lost[-1] < sent - 1  # the stream began before, and ended after
        assert lost == [*range(lost[0], lost[-1] + 1)]  # only while no daemon held the port

        def fast(direction):
            text = get(kubernetes.host, 9750, "/metrics", NODE)
            series = rf'(?m)^tiled_{direction}_packets_total.*path="fast".* (\S+)$'
            return sum(map(float, re.findall(series, text)))

        client.settimeout(60)
        received, answered = fast("rx"), fast("tx")
        assert all(is_echoed(client, b"fast %d" % number) for number in range(200))
        assert fast("rx") - received == 200 and fast("tx") - answered >= 0.99 * 200
        query = 'tiled_rx_packets_total{path="fast"}'
        wait_until(lambda: scraped(kubernetes, query) == received + 200, "a later scrape")
        wait_until(lambda: was_printed("fast 199"), "the shipped consumer")
        restarts = {
            pod["metadata"]["name"]: pod["status"]["containerStatuses"][0]["restartCount"]
            for pod in kubernetes.get("pods")
        }
        assert not any(restarts.values()), restarts
        print(events := kubectl("get", "events"))
        assert "Liveness probe failed" not in events
