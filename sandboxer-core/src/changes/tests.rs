//! Git is the judge of the patch, of the rules and of its own index.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sandboxer_guest::tree::Force;

use super::{Baseline, Diff, Place, Scope, compare, to_path};
use crate::ErrorCode;
use crate::state::StateDir;
use crate::workspace::git_index::Tracked;

#[derive(Clone, Debug, PartialEq)]
enum Leaf {
    File(Vec<u8>, bool),
    Link(PathBuf),
}

type Tree = BTreeMap<PathBuf, Leaf>;

fn trees() -> impl Strategy<Value = Tree> {
    let name =
        prop::sample::select(vec![&b"a"[..], b"b", b"a b", b" \"\\\t\n ", b"\xff\xc3\xa9", b"-x"]);
    let path =
        prop::collection::vec(name, 1..3).prop_map(|names| to_path(&names.join(&b'/')).to_owned());
    let line = prop::sample::select(
        &["a\n", "b\n", "c\n", "\n", "a\r\n", "-- x\n", "\\ y\n", "\r", "z"][..],
    );
    let text = prop::collection::vec(line, 0..40).prop_map(|lines| lines.concat().into_bytes());
    let contents = prop_oneof![4 => text, 1 => prop::collection::vec(any::<u8>(), 0..600)];
    let leaf = prop_oneof![
        5 => (contents, any::<bool>()).prop_map(|(bytes, runs)| Leaf::File(bytes, runs)),
        1 => prop::sample::select(&["a", "..", "/nowhere"][..]).prop_map(|to| Leaf::Link(to.into())),
    ];
    prop::collection::btree_map(path, leaf, 0..12).prop_map(|mut tree| {
        let paths: Vec<_> = tree.keys().cloned().collect();
        tree.retain(|path, _| !paths.iter().any(|other| other != path && other.starts_with(path)));
        tree
    })
}

fn write_tree(root: PathBuf, tree: &Tree) -> PathBuf {
    fs::create_dir(&root).unwrap();
    for (path, leaf) in tree {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match leaf {
            Leaf::Link(target) => symlink(target, path).unwrap(),
            Leaf::File(bytes, runs) => {
                fs::write(&path, bytes).unwrap();
                fs::set_permissions(
                    path,
                    fs::Permissions::from_mode(if *runs { 0o755 } else { 0o644 }),
                )
                .unwrap();
            }
        }
    }
    root
}

fn read_tree(root: &Path, below: &Path) -> Tree {
    let mut tree = Tree::new();
    for entry in fs::read_dir(root.join(below)).unwrap().map(Result::unwrap) {
        let (path, metadata) = (below.join(entry.file_name()), entry.metadata().unwrap());
        if metadata.is_dir() {
            tree.append(&mut read_tree(root, &path));
        } else if metadata.is_symlink() {
            tree.insert(path, Leaf::Link(fs::read_link(entry.path()).unwrap()));
        } else {
            tree.insert(
                path,
                Leaf::File(
                    fs::read(entry.path()).unwrap(),
                    metadata.permissions().mode() & 0o100 != 0,
                ),
            );
        }
    }
    tree
}

fn git(folder: &Path, args: &[&str]) -> Vec<u8> {
    let mut git = Command::new("git");
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    let output = git.current_dir(folder).args(args).output().unwrap();
    assert!(output.status.success(), "git {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn diff(scratch: &Path, old: &Path, new: impl FnOnce() -> PathBuf) -> Diff {
    let (base, go_on) = (scratch.join("baseline"), &AtomicBool::new(false));
    Baseline::capture(&Place::Folder(old.into(), Force::No), None, None, &base, go_on).unwrap();
    let state = StateDir::open(Some(scratch.join("state"))).unwrap();
    state.make("sandboxes").unwrap();
    let mut scope = Scope::default();
    scope.origin.lineage.push(crate::SandboxId::random().unwrap());
    let (place, base) = (Place::Folder(new(), Force::No), Baseline::open(&base).unwrap());
    compare(&place, &base, &scope, tempfile::tempfile().unwrap(), state, go_on).unwrap()
}

proptest! {
    #![proptest_config(Config { cases: 150, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn git_apply_and_our_own_turn_the_old_tree_into_the_new(old in trees(), new in trees()) {
        let scratch = tempfile::tempdir().unwrap();
        let [by_git, by_us] = ["git", "ours"].map(|name| write_tree(scratch.path().join(name), &old));
        let diff = diff(scratch.path(), &by_git, || write_tree(scratch.path().join("new"), &new));

        fs::write(scratch.path().join("patch"), diff.patch().unwrap()).unwrap();
        git(&by_git, &["apply", "--allow-empty", "../patch"]);
        prop_assert_eq!(&read_tree(&by_git, Path::new("")), &new);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(diff.apply(&by_us).into_future()).unwrap();
        prop_assert_eq!(&read_tree(&by_us, Path::new("")), &new);
    }

    #[test]
    fn no_index_is_a_panic(version in 2..5u8, count in 0..4u8, rest in prop::collection::vec(0..3u8, 0..300)) {
        let index = [b"DIRC", &[0, 0, 0, version, 0, 0, 0, count][..], &rest].concat();
        prop_assert!(!Tracked::parse(&index, &mut 9999).covers(b"absent"));
    }
}

#[test]
fn a_flipped_byte_in_the_base_is_state_corrupt() {
    let scratch = tempfile::tempdir().unwrap();
    let file = |text: &str| Leaf::File(text.into(), false);
    let tree = |files: &[(&str, &str)]| {
        files.iter().map(|(path, text)| (path.into(), file(text))).collect()
    };
    let old = tree(&[("edited", "old"), ("empty", ""), ("gone", "text"), ("same", "a")]);
    let new = tree(&[("edited", "older"), ("empty", ""), ("same", "a")]);
    let old = write_tree(scratch.path().join("old"), &old);
    let new = write_tree(scratch.path().join("new"), &new);
    assert_eq!(diff(scratch.path(), &old, || new.clone()).changes.len(), 2);

    let path = scratch.path().join("baseline");
    let intact = fs::read(&path).unwrap();
    let state = StateDir::open(Some(scratch.path().join("state"))).unwrap();
    let diff_with = |base: Baseline| {
        let place = Place::Folder(new.clone(), Force::No);
        let file = tempfile::tempfile().unwrap();
        compare(&place, &base, &Scope::default(), file, state.clone(), &AtomicBool::new(false))
    };
    // The last byte is the version of the format.
    for (at, mask) in (0..intact.len() - 1).flat_map(|at| [(at, 0x01), (at, 0xff)]) {
        let mut bytes = intact.clone();
        bytes[at] ^= mask;
        fs::write(&path, bytes).unwrap();
        let code = Baseline::open(&path).and_then(diff_with).err().map(|error| error.code());
        assert_eq!(code, Some(ErrorCode::StateCorrupt), "byte {at} ^ {mask}");
    }

    // Damage that mimics an edit would hide that edit, and a copy would give it a valid checksum.
    let mut bytes = intact;
    assert_eq!(&bytes[..8], b"oldtexta");
    bytes[7] = b'b';
    fs::write(&path, bytes).unwrap();
    fs::write(new.join("same"), "b").unwrap();
    let base = Baseline::open(&path).unwrap();
    let copied = base.copy_part(&scratch.path().join("copy"), |_| true);
    assert_eq!(copied.unwrap_err().code(), ErrorCode::StateCorrupt);
    assert_eq!(base.known([&b"same"[..]].into_iter()).unwrap_err().code(), ErrorCode::StateCorrupt);
    assert_eq!(diff_with(base).unwrap_err().code(), ErrorCode::StateCorrupt);
}

#[test]
fn the_bases_of_earlier_releases_open() {
    for version in ["1", "2"] {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats");
        let state = fs::File::open(samples.join(version).join("state.tar.gz")).unwrap();
        let scratch = tempfile::tempdir().unwrap();
        let mut opened = 0;
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(state)).entries().unwrap() {
            let mut entry = entry.unwrap();
            if entry.path().unwrap().ends_with("baseline") && entry.size() > 0 {
                let path = scratch.path().join(opened.to_string());
                entry.unpack(&path).unwrap();
                let base = Baseline::open(&path).unwrap();
                base.known(base.index.nodes.keys().map(Vec::as_slice)).unwrap();
                opened += 1;
            }
        }
        assert!(opened > 0, "version {version}");
    }
}

#[test]
fn new_files_are_ignored_as_git_ignores_them() {
    let scratch = tempfile::tempdir().unwrap();
    let root = write_tree(scratch.path().join("repo"), &Tree::new());
    git(&root, &["init", "-q"]);
    fs::write(root.join(".git/info/exclude"), "*.private\n").unwrap();
    let files = [
        (
            ".gitignore",
            "*.log\n!keep.log\n/top\nbuild/\n!build/wanted\ndoc/**/*.tmp\n\\#hash\n[\n*.{js,map}\n",
        ),
        ("sub/.gitignore", "!*.log\nlocal\n!mine.private\n"),
        ("cache/.gitignore", "*\n"),
    ];
    let empty = "a.log keep.log top sub/top sub/a.log sub/local local build/wanted sub/build doc/a/b/c.tmp c.tmp \
                 #hash a.js a.{js,map} a.private sub/mine.private cache/x";
    let diff = diff(scratch.path(), &root, || {
        for (path, text) in files.into_iter().chain(empty.split_whitespace().map(|path| (path, "")))
        {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
        }
        root.clone()
    });
    let ours: String =
        diff.changes.iter().map(|change| format!("{}\n", change.path.display())).collect();
    assert_eq!(
        ours,
        String::from_utf8(git(&root, &["ls-files", "--others", "--exclude-standard"])).unwrap()
    );
}

#[test]
fn branches_are_read_as_git_reads_them() {
    let scratch = tempfile::tempdir().unwrap();
    let has_reftable = Command::new("git").args(["init", "-h"]).output().unwrap().stdout;
    let has_reftable = String::from_utf8_lossy(&has_reftable).contains("ref-format");
    if !has_reftable {
        eprintln!("SKIPPED: reftables, which take git 2.45");
    }
    let formats =
        [None, Some("--ref-format=reftable")].into_iter().take(1 + usize::from(has_reftable));
    for (index, (hash, format)) in formats.flat_map(|it| [("sha1", it), ("sha256", it)]).enumerate()
    {
        let root = write_tree(scratch.path().join(index.to_string()), &Tree::new());
        git(
            &root,
            &[&["init", "-q", "-b", "main", "--object-format", hash][..], format.as_slice()]
                .concat(),
        );
        let commit = [
            "-c",
            "user.name=t",
            "-c",
            "user.email=t@t",
            "commit",
            "-q",
            "--allow-empty",
            "-m",
            "c",
        ];
        git(&root, &commit);
        git(&root, &["branch", "untouched"]);
        let diff = diff(scratch.path(), &root, || {
            // Enough for several blocks of a table.
            let many: String =
                (0..400).map(|n| format!("create refs/heads/many/{n:03} HEAD\\n")).collect();
            let script = format!("printf '{many}' | git update-ref --stdin");
            assert!(
                Command::new("sh")
                    .args(["-c", &script])
                    .current_dir(&root)
                    .status()
                    .unwrap()
                    .success()
            );
            git(&root, &["pack-refs", "--all"]);
            git(&root, &["branch", "-D", "many/007"]);
            git(&root, &commit);
            root.clone()
        });
        let ours: String =
            diff.branches.iter().map(|it| format!("{} {}\n", it.name, it.commit)).collect();
        let format = "--format=%(refname:short) %(objectname)";
        let theirs = git(&root, &["for-each-ref", format, "refs/heads/main", "refs/heads/many"]);
        assert_eq!(ours, String::from_utf8(theirs).unwrap());
    }
}

#[test]
fn every_kind_of_index_is_read() {
    for (hash, version) in [("sha1", "2"), ("sha1", "4"), ("sha256", "3"), ("sha256", "4")] {
        let scratch = tempfile::tempdir().unwrap();
        let long = format!("src/{}", "n".repeat(200));
        let tree = ["a", "src/a.rs", &long, "src-old/b", "later"]
            .map(|path| (path.into(), Leaf::File(Vec::new(), false)));
        let root = write_tree(scratch.path().join("repo"), &tree.into());
        git(&root, &["init", "-q", "--object-format", hash]);
        git(&root, &["add", "a", "src", "src-old"]);
        git(&root, &["add", "--intent-to-add", "later"]);
        git(&root, &["update-index", "--index-version", version]);
        let tracked = Tracked::parse(&fs::read(root.join(".git/index")).unwrap(), &mut 9999);
        let covers = |path: &&str| tracked.covers(path.as_bytes());
        assert!(["a", "src", &long, "src-old/b", "later"].iter().all(covers), "{hash} {version}");
        assert!(!["sr", "src/a", "b"].iter().any(covers));
    }
}
