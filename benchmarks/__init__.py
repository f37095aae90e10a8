"""Every benchmark is a module here with `run(quick)`, which yields `harness.Result`s."""
