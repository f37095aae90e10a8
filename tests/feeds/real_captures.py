"""Checks feeds against outside decoders, on other people's captures.

python -m tests.feeds.real_captures lines FORMAT FILE...
python -m tests.feeds.real_captures framing FORMAT DISSECTOR FILE...
python -m tests.feeds.real_captures itch FILE...
python -m tests.feeds.real_captures sbe SCHEMA DISSECTOR FILE...

A DISSECTOR is a Lua file of Open-Markets-Initiative/wireshark-lua, which tshark runs.

The captures are from timpalpant/go-iex and Open-Markets-Initiative/omi-data-packets on GitHub:

lines     IEX's DEEP sample on two lines that each lose 5%, beside the whole capture on one line:
          391,087 messages and 11 resets. Likewise MIAX's two long examples: 61,253 and 2
framing   PITCH, PILLAR, EOBI, MEMX and MIAX: 46 packets, with heartbeats of each
itch      Nasdaq, BX and PSX, beside itchfeed: 227 messages of 16 types
sbe       CME's schema of version 9, on packets of versions 5, 8 and 9: 839 fields of 33 messages
"""

import random
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import tiled
from tests.captures.files import channel_of
from tests.feeds import itch
from tests.feeds.exchanges import drain, receives

NUMBERS = "sequence", "seqnum", "applseqnum", "sequencenumber"  # as the dissectors name them


def payloads_of(path):
    """Each datagram's time and bytes. Some of these files are cut short."""
    found = []
    with tiled.open_pcap(path) as channel, suppress(EOFError, tiled.BadCapture):
        while True:
            batch = channel.recv_batch()
            found += zip(batch.timestamps.tolist(), batch.payloads(), strict=True)
    return found


def dissected(dissector, payload, folder):
    """The name, offset and bytes of each field that the dissector finds in a payload."""
    channel_of(folder / "theirs", [payload]).close()
    protocol = re.search(r'Proto\("Omi\.([^"]+)"', Path(dissector).read_text())[1].lower()
    options = f"-Xlua_script:{dissector}", "-oudp.try_heuristic_first:TRUE"
    command = ["tshark", "-n", "-r", folder / "theirs", "-T", "pdml", *options]
    done = subprocess.run(command, capture_output=True)
    assert not done.returncode and b"Lua Error" not in done.stdout, done.stderr
    fields = [each.attrib for each in ElementTree.fromstring(done.stdout).iter("field")]
    spans = [(f["name"], int(f.get("pos", 0)) - 42, int(f.get("size", 0))) for f in fields]
    ours = [each for each in spans if each[0].startswith(protocol)]
    return [(name.rpartition(".")[2], at, payload[at : at + size]) for name, at, size in ours]


def check_lines(name, path, folder):
    """Deals a capture onto two lines that each lose a twentieth, beside the whole on one."""
    how, chance, sent = getattr(tiled.formats, name), random.Random(1), payloads_of(path)
    sent = [((time - sent[0][0]) // 1000, payload) for time, payload in sent]
    lines = [[(t + lag, p) for t, p in sent if chance.random() > 0.05] for lag in (0, 300)]
    with channel_of(folder / "whole", sent) as line:
        expected = drain(whole := tiled.feed(line, how))
    with channel_of(folder / "a", lines[0]) as a, channel_of(folder / "b", lines[1]) as b:
        found = drain(feed := tiled.feed([a, b], how))
    lost = {(gap.run, n) for gap in feed.gaps for n in range(gap[0], sum(gap))}
    assert found == [each for each in expected if each[:2] not in lost]
    resets = feed.stats()["resets"]
    assert resets == whole.stats()["resets"]
    return {"messages": len(found), "gaps": len(feed.gaps), "resets": resets}


def check_framing(name, dissector, path, folder):
    """Each packet's number, and where each message ends."""
    how, totals = getattr(tiled.formats, name), Counter()
    for _, payload in payloads_of(path):
        fields = dissected(dissector, payload, folder)
        # EOBI's dissectors run its four bytes together with the next field. tshark's own does not.
        number = next(data[: how.sequence[1]] for key, _, data in fields if key in NUMBERS)
        number = int.from_bytes(number, how.order)
        theirs = []
        for key, at, data in fields:
            length = int.from_bytes(data, how.order)
            if key in ("messagelength", "messagesize", "bodylen") and at >= how.header:
                size = length - len(data) * how.length_includes_itself
                theirs.append(payload[at + len(data) :][:size])
            elif key == "packetlength" and length > 12:
                theirs.append(payload[at + 4 :][: length - 12])
        with channel_of(folder / "one", [payload]) as line:
            found = drain(feed := tiled.feed(line, how))
        assert [data for *_, data in found] == theirs and (not found or found[0][1] == number)
        assert feed.stats()["lines"][0]["heartbeats"] == (not theirs)
        totals.update(packets=1, messages=len(found), heartbeats=int(not theirs))
    return totals


def check_itch(path, _):
    totals = Counter()
    with tiled.open_pcap(path) as line:
        for messages in receives(tiled.feed(line, tiled.formats.MOLDUDP64)):
            tables = messages.decode(tiled.formats.ITCH50)
            rows = sorted(row for table in tables.values() for row in table.tolist())
            assert rows == [(n, *itch.by_itchfeed(e)) for n, e in enumerate(messages.payloads())]
            totals.update({name: len(table) for name, table in tables.items()}, messages=len(rows))
    return totals


def check_sbe(schema_path, dissector, path, folder):
    """Every field that is in the message's version, by its name and in the order of the wire."""
    schema, totals = tiled.formats.sbe(schema_path), Counter()
    for _, payload in payloads_of(path):
        theirs, ours = defaultdict(list), defaultdict(list)
        for key, _, data in dissected(dissector, payload, folder):
            theirs[key].append(data)
        version = int.from_bytes(theirs["version"][0], "little")
        with channel_of(folder / "one", [payload]) as line:
            tables = tiled.feed(line, tiled.formats.MDP3).recv_messages().decode(schema)
        assert not len(tables.short) and not len(tables.unknown)
        for name, rows in tables.items():
            for column in schema.tables[name].columns:
                if column.since <= version:
                    key = column.name.rpartition(".")[2].lower()
                    values = [rows[column.name][n : n + 1].tobytes() for n in range(len(rows))]
                    ours[key] += zip(rows["index"].tolist(), values, strict=True)
            totals["messages"] += len(rows) * ("." not in name)
        for key, values in ours.items():
            # The dissector adds a word to a name that has several types.
            found = [data for other in theirs if other.startswith(key) for data in theirs[other]]
            in_order = [value for _, value in sorted(values, key=lambda each: each[0])]
            assert in_order == theirs.get(key) or not Counter(in_order) - Counter(found), key
            totals["fields"] += len(values)
    return totals


def main(check, *arguments):
    leading, totals = {"lines": 1, "framing": 2, "itch": 0, "sbe": 2}[check], Counter()
    with tempfile.TemporaryDirectory() as folder:
        for path in arguments[leading:]:
            try:
                totals.update(globals()[f"check_{check}"](*arguments[:leading], path, Path(folder)))
            except AssertionError as error:
                print("DIFFERS", path, error)
                totals["DIFFERS"] += 1
    print(dict(totals))
    return "DIFFERS" in totals


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
