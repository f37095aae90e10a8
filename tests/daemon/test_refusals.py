"""Random requests, kills and restarts. Each request first fails at each of its reservations."""

import os
import random
import signal
import socket
from collections import Counter
from itertools import count

import pytest

import tiled
from tests.daemon.test_restarts import descriptors
from tests.daemon.test_supervision import on_start
from tests.support.daemon import PORT, prepared
from tests.support.needs import size
from tests.support.traffic import LOOPBACK, numbered, read_numbers
from tests.support.waiting import wait_until
from tiled.abi.protocol import Reload
from tiled.client import control

# `flag` holds how many reservations may succeed. The next one fails as the host would make it fail.
INJECTOR = """
if "run" in sys.orig_argv:
    import errno, socket, threading
    from tiled import libc
    from tiled.shm.descriptor import Descriptor
    from tiled.supervisor.state import consumers

    def is_due(kind):
        if threading.current_thread() is not threading.main_thread():  # it serves no request
            return False
        if not (left := flag.read_text() if flag.exists() else "").isdecimal():
            return left == kind == "quota"  # which the daemon checks twice
        flag.write_text(str(int(left) - 1) if int(left) else kind)
        return not int(left)

    def fail(owner, name, kind, number):
        def failing(*arguments, real=getattr(owner, name)):
            if is_due(kind):
                raise OSError(number, os.strerror(number))
            return real(*arguments)
        setattr(owner, name, failing)

    fail(os, "posix_fallocate", "memory", errno.ENOSPC)
    fail(libc, "memfd_create", "memory", errno.ENOMEM)
    fail(socket.socket, "bind", "sockets", errno.EADDRINUSE)

    def counted(self, file, real=Descriptor.__init__, **beyond):
        is_refused = not beyond and is_due("descriptors")
        real(self, file, **{"beyond_allowance": -Descriptor.allowance} if is_refused else beyond)
    Descriptor.__init__ = counted

    def memory_left(state, user, real=consumers.memory_left):
        is_the_check = sys._getframe(1).f_code.co_name == "check_quotas"
        return -1e12 if is_the_check and is_due("quota") else real(state, user)
    consumers.memory_left = memory_left
"""
NAMES, MAX_CONSUMERS = "abc", 2


class Reader:
    """A consumer, and what it has yet to read."""

    def __init__(self, channel, name=None, due=()):
        self.channel, self.name, self.due = channel, name, list(due)
        self.of, self.port = channel.name, channel.ports[0]


class Machine:
    def __init__(self, daemon, host, flag, rng):
        self.daemon, self.host, self.flag, self.rng = daemon, host, flag, rng
        self.readers, self.away, self.numbers = [], {}, count()
        self.refusals = Counter()

    def snapshot(self):
        self.daemon.settled_books()
        status, pid = self.daemon.status(), self.daemon.process.pid
        with self.host.entered():
            ports = sorted(line.split()[1] for line in open("/proc/thread-self/net/udp"))  # noqa: SIM115
        chunks, worker = [tile["chunks"] for tile in status["tiles"]], self.daemon.worker_pid()
        held = self.daemon.segments(), ports, descriptors(worker)
        return status["channels"], status["interfaces"], chunks, held, descriptors(pid)

    def is_as(self, before):
        now = self.snapshot()
        return now[:-1] == before[:-1] and now[-1] <= before[-1]  # a request's own may be closing

    def insist(self, request):
        """Returns the answer that `request` gets once nothing fails."""
        before = self.snapshot()
        for allowed in count():
            self.flag.write_text(str(allowed))
            try:
                answer = request()
            except tiled.TiledError:
                answer, kind = None, self.flag.read_text()
            else:
                assert self.flag.read_text().isdecimal()
                return answer
            finally:
                self.flag.unlink()
            wait_until(lambda: self.is_as(before), 5, lambda: (before, self.snapshot()))
            if kind.isdecimal():  # refused on its own merits
                return None
            self.refusals[kind] += 1

    def configured(self):
        return {each["name"]: each for each in self.daemon.config["channel"]}

    def attach(self):
        of = self.rng.choice(list(self.configured()))
        name = self.rng.choice([None, *NAMES])
        present = [each for each in self.readers if each.of == of]
        channel = self.insist(lambda: self.daemon.attach(of, name=name))
        is_taken = name and name in [each.name for each in present]
        assert (channel is None) == bool(is_taken or len(present) == MAX_CONSUMERS)
        if channel:
            earlier = self.away.pop((of, name), None)
            self.readers.append(Reader(channel, name, earlier.due if earlier else ()))
            waiting = [key for key in self.away if key[0] == of]
            for key in sorted(waiting, key=lambda key: self.away[key].made)[
                : max(0, len(present) + 1 + len(waiting) - MAX_CONSUMERS)
            ]:
                del self.away[key]
            self.readers[-1].made = next(self.numbers)

    def bind(self):
        port = PORT + 10 + self.rng.randrange(3)
        channel = self.insist(lambda: self.daemon.bind(port, depth=1024, send_rate=1000))
        assert (channel is None) == (port in [each.port for each in self.readers])
        if channel:
            self.readers.append(Reader(channel))

    def close(self):
        if self.readers:
            reader = self.readers.pop(self.rng.randrange(len(self.readers)))
            reader.channel.close()
            if reader.name:
                self.away[reader.of, reader.name] = reader

    def reload(self):
        old = self.configured()
        self.daemon.config["channel"] = [old["test"]] + [
            {**old["test"], "name": name, "ports": PORT + n, "depth": self.rng.choice([1024, 2048])}
            for n, name in enumerate(self.rng.sample(["one", "two"], self.rng.randrange(3)), 1)
        ]
        self.daemon.write_config()
        report = self.insist(lambda: control.report(self.daemon.run_dir, Reload()))
        ended, new = report["remade"] + report["removed"], self.configured()
        assert {*ended} == {n for n in old if new.get(n, {}).get("depth") != old[n]["depth"]}
        self.away = {key: each for key, each in self.away.items() if each.of not in ended}
        for reader in [each for each in self.readers if each.of in ended]:
            self.readers.remove(reader)
            reader.channel.close()
        for reader in (*self.readers, *self.away.values()):
            reader.port = new.get(reader.of, {"ports": reader.port})["ports"]

    def kill_worker(self):
        os.kill(worker := self.daemon.worker_pid(), signal.SIGKILL)
        wait_until(lambda: self.daemon.worker_pid() not in (worker, None))

    def restart(self):
        self.read()
        self.daemon.stop(self.rng.choice([signal.SIGKILL, signal.SIGTERM]))
        self.daemon.start()

        def all_are_back():
            assert not any(len(each.channel.recv_batch(timeout=0)) for each in self.readers)
            listed = (c for each in self.daemon.status()["channels"] for c in each["consumers"])
            return Counter(each["state"] for each in listed)["attached"] == len(self.readers)

        wait_until(all_are_back)

    def send(self):
        everyone, published = [*self.readers, *self.away.values()], self.daemon.books().received
        with self.host.socket(socket.AF_INET) as client:
            for port in (ports := {each.port for each in everyone}):
                client.sendto(numbered(number := next(self.numbers)), (LOOPBACK, port))
                for reader in everyone:
                    reader.due += [number] * (reader.port == port)
        wait_until(lambda: self.daemon.books().published >= published + len(ports))

    def read(self):
        for reader in self.readers:
            assert sorted(read_numbers(reader.channel, len(reader.due))) == reader.due
            assert not len(reader.channel.recv_batch(timeout=0)) and reader.channel.lost == 0
            reader.due = []


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("seed", range(size(1, 5)))
def test_a_request_succeeds_whole_or_changes_nothing(host, seed):
    rng, interfaces = random.Random(seed), [{"name": "lo", "provider": "socket", "tiles": 2}]
    keys = {"depth": 1024, "max_datagram": 64, "max_consumers": MAX_CONSUMERS}
    with prepared(host, interfaces=interfaces, ports=PORT, **keys) as daemon:
        machine = Machine(daemon, host, on_start(daemon, INJECTOR), rng)
        daemon.start()
        steps = 5 * ["attach", "close"] + 2 * ["attach", "bind", "reload", "read"]
        steps = size(3, 15) * [*steps, "kill_worker", "restart"]
        rng.shuffle(steps)
        for step in [*steps, "read"]:
            getattr(machine, step)()
            machine.send()
        while machine.readers:
            machine.close()
        assert machine.refusals.keys() == {"memory", "descriptors", "sockets", "quota"}
        assert daemon.stop() == 0 and "Traceback" not in daemon.log
