"""A peer writes into another's NumPy array, and signals when it is done.

Both ends are in this program, on a private daemon. Between two hosts only the address differs.
"""

import numpy as np

import tiled

with tiled.embedded() as daemon, tiled.segments.Exporter(daemon.bind()) as exporter:
    grid = np.zeros((3, 4), np.int32)
    segment = exporter.create(grid).publish(1, {"127.0.0.1": "rw"})
    segment.on_signal(lambda note, _: print(note.decode(), grid.tolist()), senders=["127.0.0.1"])
    descriptor = segment.descriptor("127.0.0.1")  # a secret, and all that the peer needs

    with tiled.segments.connect(daemon.bind(), descriptor) as remote:
        there = remote.array(np.int32, (3, 4))
        with remote.barrier():  # these travel together, and the signal comes last
            there[0] = [1, 2, 3, 4]
            there[1:, ::2] = 7
            remote.signal(b"filled")
        print("first column", there[:, 0].tolist())

        segment.republish({"127.0.0.1": "r"})
        try:
            there[0, 0] = 0
        except tiled.AccessDenied:
            print("now read-only")
