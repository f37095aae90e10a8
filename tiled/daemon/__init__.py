"""The supervisor: plain Python that plans, starts workers and serves consumers. See `supervisor`."""
