"""The command that each harness's page starts with prints what the page says."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# tests/python/test_mcp.py runs that of the MCP server, which is for a client.
PAGES = sorted(ROOT.glob("docs/harnesses/*.md"))
MUST_PASS = 6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_first_command_works(page, tmp_path, broker, as_python):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"^```\w+\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    argv = ["bash", "-euo", "pipefail", "-c", blocks[0]]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " ".join(blocks[1].split()) in " ".join(done.stdout.split()), done.stdout + done.stderr
    assert broker.list(state="ready") == []
