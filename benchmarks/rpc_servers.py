"""The far end of the rpc benchmark: `python -m benchmarks.rpc_servers NAME`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import numpy as np

import tiled

HOST: Final = "192.0.2.1"
PORTS: Final = {"calls": 9000, "plain": 9001, "pyzmq": 9002, "grpc": 9003}
PYTHON, COMPILED = 1, 2
WINDOW: Final = 8192
SEGMENT_BYTES: Final = 16_000_000
DATAGRAM: Final = 1472
DATAGRAMS: Final = SEGMENT_BYTES // DATAGRAM


def memory() -> np.ndarray:
    return np.random.default_rng(1).integers(0, 256, SEGMENT_BYTES, np.uint8)


def calls() -> None:
    import numba

    server = tiled.rpc.Server(tiled.attach("calls"), window=WINDOW)
    server.handler(PYTHON)(lambda request: request)

    @server.handler(COMPILED)
    @numba.njit
    def echo(request: np.ndarray, response: np.ndarray) -> int:
        for place in range(len(request)):
            response[place] = request[place]
        return len(request)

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


def pyzmq() -> None:
    """DEALER to DEALER is its cheapest pattern: one frame, and no identity."""
    import zmq

    socket = zmq.Context().socket(zmq.DEALER)
    socket.hwm = 0
    socket.bind(f"tcp://{HOST}:{PORTS['pyzmq']}")
    print("ready", flush=True)
    send, receive = socket.send, socket.recv
    while True:
        send(receive())


def grpc() -> None:
    """Bytes in and out, with no protobuf."""
    import grpc

    methods = {
        "unary": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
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
    {"calls": calls, "plain": plain, "pyzmq": pyzmq, "grpc": grpc}[sys.argv[1]]()
