"""Reading a format's fields in compiled code."""
