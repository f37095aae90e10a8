import signal
import socket

import pytest

import tiled
from tests.daemon.test_restarts import in_thread
from tests.support.daemon import PORT, running
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.traffic import numbered, read_all, send_numbers
from tests.support.waiting import wait_until

STEADY = {"name": "test", "ports": PORT}


def reload(daemon, *channels, **options):
    daemon.config["channel"] = list(channels)
    daemon.write_config()
    return daemon.command("reload", **options)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_channels_change_with_no_loss_on_an_untouched_one(provider):
    address, heard = HOST[socket.AF_INET], []
    with rig_for(provider) as rig, running(rig, [STEADY]) as daemon, daemon.attach() as steady:

        def traffic(stop):
            with rig.peer.socket() as sender:
                while not stop.wait(0.001) and len(heard) < 5_000_000:
                    for number in range(len(heard), len(heard) + 20):
                        sender.sendto(numbered(number), (address, PORT))
                    heard.extend(steady.recvfrom(timeout=10)[0] for _ in range(20))

        def arrives(channel, port, to=address):
            with rig.peer.socket() as sender:
                sender.setsockopt(
                    socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton("192.0.2.2")
                )
                sender.sendto(b"hello", (to, port))
            batch = channel.recv_batch(timeout=10)
            by_kernel = tiled.KERNEL_PATH * (provider == "socket")
            return (
                batch.payloads() == [b"hello"] and batch.flags[0] & tiled.KERNEL_PATH == by_kernel
            )

        with in_thread(traffic):
            extra = {"name": "extra", "ports": PORT + 1, "depth": 64}
            assert "added: extra" in reload(daemon, STEADY, extra).stdout
            with daemon.attach("extra") as channel:
                assert arrives(channel, PORT + 1)
                extra |= {"ports": PORT + 2, "address": address, "groups": "239.1.1.1"}
                assert "changed: extra" in reload(daemon, STEADY, extra).stdout
                assert arrives(channel, PORT + 2) and arrives(channel, PORT + 2, "239.1.1.1")
                with rig.host.socket() as successor:
                    successor.bind(("", PORT + 1))
                assert channel.outages == 0

                assert "remade: extra" in reload(daemon, STEADY, extra | {"depth": 128}).stdout
                assert not len(channel.recv_batch(timeout=0)) and arrives(channel, PORT + 2)
                assert "removed: extra" in reload(daemon, STEADY).stdout
                with pytest.raises(tiled.ChannelClosed):
                    channel.recvfrom(timeout=10)
        assert heard == [numbered(number) for number in range(len(heard))] and steady.lost == 0


def test_a_port_moves_between_channels_and_a_removed_channels_chunks_are_free(host):
    with running(host, [{"name": "old", "ports": PORT, "depth": 64}]) as daemon:
        reload(daemon, STEADY)
        with daemon.attach() as consumer:
            send_numbers(daemon, host, [1])
            assert read_all(consumer) == [1]
        assert daemon.status(audit=True)["tiles"][0]["chunks"]["slots"] == 0


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"channel": [{"name": "test", "prots": PORT}]}, 2, "Did you mean 'ports'?"),
        ({"channel": [STEADY, {"name": "b", "ports": [PORT + 1, 7000]}]}, 1, "7000 is in use"),
        ({"channel": [{**STEADY, "allow": "nobody-here"}]}, 2, "no user 'nobody-here'"),
        (
            {"channel": [], "metrics": {"listen": "127.0.0.1:1"}},
            2,
            "metrics.listen needs a restart",
        ),
        ({"interface": [{"name": "lo"}]}, 2, "interfaces needs a restart"),
    ],
)
def test_a_bad_file_leaves_the_running_config_in_force(host, change, status, message):
    with running(host, [STEADY]) as daemon, daemon.attach() as consumer, host.socket() as squatter:
        squatter.bind(("", 7000))
        segments = daemon.segments()
        daemon.config |= change
        daemon.write_config()
        refused = daemon.command("reload", check=False)
        assert refused.returncode == status and message in refused.stderr
        send_numbers(daemon, host, [1])
        assert read_all(consumer) == [1] and daemon.segments() == segments
        with host.socket() as other:
            other.bind(("", PORT + 1))


def test_what_a_removed_channel_had_published_stays_intact_under_later_workers(host):
    other = {"name": "other", "ports": PORT + 1, "depth": 64}
    with running(host, [STEADY | {"depth": 64}, other]) as daemon, daemon.attach() as consumer:
        daemon.attach("other", name="keeps the pool").close()
        send_numbers(daemon, host, range(64))
        reload(daemon, other)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        send_numbers(daemon, host, range(100, 400), port=PORT + 1)
        assert read_all(consumer) == list(range(64))


def test_sighup_reloads(host):
    with running(host, [STEADY]) as daemon:
        daemon.file.write_text("not TOML")
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reload refused" in daemon.log)
        daemon.config["channel"] = [STEADY, {"name": "extra", "ports": PORT + 1}]
        daemon.write_config()
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: daemon.status()["reloads"] == {"applied": 1, "refused": 1})
        daemon.attach("extra").close()
