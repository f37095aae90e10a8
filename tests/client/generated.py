"""What is written from tiled/abi/. To renew it: python -m tests.client.generated"""

import ctypes
import inspect
import re

from tests.support.programs import ROOT
from tiled.abi import layout, protocol, states
from tiled.config.schema import MAX_TILES
from tiled.jit.layout import Atomic, Layout

HEADER = ROOT / "tiled/include/tiled/layout.h"
STATES = HEADER.with_name("states.h")
MANUAL = ROOT / "docs/protocol.md"
BEGIN, END = "<!-- from tiled/abi/layout.py -->\n", "<!-- end -->\n"

RECORDS = [each for each in vars(layout).values() if each in Layout.__subclasses__()]
_SHOWN = """MAGIC LAYOUT_VERSION POOL RING STATUS CONTROL CHUNK_SHIFT SLOT_BUSY HARDWARE_TIME
    KERNEL_PATH IPV6 TO_MANY SENT AFTER_LOSS MAX_DROPS SEND_ALIGN SEND_OVERRUN
    HUNG_UP SEND_HAS_TOS SEND_TOS_SHIFT PORT_UNREACHABLE PATH_MTU"""
CONSTANTS = {name: getattr(layout, name) for name in _SHOWN.split()} | {
    "PROTOCOL_VERSION": protocol.PROTOCOL_VERSION,
    "FDS_AT_ONCE": protocol.FDS_AT_ONCE,
    "MAX_TILES": MAX_TILES,
}


C_NAMES = {"Send": "tiled_record"}  # tiled_send is the function


def c_name(record):
    if record.__name__ in C_NAMES:
        return C_NAMES[record.__name__]
    return "tiled" + re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", record.__name__)


def _c_type(ctype):
    """The type, and what follows the name."""
    if issubclass(ctype, ctypes.Array):
        return _c_type(ctype._type_)[0], f"[{ctype._length_}]"
    if issubclass(ctype, Layout):
        return f"struct {c_name(ctype)}", ""
    is_signed = ctype is Atomic or ctype(-1).value < 0
    return f"{'' if is_signed else 'u'}int{8 * ctypes.sizeof(ctype)}_t", ""


def _number(value):
    return hex(value) if value >> 31 > 0 else str(value)


def header():
    lines = ["/* A part of tiled.h, written from tiled/abi/layout.py. See docs/protocol.md. */", ""]
    lines += [f"#define TILED_{name} ({_number(value)})" for name, value in CONSTANTS.items()]
    for record in RECORDS:
        lines += ["", f"struct {c_name(record)} {{"]
        for name, ctype in record._fields_:
            lines.append("    {1} {0}{2};".format(name.lstrip("_"), *_c_type(ctype)))
        lines.append("};")
    return "\n".join(lines) + "\n"


def state_table():
    lines = ["/* A part of tiled.h, written from tiled/abi/states.py. */"]
    for kind, prefix in (states.State, "IS"), (states.Event, "ON"), (states.Action, "DO"):
        names = [f"    TILED_{prefix}_{each.name}," for each in kind]
        lines += ["", "enum {", *names, f"    TILED_{kind.__name__.upper()}S", "};"]
    lines += ["", "static const struct tiled_transition {", "    uint8_t state, action;"]
    lines += ["} tiled_steps[TILED_STATES][TILED_EVENTS] = {"]
    for state in states.State:
        lines.append(f"    {{ /* {state.name} */")
        for event in states.Event:
            after, action = states.step(state, event)
            lines.append(
                f"        {{TILED_IS_{after.name}, TILED_DO_{action.name}}}, /* {event.name} */"
            )
        lines.append("    },")
    return "\n".join([*lines, "};"]) + "\n"


def tables():
    lines = ["| constant | value |", "|---|---|"]
    lines += [f"| `{name}` | {_number(value)} |" for name, value in CONSTANTS.items()]
    for record in RECORDS:
        notes = dict(re.findall(r"(?m)^    (\w+): .*?  # (.*)$", inspect.getsource(record)))
        notes["send_dropped"] = "by reason: " + ", ".join(layout.SEND_DROPS)
        about = " ".join((inspect.cleandoc(record.__doc__ or "")).split())
        lines += ["", f"### {record.__name__}", "", f"{record.SIZE} bytes. {about}".strip(), ""]
        lines += ["| offset | field | type | |", "|---|---|---|---|"]
        for name, (offset, ctype) in record.FIELDS.items():
            kind = "".join(_c_type(ctype)).replace("_t", "") + ", atomic" * (ctype is Atomic)
            kind = ctype.__name__ if issubclass(ctype, Layout) else kind
            lines.append(f"| {offset} | `{name}` | {kind} | {notes.get(name, '')} |")
    return "\n".join(lines) + "\n"


def manual():
    before, _, rest = MANUAL.read_text().partition(BEGIN)
    return before + BEGIN + tables() + END + rest.partition(END)[2]


if __name__ == "__main__":
    HEADER.write_text(header())
    STATES.write_text(state_table())
    MANUAL.write_text(manual())
