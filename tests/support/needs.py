"""What a test needs of the machine. Without it the test is skipped, or fails in CI."""

import os
import shutil
from pathlib import Path

import pytest

FULL = os.environ.get("TILED_TEST_FULL") == "1"
UNPACKED = Path(__file__).parents[2] / ".tools/chrony/usr/sbin"  # by scripts/test


def size(quick, full):
    """How many to run: `full` with TILED_TEST_FULL=1."""
    return full if FULL else quick


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_tool(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin:{UNPACKED}")
    need(path, name)
    return path


def need_root():
    need(os.geteuid() == 0, "root")
