import copy
import io
import os
import shlex
import subprocess

import pytest
from rich.cells import cell_len
from rich.console import Console

from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.needs import need_tool
from tests.support.netns import Namespace
from tests.support.waiting import wait_until
from tiled.cli.top_screen import Screen, short, sparkline


@pytest.fixture(scope="module")
def status():
    with Namespace() as host, running(host) as daemon, daemon.attach(name="reader"):
        return daemon.status()


def drawn(screen, width=80, height=24):
    console = Console(file=io.StringIO(), width=width)
    console.print(screen.draw(width, height))
    return console.file.getvalue().splitlines()


def row(lines, first_word):
    return next(line.split() for line in lines if line.split()[:1] == [first_word])


def test_figures_take_at_most_five_characters():
    cases = {0: "0", 0.5: "0.5", 12.4: "12", 999.6: "1.00k", 9996: "10.0k", 99960: "100k"}
    assert {number: short(number) for number in cases} == cases
    assert max(len(short(1.07**power)) for power in range(640)) == 5


def test_a_sparkline_shows_the_newest_and_tells_little_from_nothing():
    assert sparkline([900, 0, 1, 50, 100], 4) == " ▁▅█"
    assert sparkline([0], 3) == "   "


def test_rates_come_from_the_difference_and_a_new_daemon_starts_afresh(status):
    later = copy.deepcopy(status)
    later["uptime_seconds"] += 2
    later["tiles"][0] |= {"received": 5000, "sent": 40, "busy_seconds": 0.5}
    later["tiles"][0]["busy_seconds"] += status["tiles"][0]["busy_seconds"]
    later["tiles"][0]["rx_dropped"]["checksum"] = 30
    screen = Screen()
    screen.add(status)
    screen.add(later)
    assert row(drawn(screen), "any/0") == ["any/0", "socket", "2.50k", "20", "0%", "25%", "█"]
    assert row(drawn(screen), "checksum") == ["checksum", "any", "rx", "15", "30", "█"]
    screen.add(status | {"pid": 1})
    screen.add(status | {"pid": 1, "uptime_seconds": status["uptime_seconds"] + 1})
    assert row(drawn(screen), "any/0")[2:4] == ["0", "0"]


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 16), (200, 50)])
def test_a_large_daemon_fits_the_terminal_with_its_slowest_consumer_on_top(status, width, height):
    large = copy.deepcopy(status)
    (channel,), (reader,) = large["channels"], large["channels"][0]["consumers"]
    large["tiles"] = [large["tiles"][0] | {"tile": number} for number in range(64)]
    large["channels"] = [channel | {"name": f"{number}-" + "長" * 60} for number in range(1000)]
    slow = reader | {"name": "[b]\x1b[2J", "ring_fill": 0.95, "lag": 10**7}
    large["channels"][700]["consumers"] = [slow]
    screen = Screen()
    screen.add(large)
    lines = drawn(screen, width, height)
    assert len(lines) == height
    assert max(map(cell_len, lines)) <= width
    heading = next(number for number, line in enumerate(lines) if line.startswith("CONSUMER"))
    assert lines[heading + 1].startswith(r"[b]\x1b[2J")
    assert "10.0M" in lines[heading + 1]


def test_in_a_terminal_it_follows_the_daemon_and_leaves_on_q(host, tmp_path):
    def tmux(*arguments):
        command = need_tool("tmux"), "-u", "-f", os.devnull, "-S", tmp_path / "tmux", *arguments
        environment = os.environ | {"LC_ALL": "C.UTF-8"}
        return subprocess.run(command, capture_output=True, text=True, env=environment).stdout

    def sees(*words):
        def look():
            lines = tmux("capture-pane", "-p").splitlines()
            return any(all(word in line.split() for word in words) for line in lines)

        wait_until(look, what=lambda: f"{words} in\n{tmux('capture-pane', '-p')}")

    with running(host, depth=64) as daemon, host.socket() as sender:
        top = shlex.join([*TILED, "top", "--interval", "0.1", "--run-dir", str(daemon.run_dir)])
        after = "echo left with $?; stty -a | grep -o ' icanon'; sleep 60"
        tmux("new-session", "-d", "-x", "80", "-y", "24", f"{top}; {after}")
        try:
            sees("DROPPED")
            with daemon.attach(name="slow"):
                for _ in range(100):
                    sender.sendto(b"x", ("127.0.0.1", PORT))
                sees("slow", "test", "64", "100%", "36", str(os.getpid()))
                sees("ring_full", "rx", "36")
                assert "ring_full" in daemon.command("top", "--interval", "0.1").stdout
            daemon.stop()
            sees("Waiting")
            sees("pid", str(daemon.start().process.pid))
            tmux("send-keys", "q")
            sees("left", "with", "0")
            sees("icanon")
        finally:
            tmux("kill-server")


def test_with_no_daemon_or_a_bad_interval_it_says_so(host):
    with prepared(host) as daemon:
        done = daemon.command("top", check=False)
        assert (done.returncode, "no tiled daemon is running" in done.stderr) == (1, True)
        assert daemon.command("top", "--interval", "0", check=False).returncode == 2
