import json
import os
import pwd
import shlex
import subprocess

import pytest

from tests.ops.scripts import output_of, run_python
from tests.support.needs import need_root, need_tool
from tiled.host.capabilities import command_with, mask

IMPORTS = """
import json, subprocess
from tiled.supervisor.resources.privileges import become
from tiled.host.capabilities import missing
"""
SHOW_CHILD = """
child = subprocess.run(["cat", "/proc/self/status"], capture_output=True, text=True)
print(json.dumps(status(child.stdout)))
"""


@pytest.mark.parametrize("user", [None, "nobody", "54321"])
def test_a_worker_started_later_has_the_user_and_only_the_kept_capabilities(user):
    need_root()
    done = run_python(IMPORTS, f"become({user!r}, ['net_raw', 'bpf'])", SHOW_CHILD)
    child = json.loads(done.stdout)
    uid = pwd.getpwnam(user).pw_uid if user == "nobody" else int(user or 0)
    assert child["Uid"].split() == [str(uid)] * 4
    assert uid == 0 or "0" not in child["Gid"].split() + child["Groups"].split()
    # Where Python is in root's home, the other user needs one more to start it, and is told so.
    reading = ["dac_read_search"] if "keeps CAP_DAC_READ_SEARCH" in done.stderr else []
    for key in ("CapEff", "CapPrm", "CapAmb", "CapBnd"):
        assert int(child[key], 16) == mask(["net_raw", "bpf", *reading])


def test_the_user_can_start_python_wherever_it_is_installed():
    need_root()
    start = "subprocess.run([sys.executable, '-c', 'import tiled.errors; print(1)'], check=True)"
    assert output_of(IMPORTS, "import sys; become('nobody', [])", start) == ["1"]


def test_what_the_process_lacks_is_reported_and_passed_over():
    need_root()
    prefix = [need_tool("setpriv"), "--bounding-set=-all,+net_raw,+dac_read_search"]
    script = "become(None, ['net_raw', 'bpf']); print(*missing(['bpf', 'net_raw', 'chown']))"
    assert output_of(IMPORTS, script, prefix=prefix) == ["bpf", "chown"]
    refused = run_python(IMPORTS, "become('nobody', [])", prefix=prefix)
    assert "without CAP_SETUID. Grant that, start tiled as that user" in refused.stderr


@pytest.mark.parametrize("user", ["no such user", "", "a\0b", "4294967295"])
def test_an_unknown_user_is_named(user):
    assert f"there is no user {user!r}" in run_python(IMPORTS, f"become({user!r}, [])").stderr


def test_the_cure_grants_the_capabilities(tmp_path, monkeypatch):
    need_root()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)  # root gets no such command
    need_tool("setpriv")
    (tmp_path / "tiled").write_text("#!/bin/sh\ngrep CapAmb /proc/self/status\n")
    (tmp_path / "tiled").chmod(0o755)
    command = command_with(["net_raw", "bpf"]).removeprefix("sudo ")
    path = f"PATH={shlex.quote(str(tmp_path))}:{shlex.quote(os.environ['PATH'])}"
    said = subprocess.check_output(["sh", "-c", f"{path}; {command}"], text=True)
    assert int(said.split()[1], 16) == mask(["net_raw", "bpf"])
