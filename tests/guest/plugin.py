"""What all guests share. It is no conftest.py, which the ordinary test run would load too."""

import pytest
from machine import main, sh


@pytest.fixture
def running():
    if main["ActiveState"] != "active":
        main.restart()


def pytest_runtest_logreport(report):
    """At once, so that a guest that runs out of time has still said what went wrong."""
    if report.failed:
        journal = sh("journalctl", "-o", "cat", "-n", 50, "-u", "glmlaunch*", "-u", "user@*", code=None).stdout
        print(f"\n{report.longreprtext}\nThe journal:\n{journal}")
