"""The compiled half of tiled.rpc. `engine` is the module that is loaded."""
