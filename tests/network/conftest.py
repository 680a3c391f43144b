"""The network, from the command line: `tests/rig internet -- pytest tests/network`."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

BUILT = Path(__file__).parents[2] / "target/debug/sandboxer"
IMAGE = "localhost/sandboxer-test/debian"
HAS_ENGINE = "SANDBOXER_TEST_IMAGE_ARCHIVE" not in os.environ


class Cli:
    """The command, as one user, with the flags that choose a backend."""

    def __init__(self, folder, as_user, flags):
        self.program = [*as_user, folder / "sandboxer", "--state-dir", folder / "state/own"]
        self.flags, self.created = flags, []

    def run(self, *args, **options):
        argv = [*self.program, *args]
        return subprocess.run(argv, capture_output=True, text=True, cwd="/", check=False, **options)

    def json(self, *args, **options):
        done = self.run(*args, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def create(self, *flags, env=None, **network):
        for key, value in {
            "exec.max_concurrent": 4,
            **{f"network.{k}": v for k, v in network.items()},
        }.items():
            flags += ("--set", f"{key}={json.dumps(value)}")
        status = self.json("create", *self.flags, *flags, env={**os.environ, **(env or {})})
        self.created.append(status["sandbox_id"])
        return Sandbox(self, status["sandbox_id"])


class Sandbox:
    def __init__(self, cli, sandbox_id):
        self.cli, self.id = cli, sandbox_id

    def call(self, verb, *args):
        return self.cli.json(verb, self.id, *args)

    def attempt(self, script):
        return self.cli.run("exec", self.id, "--", "sh", "-ec", script)

    def sh(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def argv_for(self, script):
        helpers = Path(__file__).with_name("inside.py").read_text()
        return [*self.cli.program, "exec", self.id, "--", "python3", "-uc", helpers + script]

    def python(self, script):
        """Runs `script` after the helpers in `inside.py`."""
        done = subprocess.run(self.argv_for(script), capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start_python(self, script):
        """The same beside the test, which talks to it on stdio."""
        argv = self.argv_for(script)
        argv.insert(argv.index("--"), "--interactive")
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def reach(self, *targets):
        """For each `HOST:PORT`: `ok`, or the name of the error."""
        return self.python(f"print(*map(reach, {targets}))").split()

    def gateway(self):
        listed = subprocess.check_output(["pgrep", "-f", f"gateway .*{self.id}"], text=True)
        return int(listed)


@pytest.fixture(scope="session")
def rig():
    if "SANDBOXER_TEST_INTERNET" not in os.environ:
        pytest.skip("these need `tests/rig internet`, whose network has no way out")
    return Path(os.environ["SANDBOXER_TEST_INTERNET"])


@pytest.fixture(scope="session")
def make_cli(rig):
    folders = {}

    def make(kind):
        who, _, backend = kind.partition("-")
        as_user = json.loads(os.environ["SANDBOXER_TEST_AS_USER"]) if who != "root" else []
        if who not in folders:
            # The ordinary user may have no way into the checkout.
            folders[who] = folder = Path(tempfile.mkdtemp(dir=rig.parent))
            folder.chmod(0o755)
            (folder / "state").mkdir()
            (folder / "state").chmod(0o1777)
            shutil.copy(BUILT, folder)
        flags = {
            "": ["--profile", os.environ["SANDBOXER_TEST_PROFILE"]],
            "image": ["--image", IMAGE, "--pull", "never"],
        }
        cli = Cli(folders[who], as_user, flags.get(backend, ["--backend", backend]))
        if backend == "image" and not cli.json("images", "list"):
            cli.json("images", "import", os.environ["SANDBOXER_TEST_IMAGE_ARCHIVE"])
        return cli

    return make


def provide(make_cli, kind):
    if (kind == "engine") != HAS_ENGINE:
        pytest.skip("this is for the rig with no engine")
    cli = make_cli(kind)
    yield cli
    if cli.created:
        cli.json("destroy", *cli.created)


@pytest.fixture(params=["engine"] if HAS_ENGINE else ["root-namespace", "user-bwrap", "user-image"])
def cli(make_cli, request):
    """Each way in which a gateway comes by its power over a sandbox's network."""
    yield from provide(make_cli, request.param)


@pytest.fixture(params=["engine" if HAS_ENGINE else "user-namespace"])
def one_cli(make_cli, request):
    """For what depends on the gateway alone."""
    yield from provide(make_cli, request.param)


@pytest.fixture(params=["engine" if HAS_ENGINE else "user-image"])
def image_cli(make_cli, request):
    yield from provide(make_cli, request.param)


@pytest.fixture
def host_cli(make_cli):
    """With the host's own programs."""
    yield from provide(make_cli, "root-namespace")


@pytest.fixture
def ca(rig):
    return [str(rig / "ca.pem")]
