"""The process that holds one interface's tiles. Its main thread is the control thread."""

import ctypes
import importlib
import logging
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final

from tiled.abi import protocol
from tiled.abi import tile as layout
from tiled.abi.layout import HANDLER, PAGE, STATUS
from tiled.abi.protocol import Message, Refused
from tiled.config.schema import MAX_DELAY
from tiled.errors import ResourceError, TiledError
from tiled.host.capabilities import prctl
from tiled.jit.arena import map_arena
from tiled.logs import configure_logging
from tiled.providers.base import Advice, Card, CardFault, Steering
from tiled.shm.mapping import Mapping, map_segment
from tiled.worker import commands, sandbox
from tiled.worker.boards import Boards
from tiled.worker.hooks import Hooks
from tiled.worker.moderation import Moderation, Nap
from tiled.worker.runner import Runner, load_loop
from tiled.worker.wiring import Wiring

CHECK_SECONDS: Final = 1.0
PR_SET_PDEATHSIG: Final = 1


class Worker:
    def __init__(self, link: socket.socket, provider: str, stack: ExitStack) -> None:
        self._link, self._stack = link, stack
        self._loop = load_loop(provider)
        self._package, self._open_card, self._abandoned = f"tiled.providers.{provider}", None, None
        if provider != "socket":
            module = importlib.import_module(f"{self._package}.card")
            self._open_card = module.open_card
            self._abandoned = getattr(module, "abandoned_frames", None)
        self._runners: list[Runner] = []
        self._wirings: list[Wiring] = []
        self._hooks: list[Hooks] = []
        self._boards: list[Boards] = []
        self._arena = 0
        self._last_senders = Mapping(8 * layout.LAST_SENDERS)
        self._sockets: dict[int, int] = {}  # descriptors, by number
        self._send_rings: dict[str, Mapping] = {}  # control blocks, by consumer
        self._tables: Mapping | None = None
        self._steering = Steering()
        self._card: Card | None = None
        self._losses: dict[str, int] = {}
        self._advice: list[Advice] = []
        self._nap: Nap | None = None
        self._is_started = False
        self._tile_ended = os.eventfd(0)
        self._redirecting, self._tiles_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._waiter = select.poll()

    def tell(self, reply: Message, *fds: int) -> None:
        steps = protocol.sending(self._link, reply, fds)
        protocol.block_on(steps, self._link, select.POLLOUT, None)

    def serve(self, signals: int) -> None:
        """Until told to stop. The descriptor `signals` turns readable on SIGTERM."""
        for fd in self._link.fileno(), self._tile_ended, self._redirecting, signals:
            self._waiter.register(fd, select.POLLIN)
        self.tell(commands.Hello())
        next_check = 0.0
        while True:
            ready = {
                fd for fd, _ in self._waiter.poll(1000 * CHECK_SECONDS if self._card else None)
            }
            if self._redirecting in ready:
                ready.remove(self._redirecting)
                ports = memoryview(os.read(self._redirecting, 1 << 16)).cast("q")
                self.tell(commands.Redirecting(sorted(set(ports))))
            if self._card and (ready - {self._link.fileno()} or time.monotonic() >= next_check):
                next_check = time.monotonic() + CHECK_SECONDS
                self._check(self._card)
            if signals in ready:
                return
            if self._link.fileno() in ready:
                steps = protocol.receiving(self._link)
                body, fds = protocol.block_on(steps, self._link, select.POLLIN, None)
                command = protocol.decode(body, commands.Command)
                if isinstance(command, commands.Stop):
                    return
                self._obey(command, fds)
                protocol.close_all(fds)

    def _check(self, card: Card) -> None:
        for number, runner in enumerate(self._runners):
            if runner.outcome == layout.FAULTED:
                raise CardFault(card.explain(number))
        card.check()
        self._report_losses(card)
        self._report_advice()

    def _report_losses(self, card: Card) -> None:
        if (losses := card.upstream()) != self._losses:
            self._losses = dict(losses)
            self.tell(commands.Upstream(losses))

    def _obey(self, command: commands.Command, fds: list[int]) -> None:
        """Takes out of `fds` those that must stay open."""
        match command:
            case commands.Prepare():
                self._prepared, self._moderation = command, Moderation(command.settings)
                for tile, pool in enumerate(command.pools):
                    self._runners.append(
                        Runner(self._loop, command.settings, pool, fds[2 * tile :])
                    )
                    self._runners[-1].tile.last_senders = self._last_senders.address
                    self._runners[-1].tile.redirecting_ports = self._tiles_end
                    if self._abandoned:
                        self._runners[-1].count_abandoned(self._abandoned)
                self._wirings = [Wiring(runner) for runner in self._runners]
                self._hooks = list(map(Hooks, self._runners, self._wirings))
                self._boards = list(map(Boards, self._runners))
            case commands.SetArena():
                self._arena = map_arena(fds[0])
            case commands.SetHandler():
                memory = map_segment(fds[0], HANDLER), Mapping(os.fstat(fds[1]).st_size, fds[1])
                for tile, hooks in enumerate(self._hooks):
                    hooks.set(command, tile, self._arena, *memory)
            case commands.DropHandler():
                for hooks in self._hooks:
                    hooks.drop(command.channel)
            case commands.SetTables():
                tables = Mapping(os.fstat(fds[0]).st_size, fds[0])
                for runner in self._runners:
                    runner.set(runner.tile, tables=tables.address)
                    runner.commit()
                self._tables = tables
            case commands.Steer():
                self._steering = command.steering
                if self._card:
                    self._steer(self._card)
            case commands.SetVerdicts():
                table = ctypes.create_string_buffer(command.table) if command.table else None
                for wiring in self._wirings:
                    wiring.set_verdicts(command.is_inbound, table)
            case commands.AddLane():
                for wiring, fd in zip(self._wirings, fds, strict=True):
                    wiring.add_lane(command, fd)
                self._moderation.add_lane(command.lane, self._wirings[0].depth_of(command.lane))
            case commands.DropLane():
                for wiring in self._wirings:
                    wiring.drop_lane(command.lane)
                self._moderation.drop_lane(command.lane)
            case commands.SetChannel():
                pacer = Mapping(PAGE, fds[-1]) if command.config.send_rate else None
                self._sockets.update(zip(command.new_sockets, fds, strict=False))
                if command.new_sockets:
                    self._moderation.add_socket(fds[0])
                del fds[: len(command.new_sockets)]
                for tile, wiring in enumerate(self._wirings):
                    wiring.set_channel(command, tile, self._sockets, pacer)
            case commands.DropChannel():
                for lane in self._wirings[0].lanes_of(command.channel):
                    self._moderation.drop_lane(lane)
                for wiring, hooks in zip(self._wirings, self._hooks, strict=True):
                    wiring.drop_channel(command.channel, partial(hooks.drop, command.channel))
            case commands.CloseSockets():
                fds += map(self._sockets.pop, command.numbers)
            case commands.SetRetired():
                self._wirings[command.tile].set_retired(fds)
            case commands.SetConsumer():
                self._set_consumer(command, fds)
            case commands.SetBoard():
                self._set_board(command, fds[0])
            case commands.DropBoard():
                for boards in self._boards:
                    boards.drop(command.consumer, fills_holes=True)
            case commands.SetSocket():
                for wiring in self._wirings:
                    wiring.set_socket(command)
            case commands.DropConsumer():
                for wiring, boards in zip(self._wirings, self._boards, strict=True):
                    boards.drop(command.consumer, fills_holes=False)
                    wiring.drop_consumer(command)
                self._send_rings.pop(command.consumer, None)
                if self._card and self._card.pins:
                    self._card.pins.unpin(command.consumer)
            case commands.NoteLoss():
                for wiring in self._wirings:
                    wiring.note_loss()
            case commands.SetLineRate():
                self._moderation.line_rate = command.bits
                self._moderate()
            case commands.Open():
                self._open(command)
            case commands.Start():
                self._start(command)
            case commands.Sync():
                self._moderate()
                self.tell(commands.Synced(self._audit() if command.audit else []))

    def _steer(self, card: Card) -> None:
        try:
            card.steer(self._steering)
        except CardFault:
            raise
        except ResourceError as error:
            logging.warning("some packets will come by the kernel path: %s", error)
        self._report_advice()

    def _moderate(self) -> None:
        self._moderation.has_queues = self._card is not None
        if self._is_started and (nap := self._moderation.nap()) != self._nap:
            self._nap = nap
            for runner in self._runners:
                runner.set_nap(nap.nanoseconds)
            if nap.why_shorter and self._prepared.settings.max_delay == MAX_DELAY:
                logging.getLogger("tiled").info("%s", nap.why_shorter)
            self._report_advice()

    def _report_advice(self) -> None:
        advice = list(self._card.advice) if self._card else []
        if self._nap and self._nap.why_shorter and self._prepared.settings.max_delay != MAX_DELAY:
            advice.append(Advice(self._nap.why_shorter))
        if advice != self._advice:
            self._advice = advice
            self.tell(commands.Advised(advice))

    def _set_consumer(self, command: commands.SetConsumer, fds: list[int]) -> None:
        memory = [map_segment(fds[0], STATUS)]
        if len(fds) > 1:  # its header is the consumer's to write, so only the seals are believed
            memory.append(Mapping(os.fstat(fds[1]).st_size, fds[1], writable=False))
            memory.append(Mapping(PAGE, fds[1]))
        doorbells, fds[2:] = fds[2:] or [-1] * len(self._wirings), []
        for tile, wiring in enumerate(self._wirings):
            wiring.set_consumer(command, tile, memory, doorbells[tile])
        if len(memory) > 1:
            self._send_rings[command.consumer] = memory[1]
            self._pin(command.consumer)

    def _set_board(self, command: commands.SetBoard, fd: int) -> None:
        board, code = (
            Mapping(os.fstat(fd).st_size, fd),
            command.entry and self._arena + command.entry,
        )
        for wiring, boards in zip(self._wirings, self._boards, strict=True):
            if (producer := wiring.producer_of(command.consumer)) is not None:
                boards.set(command.consumer, producer, board, code)

    def _pin(self, consumer: str) -> None:
        if self._card and self._card.pins:
            key = self._card.pins.pin(consumer, self._send_rings[consumer])
            for wiring in self._wirings:
                wiring.set_key(consumer, key)

    def _audit(self) -> list[dict[str, int]]:
        if self._card:
            self._report_losses(self._card)
        counts = []
        for tile, (runner, wiring) in enumerate(zip(self._runners, self._wirings, strict=True)):
            held: Callable[[], list[int]] = (
                partial(self._card.chunks_held, tile) if self._card else list
            )
            counts.append(runner.audit(wiring.swapping_rings(), held))
        return counts

    def _open(self, command: commands.Open) -> None:
        settings, needs = self._prepared.settings, self._prepared.needs
        memory = [
            runner.deal_chunks(wiring.swapping_rings())
            for runner, wiring in zip(self._runners, self._wirings, strict=True)
        ]
        trouble = None
        if self._open_card and command.link:
            if command.must_open and needs.needs_trial and settings.provider == "auto":
                importlib.import_module(f"{self._package}.trial").try_card(command.link, settings)
            try:
                with ExitStack() as attempt:
                    card = attempt.enter_context(
                        self._open_card(command.link, settings, needs, memory)
                    )
                    if card.tally:
                        self.tell(commands.Tally(card.tally[1]), card.tally[0])
                    card.steer(self._steering)
                    self._stack.push(attempt.pop_all())
            except ResourceError as error:
                if command.must_open:
                    raise
                trouble = str(error)
            else:
                self._card = card
                self._report_advice()
                for runner, queues in zip(self._runners, card.tiles, strict=True):
                    runner.connect(queues, command.link.index, queues.max_frame or needs.max_frame)
                for consumer in self._send_rings:
                    self._pin(consumer)
                for fd in card.event_fds:
                    self._waiter.register(fd, select.POLLIN)
        mode, offloads = (self._card.mode, self._card.offloads) if self._card else (None, ())
        self.tell(commands.Opened(mode, trouble, list(offloads)))

    def _start(self, command: commands.Start) -> None:
        settings, needs = self._prepared.settings, self._prepared.needs
        self._is_started = True
        self._stack.callback(self._stop_tiles)  # before the card closes
        prepare = sandbox.drop_thread_capabilities if command.sandbox else lambda: None
        for number, runner in enumerate(self._runners):
            cpu = settings.cpus[number] if settings.cpus else None
            runner.start(f"tile{number}", cpu, prepare, self._tile_ended)
        if command.sandbox:
            sandbox.close_sandbox(
                needs.steering_capabilities if self._card else (), needs.system_calls
            )

    def hand_back_ports(self) -> None:
        """From now on the kernel's sockets queue what comes, and the tiles drain the card."""
        if self._card:
            self._card.steer(Steering(active_members=self._steering.active_members))
            self._report_losses(self._card)

    def _stop_tiles(self) -> None:
        for runner in self._runners:
            runner.begin_stop()
        for runner, wiring in zip(self._runners, self._wirings, strict=True):
            runner.join()
            wiring.save_cursors()


def main() -> None:
    """Arguments: the descriptor of the link to the supervisor, the provider, the log level."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    configure_logging(int(sys.argv[3]))
    signals, signalled = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signalled)
    signal.signal(signal.SIGTERM, lambda *_: None)
    link = socket.socket(fileno=int(sys.argv[1]))
    try:
        with ExitStack() as stack:
            try:
                worker = Worker(link, sys.argv[2], stack)
                worker.serve(signals)
                worker.hand_back_ports()
            except TiledError as error:
                steps = protocol.sending(link, Refused.because(error))
                protocol.block_on(steps, link, select.POLLOUT, None)
    except ConnectionError:
        pass  # the supervisor is gone
    os._exit(0)  # the interpreter's own teardown would make calls that the sandbox forbids
