"""Today's daemon takes the release's configs, and reports at least what the release does."""

import json
import re
import tomllib

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compat.versions import HERE

EVERY_KEY = HERE / "every_key.toml"
DEFAULT_PATH = "/channel/1/fast_path"
CONSUMERS = """
import tiled
kept = tiled.attach("test", name="me"), tiled.attach("test"), tiled.attach("test", observe=True)
tiled.attach("test").close()
print("attached")
input()
"""


def leaves(value, path=""):
    """Each value that holds no others, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in leaves(item, f"{path}/{key}").items()}


def shape(value):
    """Each path, with its type unless that is null."""
    kinds = {int: "number", float: "number", str: "text", bool: "bool"}
    found = leaves(value)
    return {*found, *(f"{at}: {kinds[type(v)]}" for at, v in found.items() if v is not None)}


def checked(version, host, file):
    return json.loads(version.run(host, "-m", "tiled", "check", "--json", "-c", file))


def test_the_config_with_every_key_has_every_key(release):
    config, manual = tomllib.loads(EVERY_KEY.read_text()), release.root / "docs/config.md"
    sections = re.findall(r"(?ms)^## `\[+(\w+)\]+`$(.*?)(?=^## )", manual.read_text())
    listed = {name: set(re.findall(r"(?m)^\| `(\w+)`", text)) for name, text in sections}
    tables = {
        name: table[0] if isinstance(table, list) else table for name, table in config.items()
    }
    assert listed == {name: set(table) for name, table in tables.items()}


def test_each_key_means_what_it_did(release, today, host):
    old, new = (leaves(checked(each, host, EVERY_KEY)["config"]) for each in (release, today))
    assert old["/channel/0/depth"] == 128
    assert (old.pop(DEFAULT_PATH), new[DEFAULT_PATH]) == (True, "auto")  # an upgrade step
    assert {path: new.get(path, "is gone") for path in old} == old


def test_the_releases_example_config_is_taken(release, today, host):
    old, new = (
        checked(each, host, release.root / "config/tiled.toml") for each in (release, today)
    )
    assert sorted(shape(old) - shape(new)) == ["/config/channel/0/fast_path: bool"]  # "auto"
    assert old["config"]["channel"][0]["ports"] == new["config"]["channel"][0]["ports"]


def series(text):
    """Each sample's name and labels, with its family's type."""
    return {
        f"{family.type} {sample.name} {sorted(sample.labels.items())}"
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("tiled_")
    }


def reports_of(version, host):
    """From a daemon that follows routes, and has consumers that are there and that have left."""
    interfaces = [{"name": "lo", "provider": "socket"}]
    keys = {"depth": 64, "max_datagram": 100, "groups": ["239.1.1.1"]}
    with version.daemon(host, metrics=True, interfaces=interfaces, **keys) as daemon:
        with version.python(daemon, "-c", CONSUMERS) as process:
            assert process.line() == "attached"
            status = json.loads(daemon.command("status", "--json", "--audit").stdout)
            daemon.status = lambda: status  # today's client cannot ask the release's daemon
            return {
                "status": shape(status),
                "route": shape(json.loads(daemon.command("route", "--json", "127.0.0.1").stdout)),
                "metrics": series(daemon.scrape()[1]),
            }


@pytest.mark.timeout(600)
def test_status_keys_and_metric_series_are_all_there(release, today, host):
    old, new = reports_of(release, host), reports_of(today, host)
    assert "/channels/0/consumers/0/lost/ring_full: number" in old["status"]
    documented = re.findall(
        r"`(?:tiled_)?(\w+_total)`", (release.root / "docs/metrics.md").read_text()
    )
    unseen = {name for name in documented if not any(name in each for each in old["metrics"])}
    assert unseen == {"provider_events_total"}  # the socket provider has none
    missing = {report: sorted(old[report] - new[report]) for report in old}
    assert missing == {"status": ["/channels/0/fast_path: bool"], "route": [], "metrics": []}
