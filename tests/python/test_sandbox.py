"""The binding converts each argument and each result. What they mean is the behaviour suite's."""

import inspect
import os
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from sandboxer import AsyncSandbox, Identity, Sandbox, SandboxerError, SandboxerWarning, errors


def test_a_sandbox_works_on_a_copy_and_with_destroys_it(tmp_path, broker):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/number").write_text("7")
    with Sandbox.create(repo=tmp_path / "repo") as sandbox:
        sandbox.write_file("hello.py", "print(6 * int(open('number').read()))")
        result = sandbox.exec(["python3", "hello.py"], timeout=10)
    assert (result.ok, result.exit_code, result.stdout_text) == (True, 0, "42\n")
    assert broker.get(sandbox.id).state == "destroyed"
    assert os.listdir(tmp_path / "repo") == ["number"]


def test_with_on_an_attached_sandbox_only_lets_go():
    identity = Identity(actor="agt", session_id="a:b/c d")
    created = Sandbox.create(identity=identity)
    with Sandbox.attach(created.id, identity=identity) as attached:
        assert attached.status().identity == identity
    assert created.exec(["true"]).ok
    with pytest.raises(errors.IdentityMismatchError):
        Sandbox.attach(created.id).exec(["true"])


def test_with_does_not_mind_a_sandbox_that_is_gone(broker):
    with Sandbox.create() as sandbox:
        sandbox.destroy()
        assert broker.gc(older_than=0).removed == [sandbox.id]


def test_create_passes_every_setting(tmp_path, monkeypatch):
    (tmp_path / "mine").write_text("[env]\nA = 'file'\nB = 'file'")
    monkeypatch.chdir(tmp_path)
    overrides = {"env": {"B": Path("/b")}, "exec": {"timeout": timedelta(milliseconds=300)}}
    settings = {"backend": "bwrap", "ttl": timedelta(minutes=5), "state_dir": "other"}
    with Sandbox.create(Path("mine"), overrides=overrides, **settings) as sandbox:
        monkeypatch.chdir("/")
        result = sandbox.exec(["sh", "-c", "echo $A $B; sleep 600"])
        status = sandbox.status()
    assert (result.outcome, result.stdout) == ("timed_out", b"file /b\n")
    assert (status.backend, status.profile) == ("bwrap", "profile.mine")
    assert timedelta(minutes=5) <= status.expires_at - status.created_at < timedelta(minutes=6)
    assert (tmp_path / "other/sandboxes" / sandbox.id).is_dir()
    with pytest.raises(errors.UnsupportedError):
        Sandbox.create(backend="bwrap", image="localhost/none")


def test_no_isolation_needs_consent_and_warns(broker):
    with pytest.raises(errors.UnsupportedError):
        Sandbox.create(backend="local")
    with pytest.warns(SandboxerWarning, match="no isolation") as caught:
        Sandbox.create(backend="local", allow_unisolated=True).destroy()
    assert caught[0].filename == __file__
    # This suite turns warnings into errors, and a create that raises leaves nothing running.
    with pytest.raises(SandboxerWarning):
        Sandbox.create(backend="local", allow_unisolated=True)
    assert broker.list(state="ready") == []


def test_arguments_may_be_text_bytes_or_paths(sandbox):
    argv = ("printf", "[%s]", "", "é", b"\xff", "\udcfe", Path("a b"))
    assert sandbox.exec(argv).stdout == "[][é]".encode() + b"[\xff][\xfe][a b]"


def test_exec_passes_every_option():
    with Sandbox.create(overrides={"credentials": {"routes": ["pypi"]}}) as sandbox:
        script = "pwd; echo $A $SANDBOXER_CREDENTIAL_ROUTES >&2; cat"
        options = {"cwd": Path("/tmp"), "env": {"A": "a"}, "credential_routes": ["pypi"]}
        result = sandbox.exec(["sh", "-c", script], stdin="é", merge_stderr=True, **options)
        assert result.stdout_text == "/tmp\na pypi\né"
        sandbox.exec(["mkdir", b"/tmp/\xff"])
        raw = sandbox.exec(["sh", "-c", script], cwd=b"/tmp/\xff", env={"A": "\udcfe"})
        assert (raw.stdout, raw.stderr) == (b"/tmp/\xff\n", b"\xfe\n")
        for stdin in (b"\0\xff", bytearray(b"\0\xff"), memoryview(b"\0\xff")):
            assert sandbox.exec(["cat"], stdin=stdin).stdout == b"\0\xff"
        for timeout in (0.05, "50ms", timedelta(milliseconds=50)):
            assert sandbox.exec(["sleep", "600"], timeout=timeout).outcome == "timed_out"
        cut = sandbox.exec(["seq", "1000"], max_output="8 B")
        assert (cut.truncated, cut.stdout_total) == (True, 3893)
        assert cut.stdout_text == "1\n2\n\n[... 3885 bytes truncated ...]\n000\n"
        assert cut.check().stdout == cut.stdout_text.encode()
        with pytest.raises(errors.UnsupportedError):
            sandbox.exec(["true"], user="root")


@pytest.mark.parametrize(
    ("argv", "options", "error"),
    [
        ("touch ran", {}, TypeError),
        (b"true", {}, TypeError),
        (Path("true"), {}, TypeError),
        (["sleep", 1], {}, TypeError),
        (["true"], {"env": {"A": 1}}, TypeError),
        (["true"], {"env": ["A=1"]}, TypeError),
        (["true"], {"stdin": 5}, TypeError),
        (["true"], {"timeout": True}, TypeError),
        (["true"], {"credential_routes": "pypi"}, TypeError),
        ([], {}, errors.InvalidRequestError),
        (["a\0b"], {}, errors.InvalidRequestError),
        (["true"], {"timeout": -1}, errors.InvalidRequestError),
        (["true"], {"timeout": float("nan")}, errors.InvalidRequestError),
        (["true"], {"max_output": "lots"}, errors.InvalidRequestError),
    ],
)
def test_bad_arguments_are_refused(sandbox, argv, options, error):
    with pytest.raises(error):
        sandbox.exec(argv, **options)


def test_callbacks_get_all_output_in_order(sandbox):
    out, err = bytearray(), bytearray()
    argv = ["sh", "-c", "seq 2000000; echo done >&2"]
    result = sandbox.exec(argv, max_output=0, on_stdout=out.extend, on_stderr=err.extend)
    assert out == "".join(f"{n}\n" for n in range(1, 2000001)).encode()
    assert (err, result.stdout, result.stdout_total) == (b"done\n", b"", 14888896)


def test_a_callback_that_raises_kills_the_command(sandbox, sleeper):
    def refuse(_):
        sleeper.starts()
        raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        sandbox.exec(["sh", "-c", f"{' '.join(sleeper.argv)} & yes"], on_stdout=refuse)
    assert not sleeper.is_running()


def test_a_callback_may_use_the_sandbox(sandbox):
    argv = ["sh", "-c", "echo go; until [ -e go ]; do sleep 0.01; done"]
    assert sandbox.exec(argv, on_stdout=lambda _: sandbox.write_file("go", "")).ok


def test_file_calls(sandbox, tmp_path):
    sandbox.write_file(Path("d/\udcff"), b"\xff\0", mode=0o600)
    sandbox.write_file("text", "é\r\n")
    assert (sandbox.read_file(b"d/\xff"), sandbox.read_text("text")) == (b"\xff\0", "é\r\n")
    with pytest.raises(errors.TooLargeError):
        sandbox.read_file("text", max_bytes=1)

    [entry] = sandbox.list_dir("d")
    assert (entry.name, entry.kind, entry.size, entry.mode) == ("\udcff", "file", 2, 0o600)
    assert abs(entry.modified_at - datetime.now(timezone.utc)) < timedelta(minutes=5)
    assert sandbox.stat(f"d/{entry.name}") == entry

    assert sandbox.download("d", tmp_path / "out").bytes == 2
    with pytest.raises(errors.TooLargeError):
        sandbox.download("d", tmp_path / "again", max_bytes=1)
    assert sandbox.upload(str(tmp_path / "out"), "back").files == 1
    sandbox.remove("d", recursive=True)
    sandbox.remove("text")
    assert [entry.name for entry in sandbox.list_dir()] == ["back"]


def test_set_ttl_moves_the_expiry(sandbox):
    assert sandbox.status().expires_at > sandbox.set_ttl("1m").expires_at
    with pytest.raises(SandboxerError, match="max_ttl"):
        sandbox.set_ttl(timedelta(days=2))


def test_set_network_changes_what_is_refused(sandbox):
    enforced = sandbox.set_network(allow=["a.invalid"]).enforced
    assert (enforced.network, enforced.allow) == ("allowlist", ["a.invalid"])
    result = sandbox.exec(["curl", "-f", "b.invalid"])
    assert result.network_refusals == [
        'b.invalid:80 is not allowed; add "b.invalid" to network.allow'
    ]
    with pytest.raises(SandboxerError, match=r"b\.invalid:80 is not allowed"):
        result.check()
    assert sandbox.set_network(mode="none").enforced.allow == []
    with pytest.raises(SandboxerError, match="internet"):
        sandbox.set_network(mode="all")


def test_both_handles_have_the_same_documented_methods():
    def methods(cls):
        public = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
        assert all(member.__doc__ for member in public.values())
        return {n: inspect.signature(m).parameters for n, m in public.items() if callable(m)}

    assert methods(Sandbox) == methods(AsyncSandbox)
    with pytest.raises(TypeError, match="create"):
        Sandbox()


def test_a_cut_that_nobody_chose_fails_check(sandbox):
    assert len(sandbox.exec(["seq", "500000"]).check().stdout.splitlines()) == 500000
    result = sandbox.exec(["seq", "3000000"])
    assert (result.ok, result.to_dict()["limits_reached"]) == (True, ["max_output"])
    with pytest.raises(errors.CommandFailedError, match="set max_output"):
        result.check()


def test_the_expiry_is_a_result(sandbox):
    result = sandbox.exec(
        ["sh", "-c", "echo so far; sleep 600"], on_stdout=lambda _: sandbox.set_ttl(0.1)
    )
    assert (result.outcome, result.stdout) == ("expired", b"so far\n")
