"""What other people's clients rely on. Version 2 of each stays as it is written here."""

import inspect
import re
import socket
import subprocess
import typing
import zipfile

import pytest

import tiled
from tests.client import generated
from tests.client.c_client import INCLUDE, build
from tests.support.needs import need_tool
from tests.support.programs import ROOT
from tiled.abi import layout, protocol
from tiled.cli import template
from tiled.jit.layout import offset_of

# Each field's offset and size; then the record's size.
LAYOUT_2 = {
    "Header": "magic 0 8, version 8 4, kind 12 4, size 16 8, label_length 24 8; 64",
    "Ring": "header 0 64, depth 64 8, stride 72 8, head 128 8, dropped 192 8; 256",
    "Slot": "sequence 0 8, timestamp 8 8, chunk 16 4, interface 20 4, length 24 2, payload 26 2, "
    "frame_back 28 2, ip_back 30 1, flags 31 1; 32",
    "ConsumerStatus": "header 0 64, tiles 64 8, rings 72 8, has_cursor 80 8, max_datagram 88 8, "
    "send_ring_size 96 8, control_stride 104 8, upstream_lost 112 8, missed 120 8; 192",
    "TileStatus": "first_sibling 0 8, siblings 8 8, placed 16 8, cursor 24 8, "
    "dropped_before 32 8, overwritten 40 8, parked 64 8, send_tail 128 8, send_taken 136 8, "
    "send_dropped 192 128; 320",
    "ConsumerControl": "header 0 64, asleep 64 8, futex 72 8; 128",
    "TileControl": "cursor 0 8, ring_at 8 8, wake_at 16 8, send_head 64 8; 128",
    "Send": "destination_high 0 8, destination_low 8 8, source_high 16 8, source_low 24 8, "
    "destination_port 32 2, source_port 34 2, interface 36 4, length 40 8; 48",
}
CONSTANTS_2 = {
    "MAGIC": 0x64656C6974,
    "LAYOUT_VERSION": 2,
    "POOL": 0,
    "RING": 1,
    "STATUS": 2,
    "CONTROL": 3,
    "HARDWARE_TIME": 1,
    "KERNEL_PATH": 2,
    "IPV6": 4,
    "TO_MANY": 8,
    "SENT": 16,
    "CHUNK_SHIFT": 6,
    "SLOT_BUSY": -1,
    "MAX_DROPS": 16,
    "SEND_ALIGN": 16,
    "PROTOCOL_VERSION": 2,
    "FDS_AT_ONCE": 200,
    "MAX_TILES": 64,
}
DROPS_2 = "no_route too_large bad_source malformed kernel_refused consumer_gone restart"
MESSAGES_2 = {
    '{"type":"attach","channel":"é","role":"observer","name":"n","shard":2,"resume":"a",'
    '"copy":false,"version":2}': protocol.Attach("é", "observer", "n", 2, "a"),
    '{"type":"bind","keys":{"ports":0},"resume":null,"version":2}': protocol.Bind({"ports": 0}),
    '{"type":"status","audit":false,"version":2}': protocol.Status(),
    '{"type":"reload","version":2}': protocol.Reload(),
    '{"type":"route","address":"::1","source":null,"version":2}': protocol.Route("::1"),
    '{"type":"attached","id":"a","channel":"c","ports":[9],"address":null,"resumed":true,'
    '"handed_over":false,"shards":1,"version":2}': protocol.Attached("a", "c", [9], None, True),
    '{"type":"report","body":{},"version":2}': protocol.Report({}),
    '{"type":"refused","error":"InUse","message":"m","version":2}': protocol.Refused("InUse", "m"),
}


def test_layout_2_has_not_moved():
    """A new field may take reserved bytes."""
    for name, described in LAYOUT_2.items():
        record, (fields, size) = getattr(layout, name), described.split(";")
        assert int(size) == record.SIZE
        for field, *place in map(str.split, fields.split(",")):
            assert [offset_of(record, field), getattr(record, field).size] == [*map(int, place)]
    assert generated.CONSTANTS.items() >= CONSTANTS_2.items()
    assert " ".join(layout.TX_DROPS).startswith(DROPS_2)


@pytest.mark.parametrize(("text", "message"), MESSAGES_2.items(), ids=lambda _: "")
def test_control_messages_keep_their_bytes(text, message):
    body = text.encode()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert not list(protocol.sending(ours, message, [ours.fileno()] * 201))
        ours.shutdown(socket.SHUT_WR)
        frame = len(body).to_bytes(4, "little") + b"\xc9\0\0\0"
        assert theirs.makefile("rb").read() == frame + body + b"\0\0"
    with_news = body[:-1] + b',"later":[1]}'
    assert protocol.decode(with_news, protocol.Request | protocol.Reply) == message


def test_the_header_and_the_manual_are_current():
    cure = "run python -m tests.client.generated"
    assert generated.HEADER.read_text() == generated.header(), cure
    assert generated.STATES.read_text() == generated.state_table(), cure
    assert generated.MANUAL.read_text() == generated.manual(), cure


def test_a_c_compiler_agrees_on_every_offset(tmp_path):
    facts = []
    for record in generated.RECORDS:
        struct = f"struct {generated.c_name(record)}"
        facts.append(f"sizeof({struct}) == {record.SIZE}")
        facts += [f"offsetof({struct}, {f}) == {offset_of(record, f)}" for f in record.FIELDS]
    assert len(facts) > 40
    source = "#include <tiled.h>\n" + "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    build(tmp_path / "offsets.o", source, "-std=c11", "-c")


def test_the_wheel_ships_the_header_and_the_templates(tmp_path):
    command = [need_tool("uv"), "build", "-q", "--wheel", "-o", tmp_path, ROOT]
    subprocess.run(command, check=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob(f"tiled_net-{tiled.__version__}-*.whl")))
    shipped = wheel.namelist()
    for name in typing.get_args(template.Name):
        assert wheel.read(f"tiled/templates/{name}") == (template.FOLDER / name).read_bytes()
    headers = {str(path.relative_to(ROOT)) for path in INCLUDE.rglob("*.h")}
    assert "tiled/include/tiled.h" in headers <= set(shipped)


def test_the_manual_names_all_that_is_public():
    manual = "".join(
        (ROOT / f"docs/{page}.md").read_text()
        for page in ("consumers", "blocks", "captures", "feeds", "handlers")
    )
    kinds = tiled.Channel, *tiled.Channel.__bases__, tiled.Batch, tiled.Embedded
    kinds += tiled.Block, tiled.Feed, tiled.Messages
    names = [name for kind in kinds for name in vars(kind) if not name.startswith("_")]
    names += [*tiled.__all__, *tiled.aio.__all__, *tiled.compiled.__all__, *tiled.formats.__all__]
    names += re.findall(r"(?m)^TILED_API \w+ (\w+)", (INCLUDE / "tiled.h").read_text())
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("name", ["rpc", "segments"])
def test_a_librarys_manual_names_all_that_is_public_and_its_arguments(name):
    manual, library = (ROOT / f"docs/{name}.md").read_text(), getattr(tiled, name)
    words = [*library.__all__]
    for kind in (getattr(library, each) for each in library.__all__):
        members = vars(kind) if isinstance(kind, type) else {}
        for member in (each for each in members if not each.startswith("_")):
            words.append(member)
            if inspect.isfunction(members[member]):
                parameters = [*inspect.signature(members[member]).parameters.values()][1:]
                words += [each.name for each in parameters if each.kind != each.POSITIONAL_ONLY]
    code = " ".join(re.findall(r"`([^`\n]+)`", manual))
    assert [word for word in words if not re.search(rf"\b{word}\b", code)] == []
