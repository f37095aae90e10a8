import ctypes
import errno
import os
import subprocess
import sys
import time

import pytest

from tests.jit.sample_layout import Record
from tiled import jit
from tiled.jit import cache, loader
from tiled.jit.layout import address_of, offset_of

SAMPLE = "tests.jit.sample"


def test_python_and_compiled_code_agree_on_a_layout():
    record = Record()
    assert jit.load(SAMPLE, factor="3").fill_in(address_of(record), 0x102) == 2 - 0x102 + 0x306
    assert bytes(record)[:11] == bytes.fromhex("02 00 fefe 00000102 010203")
    assert (record.pairs[1].left, record.pairs[1].right) == (255, 263)
    assert (offset_of(Record, "shared"), record.shared.load(), Record.SIZE) == (64, 0x306, 128)


def test_ordinary_numba_runs_the_same_functions():
    from tests.jit import sample

    record = Record()
    assert sample.fill_in(record, 5) == 5
    assert record.network == 5


def test_a_system_call_returns_its_result_or_minus_errno():
    reader, writer = os.pipe()
    assert jit.load(SAMPLE, factor="3").write_word(writer, 7) == 8
    assert os.read(reader, 9) == (7).to_bytes(8)
    os.close(reader)
    os.close(writer)
    assert jit.load(SAMPLE, factor="3").write_word(-1, 7) == -errno.EBADF


@pytest.mark.parametrize("arch", ["x86_64", "one that only LLVM can load"])
def test_both_loaders_link_to_the_c_library(arch, monkeypatch):
    build = cache._build(SAMPLE, {"factor": "3"})
    monkeypatch.setattr(loader, "ARCH", arch)
    library = loader.Library(build.code, build.exports)
    source, target = ctypes.create_string_buffer(b"x" * 999), ctypes.create_string_buffer(1000)
    before = time.monotonic_ns()
    now = library.copy_then_tell_time(address_of(target), address_of(source), 999)
    assert before <= now <= time.monotonic_ns()
    assert target.value == source.value
    assert [library.is_index(index, 2) for index in (-1, 0, 1, 2)] == [0, 1, 1, 0]


def test_assembly_can_be_read_for_both_cpus():
    assert "sfence" in jit.assembly(SAMPLE, "x86_64")
    assert jit.assembly(SAMPLE, "aarch64").count("dsb st") == 2


def test_the_cache_follows_imported_files_and_spares_a_warm_start_numba(tmp_path):
    package = tmp_path / "mine"
    package.mkdir()
    (package / "code.py").write_text(
        "from tiled.jit.compiled import export\nfrom mine.value import VALUE\n"
        "@export\ndef value() -> int:\n    return VALUE\n"
    )
    script = (
        "import sys, tiled.jit; print(tiled.jit.load('mine.code').value(), 'numba' in sys.modules)"
    )

    def run():
        environment = {**os.environ, "TILED_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-B", "-c", script],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        return done.stdout.strip(), "compiling" in done.stderr

    (package / "value.py").write_text("VALUE = 1")
    assert [run(), run()] == [("1 False", True), ("1 False", False)]
    (package / "value.py").write_text("VALUE = 2")
    assert run() == ("2 False", True)
    (damaged,) = (tmp_path / "cache").glob("*.bin")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert run() == ("2 False", True)


def test_a_cache_folder_that_others_can_write_is_passed_over(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("TILED_CACHE_DIR", str(tmp_path))
    assert cache.cache_folder() != tmp_path
    tmp_path.chmod(0o755)
    assert cache.cache_folder() == tmp_path


def test_overflow_wraps():
    code = jit.load("tests.jit.sample")
    assert code.has_a_greater_successor(1) and not code.has_a_greater_successor((1 << 63) - 1)
