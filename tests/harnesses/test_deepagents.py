import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandboxer import Sandbox
from sandboxer.deepagents import SandboxerBackend

# These expect what deepagents' own base class did before 0.7: a glob's paths relative, and a write
# that replaces nothing.
GLOBS = (
    "basic_pattern with_directories hidden_files_explicitly with_character_class with_question_mark"
)
OUTDATED = {
    "test_glob",
    "test_write_existing_file_fails",
    *(f"test_glob_{it}" for it in GLOBS.split()),
}
MUST_PASS = 86 - len(OUTDATED) + 1

# The suite calls `python`, which Debian does not have.
PROFILE = {
    "setup": [["ln", "-s", "/usr/bin/python3", "/home/sandbox/python"]],
    "env": {"PATH": "$PATH:/home/sandbox"},
}


class TestSandboxer(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox.create(overrides=PROFILE) as sandbox:
            yield SandboxerBackend(sandbox)


def test_the_model_is_told_of_a_limit_that_a_command_reached():
    with Sandbox.create(overrides={"limits": {"shm": "1MiB"}}) as sandbox:
        response = SandboxerBackend(sandbox).execute("head -c 2M /dev/zero >/dev/shm/fill")
    assert response.output.endswith("[the sandbox reached its limit: shm]")
