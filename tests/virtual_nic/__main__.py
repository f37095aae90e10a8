"""Run COMMAND with a virtual ConnectX: mlx0 is its interface, and wire0 its cable's far end."""

import argparse
import os
import signal
import subprocess
import sys

from tests.card.profiles import PROFILES
from tests.virtual_nic.launch import virtual_nic
from tiled.errors import TiledError


def main():
    parser = argparse.ArgumentParser("scripts/with-virtual-nic", description=__doc__)
    parser.add_argument("--profile", choices=PROFILES, default="newer")
    parser.add_argument("--seed", type=int, default=1, help="for the delays")
    parser.add_argument("--late", type=int, default=0, metavar="US", help="delay completions")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        parser.error("give a command to run, such as ibv_devinfo")
    try:
        with virtual_nic(options.profile, options.seed) as nic:
            nic.behave(late_us=options.late)
            subprocess.run(["ip", "-batch", "-"], input=b"link set mlx0 up\nlink set wire0 up\n")
            child = subprocess.Popen(command, env={**os.environ, **nic.environment})
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                signal.signal(number, lambda number, _: child.send_signal(number))
            status = child.wait()
    except (TiledError, OSError) as error:
        sys.exit(f"with-virtual-nic: {error}")
    sys.exit(status if status >= 0 else 128 - status)


main()
