import ctypes
import errno
import os
import time

from tests.jit.sample_layout import Record
from tiled import jit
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


def test_compiled_code_calls_the_c_library():
    library = jit.load(SAMPLE, factor="3")
    source, target = ctypes.create_string_buffer(b"x" * 999), ctypes.create_string_buffer(1000)
    before = time.monotonic_ns()
    now = library.copy_then_tell_time(address_of(target), address_of(source), 999)
    assert before <= now <= time.monotonic_ns()
    assert target.value == source.value
    assert [library.is_index(index, 2) for index in (-1, 0, 1, 2)] == [0, 1, 1, 0]


def test_assembly_can_be_read_for_both_cpus():
    assert "sfence" in jit.assembly(SAMPLE, "x86_64")
    assert jit.assembly(SAMPLE, "aarch64").count("dsb st") == 2


def test_overflow_wraps():
    code = jit.load("tests.jit.sample")
    assert code.has_a_greater_successor(1) and not code.has_a_greater_successor((1 << 63) - 1)
