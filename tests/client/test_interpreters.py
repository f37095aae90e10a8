"""Builds of Python other than this one, as far as it can play them. See scripts/test-pythons."""

import errno
import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT
from tiled import libc

AS_CONDA = """
import fcntl, os
for module in os, fcntl:
    for name in dir(module):
        if name.startswith(("memfd_", "pidfd_", "MFD_", "F_ADD_SEALS", "F_SEAL_", "F_OFD_")):
            delattr(module, name)
"""


def test_the_demo_runs_where_python_was_built_on_an_old_system(host, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_CONDA)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    demo = sys.executable, "-m", "tiled", "demo", "--seconds", "0.1"
    assert "accounted for" in host.run(*demo, env=environment, timeout=280).stdout


def test_the_c_librarys_errors_come_as_pythons():
    with pytest.raises(ProcessLookupError):
        libc.pidfd_open(1 << 30)
    with pytest.raises(OSError) as refused:
        libc.memfd_create("x" * 1000)
    assert refused.value.errno == errno.EINVAL


def test_the_command_names_what_an_install_for_consumers_lacks():
    command = sys.executable, "-S", "-m", "tiled", "status"  # -S hides every installed package
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cyclopts" in done.stderr and "--no-deps" in done.stderr
