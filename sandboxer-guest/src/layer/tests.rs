use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use tar::EntryType::{self, Char, Directory, GNULongName, Link, Regular, Symlink};

use super::*;
use crate::tree;

const LIMIT: Amount = Amount { bytes: 8 << 20, entries: 100 };

/// Each entry has a kind, a name, and its contents or its target. No name is checked.
fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, name, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o755);
        let is_link = matches!(kind, Link | Symlink);
        let contents = if is_link { "" } else { text };
        if is_link {
            header.set_link_name_literal(text).unwrap();
        }
        header.set_size(contents.len() as u64);
        header.set_cksum();
        tar.append(&header, contents.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn apply(root: &Path, entries: &[(EntryType, &str, &str)]) -> Result<Report, Fault> {
    fs::create_dir_all(root).unwrap();
    unpack(&tar(entries)[..], root, Owners::Dropped, LIMIT)
}

#[test]
fn no_name_link_or_whiteout_reaches_outside_the_root() {
    let scratch = tempfile::tempdir().unwrap();
    let outside = scratch.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "kept").unwrap();
    let before = (outside.metadata().unwrap(), outside.join("file").metadata().unwrap());
    let absolute = outside.to_str().unwrap();
    for (number, target) in [absolute, "../outside", "a/../../outside"].into_iter().enumerate() {
        let file = format!("{target}/file");
        for (step, entries) in [
            &[(Regular, &*file, "new")][..],
            &[(Symlink, "l", target), (Regular, "l/file", "new")],
            &[(Symlink, "l", target), (Regular, "l/.wh.file", "")],
            &[(Symlink, "l", target), (Regular, "l/.wh..wh..opq", "")],
            &[(Symlink, "l", &file), (Regular, "l", "new")],
            &[(Symlink, "l", target), (Directory, "l", "")],
            &[(Directory, "d", ""), (Directory, "d/file", ""), (Symlink, "d", target)],
            &[(Link, "h", &file)],
            &[(Symlink, "l", target), (Link, "h", "l/file")],
            &[(Regular, ".wh...", "")],
        ]
        .into_iter()
        .enumerate()
        {
            let _ = apply(&scratch.path().join(format!("root-{number}-{step}")), entries);
            let after = (outside.metadata().unwrap(), outside.join("file").metadata().unwrap());
            let changed = |it: &fs::Metadata| (it.ino(), it.nlink(), it.ctime(), it.ctime_nsec());
            assert_eq!(changed(&after.0), changed(&before.0), "{entries:?}");
            assert_eq!(changed(&after.1), changed(&before.1), "{entries:?}");
        }
    }
    let inside = scratch.path().join("root-0-1").join(&absolute[1..]).join("file");
    assert_eq!(fs::read_to_string(inside).unwrap(), "new");
}

#[test]
fn a_whiteout_spares_what_its_own_layer_has_made() {
    let root = tempfile::tempdir().unwrap();
    apply(root.path(), &[(Regular, "d/old", ""), (Regular, "d/e/old", ""), (Regular, "f", "")])
        .unwrap();
    let layer = [(Regular, "d/e/new", ""), (Regular, "d/.wh..wh..opq", ""), (Regular, ".wh.f", "")];
    apply(root.path(), &layer).unwrap();
    let exist = ["d/e/new", "d/e/old", "d/old", "f"].map(|path| root.path().join(path).exists());
    assert_eq!(exist, [true, false, false, false]);
}

#[test]
fn a_device_is_left_out_and_named() {
    let root = tempfile::tempdir().unwrap();
    let layer = [(Char, "dev/null", ""), (Char, "disk", ""), (Link, "again", "disk")];
    assert_eq!(apply(root.path(), &layer).unwrap().omitted, ["/disk", "/again"]);
    assert!(!root.path().join("disk").exists());
}

#[test]
fn a_link_is_left_out_only_while_it_leads_to_a_device() {
    let root = tempfile::tempdir().unwrap();
    let layer = [
        (Regular, "second", "old"),
        (Char, "first", ""),
        (Link, "second", "first"),
        (Link, "third", "second"),
        (Regular, "first", "new"),
        (Link, "fourth", "first"),
    ];
    assert_eq!(names_after(&tar(&layer)), ["first", "fourth"]);
    assert_eq!(apply(root.path(), &layer).unwrap().omitted, ["/first", "/second", "/third"]);
}

#[test]
fn a_layer_that_is_cut_or_too_large_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let whole = tar(&[(Regular, "file", &"x".repeat(2000))]);
    let refusal = |tar: &[u8], limit| unpack(tar, root.path(), Owners::Dropped, limit).unwrap_err();
    assert_eq!(refusal(&whole[..1500], LIMIT).message, "it is cut short in \"file\"");
    assert_eq!(refusal(&whole, Amount { bytes: 1999, ..LIMIT }).kind, FaultKind::TooLarge);
    let long = tar(&[(GNULongName, "././@LongLink", &"x".repeat(2 << 20)), (Regular, "x", "")]);
    assert!(refusal(&long, LIMIT).message.contains("1MiB of headers"));
}

/// A tar whose first entry has these pax records.
fn with_records(records: &[(&str, &str)], entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut start = tar::Builder::new(Vec::new());
    start.append_pax_extensions(records.iter().map(|(key, text)| (*key, text.as_bytes()))).unwrap();
    [start.get_ref().clone(), tar(entries)].concat()
}

fn names_after(tar: &[u8]) -> Vec<String> {
    let root = tempfile::tempdir().unwrap();
    unpack(tar, root.path(), Owners::Dropped, LIMIT).unwrap();
    let names = root.path().read_dir().unwrap().map(|it| it.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_newline_does_not_end_a_pax_record() {
    let file = [(Regular, "file", "")];
    let forged = ("SCHILY.xattr.user.x", "\n15 path=passwd\n");
    assert_eq!(names_after(&with_records(&[forged], &file)), ["file"]);
    assert_eq!(names_after(&with_records(&[forged, ("path", "a\nb")], &file)), ["a\nb"]);
}

#[test]
fn the_last_entry_needs_no_padding_and_a_folder_has_no_contents() {
    assert_eq!(names_after(&tar(&[(Regular, "file", "text")])[..516]), ["file"]);
    let folder = tar(&[(Directory, "folder", "text")]);
    let both = [&folder[..512], &tar(&[(Regular, "file", "")])].concat();
    assert_eq!(names_after(&both), ["file", "folder"]);
}

#[test]
fn a_sparse_file_of_each_of_gnus_formats_has_its_name_and_contents() {
    let from = tempfile::tempdir().unwrap();
    let file = fs::File::create(from.path().join("sparse")).unwrap();
    for number in 1..60 {
        file.write_all_at(b"data", number << 14).unwrap();
    }
    file.set_len(1 << 20).unwrap();
    fs::write(from.path().join("next"), "next").unwrap();
    for options in [
        &["--format=gnu"][..],
        &["--format=posix", "--sparse-version=0.0"],
        &["--format=posix", "--sparse-version=0.1"],
        &["--format=posix", "--sparse-version=1.0"],
    ] {
        let mut tar = Command::new("tar");
        tar.current_dir(&from).arg("-cS").args(options).args(["sparse", "next"]);
        let root = tempfile::tempdir().unwrap();
        unpack(&tar.output().unwrap().stdout[..], root.path(), Owners::Dropped, LIMIT).unwrap();
        for name in ["sparse", "next"] {
            let [found, expected] =
                [&root, &from].map(|it| fs::read(it.path().join(name)).unwrap());
            assert!(found == expected, "{options:?}");
        }
    }
}

#[test]
fn a_sparse_map_that_does_not_fit_is_refused() {
    let root = tempfile::tempdir().unwrap();
    for map in ["0", "0,3", "0,5", "7,4", "4,2,0,2", "1,18446744073709551615"] {
        let records = [("GNU.sparse.size", "10"), ("GNU.sparse.map", map)];
        let tar = with_records(&records, &[(Regular, "file", "text")]);
        let fault = unpack(&tar[..], root.path(), Owners::Dropped, LIMIT).unwrap_err();
        assert!(fault.message.contains("sparse file"), "{map}");
    }
}

#[test]
fn a_repeated_whiteout_does_not_walk_its_folder_again() {
    let root = tempfile::tempdir().unwrap();
    let names: Vec<_> = (0..2000).map(|number| format!("d/{number}")).collect();
    let mut layer: Vec<_> = names.iter().map(|name| (Regular, name.as_str(), "")).collect();
    layer.extend([(Regular, "d/.wh..wh..opq", ""), (Regular, ".wh.d", "")].repeat(5000));
    let tar = tar(&layer);
    let started = Instant::now();
    unpack(&tar[..], root.path(), Owners::Dropped, Amount { entries: 20_000, ..LIMIT }).unwrap();
    assert!(started.elapsed() < Duration::from_secs(10));
    assert_eq!(root.path().join("d").read_dir().unwrap().count(), 2000);
}

#[test]
fn a_deep_folder_is_not_looked_up_name_by_name() {
    let root = tempfile::tempdir().unwrap();
    let mut layer = tar::Builder::new(Vec::new());
    for number in 0..400 {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        let path = format!("{}{number}/.wh.file", "a/".repeat(1500));
        layer.append_data(&mut header, path, std::io::empty()).unwrap();
    }
    fs::create_dir_all(root.path().join("a/".repeat(1500))).unwrap();
    let started = Instant::now();
    let limit = Amount { entries: 1000, ..LIMIT };
    unpack(&layer.get_ref()[..], root.path(), Owners::Dropped, limit).unwrap();
    assert!(started.elapsed() < Duration::from_secs(5));
    tree::remove(rustix::fs::CWD, root.path().as_os_str(), tree::Force::No).unwrap();
}
