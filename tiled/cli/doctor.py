"""tiled doctor"""

import shutil
import sys
import textwrap
from typing import Final

import msgspec

from tiled.cli.checks.examination import examine
from tiled.cli.checks.finding import Finding
from tiled.cli.options import ConfigFile, Json, print_json
from tiled.config import load
from tiled.logs import printable
from tiled.supervisor.resources import run_dir
from tiled.words import counted

INDENT: Final = " " * 9
COLOURS: Final = {"ok": 32, "advice": 33, "problem": 31}


def _show(finding: Finding, width: int) -> None:
    level = f"{finding.level:{len(INDENT)}}"
    if sys.stdout.isatty():
        level = f"\x1b[{COLOURS[finding.level]}m{level}\x1b[0m"
    text = printable(f"{finding.check}: {finding.text}")
    lines = textwrap.wrap(text, width - len(INDENT), break_long_words=False, break_on_hyphens=False)
    print(level + f"\n{INDENT}".join(lines))
    if finding.cure:  # on one line however long, so that it can be pasted
        print(f"{INDENT}$ {printable(finding.cure)}")


def main(*, config: ConfigFile = None, json: Json = False) -> int:
    """Say what this host lacks, with the command that cures it. Changes nothing.

    With no config, it assumes that every interface that is up is to be served.
    """
    loaded = load(config) if config else None
    findings = list(examine(loaded, run_dir.choose(loaded.daemon.run_dir if loaded else None)))
    levels = [finding.level for finding in findings]
    if json:
        print_json(msgspec.to_builtins(findings))
    else:
        for finding in findings:
            _show(finding, max(shutil.get_terminal_size((100, 24)).columns, 40))
        advice = counted(levels.count("advice"), "piece of advice", "pieces of advice")
        print(f"\n{counted(levels.count('problem'), 'problem')}, {advice}.")
    return int("problem" in levels)
