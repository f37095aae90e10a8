"""Objects that live in a child process: only a program started with the shim sees the card."""

import os
import socket
import sys
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Remote:
    """Its methods are the object's. `do(function)` calls `function(the_object)` over there."""

    def __init__(self, process, connection):
        self.process, self._connection = process, connection

    def do(self, function, *arguments, **named):
        self._connection.send((function, arguments, named))
        return self.answer()

    def answer(self):
        result, error = self._connection.recv()
        if error:
            raise error
        return result

    def __getattr__(self, name):
        return lambda *arguments, **named: self.do(name, *arguments, **named)


@contextmanager
def remote(rig, opener, *arguments, environment=None, **named):
    """Enter `opener(*arguments)` on the rig's host. Its teardown must succeed too."""
    ours, theirs = socket.socketpair()
    command = sys.executable, "-m", __name__, str(theirs.fileno())
    variables = {**os.environ, **rig.environment, **(environment or {})}
    with theirs:
        process = rig.host.popen(*command, cwd=ROOT, env=variables, pass_fds=[theirs.fileno()])
    try:
        with Connection(ours.detach()) as connection:
            thing = Remote(process, connection)
            thing.do(opener, *arguments, **named)
            yield thing
        assert process.wait(20) in (0, -9)
    finally:
        process.kill()
        process.wait()


def _serve(connection, thing):
    while True:
        try:
            function, arguments, named = connection.recv()
        except EOFError:
            return
        try:
            if isinstance(function, str):
                connection.send((getattr(thing, function)(*arguments, **named), None))
            else:
                connection.send((function(thing, *arguments, **named), None))
        except Exception as error:
            connection.send((None, error))


def main():
    connection = Connection(int(sys.argv[1]))
    opener, arguments, named = connection.recv()
    try:
        with opener(*arguments, **named) as thing:
            connection.send((None, None))
            _serve(connection, thing)
    except Exception as error:
        connection.send((None, error))


if __name__ == "__main__":
    main()
