"""Builds and groups: `tests/rig builds -- pytest tests/builds`, and `builds-peers` for them all."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

BUILT = Path(__file__).parents[2] / "target/debug/sandboxer"


class Builds:
    """A context and a state directory, of the ordinary user's."""

    def __init__(self, folder, program):
        self.folder, self.context = folder, folder / "context"
        self.context.mkdir()
        as_user = json.loads(os.environ["SANDBOXER_TEST_AS_USER"])
        self.program = [*as_user, program, "--state-dir", folder / "state"]

    def write(self, dockerfile, **files):
        self.add(Dockerfile=dockerfile, **files)

    def add(self, **files):
        for name, text in files.items():
            content = text.replace("BASE_IMAGE", os.environ["SANDBOXER_TEST_BASE"])
            (self.context / name).parent.mkdir(parents=True, exist_ok=True)
            (self.context / name).write_bytes(content.encode())

    def run(self, *args):
        argv = [*self.program, *args]
        return subprocess.run(argv, capture_output=True, text=True, cwd=self.folder, check=False)

    def json(self, *args):
        done = self.run(*args)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def attempt(self, *flags):
        return self.run("images", "build", self.context, *flags)

    def made(self, *flags):
        """Builds, and gives the numbers of the steps that were not cached."""
        done = self.attempt(*flags)
        assert done.returncode == 0, done.stdout + done.stderr
        steps = [line.split() for line in done.stderr.splitlines() if ": step " in line]
        return [int(words[2]) for words in steps]

    def error(self, *flags):
        return json.loads(self.attempt(*flags).stdout)["error"]

    def output(self, script, *flags):
        done = self.run("run", "--build", self.context, *flags, "--", "sh", "-ec", script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def attempt_up(self, text, *flags, **files):
        self.add(**{"compose.yaml": text}, **files)
        return json.loads(self.run("up", "--name=g", "-f", self.context, *flags).stdout)

    def up(self, text, *flags, **files):
        """Brings up the group `g`, and gives its status."""
        status = self.attempt_up(text, *flags, **files)
        assert "error" not in status, status["error"]
        return status

    def sh(self, service, script):
        """The output of a script in a service, or `None` if it fails."""
        done = self.run("exec", f"g-{service}", "--timeout=30s", "--", "sh", "-ec", script)
        assert done.returncode != 125, done.stderr
        return done.stdout if done.returncode == 0 else None

    def leftovers(self):
        state = self.folder / "state"
        return [*state.glob("groups/*"), *state.glob("sandboxes/sbx-*/root-*")]

    def become_root(self):
        self.program = self.program[len(json.loads(os.environ["SANDBOXER_TEST_AS_USER"])) :]


@pytest.fixture(scope="session")
def program():
    if "SANDBOXER_TEST_BASE" not in os.environ:
        pytest.skip("these need `tests/rig builds`, whose network has no way out")
    # The ordinary user may have no way into the checkout.
    return Path(shutil.copy(BUILT, Path(os.environ["SANDBOXER_TEST_PROFILE"]).parent))


@pytest.fixture
def builds(program):
    folder = Path(tempfile.mkdtemp(dir=program.parent))
    folder.chmod(0o777)
    yield (builds := Builds(folder, program))
    for status in builds.json("list"):
        builds.run("destroy", status["sandbox_id"])


@pytest.fixture
def peers():
    if "SANDBOXER_TEST_DEBIAN" not in os.environ:
        pytest.skip("this needs `tests/rig builds-peers`")
