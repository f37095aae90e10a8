"""A pytest plugin that prints each failure as it happens. A guest may never reach the summary."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)
