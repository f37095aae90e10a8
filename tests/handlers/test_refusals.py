"""What cannot run in a tile is refused, with its file and its line."""

import os
import subprocess
import textwrap

import numpy as np
import pytest

import tiled
from tests.captures.files import channel_of
from tests.support.daemon import TILED, to_toml
from tests.support.needs import need_root
from tiled.config import from_dict
from tiled.handlers.compiling import compile_handler

HEAD = """import ctypes, json, numba, numpy as np, tiled
LARGE, LOOKUP, GETPID = np.zeros(1 << 20), {1: 2}, ctypes.CDLL(None).getpid
GETPID.argtypes = []
def helper(n): return np.zeros(n).sum()
@tiled.handler
def f(packet):
"""
FINE = "import tiled\n@tiled.handler\ndef f(packet):\n    return tiled.PASS\n"


def written(folder, text, name="edge.py"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / name).chmod(0o644)
    return folder / name


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("x = np.zeros(packet.length)", 7, "allocates"),
        ("packet.resize(int(helper(3)))", 4, "allocates"),
        ("print(packet.length)", 7, "cannot allocate, print"),
        ("packet.resize(LOOKUP[1])", 7, "LOOKUP is a Python object"),
        ("json.dumps(1)", 7, "dumps"),
        ("with numba.objmode(): json.dumps(1)", 7, "needs the interpreter"),
        ("packet.resize(np.random.randint(9))", 5, "random numbers"),
        ("packet.resize(GETPID())", 5, "C function"),
        ("packet.resize(int(LARGE[packet.length]))", 5, "above 1 MB"),
        ("packet.resize(packet.payload.flat[99999])", 7, "not checked"),
        ("packet.resize(packet.size)", 7, "a packet has no size"),
        ("packet.length = 3", 7, "length cannot be set"),
        ("packet.read(0, np.uint8)", 7, "give a NumPy type first"),
        ("packet.destination = ('example.org', 1)", 7, "not a numeric address"),
        ("if packet.length: return", 5, "every way out"),
        ("if packet.length return", 7, "syntax"),
    ],
)
def test_code_that_cannot_run_in_a_tile(tmp_path, body, line, words):
    file = written(tmp_path, HEAD + textwrap.indent(f"{body}\nreturn tiled.PASS\n", "    "))
    with pytest.raises(tiled.ConfigError) as refusal:
        compile_handler(f"{file}:f")
    assert str(refusal.value).startswith(f"{file}:{line}: ") and words in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        (FINE, "ff", "Did you mean 'f'"),
        ("def f(packet): pass", "f", "Put @tiled.handler above it"),
        ("\n\nimport nothing_of_the_kind", "f", "edge.py:3: importing it raised ModuleNotFound"),
        ("raise SystemExit(0)", "f", "edge.py:1: importing it raised SystemExit"),
        (FINE.replace("packet", "packet, state"), "f", r"edge.py:2: f must take \(packet\)"),
    ],
)
def test_a_file_that_has_no_such_handler(tmp_path, text, name, words):
    with pytest.raises(tiled.ConfigError, match=words):
        compile_handler(f"{written(tmp_path, text)}:{name}")


@pytest.mark.parametrize("kind", ["u8", [("a", "O")], [("a", ">u4")], [("a", "u1", 1 << 25)]])
def test_a_table_must_be_a_small_record_of_numbers(kind):
    with pytest.raises(tiled.ConfigError, match="table="):
        tiled.handler(table=np.dtype(kind))(lambda packet, table: tiled.PASS)


@pytest.mark.parametrize("name", ["edge.py:f", "/etc/edge.py", "a b:f", "/etc/edge.py:", 5])
def test_the_config_must_name_a_function(name):
    with pytest.raises(tiled.ConfigError, match=r"channel\.'c'\.handler"):
        from_dict({"channel": {"name": "c", "ports": 9000, "handler": name}})


def test_nobody_else_may_be_able_to_change_what_it_is_made_from(tmp_path):
    need_root()
    (folder := tmp_path / "with space").mkdir(0o755)
    mark = tmp_path / "ran"
    part = written(folder, f"open({str(mark)!r}, 'w').close()", "part.py")
    numbers = written(folder, "7", "numbers.txt")
    text = f"import part\nN = int(open({str(numbers)!r}).read())\n"
    text += FINE.replace("    return", "    packet.resize(N)\n    return")
    file = written(folder, b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (link := tmp_path / "link.py").symlink_to(file)

    def refusal(path=file):
        with pytest.raises(tiled.ConfigError) as caught:
            compile_handler(f"{path}:f")
        return str(caught.value)

    part.chmod(0o664)
    assert f"others can write {part}" in refusal() and not mark.exists()
    part.chmod(0o644)
    code = compile_handler(f"{file}:f").code
    numbers.write_text("8")
    assert compile_handler(f"{file}:f").code != code and not (folder / "__pycache__").exists()
    for path in numbers, file:  # though it is in the cache by now
        os.chown(path, 1234, 1234)
        assert f"{path} belongs to user 1234" in refusal()
        os.chown(path, 0, 0)
    folder.chmod(0o777)
    assert f"others can write {folder}" in refusal(link)
    assert "No such file" in refusal(tmp_path / "gone.py")


@pytest.mark.parametrize("command", ["check", "run"])
def test_the_commands_refuse_a_config_with_a_bad_one(host, tmp_path, command):
    file = written(tmp_path, HEAD + "    return np.zeros(3)[0]")
    channel = {"name": "c", "ports": 9000, "handler": f"{file}:f"}
    settings = {"daemon": {"run_dir": str(tmp_path / "run")}, "channel": [channel]}
    config = written(tmp_path, to_toml(settings), "tiled.toml")
    done = host.run(*TILED, command, "-c", config, check=False)
    assert done.returncode == 2 and f"channel.'c'.handler: {file}:7: " in done.stderr


def test_a_module_may_be_named_in_place_of_a_file(tmp_path):
    (package := tmp_path / "edges").mkdir(0o755)
    written(package, FINE, "fine.py")
    channel = {"name": "c", "ports": 9000, "handler": "edges.fine:f"}
    config = written(tmp_path, to_toml({"channel": [channel]}), "tiled.toml")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*TILED, "check", "-c", config], env=environment, capture_output=True)
    assert not done.returncode and b'handler = "edges.fine:f"' in done.stdout


def test_a_capture_takes_only_a_handler_and_has_no_table_without_one(tmp_path):
    with pytest.raises(TypeError, match=r"@tiled\.handler"):
        channel_of(tmp_path / "f", [b"x"], handler=lambda packet: tiled.PASS)
    with channel_of(tmp_path / "f", [b"x"]) as channel:
        with pytest.raises(tiled.ConfigError, match="has no handler"):
            _ = channel.table
        assert channel.recv() == b"x"
