"""Today's names, signatures and flags include the release's."""

import json
import re
from pathlib import Path

import pytest

from tests.compat.versions import HERE
from tests.support.netns import Namespace
from tests.support.programs import ROOT

POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


@pytest.fixture(scope="module")
def described(release, today):
    found = []
    with Namespace() as host:
        for version in release, today:
            found.append(json.loads(version.run(host, HERE / "programs/describe.py")))
            assert Path(found[-1]["file"]) == version.root / "tiled/__init__.py"
    return found


def broken_calls(old, new):
    """Why a call that fits the `old` parameters may not mean the same with the `new` ones."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    kept = set()
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in (each[1] for each in new):
                yield f"*{name} is gone"
            continue
        if kind == "POSITIONAL_ONLY" and place < len(new):
            name = new[place][0]
        if name not in by_name:
            yield f"{name} is gone"
            continue
        kept.add(name)
        new_place, new_kind, new_default = by_name[name]
        has_moved = kind in POSITIONAL and new_place != place
        if has_moved or new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} has another default"
    for name, kind, default in new:
        if name not in kept and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and has no default"


def has_upgrade_step(path, fault):
    """For a changed default: one that names the function, and says what to give it."""
    newest = (ROOT / "CHANGELOG.md").read_text().split("### ")[1]
    function, parameter = path.rpartition(".")[2], fault.removesuffix(" has another default")
    return any(
        f"`{function}`" in step and f"`{parameter}=" in step for step in newest.split("\n- ")
    )


def test_every_public_name_is_there_and_takes_the_same_calls(described):
    old, new = (each["names"] for each in described)
    assert {"tiled.Channel.recvfrom", "tiled.rpc.Client()", "tiled.compiled.peer"} <= old.keys()
    assert sorted(old.keys() - new.keys()) == []
    faults = []
    for path, was in old.items():
        now = new[path]
        found = [*broken_calls(was.get("parameters", []), now.get("parameters", []))]
        found += [f"is no {base}" for base in was.get("bases", []) if base not in now["bases"]]
        if "value" in was and was["value"] != now.get("value"):
            found.append(f"was {was['value']}")
        faults += [f"{path}: {fault}" for fault in found if not has_upgrade_step(path, fault)]
    assert faults == []


def test_every_command_flag_and_choice_is_there(described):
    old, new = (set(each["usage"]) for each in described)
    assert {"include-dir", "capture -w", "recv --format hex"} <= old
    assert sorted(old - new) == []


def test_the_c_header_has_the_same_functions_fields_and_constants(release, today, tmp_path):
    """A function that is declared again with other types does not compile."""
    header = (release.root / "tiled/client/include/tiled.h").read_text()
    code = re.sub(r"(?s)/\*.*?\*/", "", header)
    prototypes = re.findall(r"(?m)^TILED_API [^;]+;", code)
    no_numbers = {"TILED_H", "TILED_API", "TILED_RUN_DIR"}
    values = sorted({*re.findall(r"\bTILED_[A-Z_0-9]+\b", header)} - no_numbers)
    for body, name in re.findall(r"typedef struct \{([^}]+)\} (\w+);", code):
        fields = re.findall(r"(\w+)(?:\[\d+\])?;", body)
        values += [f"sizeof({name})", *(f"offsetof({name}, {field})" for field in fields)]
    assert len(prototypes) > 10 and {"TILED_MORE", "offsetof(tiled_packet, flags)"} <= {*values}
    prints = [f'printf("{value} %ld\\n", (long){value});' for value in values]
    source = tmp_path / "facts.c"
    source.write_text("\n".join(["#include <tiled.h>", *prototypes, "int main() {", *prints, "}"]))
    with Namespace() as host:
        old, new = (host.run(v.compile_c(source, tmp_path / "a")).stdout for v in (release, today))
    assert old.splitlines() == new.splitlines()
