"""`tiled template` and `tiled --version`."""

import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import tiled
from tests.support.needs import need_tool
from tests.support.programs import ROOT
from tiled import cli
from tiled.cli import template

SCRIPT = Path(sys.executable).with_name("tiled")


@pytest.fixture
def typed(monkeypatch, capsys):
    def run(*arguments, command=SCRIPT):
        monkeypatch.setattr(sys, "argv", [str(command), *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_the_version_is_the_changelogs_newest(typed):
    newest = re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1]
    assert typed("--version")[:2] == (0, f"{newest}\n") and tiled.__version__ == newest


def test_each_file_is_printed_as_the_checkout_has_it(typed):
    files = {each.name: each for name in ("config", "systemd") for each in (ROOT / name).iterdir()}
    assert files.keys() - {"alerts.test.yml"} == set(typing.get_args(template.Name))
    for name in typing.get_args(template.Name):
        wanted = re.sub("Documentation=.*\n", "", files[name].read_text())
        assert typed("template", name, command="/usr/local/bin/tiled")[:2] == (0, wanted)
    status, _, said = typed("template", "../version.py")
    assert status == 2 and "tiled.toml" in said


@pytest.mark.parametrize("command", [SCRIPT, ROOT / "tiled/__main__.py"], ids=["script", "module"])
def test_a_unit_runs_the_installation_that_printed_it(typed, tmp_path, command):
    _, text, _ = typed("template", "tiled.service", command=command)
    program = re.search("ExecStart=(.*) run ", text)[1].split()
    assert Path(program[0]).parent == SCRIPT.parent
    assert subprocess.check_output([*program, "--version"], text=True).strip() == tiled.__version__
    (unit := tmp_path / "tiled.service").write_text(text)
    subprocess.run([need_tool("systemd-analyze"), "verify", unit], check=True)


def test_a_place_that_the_unit_cannot_run_is_named(typed):
    status, text, said = typed("template", "tiled.service", command="/opt/a b%/tiled")
    assert (status, text) == (1, "") and "/opt/a b%/tiled" in said
    _, _, said = typed("template", "tiled.service", command="/home/a/bin/tiled")
    assert "hides /home/a/bin/tiled" in said
