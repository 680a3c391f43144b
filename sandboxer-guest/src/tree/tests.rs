use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

const MTIME: Mtime = Mtime { seconds: 1, nanos: 0 };

/// A peer that sends what it likes. Every file holds `x`, and the end of the script is a cut.
struct Script(std::vec::IntoIter<Entry>, bool);

impl Source for Script {
    fn entry(&mut self) -> Result<Entry, Fault> {
        self.1 = true;
        self.0.next().ok_or_else(|| Fault::lost("cut"))
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        if std::mem::take(&mut self.1) {
            Poured::data("x".into(), sink).map(Some)
        } else {
            Ok(None)
        }
    }
}

fn play(destination: &Path, entries: Vec<Entry>) -> Result<Tally, Fault> {
    transfer(&mut Script(entries.into_iter(), false), &mut Unpack::new(destination)?, |_| Ok(()))
}

fn dir(name: &str) -> Entry {
    Entry::Dir { name: name.into(), mode: 0o755, mtime: MTIME }
}

fn file(name: impl Into<OsString>) -> Entry {
    Entry::File { name: name.into(), mode: 0o6755, mtime: MTIME }
}

fn link(name: &str, target: &Path) -> Entry {
    Entry::Link { name: name.into(), target: target.into(), mtime: MTIME }
}

fn listing(path: &Path) -> Vec<OsString> {
    names(File::open(path).unwrap()).unwrap()
}

#[test]
fn no_script_writes_outside_the_destination() {
    let scripts = |outside: &Path| {
        vec![
            vec![dir(""), file("../outside/x"), Entry::Up],
            vec![dir(""), file(outside.join("x")), Entry::Up],
            vec![dir(""), dir(".."), dir("outside"), file("x"), Entry::Up, Entry::Up, Entry::Up],
            vec![dir(""), link("l", outside), dir("l"), file("x"), Entry::Up, Entry::Up],
            vec![dir(""), link("l", &outside.join("x")), file("l"), Entry::Up],
            vec![dir(""), Entry::Up, dir("outside"), file("x"), Entry::Up],
            vec![Entry::Up, dir("outside"), file("x"), Entry::Up],
            vec![link("", outside), file("x")],
        ]
    };
    for merging in [false, true] {
        for index in 0..scripts(Path::new("")).len() {
            let root = tempfile::tempdir().unwrap();
            let (outside, destination) = (root.path().join("outside"), root.path().join("in"));
            fs::create_dir(&outside).unwrap();
            if merging {
                fs::create_dir(&destination).unwrap();
            }
            let _ = play(&destination, scripts(&outside).swap_remove(index));
            assert!(listing(&outside).is_empty(), "script {index}, merging: {merging}");
            assert!(listing(root.path()).iter().all(|name| name == "in" || name == "outside"));
        }
    }
}

#[test]
fn a_new_tree_that_is_cut_short_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let fault = play(&root.path().join("in"), vec![dir(""), dir("a"), file("b")]).unwrap_err();
    assert_eq!(fault.message, "cut");
    assert!(listing(root.path()).is_empty());
}

#[test]
fn a_merge_that_is_cut_short_changes_nothing() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("old"), "old").unwrap();
    play(root.path(), vec![dir(""), dir("a"), Entry::Up, file("old"), file("z")]).unwrap_err();
    assert_eq!(listing(root.path()), ["old"]);
    assert_eq!(fs::read(root.path().join("old")).unwrap(), b"old");
}

#[test]
fn two_transfers_to_one_new_folder_are_merged() {
    let root = tempfile::tempdir().unwrap();
    let destination = root.path().join("in");
    let mut slow = Unpack::new(&destination).unwrap().merging_late();
    for entry in [dir(""), dir("both"), link("slow", root.path()), Entry::Up] {
        slow.entry(entry).unwrap();
    }
    play(&destination, vec![dir(""), dir("both"), file("quick"), Entry::Up, Entry::Up]).unwrap();
    slow.entry(Entry::Up).unwrap();
    assert_eq!(listing(&destination.join("both")), ["quick", "slow"]);
    assert_eq!(listing(root.path()), ["in"]);
}

#[test]
fn a_hard_link_names_only_a_file_of_its_own_tree() {
    let root = tempfile::tempdir().unwrap();
    let destination = root.path().join("in");
    fs::create_dir(&destination).unwrap();
    fs::write(root.path().join("outside"), "").unwrap();
    fs::write(destination.join("old"), "").unwrap();
    let to = |first: &str| {
        let name = Entry::HardLink { name: "z".into(), first: first.into() };
        let up = link("up", root.path());
        play(&destination, vec![dir(""), dir("a"), file("b"), up, Entry::Up, name, Entry::Up])
    };
    for first in ["old", "../outside", "a/../../outside", "a/up/outside", "a", ""] {
        assert!(to(first).is_err(), "{first}");
        assert_eq!(listing(&destination), ["old"]);
    }
    to("a/b").unwrap();
    assert_eq!(rustix::fs::stat(destination.join("z")).unwrap().st_nlink, 2);
}

#[test]
fn set_id_bits_are_dropped() {
    let root = tempfile::tempdir().unwrap();
    play(&root.path().join("f"), vec![file("")]).unwrap();
    assert_eq!(fs::metadata(root.path().join("f")).unwrap().permissions().mode() & 0o7777, 0o755);
}

#[test]
fn a_link_at_the_destination_is_refused() {
    let root = tempfile::tempdir().unwrap();
    symlink("elsewhere", root.path().join("l")).unwrap();
    assert_eq!(play(&root.path().join("l"), vec![file("")]).unwrap_err().kind, FaultKind::NotAFile);
    assert_eq!(listing(root.path()), ["l"]);
}

#[test]
fn nesting_is_bounded() {
    let root = tempfile::tempdir().unwrap();
    let fault = play(&root.path().join("in"), vec![dir("d"); MAX_DEPTH + 1]).unwrap_err();
    assert_eq!(fault.kind, FaultKind::TooLarge);
    assert!(listing(root.path()).is_empty());
}
