"""With LEROBOT_RL_STRICT_SKIPS set, as in CI, a skip fails unless a healthy machine may have its reason.

Whatever `.ci/run` installs, such as OpenGL, a browser or a simulator, is no such reason.
"""

import os
import re

import pytest

EXPECTED = (
    r"\bCUDA\b",
    r"LEROBOT_RL_TEST_DATA is not set",  # other projects' files are not in the repository
    r"network namespace",  # containers and some distributions forbid them
    r"the temporary folder is not on a disk",
    r"only Linux",
)


def refuse_if_unexpected(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("LEROBOT_RL_STRICT_SKIPS"):
        reason = report.longrepr[2]
        if not re.search("|".join(EXPECTED), reason):
            report.outcome, report.longrepr = "failed", f"{reason}. tests/skips.py does not expect that."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_if_unexpected((yield))
