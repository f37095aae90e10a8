"""The files in config/ and docs/metrics.md, against Prometheus and a running daemon."""

import http.client
import json
import re
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

import tiled
from tests.handlers import EXAMPLES, installed
from tests.neighbour.network import shout
from tests.support.daemon import PORT, prepared
from tests.support.needs import need_tool
from tests.support.rig import HOST, veth_rig
from tests.support.waiting import wait_until

CONFIG = Path(__file__).parents[2] / "config"
PANELS = json.loads((CONFIG / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
GROUP = "233.252.0.1"
ALERTS = (CONFIG / "alerts.yml").read_text()


@pytest.fixture(scope="module")
def rig():
    with veth_rig("xdp") as made:
        yield made


@pytest.fixture(scope="module")
def daemon(rig):
    with prepared(rig, depth=64, groups=[GROUP], unicast=True) as made:
        del made.config["metrics"]  # the scrape job must find it at the default
        relay = f"{installed(EXAMPLES / 'handler_relay.py')}:relay"
        made.config["channel"].append({"name": "relay", "ports": PORT + 7, "handler": relay})
        made.write_config()
        yield made.start()


def promtool(*arguments, **options):
    command = [need_tool("promtool"), *arguments]
    done = subprocess.run(command, cwd=CONFIG, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_promtool_passes_the_job_the_rules_and_a_test_of_each_rule():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")
    tested = re.findall(r"- alertname: (\w+)", (CONFIG / "alerts.test.yml").read_text())
    assert re.findall(r"- alert: (\w+)", ALERTS) == tested


def test_promtool_finds_nothing_to_say_of_the_metrics(daemon):
    assert promtool("check", "metrics", input=daemon.scrape()[1]) == ""


def test_the_manual_has_every_series_and_every_reason(daemon):
    manual, metrics = (CONFIG.parent / "docs/metrics.md").read_text(), daemon.scrape()[1]
    words = re.findall(r"# TYPE tiled_(\w+)", metrics) + re.findall(r'reason="(\w+)"', metrics)
    assert len(words) > 50
    assert {word for word in words if f"`{word}`" not in manual} == set()
    for direction, reason in re.findall(r'direction="(\w+)".*reason="(\w+)"', metrics):
        assert f"| {direction} `{reason}` |" in manual


def test_no_panel_of_the_dashboard_covers_another():
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in PANELS)
        for x in range(at["w"])
        for y in range(at["h"])
    ]
    assert len(cells) == len(set(cells))
    assert len({panel["id"] for panel in PANELS}) == len(PANELS)


def ask(host, path, **arguments):
    with closing(http.client.HTTPConnection("127.0.0.1", 9090, timeout=20)) as web, host.entered():
        web.request("GET", f"/api/v1/{path}?{urlencode(arguments)}")
        response = web.getresponse()
        if response.status == 503:
            raise ConnectionRefusedError
        answer = json.load(response)
    assert answer["status"] == "success", (arguments, answer)
    return answer["data"]


def test_prometheus_scrapes_the_daemon_and_answers_every_panel(rig, daemon, tmp_path):
    (tmp_path / "alerts.yml").write_text(ALERTS)
    job = (CONFIG / "prometheus.yml").read_text().replace("15s", "200ms")
    (tmp_path / "prometheus.yml").write_text(job)
    command = need_tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    listen = "--web.listen-address=127.0.0.1:9090"

    def result(query):
        for variable, value in ("$instance", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h"):
            query = query.replace(variable, value)
        return ask(rig.host, "query", query=query)["result"]

    def is_scraped():
        with suppress(ConnectionError):
            return result('count_over_time(up{job="tiled"}[1m]) > 1 and up == 1')

    with rig.host.popen(*command, listen, cwd=tmp_path) as prometheus:
        try:
            wait_until(is_scraped, timeout=90, what="a scrape")
            with daemon.attach() as channel, rig.peer.socket() as peer:
                for _ in range(100):  # more than the ring holds
                    peer.sendto(b"x", (HOST[socket.AF_INET], PORT))
                channel.sendto(b"x", ("192.0.2.99", PORT))  # no neighbour: the kernel path
                dropped = 'sum(tiled_dropped_packets_total{reason="ring_full"}) == 36'
                wait_until(lambda: result(dropped), what=dropped)
                shout(rig, [b"x"], GROUP, PORT)
                assert result(f'tiled_build_info{{version="{tiled.__version__}"}} == 1')
                for query in QUERIES:
                    wait_until(lambda query=query: result(query), what=query)
            for name in set(re.findall(r"\btiled_\w+", ALERTS + " ".join(QUERIES))):
                assert result(name), name
            for panel in PANELS:
                for target in panel.get("targets", ()):
                    labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
                    assert labels <= result(target["expr"])[0]["metric"].keys(), target
            (group,) = ask(rig.host, "rules")["groups"]
            assert len(group["rules"]) == ALERTS.count("- alert:")
        finally:
            prometheus.kill()
