"""A ConnectX as a PCI device for QEMU, on which the kernel's own mlx5 drivers run.

    __main__.py   the model's process. vfio_user.py and pci.py are its side of QEMU's bus
    device.py     the registers: start-up, doorbells and resets
    firmware.py   the commands. ifc.py reads their layouts from the kernel's headers
    objects.py    what the commands make, and what each keeps from being destroyed
    engine.py     the compiled queues, which are those of tests/card/
    orders.py     what a test can ask of the card, or do to it

The firmware is our reading of the drivers. It has never been compared with a card's.
"""
