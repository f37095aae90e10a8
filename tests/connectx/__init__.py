"""A ConnectX as a PCI device for QEMU, on which the kernel's own mlx5 drivers run.

    __main__.py   the model's process. vfio_user.py and pci.py are its side of QEMU's bus
    device.py     the registers: start-up, doorbells and resets
    firmware.py   the commands. ifc.py reads their layouts from the kernel's headers
    objects.py    what the commands make, and what each keeps from being destroyed
    engine.py     the compiled queues, which are those of tests/card/
    orders.py     what a test can ask of the card, or do to it

The firmware is our reading of the drivers. It has never been compared with a card's.

It refuses to destroy an object in use, and checks keys' rights, doorbells' pages and tables'
levels. A test fails if it has objected to anything. The cards of scripts/test-vm are:

    connectx      a ConnectX-5 that manages its e-switch, in legacy mode
    connectx4lx   a ConnectX-4 Lx: an inline header of 18 bytes, and no multi-packet sends
    connectx_vf   a ConnectX-5's virtual function

With --systemd, a feed and spead2's sender are played onto the cable, and tiled under its unit must
give the messages and blocks that plain sockets do. TILED_TEST_CAPTURE may name a capture of one of
IEX's feeds for that, such as testdata/DEEP10.pcap.gz of timpalpant/go-iex, unpacked and cut to a
few thousand packets.
"""
