//! The top-level modules of a crate, its rooms, depend on each other in one direction only.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// A room may use those before it, and none after it.
const CORE: &str = "model task profile state connection host network workspace compose changes apply snapshot \
    image backend backends lifecycle sandbox build broker group frames embed";

#[test]
fn the_rooms_of_core_point_one_way() {
    assert_eq!(wrong_way("sandboxer-core", CORE), [""; 0]);
}

const GUEST: &str =
    "error sys bpf cgroup owner wire tree layer plan embedded role tracer init helpers program";

#[test]
fn the_rooms_of_the_guest_point_one_way() {
    assert_eq!(wrong_way("sandboxer-guest", GUEST), [""; 0]);
}

#[test]
fn a_use_of_a_later_room_is_found() {
    let swapped = CORE.replace("sandbox build broker", "broker sandbox build");
    let found = wrong_way("sandboxer-core", &swapped);
    assert!(found.contains(&"broker/fork.rs uses sandbox".into()), "{found:?}");
}

#[test]
fn every_backend_has_the_same_file_names() {
    let folders = children(&source("sandboxer-core").join("backends"));
    for folder in folders.iter().filter(|path| path.is_dir()) {
        let mut names: Vec<_> = children(folder).iter().map(|path| stem(path)).collect();
        names.retain(|name| name != "driver" && name != "snapshots");
        assert_eq!(names, ["mod", "plan"], "{folder:?}");
    }
}

const CLI: &str = "api terminal commands http mcp completion";

#[test]
fn the_rooms_of_the_cli_point_one_way() {
    assert_eq!(wrong_way("sandboxer-cli", CLI), [""; 0]);
}

/// Each use of a room by one that comes before it in `order`.
fn wrong_way(package: &str, order: &str) -> Vec<String> {
    let order: Vec<_> = order.split_whitespace().collect();
    let root = source(package);
    let exported = exports(&code(&root.join("lib.rs")));
    let mut found = Vec::new();
    for file in files(&root) {
        let relative = file.strip_prefix(&root).unwrap();
        let room = stem(Path::new(relative.iter().next().unwrap()));
        if room == "lib" || room == "main" || stem(relative) == "tests" {
            continue;
        }
        let place = order.iter().position(|name| *name == room);
        let place = place.unwrap_or_else(|| panic!("give the room {room} of {package} its place"));
        let depth = relative.iter().count() - usize::from(stem(relative) == "mod");
        let text = code(&file);
        // A module of tests is one level deeper than its file.
        let outside_tests = text.split("mod tests {").next().unwrap();
        let mut names = names_after(&text, "crate::");
        names.extend(names_after(outside_tests, &"super::".repeat(depth)));
        for name in names {
            let used = exported.get(&name).unwrap_or(&name);
            if order[place + 1..].contains(&used.as_str()) {
                found.push(format!("{} uses {used}", relative.display()));
            }
        }
    }
    found
}

/// The room of each name that `lib.rs` exports.
fn exports(lib: &str) -> HashMap<String, String> {
    let mut rooms = HashMap::new();
    for room in names_after(lib, "pub use ") {
        for name in names_after(lib, &format!("pub use {room}::")) {
            rooms.insert(name, room.clone());
        }
    }
    rooms
}

/// The name that follows each `prefix`, or all the names in the braces that do.
fn names_after(text: &str, prefix: &str) -> Vec<String> {
    let first_name = |text: &str| -> String {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let mut names = Vec::new();
    for rest in text.split(prefix).skip(1) {
        match rest.strip_prefix('{') {
            Some(list) => names.extend(list.split(';').next().unwrap().split(',').map(first_name)),
            None => names.push(first_name(rest)),
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// A file's text without its comments, in which a link may point anywhere.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn source(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(package).join("src")
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap().to_string_lossy().into()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.is_dir() {
        true => children(path).iter().flat_map(|child| files(child)).collect(),
        false => Vec::from_iter((path.extension() == Some("rs".as_ref())).then(|| path.into())),
    }
}
