"""The harnesses, under `tests/rig harnesses`. One of their own suites skips in silence if a package
is missing, so each module says how many of its tests must pass."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest

import sandboxer

passed = Counter()
expected = {}


def pytest_configure(config):
    # Their warnings are not ours to mend.
    config.addinivalue_line("filterwarnings", "ignore")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.name in getattr(item.module, "OUTDATED", ()):
            item.add_marker(pytest.mark.xfail(reason="the harness has changed", strict=True))
    if not config.option.keyword:
        expected.update({item.path.name: item.module.MUST_PASS for item in items})


def pytest_collectreport(report):
    if report.skipped:
        pytest.exit(f"{report.nodeid} was skipped as a whole: {report.longrepr}", returncode=1)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed[report.nodeid.split("::")[0].rsplit("/")[-1]] += 1


def pytest_sessionfinish(session):
    if expected and dict(passed) != expected:
        print(f"\nPassed: {dict(passed)}, where {expected} must")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def broker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDBOXER_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
        broker = sandboxer.Broker()
        yield broker
        for status in broker.list():
            broker.destroy(status.sandbox_id)


@pytest.fixture(scope="session")
def image():
    if "SANDBOXER_TEST_TASK_IMAGE" not in os.environ:
        pytest.skip("this needs `tests/rig harnesses`, whose network has no way out")
    return os.environ["SANDBOXER_TEST_TASK_IMAGE"]


@pytest.fixture(scope="session")
def as_python(image, broker):
    """The image that the examples name is the rig's own here."""
    with sandboxer.Sandbox.create(image=image) as sandbox:
        sandbox.commit("python:3.13")
