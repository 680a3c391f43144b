import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from conftest import eventually
from service import Service, Tenant, code

from sandboxer import Sandbox

CREATE = ("POST", "/v1/sandboxes")
SHARED = ("--allow-profile", "shared")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    profiles = tmp_path / "config/sandboxer/profiles"
    profiles.mkdir(parents=True)
    (profiles / "shared.toml").write_text('exec.when_busy = "wait"\ncredentials.routes = ["git"]')
    (profiles / "brief.toml").write_text('ttl = "3s"\nmax_ttl = "3s"')
    (profiles / "bound.toml").write_text('workspace.mode = "bind"')
    (profiles / "host.toml").write_text('backend = "local"')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    started = []
    yield lambda *flags: started.append(Service(tmp_path, *flags)) or started[-1]
    assert {service.stop() for service in started} == {0}
    assert not started[0].socket.exists()


def test_a_harness_works_from_create_to_destroy(serve):
    service = serve(*SHARED)
    (service.root / "repo").mkdir()
    (service.root / "repo/file").write_text("old\n")
    inputs, identity = {"repo": str(service.root / "repo")}, {"actor": "agt", "run_id": "a b/é"}
    box = service.create(profile="profile.shared", inputs=inputs, identity=identity)
    assert "token" not in box.ok("", "GET")
    assert box.ok("/reachability", "GET")["execution"]["mode"] == "owner-mediated"

    argv = ["sh", "-c", "cat file -; printf '\\377'$SANDBOXER_CREDENTIAL_ROUTES >&2; exit 3"]
    result = box.ok("/exec", argv=argv, stdin="in", credential_routes=["git"], timeout="1m")
    assert (result["exit_code"], result["stdout"]) == (3, "old\nin")
    assert result["stderr_base64"] == "/2dpdA=="
    snapshot = box.ok("/snapshots")["snapshot_id"]
    box.ok("/files/write", path="file", content="new\n")
    box.ok("/files/write", path="d/bytes", content_base64="/wA=", mode=0o600)
    assert box.ok("/files/read", path="d/bytes")["content_base64"] == "/wA="
    assert box.ok("/files/stat", path="d/bytes")["mode"] == 0o600
    box.ok("/files/remove", path="d", recursive=True)
    assert [entry["name"] for entry in box.ok("/files/list", path=".")] == ["file"]
    assert box.ok("/diff", since=snapshot)["patch"].endswith("-old\n+new\n")

    fork = Tenant(service, box.ok("/fork"))
    replaced = box.ok("/rollback", snapshot=snapshot)["replaced"]
    assert [it.ok("/files/read", path="file")["content"] for it in (box, fork)] == [
        "old\n",
        "new\n",
    ]
    assert code(fork.call("/rollback", snapshot=snapshot)) == (404, "snapshot_not_found")
    assert code(fork.call(f"/snapshots/{snapshot}", "DELETE")) == (404, "snapshot_not_found")
    box.ok(f"/snapshots/{snapshot}", "DELETE")
    assert [it["snapshot_id"] for it in box.ok("/snapshots", "GET")] == [replaced]
    assert box.ok("", "DELETE")["state"] == box.ok("", "DELETE")["state"] == "destroyed"
    assert code(box.call("/exec", argv=["true"])) == (409, "not_ready")


def test_the_brokers_refusals_come_through_and_nothing_runs(serve, broker):
    box, run = serve().create(), {"argv": ["touch", "ran"]}
    for change, expected in [
        ({"identity": {"actor": "other"}}, (403, "identity_mismatch")),
        ({"credential_routes": ["git"]}, (403, "credential_refused")),
        ({"env": {"MY_TOKEN": "x"}}, (403, "credential_refused")),
        ({"user": "root"}, (422, "unsupported")),
        ({"argv": "touch ran"}, (400, "invalid_request")),
        ({"command": "touch ran"}, (400, "invalid_request")),
        ({"timeout": -1}, (400, "invalid_request")),
    ]:
        for stream in (False, True):
            assert code(box.call("/exec", **{**run, **change}, stream=stream)) == expected
    assert box.ok("/files/list", path=".") == []
    assert "identity_mismatch" in [entry.outcome for entry in broker.audit(box.id)]
    box.ok("/ttl", ttl=0.05)
    eventually(lambda: box.ok("", "GET")["state"] == "expired")
    assert code(box.call("/exec", **run)) == (410, "expired")


def test_a_client_sets_only_the_options_that_are_offered(serve):
    box = serve().create()
    for route, body, named in [
        ("/exec", {"argv": ["true"], "pty": [24, 80]}, "pty"),
        ("/exec", {"argv": ["true"], "merge_stderr": 1}, "merge_stderr"),
        ("/exec", {"argv": ["true"], "max_output": "33MiB"}, "max_output"),
        ("/files/read", {"path": "a", "max_bytes": 1 << 30}, "max_bytes"),
        ("/fork", {"name": "mine"}, "name"),
        ("/resume", {"detach": False}, "detach"),
        ("/snapshots", {"label": "mine"}, "label"),
    ]:
        answer = box.call(route, **body)
        assert code(answer) == (400, "invalid_request")
        assert named in json.dumps(answer)


def test_a_token_opens_one_sandbox_and_is_never_stored_or_shown(serve, tmp_path):
    service = serve()
    box, other = service.create(), service.create()
    for token in (None, other.token, box.token[:-1], box.token + "0"):
        for sandbox_id in (box.id, "sbx-0000000000000000", "%ff"):
            answer = service.call("DELETE", f"/v1/sandboxes/{sandbox_id}", None, token)
            assert code(answer) == (401, "unauthenticated")
    assert subprocess.run(["grep", "-rF", box.token[4:], tmp_path], check=False).returncode == 1
    for body in ({"argv": box.token}, {"argv": [box.token]}, {"argv": ["true"], box.token: 1}):
        said = json.dumps(box.call("/exec", **body))
        assert "(a token)" in said
        assert box.token[4:] not in said


def test_only_named_profiles_and_sources_under_a_root_are_taken(serve, tmp_path, broker):
    service = serve("--allow-profile", "host", "--allow-profile", "profile.bound")
    outside = tmp_path / "root-beside"
    outside.mkdir()
    (service.root / "link").symlink_to(outside)
    for repo in (outside, "root/link", "root/../root-beside", "root/link/missing", "missing"):
        answer = service.call(*CREATE, {"inputs": {"repo": str(tmp_path / repo)}})
        assert code(answer) == (403, "permission_denied"), repo
    for body, expected in [
        ({"inputs": {"repo": f"{service.root}/missing"}}, "file_not_found"),
        ({"inputs": {"repo": "."}}, "invalid_request"),
        ({"profile": f"{tmp_path}/config/sandboxer/profiles/shared.toml"}, "invalid_profile"),
        ({"profile": "host"}, "unsupported"),
        ({"profile": "bound", "inputs": {"repo": str(service.root)}}, "unsupported"),
        ({"overrides": {"network": {"mode": "open"}}}, "invalid_request"),
    ]:
        assert code(service.call(*CREATE, body))[1] == expected
    assert broker.list() == []


def test_only_the_built_in_profile_and_the_allowed_ones_are_offered(serve, tmp_path):
    refused = (400, "invalid_profile")
    service = serve()
    assert code(service.call(*CREATE, {"profile": "shared"})) == refused
    service.create()
    service.stop()

    service = serve(*SHARED)
    service.create(profile="shared")
    service.create()
    (tmp_path / "config/sandboxer/profiles/agent-dev.toml").write_text('env.KEY = "own"')
    assert code(service.call(*CREATE, {})) == refused
    service.stop()

    box = serve("--allow-profile", "agent-dev").create()
    assert box.ok("/exec", argv=["printenv", "KEY"])["stdout"] == "own\n"


def test_a_stream_is_lines_that_split_no_character(serve):
    service = serve()
    box = service.create()
    script = r"printf '\303'; sleep 0.1; printf '\251'; seq 200000 >&2; printf '\303'; exit 4"
    with closing(service.send(*box.request("/exec", argv=["sh", "-c", script], stream=True))) as it:
        *lines, last = map(json.loads, it.getresponse())
    stdout = [
        (line["text"], line.get("text_base64")) for line in lines if line["stream"] == "stdout"
    ]
    assert stdout == [("é", None), ("\ufffd", "ww==")]
    assert "".join(line["text"] for line in lines if line["stream"] == "stderr").count("\n") == 2e5
    assert last["result"]["exit_code"] == 4


@pytest.mark.parametrize(("stream", "first"), [(False, ""), (True, ""), (True, "yes &")])
def test_a_client_that_leaves_cancels_its_exec(serve, sleeper, stream, first):
    service = serve(*SHARED)
    box, argv = service.create(profile="shared"), [*sleeper.family[:2], first + sleeper.family[2]]
    with closing(service.send(*box.request("/exec", argv=argv, stream=stream))):
        sleeper.starts()
    sleeper.ends()
    assert box.ok("/exec", argv=["true"])["exit_code"] == 0


def test_a_resumed_sandbox_has_its_files_and_counts_against_the_limit_again(serve):
    service = serve("--max-sandboxes", "1")
    box = service.create()
    box.ok("/exec", argv=["touch", "a", "b"])
    assert code(box.call("/stop", identity={"actor": "other"})) == (403, "identity_mismatch")
    assert box.ok("/stop")["state"] == "stopped"
    assert box.ok("/diff", paths=["b"])["changes"] == [{"path": "b", "kind": "added"}]

    other = service.create()
    assert code(box.call("/resume")) == (429, "resource_exhausted")
    other.ok("/stop")
    assert box.ok("/resume", ttl="1m")["state"] == box.ok("/resume")["state"] == "ready"
    assert box.ok("/exec", argv=["ls"])["stdout"] == "a\nb\n"
    assert code(service.call(*CREATE, {})) == (429, "resource_exhausted")

    for _ in range(5):
        box.ok("/stop")
        other.ok("/stop")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda it: it.call("/resume"), [box, other] * 3))
        assert sorted(it.ok("", "GET")["state"] for it in (box, other)) == ["ready", "stopped"]


def test_a_resume_does_not_renew_max_ttl(serve):
    box = serve("--allow-profile", "brief").create(profile="brief")
    eventually(lambda: box.ok("", "GET")["state"] == "expired")
    assert code(box.call("/resume")) == (410, "expired")


def test_a_path_takes_only_a_whole_id(serve):
    service = serve()
    box = service.create()
    for prefix in (box.id[:12], box.id[4:]):
        answer = service.call("GET", f"/v1/sandboxes/{prefix}", None, box.token)
        assert code(answer) == (401, "unauthenticated")
    assert code(service.call(*CREATE, {"name": "fix"})) == (400, "invalid_request")
    assert box.call("/sync")[0] == box.call("/fetch")[0] == 404


def test_sandboxes_and_tokens_outlive_the_service(serve):
    service = serve("--max-sandboxes", "1")
    box = service.create()
    with closing(service.send(*box.request("/exec", argv=["sh", "-c", ">up; sleep 1"]))) as running:
        eventually(lambda: box.call("/files/stat", path="up")[0] == 200)
        assert service.stop() == 0
        assert json.load(running.getresponse())["exit_code"] == 0
    service.start()
    service.process.kill()
    service.process.wait()
    service.start()
    assert box.ok("/exec", argv=["ls"])["stdout"] == "up\n"
    assert code(service.call(*CREATE, {})) == (429, "resource_exhausted")
    box.ok("/ttl", ttl=0.05)
    eventually(lambda: service.call(*CREATE, {})[0] == 200)


def test_it_collects_on_a_timer(serve, broker, tmp_path):
    box = serve("--gc-every", "0.1", "--gc-older-than", "0").create()
    box.call("", "DELETE")
    eventually(lambda: broker.list() == [] and not os.listdir(tmp_path / "state/tokens"))


def test_it_collects_neither_work_nor_what_is_not_its_own(serve, broker):
    with Sandbox.create() as of_the_library:
        pass
    service = serve("--gc-every", "0.1", "--gc-older-than", "0")
    changed, idle = service.create(), service.create()
    changed.ok("/files/write", path="file", content="work")
    for box in (changed, idle):
        box.ok("/ttl", ttl=0.05)
    eventually(lambda: len(broker.list()) < 3)
    time.sleep(0.5)
    assert [status.sandbox_id for status in broker.list()] == [of_the_library.id, changed.id]


def test_the_socket_is_private_and_not_taken_over(serve):
    service = serve()
    assert service.socket.stat().st_mode & 0o777 == 0o600
    second = subprocess.run(service.argv, capture_output=True, check=False)
    assert json.loads(second.stdout)["error"]["code"] == "already_exists"
    service.stop()
    assert serve("--group", str(os.getgid())).socket.stat().st_mode & 0o777 == 0o660


def test_each_limit_gives_a_quick_refusal(serve):
    service = serve("--max-connections", "2")
    with closing(service.connect()), closing(service.connect()):
        assert code(service.call(*CREATE, {})) == (429, "resource_exhausted")
    eventually(lambda: service.call("GET", "/v1/nothing")[0] == 404)
    assert "128 levels" in service.call(*CREATE, b"[" * 10_000)[1]["error"]["message"]
    with closing(service.connect()) as client:
        client.sendall(b"POST /v1/sandboxes HTTP/1.1\r\nContent-Length: 99000000\r\n\r\n")
        assert client.recv(4096).startswith(b"HTTP/1.1 413")


def test_two_hundred_clients_at_once_get_no_error(serve):
    box = serve(*SHARED).create(profile="shared")
    with ThreadPoolExecutor(200) as pool:
        said = pool.map(lambda n: box.ok("/exec", argv=["echo", str(n)])["stdout"], range(200))
    assert list(map(int, said)) == list(range(200))


def test_a_client_that_is_refused_early_can_still_send_its_body(serve):
    with closing(serve().connect()) as client:
        client.sendall(b"POST /v1/nothing HTTP/1.1\r\nContent-Length: 2\r\n\r\n")
        assert client.makefile("rb", buffering=0).read().startswith(b"HTTP/1.1 404")
        client.sendall(b"{}")
