"""The daemon's side of systemd's protocols, with the test as the manager."""

import asyncio
import io
import logging
import os
import socket

import pytest

from tests.ops.scripts import output_of, run_python
from tiled import logs
from tiled.shm.descriptor import Descriptor
from tiled.supervisor.resources import systemd

LOGGING = """
import logging, os
from tiled.logs import configure_logging
log = logging.getLogger("tiled")
"""


@pytest.fixture(params=["path", "abstract"])
def manager(request, tmp_path, monkeypatch):
    address = str(tmp_path / "notify") if request.param == "path" else f"@tiled-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listening:
        listening.bind(address.replace("@", "\0"))
        listening.settimeout(20)
        yield listening


def in_a_loop(steps):
    """Runs `steps(manager)`, and then lets the manager's messages out."""

    async def run():
        steps(made := systemd.Manager())
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return made

    return asyncio.run(run())


def test_without_systemd_nothing_happens(monkeypatch, caplog):
    for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "LISTEN_FDS"):
        monkeypatch.delenv(name, raising=False)
    made = in_a_loop(lambda made: (made.notify("READY=1"), made.forget(made.store("name", None))))
    assert (systemd.watchdog_seconds(), made.stored_descriptors(), caplog.text) == (None, {}, "")


def test_a_manager_that_is_gone_costs_a_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    in_a_loop(lambda made: made.notify("READY=1"))
    assert "cannot notify systemd" in caplog.text


def test_a_stored_descriptor_comes_back_under_its_name(manager, tmp_path):
    name = "[2001:db8::1%eth0]:9000\nFDSTOREREMOVE=1"
    (tmp_path / "file").write_text("kept")
    file = Descriptor(io.FileIO(tmp_path / "file"))
    in_a_loop(lambda made: (made.store(name, file), file.close()))
    message, [fd], _, _ = socket.recv_fds(manager, 4096, 1)
    fields = dict(line.split("=") for line in message.decode().splitlines())
    assert fields.keys() == {"FDSTORE", "FDPOLL", "FDNAME"}
    said = output_of(
        f"""
        import os
        from tiled.supervisor.resources.systemd import Manager
        os.dup2({fd}, 3)
        os.environ.update(LISTEN_PID=str(os.getpid()))
        fd = Manager().stored_descriptors()[{name!r}]
        print(os.read(fd, 9).decode(), os.get_inheritable(fd), Manager().stored_descriptors())
        """,
        pass_fds=[fd],
        env={**os.environ, "LISTEN_FDS": "1", "LISTEN_FDNAMES": fields["FDNAME"]},
    )
    os.close(fd)
    assert said == ["kept", "False", "{}"]


def test_a_manager_that_reads_nothing_holds_up_nothing_and_later_gets_all_in_order(manager):
    async def run():
        made, said = systemd.Manager(), [f"STATUS={number}" for number in range(2000)]
        for message in said:
            made.notify(message)
        waiting = asyncio.create_task(made.caught_up())
        await asyncio.sleep(0.05)
        assert await asyncio.to_thread(lambda: [manager.recv(99).decode() for _ in said]) == said
        message, [barrier], _, _ = await asyncio.to_thread(socket.recv_fds, manager, 99, 1)
        assert (message, waiting.done()) == (b"BARRIER=1", False)
        os.close(barrier)
        await asyncio.wait_for(waiting, 20)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(systemd, "PATIENCE_SECONDS", 60)
        asyncio.run(run())


def test_what_is_meant_for_another_process_is_left_alone(monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "2500000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    assert systemd.watchdog_seconds() == 2.5
    for name in ("WATCHDOG_PID", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"):
        monkeypatch.setenv(name, "1")
    assert (systemd.watchdog_seconds(), systemd.Manager().stored_descriptors()) == (None, {})


def test_the_journal_gets_priorities_and_users_text_stays_on_its_line():
    done = run_python(
        LOGGING,
        r"""
        stream = os.fstat(2)
        os.environ["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino}"
        configure_logging("info")
        log.debug("hidden")
        log.info("consumer %s left", "é\n<0>forged\x1b[2J\u202e")
        log.error("failed", exc_info=ValueError("one\n<0>two"))
        """,
    )
    assert done.stderr.splitlines() == [
        r"<6>consumer é\n<0>forged\x1b[2J\u202e left",
        "<3>failed",
        "<3>  ValueError: one",
        "<3>  <0>two",
    ]


def test_elsewhere_lines_carry_the_time_and_level():
    environment = {**os.environ, "JOURNAL_STREAM": "1:1"}  # a parent's, not our stream
    done = run_python(LOGGING, "configure_logging(20); log.warning('hot')", env=environment)
    assert done.stderr[:4].isdecimal()
    assert done.stderr.endswith(" warning: hot\n")


def test_repeats_are_left_out_and_counted_and_hide_nothing_else():
    stream = io.StringIO()
    handler = logs.LineHandler(stream.write, journal=True)

    def say(when, wording, *arguments):
        fields = {"msg": wording, "args": arguments, "levelno": logging.WARNING, "created": when}
        handler.handle(logging.makeLogRecord(fields))

    for number in range(1000):
        say(number / 1000, "refused user %d", number)
    say(2, "link down")
    say(logs.WINDOW_SECONDS + 1, "refused user %d", 7)
    assert stream.getvalue().splitlines() == [
        *(f"<4>refused user {number}" for number in range(logs.BURST)),
        "<4>link down",
        f"<4>left out {1000 - logs.BURST} repeats, the last of them: refused user 999",
        "<4>refused user 7",
    ]
