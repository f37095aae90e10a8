"""tiled outside its checkout. Everything is installed under a temporary folder."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.needs import FULL, need, need_root, need_tool

ROOT = Path(__file__).parents[2]
PYTHON = "/usr/bin/python3"
NOBODY = "54321"  # has no account, and so no home


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@pytest.fixture
def folder():
    """One that other users can enter."""
    with tempfile.TemporaryDirectory(prefix="tiled-test-") as made:
        os.chmod(made, 0o755)
        yield Path(made)


def test_the_template_differs_from_the_unit_only_in_its_names():
    plain, template = ((ROOT / f"systemd/tiled{at}.service").read_text() for at in ("", "@"))
    assert re.sub(r"-%i| \(%i\)", "", template).replace("%i", "tiled") == plain


@pytest.mark.parametrize("arguments", ["--prefix", "--prefix=here", "--prefix=/a%b", "--what"])
def test_the_installer_refuses_bad_usage(folder, arguments):
    environment = os.environ | {"DESTDIR": str(folder)}
    done = run(ROOT / "scripts/install", arguments, env=environment, check=False)
    assert (done.returncode, bool(done.stderr), list(folder.iterdir())) == (2, True, [])


def test_the_installer_leaves_units_that_systemd_likes_and_keeps_the_config(folder):
    def install(*more):
        run(ROOT / "scripts/install", "--prefix", folder, "--no-compile", *more)

    config = folder / "etc/tiled/tiled.toml"
    install()
    assert config.read_text() == (ROOT / "config/tiled.toml").read_text()
    run(folder / "bin/tiled", "--version", cwd="/")
    typed = 'source "$0"; COMP_WORDS=(tiled doc) COMP_CWORD=1; _tiled; echo "${COMPREPLY[@]}"'
    script = folder / "share/bash-completion/completions/tiled"
    assert run("bash", "-c", typed, script).stdout == "doctor\n"
    include = "-I", folder / "include", "-include", "tiled.h"
    run(need_tool("cc"), *include, "-fsyntax-only", "-x", "c", "/dev/null")
    for name in "tiled.service", "tiled@second.service":
        unit, analyze = folder / "lib/systemd/system" / name, need_tool("systemd-analyze")
        verified = run(analyze, "verify", unit)
        assert verified.stdout + verified.stderr == ""
        run(analyze, "security", "--offline=true", "--threshold=25", unit)
    assert f"-c {config}\n" in (folder / "lib/systemd/system/tiled.service").read_text()

    config.write_text("# mine")
    if FULL:  # an upgrade keeps the environment of a daemon that still runs, and no other
        (old,) = (folder / "lib/tiled").iterdir()
        (folder / "lib/tiled/env-unused").mkdir()
        with subprocess.Popen([old / "bin/python", "-c", "input()"], stdin=subprocess.PIPE) as user:
            install()
            user.communicate(b"\n")
        (new,) = set((folder / "lib/tiled").iterdir()) - {old}
        assert old.exists()
        assert str(new) in (folder / "bin/tiled").read_text()
    install("--uninstall")
    assert [path for path in folder.rglob("*") if path.is_file()] == [config]
    assert config.read_text() == "# mine"


@pytest.mark.parametrize("source", ["wheel", "git URL"] if FULL else ["wheel"])
def test_the_demo_runs_from_a_read_only_install_with_no_home(folder, source, host):
    need_root()
    version = run(PYTHON, "-c", "import sys; print(*sys.version_info[:2])").stdout.split()
    need(tuple(map(int, version)) >= (3, 11), f"{PYTHON} of 3.11 or later")
    run(PYTHON, "-m", "venv", folder / "env")
    pip = folder / "env/bin/python", "-m", "pip", "--disable-pip-version-check"
    if source == "wheel":
        plain = os.environ | {"HATCH_BUILD_NO_HOOKS": "true"}  # scripts/test-pythons has the other
        run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT, env=plain)
        run(*pip, "install", *folder.glob("*.whl"))
    else:
        run(*pip, "install", f"git+file://{ROOT}")
    (folder / "tmp").mkdir()
    (folder / "tmp").chmod(0o1777)

    as_nobody = need_tool("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"
    demo = *as_nobody, folder / "env/bin/tiled", "demo", "--seconds", "0.5"
    environment = {"PATH": os.defpath, "TMPDIR": str(folder / "tmp")}
    first, second = (host.run(*demo, env=environment, cwd="/", timeout=280) for _ in range(2))
    assert ("compiling" in first.stderr, "compiling" in second.stderr) == (True, False)
    assert "Every packet is accounted for." in second.stdout
