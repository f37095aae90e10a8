"""Runs a few lines of Python in a process of their own, for changes that cannot be undone."""

import subprocess
import sys
import textwrap

STATUS = """
def status(text):
    return {key: value.strip() for key, value in (line.split(":", 1) for line in text.splitlines())}
"""


def run_python(*parts, prefix=(), **options):
    script = "\n".join(map(textwrap.dedent, (STATUS, *parts)))
    command = [*prefix, sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def output_of(*parts, **options):
    done = run_python(*parts, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
