"""`tiled exec`: the C library in `library/`, how it is built, and how a program is launched."""
