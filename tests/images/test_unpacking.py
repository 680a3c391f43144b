"""What a layer means, the files that images come in, and hosts with no overlay."""

import gzip
import os
import random
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest
from layouts import Layout, busybox, digest, entry, greeting, layer, sh, with_greeting

import sandboxer
from sandboxer import errors

NAMES = ["a", "b", "c", "é d", "x" * 120]


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


@pytest.fixture(params=["overlay", "copy"])
def state(request, tmp_path, monkeypatch):
    """A state directory on a plain filesystem, and one that is itself on an overlay."""
    if request.param == "overlay":
        yield tmp_path / "state"
        return
    lower, upper, work, merged = folders = [tmp_path / name for name in "luwm"]
    for folder in folders:
        folder.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    subprocess.run(["mount", "-t", "overlay", "-o", options, "x", merged], check=True)
    monkeypatch.setenv("SANDBOXER_STATE_DIR", str(merged / "state"))
    yield merged / "state"
    assert '"works":false' in (merged / "state/images/overlay.json").read_text()
    subprocess.run(["umount", "--lazy", merged], check=True)


def random_layer(chance, root):
    """Entries that may lie over `root`, which has the layers below as umoci has unpacked them."""
    entries, files, kinds = [], [], {}

    def is_folder(path):
        return kinds[path] == "folder" if path in kinds else (root / path).is_dir()

    for _ in range(25):
        steps = [Path("t", *chance.choices(NAMES, k=chance.randint(1, 3)))]
        path = steps[0]
        if any(kinds.get(parent, "folder") != "folder" for parent in path.parents):
            continue
        # Each parent is made, or else left as the layers below have it: a folder, or a link to one.
        for parent in reversed(path.parents[:-1]):
            if not is_folder(parent) or ((root / parent).is_symlink() and chance.random() < 0.5):
                steps.insert(-1, parent)
            if parent in steps or (kinds.get(parent.parent) == "folder" and parent not in kinds):
                steps.insert(-1, parent)
        for step in dict.fromkeys(steps):
            choices = ["file", "file", "folder", "link", "hard", "pipe", "whiteout", "opaque"]
            kind = chance.choice(choices) if step == path else "folder"
            if step in kinds:
                continue
            fields = {
                "mode": chance.choice([0, 0o555, 0o644, 0o2750, 0o4755, 0o1777]),
                "uid": chance.choice([0, 1, 65534]),
                "gid": chance.choice([0, 42]),
                "mtime": chance.randrange(1 << 31),
            }
            if kind in ("file", "folder") and chance.random() < 0.3:
                fields["pax_headers"] = {"SCHILY.xattr.user.key": str(chance.random())}
            if kind == "file":
                made = entry(str(step), chance.randbytes(chance.choice([0, 9, 70_000])), **fields)
                files.append(step)
            elif kind == "folder":
                made = entry(str(step), kind=tarfile.DIRTYPE, **fields)
            elif kind == "link":
                target = chance.choice([".", "..", "/nowhere", "../../../../../busybox"])
                made = entry(str(step), kind=tarfile.SYMTYPE, linkname=target, **fields)
            elif kind == "hard" and files:
                made = entry(str(step), kind=tarfile.LNKTYPE, linkname=str(chance.choice(files)))
            elif kind == "pipe":
                made = entry(str(step), kind=tarfile.FIFOTYPE, **fields)
            elif kind == "opaque":
                entries.append(entry(str(step), kind=tarfile.DIRTYPE, **fields))
                made, kind = entry(f"{step}/.wh..wh..opq"), "folder"
            else:
                made = entry(str(step.with_name(f".wh.{step.name}")))
            entries.append(made)
            kinds[step] = kind
    return layer(*entries)


def describe(root, first_id=0):
    found, inodes = {}, {}
    for folder, folders, files in os.walk(root):
        for path in sorted(Path(folder, name) for name in folders + files):
            info = path.lstat()
            facts = [oct(info.st_mode), info.st_uid - first_id, info.st_gid - first_id]
            if path.is_symlink():
                facts.append(os.readlink(path))
            else:
                facts += [os.getxattr(path, it) for it in os.listxattr(path) if it == "user.key"]
            if stat.S_ISREG(info.st_mode):
                facts += [digest(path.read_bytes()), info.st_mtime]
                inodes.setdefault(info.st_ino, set()).add(path.relative_to(root))
                facts.append(inodes[info.st_ino])
            found[path.relative_to(root)] = facts
    return found


@pytest.mark.parametrize("seed", range(12))
def test_random_layers_unpack_as_with_umoci(layout, tmp_path, state, seed):
    chance, layers = random.Random(seed), [layer(busybox(), entry("t", kind=tarfile.DIRTYPE))]
    for attempt in range(30):
        below = tmp_path / f"bundle-{len(layers)}/rootfs"
        more = [*layers, random_layer(chance, below)]
        image = layout.tag(layout.image(more), str(attempt))
        unpack = ["umoci", "unpack", "--image", image[4:], tmp_path / f"bundle-{len(more)}"]
        # Some lead through a link to what is no folder any more.
        if subprocess.run(unpack, capture_output=True).returncode:
            subprocess.run(["rm", "-rf", unpack[-1]], check=True)
        elif len(layers := more) == 5:
            break
    expected = describe(tmp_path / "bundle-5/rootfs/t")
    assert len(expected) > 5
    with sandboxer.Sandbox.create(image=image) as sandbox, sandbox.fork() as fork:
        for each in (sandbox, fork):
            root = Path(f"/proc/{each.status().reachability.pid}/root")
            assert describe(root / "t", root.stat().st_uid) == expected


def test_a_link_in_a_lower_layer_never_leads_to_the_host(layout, tmp_path, state):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("host")
    link = entry("link", kind=tarfile.SYMTYPE, linkname=str(outside))
    upper = layer(entry("link/new", b"inside"), entry("link/.wh.kept"), entry("../../up", b"up"))
    image = layout.tag(layout.image([layer(busybox(), link), upper]))
    assert sh(image, f"cat {outside}/new /up; test -L /link") == "insideup"
    assert [path.name for path in outside.iterdir()] == ["kept"]
    steal = layer(entry("stolen", kind=tarfile.LNKTYPE, linkname="link/kept"))
    with pytest.raises(sandboxer.SandboxerError, match="stolen"):
        sh(layout.tag(layout.image([layer(busybox(), link), steal]), "steal"), "")


def test_a_layer_cannot_set_an_overlays_marks_or_make_devices(layout, state):
    mark = {"SCHILY.xattr.user.overlay.opaque": "y"}
    upper = layer(entry("d", kind=tarfile.DIRTYPE, pax_headers=mark), entry("null", kind=b"3"))
    image = layout.tag(layout.image([layer(busybox(), entry("d/file")), upper]))
    with pytest.warns(errors.SandboxerWarning, match=r'\["/d", "/null"\]'):
        sandbox = sandboxer.Sandbox.create(image=image)
    with sandbox:
        assert [it.name for it in sandbox.list_dir("/d")] == ["file"]


def test_snapshots_rollbacks_and_commits_work_with_or_without_an_overlay(layout, tmp_path, state):
    def look(sandbox):
        return sandbox.exec(["/busybox", "sh", "-c", "cat /greeting /new file"]).stdout_text

    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/file").write_text("repo")
    image = layout.tag(layout.image(with_greeting("hello ")))
    with sandboxer.Sandbox.create(image=image, repo=tmp_path / "repo") as sandbox:
        sandbox.exec(
            ["/busybox", "sh", "-c", "rm /greeting; echo new >/new; echo 1 >>file"]
        ).check()
        snapshot = sandbox.snapshot()
        sandbox.commit("localhost/mine")
        sandbox.rollback_to_start()
        assert look(sandbox) == "hello repo"
        sandbox.rollback(snapshot)
        sandbox.stop()
        assert sandbox.diff(snapshot).changes == []
        sandbox.resume()
        assert look(sandbox) == "new\nrepo1\n"
    with sandboxer.Sandbox.create(image="localhost/mine") as sandbox:
        assert look(sandbox) == "new\nrepo1\n"


def test_each_kind_of_file_is_imported(broker, layout, tmp_path):
    source = layout.tag(layout.image(with_greeting("hello")))
    saved, archive, root = (tmp_path / name for name in ("saved", "archive", "root"))
    for target in (f"docker-archive:{saved}:localhost/saved:1", f"oci-archive:{archive}"):
        subprocess.run(["skopeo", "copy", "-q", source, target], check=True)
    root.write_bytes(gzip.compress(layer(busybox(), entry("greeting", b"hello"))))
    subprocess.run(["gzip", "--keep", saved], check=True)
    assert greeting(f"docker-archive:{saved}") == greeting(f"oci:{layout.path}") == "hello"
    assert broker.import_image(saved).names == ["localhost/saved:1"]
    for file in (layout.path, archive, root, f"{saved}.gz"):
        broker.import_image(file, name="localhost/new")
        assert greeting("localhost/new") == "hello"

    broker.export_image("localhost/saved:1", tmp_path / "out")
    again = f"{tmp_path}/again:latest"
    subprocess.run(
        ["skopeo", "copy", "-q", f"docker-archive:{tmp_path}/out", f"oci:{again}"], check=True
    )
    subprocess.run(["umoci", "unpack", "--image", again, tmp_path / "bundle"], check=True)
    assert (tmp_path / "bundle/rootfs/greeting").read_text() == "hello"


def test_a_bad_file_is_refused_and_changes_nothing(broker, layout, tmp_path, unchanged):
    good = layer(busybox())
    zeros = layer(entry("zeros", bytes(9 << 20)))
    for number, (image, error, words) in enumerate([
        (layout.image([good, good[:5000]]), errors.StateCorruptError, "cut short"),
        (layout.image([good], diff_ids=[digest(b"")]), errors.StateCorruptError, "has the digest"),
        (layout.image([good], diff_ids=["../../x"]), errors.StateCorruptError, "SHA-256"),
        (layout.image([good, b"no tar" * 999]), errors.StateCorruptError, "damaged"),
        (layout.image([good, zeros]), errors.TooLargeError, "limit of 8MiB"),
        (layout.image([good], "s390x"), errors.UnsupportedError, "s390x"),
        (layout.image([layer(entry("f", uid=1 << 30))]), errors.UnsupportedError, "range of ids"),
    ]):  # fmt: skip
        with pytest.raises(error, match=words):
            broker.import_image(layout.tag(image, str(number)), max_bytes="8MiB")
    with pytest.raises(errors.InvalidRequestError, match="7 images"):
        broker.import_image(layout.path)
    for contents in (b"", gzip.compress(good)[:9999]):
        (tmp_path / "file").write_bytes(contents)
        with pytest.raises(errors.StateCorruptError):
            broker.import_image(tmp_path / "file")
    for contents in (b"text", b"plain text\n" * 99, gzip.compress(b"text")):
        (tmp_path / "file").write_bytes(contents)
        with pytest.raises(errors.InvalidRequestError, match="no tar archive"):
            broker.import_image(tmp_path / "file")
    unchanged()


def test_a_stored_image_of_each_version_opens(tmp_path, broker):
    samples = sorted(Path(__file__).parents[1].glob("formats/*/images.tar.gz"))
    assert samples
    for sample in samples:
        subprocess.run(
            ["tar", "-xf", sample, "--xattrs", "--numeric-owner", "-C", tmp_path], check=True
        )
        assert [image.names for image in broker.images()] == [["localhost/stored:1"]]
        for source in ({"image": "localhost/stored:1"}, {"snapshot": "stored"}):
            with sandboxer.Sandbox.create(**source) as sandbox:
                names = [it.name for it in sandbox.list_dir("/d")]
                assert names == (["first"] if "image" in source else ["second"])


def test_an_exported_snapshot_of_an_image_of_each_version_is_imported(tmp_path):
    samples = sorted(Path(__file__).parents[1].glob("formats/*/image.snapshot"))
    assert samples
    for sample in samples:
        state = tmp_path / sample.parent.name
        snapshot = sandboxer.Broker(state).import_snapshot(sample)
        with sandboxer.Sandbox.create(snapshot=snapshot, state_dir=state) as sandbox:
            assert [it.name for it in sandbox.list_dir("/d")] == ["second"]


@pytest.mark.parametrize("ids", ["emulated", "range"])
def test_stored_emulated_owners_of_each_version_open(tmp_path, ids):
    samples = sorted(Path(__file__).parents[1].glob("formats/*/emulated.tar.gz"))
    assert samples
    for sample in samples:
        # Without --incremental, tar restores no times of access.
        unpack = ["tar", "-xf", sample, "--incremental", "--xattrs", "--numeric-owner"]
        subprocess.run([*unpack, "-C", tmp_path], check=True)
        with sandboxer.Sandbox.create(snapshot="stored", overrides={"ids": ids}) as sandbox:
            sandbox.upload("/bin/busybox", "/busybox")
            owners = sandbox.exec(["/busybox", "stat", "-c", "%u:%g", "/d/first", "/d/link"])
            assert owners.check().stdout_text.split() == ["5:6", "7:8"]


def same_as_umoci(layout, tmp_path, *layers):
    image = layout.tag(layout.image([layer(busybox(), entry("t", kind=tarfile.DIRTYPE)), *layers]))
    subprocess.run(["umoci", "unpack", "--image", image[4:], tmp_path / "bundle"], check=True)
    with sandboxer.Sandbox.create(image=image) as sandbox:
        root = Path(f"/proc/{sandbox.status().reachability.pid}/root")
        assert describe(root / "t", root.stat().st_uid) == describe(tmp_path / "bundle/rootfs/t")


@pytest.mark.parametrize("value", ["a\nb", "ends\n", "\n15 path=passwd\n"])
def test_an_attribute_with_a_newline_is_kept_and_so_is_the_name(layout, tmp_path, value):
    file = entry(f"t/{'x' * 120}", b"text", pax_headers={"SCHILY.xattr.user.key": value})
    same_as_umoci(layout, tmp_path, layer(file))


def test_a_long_name_with_a_newline_is_kept(layout, tmp_path):
    same_as_umoci(layout, tmp_path, layer(entry(f"t/{'x' * 120}\ny")))


def test_a_layer_may_end_with_its_last_files_contents(layout, tmp_path):
    same_as_umoci(layout, tmp_path, layer(entry("t/file", b"text"))[:516])


def test_the_size_of_a_folder_or_a_link_hides_no_entry(layout, tmp_path):
    folder = entry("t/folder", kind=tarfile.DIRTYPE, size=512)[0].tobuf()
    link = entry("t/link", kind=tarfile.LNKTYPE, linkname="t/a", size=512)[0].tobuf()
    same_as_umoci(layout, tmp_path, folder + entry("t/a")[0].tobuf() + link + layer(entry("t/b")))


@pytest.mark.parametrize("version", ["0.0", "0.1", "1.0"])
def test_a_sparse_file_in_a_pax_tar_has_its_name_and_contents(layout, tmp_path, version):
    (tmp_path / "t").mkdir()
    with (tmp_path / "t/sparse").open("wb") as file:
        for number in range(1, 60):
            file.seek(number << 14)
            file.write(b"data")
        file.truncate(1 << 20)
    options = ["--format=posix", f"--sparse-version={version}", "-C", tmp_path]
    same_as_umoci(layout, tmp_path, subprocess.check_output(["tar", "-cS", *options, "t"]))


def test_an_archive_may_give_a_layers_size_in_a_pax_header(broker, layout, tmp_path):
    """Docker does, for one of 8GiB or more."""
    layout.tag(layout.image(with_greeting("hello")))
    with (tmp_path / "archive").open("wb") as archive:
        for path in sorted(it for it in layout.path.rglob("*") if it.is_file()):
            data = path.read_bytes()
            info, _ = entry(
                str(path.relative_to(layout.path)), pax_headers={"size": f"{len(data)}"}
            )
            archive.write(info.tobuf() + data + bytes(-len(data) % 512))
    assert greeting(broker.import_image(tmp_path / "archive").digest) == "hello"


def test_each_copy_of_a_layers_file_counts_against_the_limit(broker, layout, unchanged):
    tar = layer(entry("file"))
    image = layout.image([tar] * 20)
    # Empty members make a file large, and add nothing to what it expands to.
    with layout.file(digest(gzip.compress(tar, 1, mtime=0))).open("ab") as file:
        file.write(gzip.compress(b"") * 10_000)
    with pytest.raises(errors.TooLargeError):
        broker.import_image(layout.tag(image), max_bytes="1MiB")
    unchanged()
