"""The far end of the rpc benchmark: `python -m benchmarks.rpc_servers NAME`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Final

import numpy as np

import tiled

HOST: Final = "192.0.2.1"
NAMES: Final = "calls", "plain", "pyzmq", "pyzmq compiled", "pyzmq Python", "grpc"
PORTS: Final = {name: port for port, name in enumerate(NAMES, 9000)}
SIZE: Final = 32  # of a request
PYTHON, COMPILED = 1, 2
WINDOW: Final = 8192
SEGMENT_BYTES: Final = 16_000_000
DATAGRAM: Final = 1472
DATAGRAMS: Final = SEGMENT_BYTES // DATAGRAM


def memory() -> np.ndarray:
    return np.random.default_rng(1).integers(0, 256, SEGMENT_BYTES, np.uint8)


def echo(request: bytes) -> bytes:
    return request


def echo_into(request: np.ndarray, response: np.ndarray) -> int:
    for place in range(len(request)):
        response[place] = request[place]
    return len(request)


def calls() -> None:
    import numba

    server = tiled.rpc.Server(tiled.attach("calls"), window=WINDOW)
    server.handler(PYTHON)(echo)
    server.handler(COMPILED)(numba.njit(echo_into))
    tiled.segments.Exporter(server).create(memory()).publish(1, {"0.0.0.0/0": "r"}, keyless=True)
    print("ready", flush=True)
    server.serve_forever()


def plain() -> None:
    """Answers each datagram with as many bytes as a get has, as fast as they are taken."""
    rows = memory()[: DATAGRAMS * DATAGRAM].reshape(DATAGRAMS, DATAGRAM)
    with tiled.attach("plain") as channel:
        print("ready", flush=True)
        while True:
            channel.send_batch(rows, channel.recvfrom()[1])


def _dealer(name: str) -> Any:
    """DEALER to DEALER is pyzmq's cheapest pattern: one frame, and no identity."""
    import zmq

    socket = zmq.Context().socket(zmq.DEALER)
    socket.hwm = 0
    socket.bind(f"tcp://{HOST}:{PORTS[name]}")
    print("ready", flush=True)
    return socket


def pyzmq() -> None:
    socket = _dealer("pyzmq")
    send, receive = socket.send, socket.recv
    while True:
        send(receive())


def pyzmq_arrays(name: str) -> None:
    """A message is an array of requests. The handler that tiled runs is called for each."""
    import numba

    handler = numba.njit(echo_into)

    @numba.njit
    def compiled(requests: np.ndarray) -> np.ndarray:
        responses = np.empty_like(requests)
        for row in range(len(requests)):
            handler(requests[row], responses[row])
        return responses

    socket = _dealer(name)
    while True:
        message = socket.recv(copy=False)
        if name == "pyzmq compiled":
            socket.send(compiled(np.frombuffer(message, np.uint8).reshape(-1, SIZE)), copy=False)
        else:
            socket.send(b"".join(map(echo, np.frombuffer(message, f"V{SIZE}").tolist())))


def grpc() -> None:
    """Bytes in and out, with no protobuf."""
    import grpc

    methods = {
        "stream": grpc.stream_stream_rpc_method_handler(lambda requests, _: iter(requests)),
    }
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("e", methods)]
    )
    server.add_insecure_port(f"{HOST}:{PORTS['grpc']}")
    server.start()
    print("ready", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    in_arrays = partial(pyzmq_arrays, sys.argv[1])
    {"calls": calls, "plain": plain, "pyzmq": pyzmq, "grpc": grpc}.get(sys.argv[1], in_arrays)()
