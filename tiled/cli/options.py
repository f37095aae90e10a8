"""Options and output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from tiled import config

ConfigFile = Annotated[Path | None, Parameter(["--config", "-c"], help="The config, in TOML.")]
RunDir = Annotated[
    Path | None,
    Parameter(help="The daemon's run directory. Default: TILED_RUN_DIR, else the usual."),
]
Json = Annotated[bool, Parameter(negative=(), help="Print JSON.")]
Format = Literal["raw", "lines", "hex"]
Count = Annotated[int | None, Parameter(["--count", "-n"], validator=validators.Number(gte=0))]
Seconds = Annotated[float | None, Parameter(validator=validators.Number(gte=0))]
Flag = Annotated[bool, Parameter(negative=())]


def run_dir_of(run_dir: Path | None, config_file: Path | None) -> Path | str | None:
    return run_dir or (config.load(config_file).daemon.run_dir if config_file else None)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
