"""The records that the Python and the compiled code of the streams share."""
