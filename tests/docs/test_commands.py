"""The manual's configs and commands, and the tutorial as it is typed."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.docs import PAGES, blocks
from tests.support.daemon import running
from tests.support.rig import veth_rig
from tests.support.waiting import wait_until
from tiled import cli
from tiled.config import from_dict
from tiled.supervisor.resources.run_dir import clean

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
COMMAND = re.compile(r"(?m)(?:^|\$ |sudo |bin/|\| |&& )tiled ([a-z][^#|>&\n]*)")


def test_every_config_is_valid():
    configs = [text for page in PAGES for text in blocks(page, "toml")]
    assert len(configs) > 5
    for text in configs:
        from_dict(tomllib.loads(text))


def test_every_command_is_one_that_tiled_takes():
    """Those that need a card, systemd or the user's files cannot run here, but they must parse."""
    texts = [text for page in PAGES for text in blocks(page, "(?:sh|console)")]
    lines = [line for text in texts for line in COMMAND.findall(text)]
    assert len(lines) > 25
    for line in lines:
        words = shlex.split(re.sub(r"\[(--.*?)\]", r"\1", line))
        assert words[0] in cli.COMMANDS, line
        cli._app(words[0]).parse_args(words, exit_on_error=False)


def test_the_table_of_commands_has_them_all():
    table = PAGES["operations"].read_text().split("## ")[1]
    assert [name for name in cli.COMMANDS if not re.search(f"`(tiled )?{name}[ `]", table)] == []


@pytest.fixture
def shell(tmp_path):
    """What runs a block in bash, in a folder and a run directory of the test's own."""
    environment = os.environ | {"PATH": PATH, "TILED_RUN_DIR": str(tmp_path / "run")}
    yield {"cwd": tmp_path, "env": environment}
    clean(tmp_path / "run")


@contextmanager
def terminal(host, text, shell, **options):
    """The block's last command stays in the foreground."""
    *before, last = text.splitlines()
    script = "\n".join([*before, f"exec {last}"])
    with host.popen("bash", "-ec", script, text=True, **shell, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_tutorial_with_no_interface(host, shell, tmp_path):
    _clone, _wheel, start, receive, consume, *_ = blocks("tutorial", "sh")
    (program,) = blocks("tutorial", "python")
    (tmp_path / "tiled.toml").write_text(blocks("tutorial", "toml")[0])
    (tmp_path / "count.py").write_text(program)
    with terminal(host, start, shell, stderr=subprocess.PIPE) as daemon:
        assert any("ready" in line for line in daemon.stderr)
        assert host.run("bash", "-ec", receive, **shell).stdout == "hello\n"
        said = host.run("bash", "-ec", consume, **shell).stdout
        assert said.startswith("[b'again\\n'] from 127.0.0.1\nlost: 0\n") and "quotes" in said


def test_the_tutorial_on_an_interface(shell):
    """All but the lines with sudo: tests/deploy/ has the installer, and the whole tutorial."""
    *_, look, send = blocks("tutorial", "sh")
    config = tomllib.loads(blocks("tutorial", "toml")[1])
    with (
        veth_rig("xdp") as rig,
        running(rig, config["channel"], interfaces=config["interface"]) as daemon,
    ):
        shell["env"]["TILED_RUN_DIR"] = str(daemon.run_dir)
        look = re.sub("(?m)^sudo .*\n", "", look)
        with terminal(rig.host, look, shell, stdout=subprocess.PIPE) as process:
            wait_until(lambda: daemon.consumers() or process.poll() is not None, 120)
            rig.peer.run("bash", "-ec", send)
            said = process.stdout.read()
        assert "xdp" in said and re.search("in +eth0 +fast", said) and said.endswith("hello\n")
        assert daemon.settled_books().rx_packets == {"fast": 1}
