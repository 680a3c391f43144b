"""Pulls, and all that can go wrong with one."""

import glob
import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import servers
from layouts import Layout, busybox, entry, greeting, layer, push, with_greeting
from servers import LOGIN, REGISTRY, from_the_registry, serve

import sandboxer
from sandboxer import errors

CLI = Path(sys.executable).with_name("sandboxer")


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


@pytest.fixture
def hello(layout):
    return layout.tag(layout.image(with_greeting("hello")), "hello")


def test_a_create_pulls_as_its_profile_says(broker, layout, hello):
    name = push(hello, f"{REGISTRY}/policy")
    with pytest.raises(errors.ImageNotFoundError):
        greeting(name, pull="never")
    assert greeting(name) == "hello"
    [first] = broker.images()
    push(layout.tag(layout.image(with_greeting("moved"))), name)
    assert [greeting(name), greeting(name, pull="always")] == ["hello", "moved"]
    assert greeting(f"{name}@{first.digest}", pull="never") == greeting(first.digest) == "hello"
    assert [image.digest for image in broker.prune_images()] == [first.digest]
    assert greeting(f"{name}@{first.digest}") == "hello"


@pytest.mark.parametrize("options", ["--format=v2s2", "zstd", "zstd:chunked"])
def test_dockers_format_and_zstd(layout, options, tmp_path):
    flag = options if options.startswith("-") else f"--dest-compress-format={options}"
    # A layer of its own, or skopeo would reuse one that the registry has in another format.
    tar = layer(busybox(), entry("greeting", b"hello"), entry(options))
    # For zstd:chunked it drops what follows the two blocks that end a tar, and keeps the digest.
    end = -(-len(tar.rstrip(b"\0")) // 512) * 512 + 1024
    own = layout.tag(layout.image([tar[:end]]))
    plain = f"dir:{tmp_path}/plain"
    subprocess.run(["skopeo", "copy", "-q", "--dest-decompress", own, plain], check=True)
    name = push(plain, f"{REGISTRY}/format-{len(options)}", flag)
    raw = ["skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{name}"]
    assert (b"zstd" if "zstd" in options else b"docker") in subprocess.check_output(raw)
    assert greeting(name) == "hello"


def test_the_platform_is_chosen_from_an_index(broker, layout, unchanged):
    other = layout.image(with_greeting("other"), "s390x")
    for number, only_other in enumerate([other, layout.index(other)]):
        with pytest.raises(errors.UnsupportedError, match="is for linux/s390x"):
            broker.pull_image(push(layout.tag(only_other, str(number)), f"{REGISTRY}/other"))
    unchanged()
    both = layout.index(other, layout.image(with_greeting("ours")))
    assert greeting(push(layout.tag(both), f"{REGISTRY}/both")) == "ours"
    assert broker.images()[0].digest == both["digest"]


def test_a_missing_tag_or_repository_is_named(broker, hello, unchanged):
    for name in (push(hello, f"{REGISTRY}/tags") + ":other", f"{REGISTRY}/nothing"):
        with pytest.raises(errors.ImageNotFoundError, match=name):
            broker.pull_image(name)
    unchanged()


@pytest.mark.parametrize("registry", [servers.with_passwords, servers.with_tokens])
def test_logins_come_from_files_and_helpers(broker, hello, tmp_path, monkeypatch, registry):
    def store(path, config):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(json.dumps(config))

    with registry(tmp_path) as address:
        name = push(hello, f"{address}/private", "--dest-creds=ada:secret")
        with pytest.raises(errors.SandboxPermissionError, match="no login for it is stored"):
            broker.pull_image(name)
        store("config.json", {"auths": {address: {"auth": "YWRhOndyb25n"}}})
        with pytest.raises(errors.SandboxPermissionError, match=r"config\.json"):
            broker.pull_image(name)
        assert broker.images() == []

        helper = tmp_path / "docker-credential-rig"
        helper.write_text(
            """#!/bin/sh\ncat >/dev/null; echo '{"Username":"ada","Secret":"secret"}'"""
        )
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        auths = {"auths": {address: {"auth": LOGIN}}}
        for path, config in [
            ("config.json", auths),
            ("config.json", {"credHelpers": {address: "rig"}}),
            ("containers/auth.json", auths),
        ]:
            store(path, config)
            assert greeting(name) == "hello"
            broker.delete_image(name)
            (tmp_path / path).unlink()


def test_a_public_image_needs_no_login(hello, tmp_path):
    with servers.with_tokens(tmp_path) as address:
        assert greeting(push(hello, f"{address}/public", "--dest-creds=ada:secret")) == "hello"


def test_mirrors_are_tried_in_order(hello, tmp_path):
    push(hello, f"{REGISTRY}/cache/team/app")
    (tmp_path / "sandboxer").mkdir()
    mirrors = ["127.0.0.1:1", REGISTRY, f"http://{REGISTRY}/cache"]
    (tmp_path / "sandboxer/registries.toml").write_text(f'["origin.test"]\nmirrors = {mirrors}')
    assert greeting("origin.test/team/app") == "hello"


def test_the_stored_registries_of_each_version_are_read(hello, tmp_path):
    samples = sorted(Path(__file__).parents[1].glob("formats/*/registries.toml"))
    assert samples
    push(hello, f"{REGISTRY}/stored/app")
    (tmp_path / "sandboxer").mkdir()
    for sample in samples:
        (tmp_path / "sandboxer/registries.toml").write_text(sample.read_text())
        assert greeting("origin.test/app", pull="always") == "hello"


def test_https_through_a_proxy_checks_the_certificate(broker, hello, tmp_path, monkeypatch):
    tls, asked = servers.certificate(tmp_path), set()

    def proxy(request):
        asked.add(request.path)
        servers.tunnel(request, address)

    with servers.registry(tmp_path, tls) as address, serve(proxy) as proxy_address:
        push(hello, f"{address}/app")
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy_address}")
        with pytest.raises(errors.BackendFailedError, match="certificate"):
            broker.pull_image("registry.test/app")
        monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
        assert greeting("registry.test/app") == "hello"
        broker.pull_image(f"{address}/app")
    assert asked == {"registry.test:443"}


def test_a_429_is_waited_out_and_a_long_one_is_reported(broker, hello):
    push(hello, f"{REGISTRY}/limited")
    times, wait = [], "2"

    def limit(request):
        if "manifests" in request.path:
            times.extend([time.monotonic()] * (request.command == "GET"))
            if len(times) == 1:
                return request.answer(429, b"slow down", {"Retry-After": wait})
        return request.answer(*from_the_registry(request))

    with serve(limit) as address:
        broker.pull_image(f"{address}/limited")
        assert len(times) == 2 and times[1] - times[0] >= 2
        times, wait = [], "3600"
        with pytest.raises(errors.ResourceExhaustedError, match="again in 1h"):
            broker.pull_image(f"{address}/limited")


def test_a_download_that_breaks_goes_on_where_it_was(hello):
    push(hello, f"{REGISTRY}/broken")
    ranges = []

    def cut(request):
        status, body, headers = from_the_registry(request)
        if len(body) > 100_000:
            ranges.append(request.headers["Range"])
            if len(ranges) == 2:
                return request.answer(503)
            body = body[:200_000] if len(ranges) == 1 else body
        return request.answer(status, body, headers)

    with serve(cut) as address:
        assert greeting(f"{address}/broken") == "hello"
    assert ranges == ["bytes=0-", "bytes=200000-", "bytes=200000-"]


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda body: body[:-9] + b"x" + body[-8:], errors.StateCorruptError, "has the digest"),
        (lambda body: body[: len(body) // 2], errors.BackendFailedError, "cut short"),
    ],
)
def test_a_damaged_download_changes_nothing(broker, hello, unchanged, damage, error, words):
    push(hello, f"{REGISTRY}/damaged")

    def spoil(request):
        status, body, headers = from_the_registry(request)
        request.answer(status, damage(body) if len(body) > 10_000 else body, headers)

    with serve(spoil) as address, pytest.raises(error, match=words):
        broker.pull_image(f"{address}/damaged")
    unchanged()


def test_pulls_side_by_side_download_once_and_layers_in_parallel(broker, hello):
    push(hello, f"{REGISTRY}/crowd")
    blobs, both_layers = [], threading.Barrier(2, timeout=20)

    def count(request):
        if "blobs" in request.path:
            blobs.append(request.path)
            if len(blobs) > 1:
                both_layers.wait()
        request.answer(*from_the_registry(request))

    with serve(count) as address, ThreadPoolExecutor(8) as pool:
        assert set(pool.map(greeting, [f"{address}/crowd"] * 8)) == {"hello"}
    assert len(blobs) == 3 and len(broker.images()) == 1


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_a_pull_that_is_ended_leaves_nothing(broker, hello, tmp_path, unchanged, signal):
    push(hello, f"{REGISTRY}/ended")
    blobs, over = [], threading.Event()

    def stall(request):
        answer = from_the_registry(request)
        blobs.extend([request.path] * ("blobs" in request.path))
        if answer[1].startswith(b"\x1f\x8b") and len(answer[1]) < 10_000:
            over.wait(60)
        request.answer(*answer)

    with serve(stall) as address:
        with subprocess.Popen([CLI, "images", "pull", f"{address}/ended"]) as pull:
            # Unlike pathlib's, this glob passes over folders that vanish as it looks.
            pattern = "state/**/tree/busybox"
            while pull.poll() is None and not glob.glob(pattern, root_dir=tmp_path, recursive=True):
                time.sleep(0.01)
            getattr(pull, signal)()
        assert pull.returncode in (143, -9)
        over.set()
        if signal == "kill":
            assert broker.images() == []
            broker.gc()
        unchanged()
        assert greeting(f"{address}/ended") == "hello"


def test_a_full_disk_changes_nothing(layout, tmp_path):
    noise = random.Random(1).randbytes(12 << 20)
    name = push(
        layout.tag(layout.image([layer(busybox(), entry("noise", noise))])), f"{REGISTRY}/big"
    )
    small = tmp_path / "small"
    small.mkdir()
    # The first has no room for the download, and the second none for its files.
    for size in ("10m", "22m"):
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "x", small], check=True
        )
        try:
            with pytest.raises(errors.NoSpaceError):
                sandboxer.Broker(small).pull_image(name)
            assert list(small.glob("images/*/*")) == []
        finally:
            subprocess.run(["umount", small], check=True)


def asks_for_a_token(request):
    realm = f"http://{request.headers['Host']}/token"
    request.answer(401, headers={"WWW-Authenticate": f'Bearer realm="{realm}"'})


@pytest.mark.parametrize(
    ("path", "status", "error"),
    [
        ("manifests", 200, errors.TooLargeError),
        ("manifests", 404, errors.ImageNotFoundError),
        ("blobs", 404, errors.ImageNotFoundError),
        ("token", 200, errors.TooLargeError),
        ("token", 401, errors.SandboxPermissionError),
    ],
)
def test_a_huge_answer_is_not_read_to_its_end(broker, hello, unchanged, path, status, error):
    push(hello, f"{REGISTRY}/huge")
    sent = []

    def flood(request):
        if path in request.path:
            request.send_response(status)
            request.end_headers()
            sent.extend(request.wfile.write(b" " * (1 << 20)) for _ in range(128))
        elif path == "token":
            asks_for_a_token(request)
        else:
            request.answer(*from_the_registry(request))

    with serve(flood) as address, pytest.raises(errors.SandboxerError) as raised:
        broker.pull_image(f"{address}/huge")
    assert sum(sent) < 64 << 20
    assert raised.type is error
    unchanged()


def test_a_token_that_is_no_header_is_an_ordinary_error(broker):
    def issue(request):
        if "token" in request.path:
            return request.answer(200, json.dumps({"token": "two\nlines"}).encode())
        return asks_for_a_token(request)

    with serve(issue) as address, pytest.raises(errors.BackendFailedError, match="token"):
        broker.pull_image(f"{address}/app")


def test_a_token_that_has_expired_is_renewed(hello):
    push(hello, f"{REGISTRY}/expiring")
    issued, valid = [], set()

    def expire(request):
        if "token" in request.path:
            issued.append(token := os.urandom(8).hex())
            valid.add(f"Bearer {token}")
            return request.answer(200, json.dumps({"access_token": token}).encode())
        if request.headers["Authorization"] not in valid:
            return asks_for_a_token(request)
        if "manifests" in request.path:
            valid.clear()
        return request.answer(*from_the_registry(request))

    with serve(expire) as address:
        assert greeting(f"{address}/expiring") == "hello"
    assert len(issued) == 2


def test_a_login_does_not_follow_a_redirect_to_another_host(hello, tmp_path):
    push(hello, f"{REGISTRY}/redirected")
    seen = set()

    def storage(request):
        seen.add(request.headers["Authorization"])
        if request.path.startswith("/moved"):
            return request.answer(307, headers={"Location": request.path.removeprefix("/moved")})
        return request.answer(*from_the_registry(request))

    def front(request):
        if request.headers["Authorization"] != f"Basic {LOGIN}":
            return request.answer(401, headers={"WWW-Authenticate": 'Basic realm="rig"'})
        return request.answer(307, headers={"Location": f"http://{other}/moved{request.path}"})

    with serve(storage) as other, serve(front) as address:
        (tmp_path / "config.json").write_text(json.dumps({"auths": {address: {"auth": LOGIN}}}))
        assert greeting(f"{address}/redirected") == "hello"
    assert seen == {None}
