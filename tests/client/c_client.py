"""tiled.h as a shared library, called as another language would."""

import ctypes
import os
import subprocess
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p

from tests.support.needs import need_tool
from tests.support.programs import ROOT

INCLUDE = ROOT / "tiled/include"
STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror", f"-I{INCLUDE}"
CONSUMER, OBSERVER, SENDER = range(3)
MORE = 1


def build(output, source, *flags, compiler="cc"):
    command = [need_tool(compiler), *STRICT, "-x", "c", *flags, "-", "-o", output]
    subprocess.run(command, input=source, text=True, check=True)
    return output


def load(folder, header=INCLUDE / "tiled.h"):
    source = f'#define TILED_API\n#include "{header}"\n'
    library = ctypes.CDLL(build(folder / "libtiled.so", source, "-O2", "-shared", "-fPIC"))
    library.tiled_lost.restype = library.tiled_send_drops.restype = c_int64
    library.tiled_source.restype, library.tiled_defaults.restype = Address, Options
    return library


class Options(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("run_dir", "name")),
        *((name, c_int) for name in ("shard", "role", "timeout_ms", "reconnect_ms")),
    )


class Packet(ctypes.Structure):
    _fields_ = (
        *(("payload", c_void_p), ("timestamp", c_int64), ("interface", c_uint32)),
        *((name, c_uint16) for name in ("length", "frame_back")),
        *((name, c_uint8) for name in ("ip_back", "flags", "first_tile")),
    )

    def __bytes__(self):
        return ctypes.string_at(self.payload, self.length)


class Address(ctypes.Structure):
    _fields_ = (
        *((name, c_uint8 * 16) for name in ("host", "local_host")),
        *(("port", c_uint16), ("local_port", c_uint16), ("scope", c_uint32), ("tile", c_uint32)),
    )


class Channel(ctypes.Structure):
    """A negative result is raised as OSError."""

    _fields_ = (
        *(("error", ctypes.c_char * 512), ("max_datagram", c_int64), ("outages", c_int64)),
        *(("port", c_uint16), ("state", c_void_p)),
    )

    def __init__(self, library, run_dir, channel="test", keys=None, **given):
        """A number in place of the channel's name is a port to bind."""
        self.library, options = library, library.tiled_defaults()
        for key, value in {"run_dir": os.fsencode(run_dir), **given}.items():
            setattr(options, key, value)
        if isinstance(channel, int):
            self.call("bind", channel, keys and keys.encode(), ctypes.byref(options))
        else:
            self.call("attach", channel.encode(), ctypes.byref(options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.tiled_close(ctypes.byref(self))

    def call(self, name, *arguments):
        result = getattr(self.library, f"tiled_{name}")(ctypes.byref(self), *arguments)
        if result < 0:
            raise OSError(-result, self.error.decode())
        return result

    def release(self):
        self.library.tiled_release(ctypes.byref(self))

    def packets(self, limit=4096, timeout_ms=10_000):
        packets = (Packet * limit)()
        return packets[: self.call("recv_batch", packets, limit, timeout_ms)]

    def payloads(self, *arguments):
        return list(map(bytes, self.packets(*arguments)))

    def send(self, payload, to, flags=0, timeout_ms=-1):
        address = Address()
        if self.library.tiled_parse_address(ctypes.byref(address), to[0].encode(), to[1]):
            raise ValueError(to)
        self.call("send", payload, c_size_t(len(payload)), ctypes.byref(address), flags, timeout_ms)

    def reply(self, packet, payload):
        self.call("reply", ctypes.byref(packet), payload, c_size_t(len(payload)), 0, -1)
