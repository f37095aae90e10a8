"""What users stored with any release opens whole: configs, captures and recordings."""

import signal
import subprocess
import sys

import pytest

import tiled
from tests.compat.test_reports import checked, leaves
from tests.compat.versions import FIRST_RELEASE, RELEASE, check_out
from tests.support.daemon import PORT
from tests.support.waiting import wait_until

PAYLOADS = [b"", b"one", bytes(range(256)) * 5]


@pytest.mark.parametrize("commit", [FIRST_RELEASE, RELEASE])
def test_a_releases_example_config_means_the_same_channels(commit, today, host):
    version = check_out(commit)
    old, new = (
        checked(each, host, version.root / "config/tiled.toml") for each in (version, today)
    )
    kept = {path: value for path, value in leaves(old["config"]).items() if "fast_path" not in path}
    assert kept.items() <= leaves(new["config"]).items() and "/channel/0/name" in kept


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("commit", "command"), [(FIRST_RELEASE, "capture"), (RELEASE, "record")])
def test_a_releases_pcapng_opens_whole(commit, command, host, tmp_path):
    version, file = check_out(commit), tmp_path / "stored.pcapng"
    with version.daemon(host) as daemon, host.socket() as peer:
        words = sys.executable, "-m", "tiled", command, "test", "-w", file, "--count", "3"
        with host.popen(*words, env=daemon.environment, stderr=subprocess.PIPE) as process:
            try:
                wait_until(lambda: b"'test'" in process.stderr.readline(), 280)
                for payload in PAYLOADS:
                    peer.sendto(payload, ("127.0.0.1", PORT))
                assert process.wait(60) == 0
            finally:
                process.send_signal(signal.SIGKILL)
    with tiled.open_pcap(file) as channel:
        assert [channel.recvfrom()[0] for _ in PAYLOADS] == PAYLOADS and channel.lost == 0
        with pytest.raises(EOFError):
            channel.recvfrom()
