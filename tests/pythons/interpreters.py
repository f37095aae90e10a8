"""Finds the Pythons of Debian and pyenv, and installs those of conda-forge under .tools."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSIONS = ("3.11", "3.12", "3.13", "3.14")
FREE_THREADED = "conda-3.14t"
PYENV = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"), "versions")


class Failed(Exception):
    """Says what was run, and what it printed."""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    if done.returncode:
        words = " ".join(map(str, command))
        raise Failed(f"`{words}` ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def names():
    of_pyenv = [path.name for each in VERSIONS for path in sorted(PYENV.glob(f"{each}.*[0-9]"))]
    return [
        "debian",
        *(f"pyenv-{each}" for each in of_pyenv),
        *(f"conda-{each}" for each in VERSIONS),
        FREE_THREADED,
    ]


def _from_conda_forge(version):
    prefix = ROOT / ".tools" / f"conda-{version}"
    if not (finished := prefix / "finished").exists():
        if not shutil.which("micromamba"):
            raise Failed("conda-forge's Pythons need micromamba. Install it, or name others.")
        shutil.rmtree(prefix, ignore_errors=True)
        wanted = [f"python={version.removesuffix('t')}"]
        wanted += ["python-freethreading"] * version.endswith("t")
        places = "--root-prefix", ROOT / ".tools/mamba", "--prefix", prefix
        channel = "--override-channels", "--channel", "conda-forge"
        run("micromamba", "create", "--quiet", "--yes", *places, *channel, *wanted)
        finished.touch()
    return prefix / "bin/python"


def find(name):
    origin, _, version = name.partition("-")
    if origin == "conda":
        return _from_conda_forge(version)
    return PYENV / version / "bin/python" if origin == "pyenv" else Path("/usr/bin/python3")
