from tiled.jit.layout import BE32, I16, I32, U8, Array, Atomic, Layout, array, new_line


class Pair(Layout):
    left: I32
    right: I32


class Record(Layout, size=128):
    small: U8
    signed: I16
    network: BE32
    octets: Array[int] = array(U8, 3)
    pairs: Array[Pair] = array(Pair, 2)
    shared: Atomic = new_line()
