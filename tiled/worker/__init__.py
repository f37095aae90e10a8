"""The process that holds one interface's tiles. Start at `main`."""
