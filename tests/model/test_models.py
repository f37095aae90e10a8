"""spin tries every interleaving of the rings and the sleep handshakes."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import need_tool

HERE = Path(__file__).parent
MODELS = "ring", "sender", "waking"
OMISSIONS = [
    (model, step)
    for model in MODELS
    for step in re.findall(r"#ifndef (NO_\w+)", (HERE / f"{model}.pml").read_text())
]


def verify(folder, model, *flags):
    for source in HERE.glob("*.pml"):
        shutil.copy(source, folder)
    for command in (
        [need_tool("spin"), *flags, "-a", f"{model}.pml"],
        [need_tool("cc"), "-w", "-DSAFETY", "-o", "pan", "pan.c"],
        ["./pan", "-w24"],
    ):
        report = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout
    return report


@pytest.mark.parametrize("model", MODELS)
def test_no_interleaving_tears_a_packet_or_loses_a_wake_up(tmp_path, model):
    report = verify(tmp_path, model)
    assert (
        "errors: 0" in report and "Search not completed" not in report and "too small" not in report
    )


@pytest.mark.parametrize(("model", "step"), OMISSIONS)
def test_every_step_is_needed(tmp_path, model, step):
    assert "assertion violated" in verify(tmp_path, model, f"-D{step}")
