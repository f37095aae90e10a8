"""The supervisor: it plans, starts workers and serves consumers. Start reading at `supervisor`."""
