"""Today's figures beside the release's. Each tree runs its own benchmarks, and they take turns."""

import json
import os
import subprocess
import sys
from dataclasses import replace

from benchmarks.harness import Result
from tests.compat.versions import RELEASE, check_out


def results_of_release(name, quick):
    release = check_out(RELEASE)
    command = [sys.executable, "-m", "benchmarks", "--here", name, *["--quick"] * quick]
    environment = os.environ | release.variables
    done = subprocess.run(command, cwd=release.root, env=environment, stdout=subprocess.PIPE)
    return {each["name"]: Result(**each) for each in map(json.loads, done.stdout.splitlines())}


def beside(new, old):
    """Ratios are compared, since the machine's speed drifts and each row's peer drifts with it.

    A row is worse beyond its noise if its best round is worse than the release's worst.
    """
    if new.bound == "at most":
        is_worse = new.spread[0] > old.spread[1]
    else:
        is_worse = new.spread[1] < old.spread[0]
    said = "{:.3g} ({:.3g} to {:.3g})".format(old.ratio, *old.spread) + ", WORSE now" * is_worse
    return replace(new, notes=new.notes | {f"release {RELEASE}": said})
