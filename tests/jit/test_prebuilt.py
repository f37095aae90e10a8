"""The code that a wheel brings, in a copy of the package. scripts/test-pythons has real wheels."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.needs import need
from tests.support.programs import ROOT
from tiled.jit import cache, prebuilt
from tiled.jit.machine import ARCH, GENERIC_CPU, cpu_features

MODULE = "tiled.segments.native.access"


@pytest.fixture(scope="module")
def build():
    return cache.compile_for([GENERIC_CPU], MODULE, {}, "")[0].movable()


@pytest.fixture
def code(tmp_path, build):
    shutil.copytree(ROOT / "tiled", tmp_path / "tiled", ignore=shutil.ignore_patterns("*.pyc"))
    (folder := tmp_path / prebuilt.FOLDER.relative_to(ROOT)).mkdir()
    path = folder / prebuilt.file_name(MODULE, prebuilt.best_cpu(cpu_features()))
    path.write_bytes(build.to_bytes())
    return path


def load_with_no_compiler(folder, **variables):
    """What it says. -S hides every installed package."""
    command = sys.executable, "-S", "-c", f"import tiled.jit; tiled.jit.load({MODULE!r})"
    variables |= {"PATH": os.defpath, "TILED_CACHE_DIR": str(folder / "cache")}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


def test_it_loads_from_another_folder_with_no_compiler_and_no_cache(tmp_path, code):
    assert load_with_no_compiler(tmp_path) == ""
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("changed", ["code", "source"])
def test_it_is_refused_aloud_once_it_or_its_source_has_changed(tmp_path, code, changed):
    with open(code if changed == "code" else tmp_path / "tiled/segments/layout.py", "a") as file:
        file.write("\n")
    said = load_with_no_compiler(tmp_path)
    assert f"{code} is missing or damaged" in said and "numba is not installed" in said


def test_a_named_cpu_is_compiled_for(tmp_path, code):
    assert "tiled has to compile" in load_with_no_compiler(tmp_path, TILED_CPU="znver4")


def test_a_cpu_that_lacks_one_feature_gets_the_baseline():
    need(ARCH == "x86_64", "x86-64")
    haswell = (
        "flags : fpu sse2 pni ssse3 fma cx16 sse4_1 sse4_2 movbe popcnt xsave avx f16c lahf_lm abm "
        "bmi1 avx2 bmi2"
    )
    chosen = map(prebuilt.best_cpu, (haswell, haswell.replace(" movbe", ""), ""))
    assert list(chosen) == ["x86-64-v3", GENERIC_CPU, GENERIC_CPU]
