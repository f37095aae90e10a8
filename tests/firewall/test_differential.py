"""Under random rulesets, channels get and send just what plain sockets on a twin host do."""

import os
import random
import time
from collections import Counter
from contextlib import closing

import pytest

import tiled
from tests.firewall.rulesets import random_ruleset
from tests.firewall.twins import (
    CLIENT_PORTS,
    GROUPS,
    PEER_GROUPS,
    PEERS,
    SERVICE_PORTS,
    Sockets,
    decisions,
    twins,
)
from tests.routing.traffic import family_of
from tests.support.needs import size
from tests.support.providers import FAST
from tests.support.rig import HOST

FIRST_SEED = int(os.environ.get("TILED_TEST_SEED", "0"))
RUN = 100  # rulesets, after which the tool changes
TOOLS = ["nft", "iptables-nft", "nft", "iptables-legacy", "nft"]
EMPTY = "*filter\n:INPUT ACCEPT [0:0]\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n*nat\nCOMMIT\n"
EXCHANGES = 4  # a datagram, its reply, the reply to that, and so on


def load(both, texts, meanwhile=lambda: time.sleep(0.001)):
    for program, text in texts.items():
        loaders = [each.start_loading(program, text) for each in both]
        while any(each.poll() is None for each in loaders):
            meanwhile()
        assert [each.returncode for each in loaders] == [0, 0], text


def arrivals(twin):
    """NAT picks at random when two flows want one port, so a peer's view of that is left out."""
    return {
        (name, payload, source[0] if name in twin.peer_ends else source): source
        for name, end in (twin.host_ends | twin.peer_ends).items()
        for payload, source in end.take()
    }


def arrivals_like(expected, ours):
    """What comes late and should not is found in the next call."""
    found, deadline = arrivals(ours), time.monotonic() + 10
    while expected.keys() - found.keys() and time.monotonic() < deadline:
        time.sleep(0.0005)
        found |= arrivals(ours)
    return found


def openings(seed):
    """The first datagram of each flow: who sends it, its payload, and where to."""
    flows = []
    for address in PEERS:
        own, version = HOST[family_of(address)], 6 if ":" in address else 4
        flows += (((address, port), (own, to)) for port, to in CLIENT_PORTS.items())
        flows += [((address, 7003), (GROUPS[version], 9001))]
        flows += [(9000, (address, SERVICE_PORTS[0])), (9001, (address, SERVICE_PORTS[0]))]
    flows += ((9000, (group, 7004)) for group in PEER_GROUPS.values())
    flows += ((9000, (own, 9001)) for own in ("127.0.0.1", "::1", *HOST.values()))
    return [(name, b"%05d:%02d " % (seed, number), to) for number, (name, to) in enumerate(flows)]


def exchange(plain, ours, seed):
    """Returns how many datagrams arrived."""
    sends, count = {plain: openings(seed), ours: openings(seed)}, 0
    for _ in range(EXCHANGES):
        for twin, planned in sends.items():
            for ends in twin.peer_ends, twin.host_ends:
                for name, payload, to in planned:
                    if name in ends:
                        ends[name].send(payload, to)
                if twin is ours and ends is ours.peer_ends:
                    ours.fence()
        expected = arrivals(plain)
        found = arrivals_like(expected, ours)
        missing, extra = expected.keys() - found.keys(), found.keys() - expected.keys()
        assert not missing and not extra, (
            f"missing {sorted(missing, key=str)}, extra {sorted(extra, key=str)}"
        )
        order, count = sorted(expected, key=str), count + len(expected)
        for twin, got in (plain, expected), (ours, found):
            sends[twin] = [(key[0], key[1] + b"+", got[key]) for key in order]
    return count


def change_under_a_stream(plain, ours, ruleset, chance):
    """If the old rules and the new agree on the stream, the tile may not differ in between."""
    address, sent = chance.choice(PEERS), []

    def send():
        sent.append(b"stream %d" % len(sent))
        for twin in plain, ours:  # each is a new flow
            with closing(twin.rig.peer.socket(family_of(address))) as sender:
                sender.bind((address, 20000 + len(sent)))
                Sockets(sender).send(sent[-1], (HOST[sender.family], 9002))
        time.sleep(0.002)

    def denied():
        return ours.daemon.books().rx_dropped["firewall_denied"]

    before = denied()
    send()
    ours.fence()
    load((plain, ours), ruleset.texts, send)
    send()
    decisions(ours.daemon, "9002")
    send()
    ours.fence()
    expected, by_tile = arrivals(plain), []
    channel = ours.host_ends[9002].channel
    while len(batch := channel.recv_batch(timeout=0)):
        by_tile += (each for each in batch.flags if not each & tiled.KERNEL_PATH)
    is_atomic = ruleset.tool == "nft"
    if is_atomic and not expected:
        assert not by_tile
    if is_atomic and len(expected) == len(sent):
        assert denied() == before


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("provider", FAST)
def test_channels_get_and_send_what_sockets_do(provider, record_property):
    count = size(500 if provider == "xdp" else 30, 2000)
    tally, last, run = Counter(), None, min(RUN, count // len(TOOLS))
    with twins(provider) as (plain, ours):
        for seed in range(FIRST_SEED, FIRST_SEED + count):
            chance = random.Random(seed)
            # For a second after NAT rules, replies take the kernel path whatever else holds.
            with_nat = seed % run >= 0.8 * run
            ruleset = random_ruleset(chance, TOOLS[seed // run % len(TOOLS)], with_nat)
            if last and last.tool != ruleset.tool:
                load(
                    (plain, ours),
                    {name: "flush ruleset" if name == "nft" else EMPTY for name in last.texts},
                )
                decisions(ours.daemon, "9002")
            last = ruleset
            try:
                change_under_a_stream(plain, ours, ruleset, chance)
                for twin in plain, ours:
                    twin.forget_flows()
                before, fences = ours.daemon.books(), ours.fences
                tally["arrived"] += exchange(plain, ours, seed)
            except AssertionError as error:
                error.add_note(f"seed {seed}:\n" + "\n".join(ruleset.texts.values()))
                error.add_note(ours.daemon.command("firewall").stdout)
                raise
            after = ours.daemon.books()
            paths = after.rx_packets + after.tx_packets - before.rx_packets - before.tx_packets
            denied = after.rx_dropped["firewall_denied"] - before.rx_dropped["firewall_denied"]
            paths["fast"] -= ours.fences - fences + denied
            reasons = after.kernel_path_reasons - before.kernel_path_reasons
            slowed = after.rx_packets["kernel"] - before.rx_packets["kernel"] + reasons["firewall"]
            tally.update(paths, denied=denied)
            tally.update({f"sent by the kernel: {why}": each for why, each in reasons.items()})
            tally["rulesets with some fast"] += paths["fast"] > 0
            tally["rulesets with all fast"] += paths["fast"] > 0 and not slowed
    record_property("paths", dict(tally))
    print(f"\n{count} rulesets on {provider}: {dict(tally)}")
    assert tally["rulesets with some fast"] > 0.8 * count
    assert tally["rulesets with all fast"] > 0.05 * count
    assert tally["fast"] > tally["kernel"] / 2 > 0 and tally["local"] and tally["denied"]
