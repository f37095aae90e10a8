"""`Messages.decode`, beside the `itchfeed` and `sbe` packages."""

import random
import struct
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pytest
import sbe

import tiled
from tests.feeds import itch
from tests.feeds.exchanges import mold
from tiled import formats
from tiled.formats import ITCH50, MOLDUDP64

SHOP = Path(__file__).with_name("shop.xml")
NO_PRICE, NO_SIZE = 2**63 - 1, -(2**31)


@pytest.fixture
def messages_of(feed_of):
    def make(payloads):
        packets = [mold(1 + at, payloads[at : at + 9]) for at in range(0, len(payloads), 9)]
        messages = feed_of(MOLDUDP64, packets).recv_messages()
        assert len(messages) == len(payloads)
        return messages

    return make


@pytest.fixture
def schema_of(tmp_path):
    def make(*changes):
        text = SHOP.read_text()
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new, 1)
        (tmp_path / "shop.xml").write_text(text)
        return formats.sbe(tmp_path / "shop.xml")

    return make


def test_every_itch_message_is_decoded_as_itchfeed_does(messages_of):
    chance, kinds = random.Random(1), [*itch.CLASSES]
    assert {*map(ord, kinds)} == ITCH50.messages.keys()
    payloads = [itch.random_message(chance, kind) for kind in chance.choices(kinds, k=1500)]
    tables = messages_of(payloads).decode(ITCH50)
    rows = sorted(row for table in tables.values() for row in table.tolist())
    assert rows == [(index, *itch.by_itchfeed(each)) for index, each in enumerate(payloads)]
    assert all(payloads[index][:1] == b"A" for index in tables["AddOrder"]["index"])


def test_a_short_or_unknown_message_is_counted_and_can_be_read_as_bytes(messages_of):
    order = itch.message(b"A", 1, 2, b"B", 300, b"ABC     ", 45_000)
    messages = messages_of([order[:-1], b"?new", order + b"longer", b"", order])
    tables = messages.decode(ITCH50)
    assert messages[tables.short].payloads() == [order[:-1], b""]
    assert messages[tables.unknown].payloads() == [b"?new"]
    assert [*tables] == ["AddOrder"] and tables["AddOrder"]["price"].tolist() == [45_000] * 2
    assert messages[::-2].decode(ITCH50)["AddOrder"]["index"].tolist() == [0, 1]
    assert len(tables["Trade"]["price"]) == 0 and messages[:0].decode(ITCH50) == {}
    with pytest.raises(KeyError, match="no table 'Ordre'"):
        tables["Ordre"]


def test_tables_outlast_their_messages(feed_of):
    feed = feed_of(MOLDUDP64, [mold(1, [itch.message(b"D", 1, 77)])])
    tables = (messages := feed.recv_messages()).decode(ITCH50)
    with pytest.raises(EOFError):
        feed.recv_messages()
    with pytest.raises(tiled.StaleBatch):
        messages.decode(ITCH50)
    assert tables["OrderDelete"]["order_reference"].tolist() == [77]


def test_sbe_is_decoded_as_the_sbe_package_does(messages_of, schema_of, tmp_path):
    """That package knows no field's offset, nor the parts of a `Trade`."""
    text, padding = SHOP.read_text(), '<field name="pad" id="9" type="Byte"/><field name="expiry"'
    schema = schema_of(
        '<field name="expiry"',
        padding,
        "<types>",
        '<types><type name="Byte" primitiveType="uint8"/>',
        text[text.index('<sbe:message name="Trade"') : text.index("</sbe:messageS")],
        "",
    )
    with open(tmp_path / "shop.xml", "rb") as file:
        theirs = sbe.Schema.parse(file)
    chance = random.Random(2)
    payloads = [
        quotes([(chance.getrandbits(60), -n) for n in range(chance.randrange(1, 5))], time=time)
        for time in range(300)
    ]
    tables, expected = messages_of(payloads).decode(schema), [*map(theirs.decode, payloads)]
    assert tables["Quotes"].tolist() == [
        (index, e.value["time"], e.value["symbol"].encode(), 0, *e.value["expiry"].values())
        for index, e in enumerate(expected)
    ]
    assert tables["Quotes.levels"].tolist() == [
        (index, index, level["price"]["mantissa"], level["size"])
        for index, each in enumerate(expected)
        for level in each.value["levels"]
    ]


def quotes(levels, order="<", version=2, extra=0, time=5):
    head = struct.pack(
        f"{order}4HQ11sxHBx", 24 + extra, 1, 7, version, time, b"ESZ6 FUTURE", 2026, 12
    )
    entries = [struct.pack(f"{order}qi{2 + extra}x", *level) for level in levels]
    return b"".join(
        [head, bytes(extra), struct.pack(f"{order}HB", 14 + extra, len(levels)), *entries]
    )


def trade(legs, note=None, order="<"):
    """Without a note it is of version 1."""

    def text(content):
        return struct.pack(f"{order}H", len(content)) + content

    block = struct.pack(f"{order}cBhh", b"S", 17, -1, 2)
    block += b"" if note is None else struct.pack(f"{order}fH", 0.5, 9)
    parts = [struct.pack(f"{order}4H", len(block), 300, 7, 1 if note is None else 2), block]
    parts.append(struct.pack(f"{order}HB", 1, len(legs)))
    for leg, fills, remark in legs:
        parts += struct.pack(f"{order}BHB{len(fills)}i", leg, 4, len(fills), *fills), text(remark)
    return b"".join([*parts, b"" if note is None else text(note)])


@pytest.mark.parametrize(("order", "name"), [("<", "littleEndian"), (">", "bigEndian")])
def test_groups_data_nulls_and_older_and_newer_versions(messages_of, schema_of, order, name):
    schema = schema_of("littleEndian", name)
    payloads = [
        quotes([(10, 1), (NO_PRICE, NO_SIZE)], order),
        trade([(1, [5, 6], b"first"), (2, [], b"")], b"a note", order),
        quotes([(30, 3)], order, version=9, extra=6) + b"a group that came with version 9",
        trade([(3, [7], b"old")], None, order),
    ]
    tables = messages_of(payloads).decode(schema)
    assert tables["Quotes"].tolist() == [(n, 5, b"ESZ6 FUTURE", 2026, 12) for n in (0, 2)]
    assert tables["Quotes.levels"].tolist() == [
        (0, 0, 10, 1),
        (0, 0, NO_PRICE, NO_SIZE),
        (2, 1, 30, 3),
    ]
    assert tables["Trade.legs"][["index", "parent", "leg"]].tolist() == [
        (1, 0, 1),
        (1, 0, 2),
        (3, 1, 3),
    ]
    assert tables["Trade.legs.fills"].tolist() == [(1, 0, 5), (1, 0, 6), (3, 2, 7)]
    assert tables.data("Trade.legs", "remark") == [b"first", b"", b"old"]
    assert pyarrow.table(tables.columns("Trade")).to_pydict() == {
        "index": [1, 3],
        "side": [b"S"] * 2,
        "flags": [17] * 2,
        "index_.0": [-1] * 2,
        "index_.1": [2] * 2,
        "ratio": [0.5, None],
        "venue": [9, None],
        "note": [b"a note", b""],
    }
    assert tables.columns("Quotes.levels")["price"].tolist() == [10, None, 30]
    assert schema.tables["Quotes.levels"].constants == {"price.exponent": -9}
    assert schema.tables["Trade"].constants == {"usual": b"B"}
    assert schema.enums == {
        "Side": {"Buy": b"B", "Sell": b"S"},
        "Flags": {"Last": 1, "Implied": 16},
    }


def test_every_table_goes_to_pandas_and_arrow_as_it_is(messages_of):
    chance = random.Random(3)
    payloads = [itch.random_message(chance, kind) for kind in itch.CLASSES] * 2
    payloads += quotes([(1, 2), (3, 4)]), trade([(1, [5], b"x")], b"y")
    messages = messages_of(payloads)
    tables = [*messages.decode(ITCH50).values(), *messages.decode(formats.sbe(SHOP)).values()]
    assert len(tables) == len(itch.CLASSES) + 5
    for rows in tables:
        columns = {name: rows[name].tolist() for name in rows.dtype.names}
        assert pandas.DataFrame(rows).sort_values("index").to_dict("list") == columns
        assert pyarrow.table({name: rows[name] for name in columns}).to_pydict() == columns


def test_an_sbe_message_that_is_cut_anywhere_is_short_and_adds_no_row(messages_of):
    whole = trade([(1, [5, 6], b"first"), (2, [], b"")], b"note")
    others = [whole[:2] + b"\x09\x00" + whole[4:], whole[:4] + b"\x08" + whole[5:]]
    lacking = b"\x06" + whole[1:14] + whole[20:]  # its block is too short for its version
    payloads = [*others, lacking, *(whole[:length] for length in range(len(whole)))]
    tables = messages_of(payloads).decode(formats.sbe(SHOP))
    assert tables == {} and tables.unknown.tolist() == [0, 1]
    assert tables.short.tolist() == [*range(2, len(payloads))]


def test_a_group_of_empty_entries_cannot_become_billions_of_rows(messages_of, schema_of):
    count = '"numInGroup" primitiveType="uint'
    fields = '<field name="price" id="5" type="Price"/>', '<field name="size" id="6" type="Size"/>'
    schema = schema_of(f"{count}8", f"{count}32", fields[0], "", fields[1], "")
    payloads = [quotes([])[:32] + struct.pack("<HI", 0, count) for count in (3, 2**32 - 1)]
    tables = messages_of(payloads).decode(schema)
    assert len(tables["Quotes.levels"]) == 3 and tables.short.tolist() == [1]


def test_fuzzed_messages_are_each_in_one_place(messages_of):
    schema, chance, payloads = formats.sbe(SHOP), random.Random(4), []
    for _ in range(1200):
        each = bytearray(chance.choice([quotes([(1, 2)] * 3), trade([(1, [5], b"ab")] * 2, b"c")]))
        each[chance.randrange(len(each))] = chance.choice([0, 1, 2, 127, 255])
        payloads.append(bytes(each))
    tables = messages_of(payloads).decode(schema)
    places = tables.short, tables.unknown, tables["Quotes"]["index"], tables["Trade"]["index"]
    assert sorted(np.concatenate(places)) == [*range(len(payloads))] and all(map(len, places))
    legs = tables["Trade.legs"]
    assert (tables["Trade"]["index"][legs["parent"]] == legs["index"]).all()
    remarks = zip(legs["index"], tables.data("Trade.legs", "remark"), strict=True)
    assert all(remark in payloads[index] for index, remark in remarks)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('type="Symbol"', 'type="Symbl"', 42, "no type 'Symbl'"),
        ('offset="20"', 'offset="18"', 43, "ends at 19"),
        ('offset="20"', 'offset="-1"', 43, "whole number"),
        ('blockLength="24"', 'blockLength="22"', 40, "take 23 bytes"),
        ('id="300"', 'id="1"', 49, "another message"),
        ('name="symbol"', 'name="time"', 42, "twice"),
        ('"char" length="11"', '"string"', 27, "no primitive type"),
        ('length="2"', 'length="60000"', 30, "at most 4096"),
        ("9223372036854775807", "9223372036854775808", 20, "not a value"),
        (">4</choice>", ">8</choice>", 37, "no bit 8"),
        ("Side.Buy", "Side.Hold", 52, "no 'Hold'"),
        ('<type name="year" primitiveType="uint16"/>', '<ref name="a" type="Date"/>', 23, "itself"),
        ('name="numInGroup"', 'name="count"', 44, "numInGroup"),
        ('<field name="time" id="1"', "<field", 41, "no name"),
        ("littleEndian", "middle", 2, "byteOrder"),
        ("</group>", "</grup>", 47, "not well-formed XML: mismatched tag"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_with_its_line(schema_of, old, new, line, cause):
    with pytest.raises(tiled.ConfigError, match=rf"shop.xml, line {line}: .*{cause}"):
        schema_of(old, new)


@pytest.mark.parametrize(
    "doctype",
    [
        '[<!ENTITY a "aaaaaaaa"><!ENTITY e "&a;&a;&a;&a;">]',
        '[<!ENTITY e SYSTEM "other.xml">]',
        'SYSTEM "other.xml"',
    ],
)
def test_entities_are_never_expanded_or_fetched(schema_of, tmp_path, doctype):
    (tmp_path / "other.xml").write_text("B")
    with pytest.raises(tiled.ConfigError, match="line 2: entities are never"):
        schema_of("<sbe:messageS", f"<!DOCTYPE x {doctype}><sbe:messageS", ">B<", ">&e;<")


def test_a_schema_includes_only_files_of_its_own_folder(schema_of, tmp_path):
    def including(name):
        tag = f'<i:include xmlns:i="http://www.w3.org/2001/XInclude" href="{name}"/>'
        return schema_of("<types>", f"{tag}<types>", 'type="Id"', 'type="Time"')

    (tmp_path / "t.xml").write_text('<types><type name="Time" primitiveType="int64"/></types>')
    assert including("t.xml").tables["Quotes"].columns[0].kind == "i"
    refused = {"../t.xml": "not in the", "file:///t.xml": "not in the", "none.xml": "No such"}
    for name, cause in (refused | {"shop.xml": "deep|circle"}).items():
        with pytest.raises(tiled.ConfigError, match=f"line .*({cause})"):
            including(name)


@pytest.mark.parametrize(
    ("codec", "name"), [("utf-8-sig", "UTF-8"), ("utf-16", "UTF-16"), ("cp1252", "windows-1252")]
)
def test_a_schema_as_windows_saves_it_reads_like_a_clean_one(tmp_path, codec, name):
    text = SHOP.read_text().replace("UTF-8", name).replace("<types>", "<!-- € --><types>")
    (tmp_path / "s").write_text(text, codec, newline="\r\n")
    assert formats.sbe(tmp_path / "s").messages.keys() == {1, 300}
    assert formats.sbe(tmp_path / "s").messages[1] == formats.sbe(SHOP).messages[1]
