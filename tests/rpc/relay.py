"""A bad network: a relay for one client that loses, repeats and reorders, by a seeded chance."""

import json
import random
import select
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

SO_RCVBUFFORCE = 33
LONGEST_HOLD = 2000  # packets that may overtake one: more than a window, so that it comes stale


class Network:
    def __init__(self, seed, chance, harms):
        self.random, self.chances = random.Random(seed), Counter(dict.fromkeys(harms, chance))
        self.held, self.counts = {}, Counter()

    def carry(self, send, packet):
        self.counts["packets"] += 1
        now, copies = self.counts["packets"], 1
        if self.random.random() < self.chances["lost"]:
            self.counts["lost"] += 1
            copies = 0
        elif self.random.random() < self.chances["repeated"]:
            self.counts["repeated"] += 1
            copies = 2
        for _ in range(copies):
            if self.random.random() < self.chances["reordered"]:
                self.counts["reordered"] += 1
                hold = self.random.randint(1, self.random.choice((4, 40, LONGEST_HOLD)))
                self.held.setdefault(now + hold, []).append((send, packet))
            else:
                send(packet)
        for send_late, late in self.held.pop(now, ()):
            send_late(late)


def main(here, server, port, seed, chance, *harms):
    front, back = (socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(2))
    for each in front, back:
        each.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
        each.bind((here, 0))
    print(front.getsockname()[1], flush=True)
    network, client = Network(int(seed), float(chance), harms), None
    onwards = {
        front: lambda packet: back.sendto(packet, (server, int(port))),
        back: lambda packet: front.sendto(packet, client),
    }
    while sys.stdin not in (ready := select.select([front, back, sys.stdin], [], [])[0]):
        for each in ready:
            try:
                for _ in range(256):
                    packet, sender = each.recvfrom(65536, socket.MSG_DONTWAIT)
                    client = sender if each is front else client
                    network.carry(onwards[each], packet)
            except BlockingIOError:
                pass
    print(json.dumps(network.counts))


@contextmanager
def relay(host, here, server, *, seed, chance=0.1, harms=("lost", "repeated", "reordered")):
    """Yields its address on `host`. Afterwards it checks that it did the harm that was asked."""
    command = sys.executable, "-I", __file__, here, *map(str, (*server, seed, chance, *harms))
    with host.popen(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield here, int(process.stdout.readline())
            counts = json.loads(process.communicate(timeout=30)[0])
        finally:
            process.kill()
    print(counts)
    for harm in harms:
        assert counts[harm] > 0.7 * chance * counts["packets"]


if __name__ == "__main__":
    main(*sys.argv[1:])
