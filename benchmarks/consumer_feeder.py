"""The other process of the consumer benchmark: it fills queues with numbered packets."""

import ctypes
import os
import socket
from multiprocessing.connection import Connection
from typing import Any

import iceoryx2
import numpy as np
import zmq

from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT

SIZE = 64
BURST = 8192
LEAD = 64  # more, which come first and are not timed
AT_ONCE = 64  # datagrams in one system call
ZMQ_BATCH = 1024  # rows in one message


class Sample(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int64), ("rest", ctypes.c_uint8 * (SIZE - 8)))


def iceoryx_service(name: str) -> tuple[Any, Any]:
    """The node must live for as long as the service is used."""
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    builder = node.service_builder(iceoryx2.ServiceName.new(name)).publish_subscribe(Sample)
    builder = builder.max_publishers(1).max_subscribers(1).history_size(0)
    return node, builder.subscriber_max_buffer_size(LEAD + BURST).open_or_create()


def feed(orders: Connection, cpu: int, zmq_address: str, iceoryx_name: str) -> None:
    """An order is where to send (a UDP port, or a peer's name), a first number and a count."""
    os.sched_setaffinity(0, {cpu})
    _node, service = iceoryx_service(iceoryx_name)
    publisher = service.publisher_builder().create()
    with (
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as push,
    ):
        udp.setsockopt(SOL_UDP, UDP_SEGMENT, SIZE)
        push.sndhwm, push.linger = 0, 0
        push.connect(zmq_address)
        while order := orders.recv():
            where, first, count = order
            rows = np.zeros((count, SIZE // 8), np.int64)
            rows[:, 0] = np.arange(first, first + count)
            if where == "zmq":
                for row in rows:
                    push.send(row)
            elif where == "zmq batches":
                for batch in np.split(rows, range(LEAD, count, ZMQ_BATCH)):
                    push.send(batch, copy=False)
            elif where == "iceoryx2":
                for number in range(first, first + count):
                    publisher.loan_uninit().write_payload(Sample(number)).send()
            else:
                for start in range(0, count, AT_ONCE):
                    udp.sendto(rows[start : start + AT_ONCE], ("127.0.0.1", where))
            orders.send("done")
