"""The compiled half of the client. `builtins` is the module that a consumer loads."""
