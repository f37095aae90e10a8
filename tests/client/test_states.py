"""Python's client and C's make the same steps, against a daemon that answers as it is told."""

import errno
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import tiled
from tests.client import c_client
from tests.support.waiting import wait_until
from tiled.abi import protocol, states
from tiled.abi.states import Action, Event, State

ERRNOS = {
    tiled.ChannelClosed: errno.EBADF,
    tiled.AccessDenied: errno.EACCES,
    tiled.ConfigError: errno.EINVAL,
    tiled.VersionMismatch: errno.EPROTO,
    tiled.DaemonGone: errno.ECONNRESET,
}

# What the daemon does with each request to come back, and what the consumer's calls then raise.
VECTORS = [
    (["admit"], None),
    (["hang up", "hang up", "admit"], None),
    (["InUse", "ResourceError", "admit"], None),
    (["InUse", "UnknownChannel"], tiled.ChannelClosed),
    (["ChannelClosed"], tiled.ChannelClosed),
    (["hang up", "AccessDenied"], tiled.AccessDenied),
    (["ConfigError"], tiled.ConfigError),
    (["another version"], tiled.VersionMismatch),
]


class Scripted:
    """A run directory. To admit a consumer, it passes the request on to a real daemon."""

    def __init__(self, stack, daemon, folder):
        self.daemon, self.stack, self.links = daemon, stack, []
        self.listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(folder / protocol.SOCKET_NAME))
        self.listener.listen()
        self.listener.settimeout(20)

    def answer(self, how):
        link = self.stack.enter_context(self.listener.accept()[0])
        body, fds = protocol.block_on(protocol.receiving(link), link, 1, 20)
        protocol.close_all(fds)
        if how == "admit":
            request = protocol.decode(body, protocol.Request)
            request.resume = None
            real = self.stack.enter_context(tiled.client.control.connect(self.daemon.run_dir)[0])
            reply, fds = tiled.client.control.ask(real, request)
            self.links = [link, real]
            list(protocol.sending(link, reply, fds))
            protocol.close_all(fds)
        elif how == "say nothing":
            self.links = [link]
        else:
            refusal = protocol.Refused(
                how, "as told", version=protocol.PROTOCOL_VERSION + (" " in how)
            )
            list(protocol.sending(link, refusal)) if how != "hang up" else None
            link.close()

    def cut_off(self):
        for link in self.links:
            link.close()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c_client.load(tmp_path_factory.mktemp("c"))


@pytest.fixture(params=["python", "c"])
def client(request, library, shared, tmp_path):
    """Gives the scripted daemon, and a receive that does not wait and returns its errno."""

    @contextmanager
    def attached(reconnect):
        with ExitStack() as stack, ThreadPoolExecutor() as pool:
            daemon = Scripted(stack, shared, tmp_path)
            pool.submit(daemon.answer, "admit")
            if request.param == "c":
                channel = c_client.Channel(library, tmp_path, reconnect_ms=int(1000 * reconnect))
            else:
                channel = tiled.attach("test", run_dir=tmp_path, reconnect=reconnect)

            def receive():
                try:
                    channel.packets(1, 0) if request.param == "c" else channel.recv_batch(timeout=0)
                except (OSError, tiled.TiledError) as error:
                    return ERRNOS.get(type(error)) or error.errno
                return 0

            with channel:
                daemon.cut_off()
                yield daemon, pool, channel, receive
                daemon.cut_off()

    return attached


@pytest.mark.parametrize(("answers", "error"), VECTORS, ids=lambda each: str(each)[:30])
def test_each_answer_leads_where_the_table_says(client, answers, error):
    with client(60) as (daemon, pool, channel, receive):
        script = pool.submit(lambda: [daemon.answer(how) for how in answers])
        wait_until(lambda: receive() or script.done())
        script.result()
        if error:
            assert wait_until(receive) == receive() == ERRNOS[error]
        else:
            daemon.listener.settimeout(0)
            assert [receive() for _ in range(100)] == [0] * 100
            with pytest.raises(BlockingIOError):  # it has no reason to ask again
                daemon.listener.accept()
        assert channel.outages == 1


def test_a_daemon_that_does_not_answer_holds_up_no_call(client):
    with client(3600) as (daemon, pool, _, receive):
        script = pool.submit(daemon.answer, "say nothing")
        wait_until(lambda: receive() or script.done())
        assert [receive() for _ in range(1000)] == [0] * 1000  # at 30 s each, this would not end


def test_an_overdue_outage_fails_a_call_and_a_later_one_tries_again(client):
    with client(0) as (daemon, pool, channel, receive):
        pool.submit(daemon.answer, "InUse")
        assert wait_until(receive) == errno.ECONNRESET
        script = pool.submit(daemon.answer, "admit")
        wait_until(lambda: receive() == 0 and script.done())
        assert channel.outages == 1


def test_nothing_leaves_the_end_and_every_state_can_reach_it():
    for state, event in itertools.product(State, Event):
        after, action = states.step(state, event)
        assert (action is Action.NOTHING) <= (after is state)
        assert (after is State.ENDED) >= (state is State.ENDED or event is Event.CLOSED)
