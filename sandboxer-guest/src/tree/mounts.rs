//! The mount points below a folder.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The mount points below `folder`, or below another place at which that same folder is mounted.
/// Each is relative to it.
pub fn mounts_in(folder: &Path) -> Vec<Vec<u8>> {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    below(&table, folder.as_os_str().as_bytes())
}

fn below(table: &[u8], folder: &[u8]) -> Vec<Vec<u8>> {
    // Of each line: the device and the folder on it that is shown, and where.
    let parse = |line| {
        let fields: Vec<_> = <[u8]>::split(line, |byte| *byte == b' ').collect();
        Some(((*fields.get(2)?, *fields.get(3)?), unescape(fields.get(4)?)))
    };
    let mounts: Vec<_> = table.split(|byte| *byte == b'\n').filter_map(parse).collect();
    let shown = mounts.iter().rfind(|(_, place)| place == folder).map(|(shown, _)| shown);
    let aliases = mounts.iter().filter(|(other, _)| Some(other) == shown);
    let mut found = Vec::new();
    for top in aliases.map(|(_, place)| &place[..]).chain([folder]) {
        let inside = mounts.iter().map(|(_, place)| place.strip_prefix(top)?.strip_prefix(b"/"));
        found.extend(inside.flatten().map(<[u8]>::to_vec));
    }
    found.sort();
    found.dedup();
    found
}

/// The kernel writes a space, a tab, a newline and a backslash as `\` and three octal digits.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut plain = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        plain.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        plain.extend(rest);
    }
    plain
}

#[test]
fn a_mount_below_any_place_that_shows_the_folder_is_found() {
    let table = b"1 0 8:1 /state/w /workspace rw\n2 0 8:1 /state/w /my\\040repo rw\n\
        3 0 8:1 /data /my\\040repo/a\\134b ro\n4 0 8:1 /x /workspace/c ro\n5 0 8:1 /y /workspaces/d ro\n";
    assert_eq!(below(table, b"/workspace"), [&b"a\\b"[..], b"c"]);
}
