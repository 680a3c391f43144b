"""Inputs that are large, or many: each is bounded, or costs no more than its size."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from conftest import eventually
from service import Service, code

from sandboxer import errors

MIB = 1 << 20


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path, "--gc-every", "0.2", "--gc-older-than", "0")
    yield service
    assert service.stop() == 0


def peak(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10


def test_an_audit_takes_a_tail_and_a_start(broker, sandbox):
    sandbox.exec(["echo", "early"])
    between = datetime.now().astimezone()
    for word in "ab":
        sandbox.exec(["echo", word])

    def words(**options):
        return [entry.argv[1] for entry in broker.audit(sandbox.id, **options) if entry.argv]

    assert words(tail=1) == ["b"]
    assert words(since=between) == words(since=between, tail=9) == ["a", "b"]
    assert words(since=timedelta(hours=1)) == words(since="1h") == ["early", "a", "b"]
    assert words(tail=0) == []
    assert next(broker.iter_audit(sandbox.id, tail=1)).exit_code == 0
    with pytest.raises(errors.InvalidRequestError, match="neither a time nor a duration"):
        words(since="2030-01-31 09:00")

    command = [sys.executable, "-m", "sandboxer", "audit", sandbox.id, "--tail", "2"]
    printed = subprocess.check_output([*command, "--since", between.isoformat()])
    assert [entry["argv"][1] for entry in json.loads(printed)] == ["a", "b"]


def test_a_refused_path_is_cut_short(broker, sandbox):
    with pytest.raises(errors.SandboxerError) as refusal:
        sandbox.read_file("x" * 15 * MIB)
    assert len(str(refusal.value)) < 70_000
    assert broker.audit(sandbox.id)[-1].path == f"{'x' * 4096}... ({15 * MIB} bytes)"


def test_a_body_of_many_values_is_refused_before_it_is_parsed(service):
    box, before = service.create(), peak(service)
    zeros = b"[" + b"0," * (7 * MIB) + b"0]"
    assert code(service.call("POST", "/v1/sandboxes", zeros)) == (413, "too_large")
    _, path, _, token = box.request("/exec")
    assert code(service.call("POST", path, zeros, token)) == (413, "too_large")
    assert peak(service) - before < 4 * len(zeros)
    box.ok("/files/write", path="commas", content='\\",' * MIB)


def test_replies_that_nobody_reads_take_bounded_memory(service):
    box, other = service.create(), service.create()
    box.ok("/exec", argv=["truncate", "-s32M", "large"])
    before = peak(service)
    with ExitStack() as stack:
        for count in range(8):
            sent = service.send(*box.request("/files/read", path="large"))
            stack.enter_context(closing(sent))
            if count < 2:
                assert stack.enter_context(sent.getresponse()).status == 200
        other.ok("/files/write", path="text", content="\n" * MIB)
        assert other.ok("/files/read", path="text")["content"] == "\n" * MIB
        assert peak(service) - before < 160 * MIB
    assert box.ok("/files/read", path="large", length=1)["content"] == "\0"


def test_snapshots_keep_their_bound_and_go_with_their_sandbox(service, broker):
    box = service.create()
    with ThreadPoolExecutor(70) as pool:
        answers = list(pool.map(lambda _: box.call("/snapshots")[0], range(70)))
    assert sorted(answers) == [200] * 64 + [429] * 6
    box.ok("", "DELETE")
    assert broker.snapshots() == []


def test_work_is_not_saved_by_a_snapshot_that_would_go_with_it(service, broker):
    box = service.create()
    box.ok("/files/write", path="file", content="work")
    box.ok("/snapshots")
    box.ok("/stop")
    eventually(lambda: [it.sandbox_id for it in broker.gc(older_than=0).spared] == [box.id])


def test_a_destroy_goes_on_when_its_client_leaves(service, broker):
    box = service.create()
    box.ok("/exec", argv=["sh", "-c", "seq 20000 | xargs touch"])
    with closing(service.send(*box.request("", "DELETE"))):
        while broker.audit(box.id, tail=1)[0].op != "destroy":
            pass
    eventually(lambda: all(it.state == "destroyed" for it in broker.list()))


def test_a_client_that_leaves_after_a_blank_line_cancels_its_exec(service, sleeper):
    box = service.create()
    _, path, body, token = box.request("/exec", argv=sleeper.family)
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(text)}"
    with closing(service.connect()) as client:
        client.sendall(f"{head}\r\n\r\n{text}\r\n".encode())
        sleeper.starts()
    sleeper.ends()
