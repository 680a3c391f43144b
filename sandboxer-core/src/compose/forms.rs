//! Bringing each key that has a short form into its long one, with absolute paths.

use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value, json};

use super::yaml::{OVERRIDE, RESET};
use super::{entries, items};

/// A scalar, as Compose gives it to a program.
pub fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

/// `path` from `folder`, with no `.` or `..`. No link is followed.
pub fn absolute(folder: &Path, path: &str) -> PathBuf {
    let mut whole = PathBuf::new();
    for part in folder.join(path).components() {
        match part {
            Component::ParentDir => _ = whole.pop(),
            part => whole.push(part),
        }
    }
    whole
}

/// The same, where `~` is this user's home.
pub fn host_path(folder: &Path, path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => absolute(&home, &rest.to_string_lossy()),
        _ => absolute(folder, path),
    }
}

fn make_absolute(value: Option<&mut Value>, folder: &Path) {
    if let Some(Value::String(path)) = value {
        *path = host_path(folder, path).to_string_lossy().into();
    }
}

/// `[SOURCE:]TARGET[:MODE]`.
pub fn long_volume(text: &str) -> Value {
    let mut parts = text.splitn(3, ':');
    let first = parts.next().unwrap_or_default();
    let Some(target) = parts.next() else { return json!({ "type": "volume", "target": first }) };
    let modes: Vec<_> = parts.next().unwrap_or_default().split(',').collect();
    let kind = if first.starts_with(['/', '.', '~', '$']) { "bind" } else { "volume" };
    let mut volume = json!({ "type": kind, "source": first, "target": target, "read_only": modes.contains(&"ro") });
    if kind == "bind" && modes.iter().any(|mode| mode.eq_ignore_ascii_case("z")) {
        volume["bind"] = json!({ "selinux": "z" });
    }
    if modes.contains(&"nocopy") {
        volume["volume"] = json!({ "nocopy": true });
    }
    volume
}

/// The value under a tag. What is reset has none.
fn untagged(value: &mut Value) -> Option<&mut Value> {
    match value {
        _ if value.get(RESET).is_some() => None,
        _ if value.get(OVERRIDE).is_some() => value.get_mut(OVERRIDE),
        _ => Some(value),
    }
}

/// Makes a mapping of a list. `entry` gives the key and the value for an item.
fn to_mapping(value: &mut Value, entry: impl Fn(String) -> (String, Value)) {
    let names =
        value.as_array().and_then(|items| items.iter().map(text_of).collect::<Option<Vec<_>>>());
    if let Some(names) = names {
        *value = names.into_iter().map(entry).collect::<Map<_, _>>().into();
    }
}

fn assignment(text: String) -> (String, Value) {
    match text.split_once('=') {
        Some((name, value)) => (name.into(), value.into()),
        None => (text, Value::Null),
    }
}

/// Makes a list of one item, and a mapping with this one `key` of each item that is text.
fn to_list(value: &mut Value, key: Option<&str>) {
    let long = |item: &mut Value| match key {
        Some(key) if item.is_string() => json!({ key: item }),
        _ => item.take(),
    };
    *value = items(Some(value)).iter_mut().map(long).collect();
}

/// Rewrites a file, whose paths start at `folder`.
pub fn lengthen(document: &mut Value, folder: &Path) {
    for (section, members) in entries(document) {
        for (_, member) in untagged(members).into_iter().flat_map(entries) {
            let Some(member) = untagged(member) else { continue };
            match section.as_str() {
                "services" => lengthen_service(member, folder),
                "configs" | "secrets" => make_absolute(member.get_mut("file"), folder),
                _ => {}
            }
        }
    }
}

fn lengthen_service(service: &mut Value, folder: &Path) {
    for (key, value) in entries(service) {
        let Some(value) = untagged(value).filter(|value| !value.is_null()) else { continue };
        match key.as_str() {
            "environment" | "labels" => to_mapping(value, assignment),
            "depends_on" | "networks" => to_mapping(value, |name| (name, Value::Null)),
            "extra_hosts" => to_mapping(value, |text| match text.contains('=') {
                true => assignment(text),
                false => assignment(text.replacen(':', "=", 1)),
            }),
            "tmpfs" => to_list(value, None),
            "configs" | "secrets" => to_list(value, Some("source")),
            "env_file" => {
                to_list(value, Some("path"));
                items(Some(value))
                    .iter_mut()
                    .for_each(|it| make_absolute(it.get_mut("path"), folder));
            }
            "volumes" => items(Some(value)).iter_mut().for_each(|it| lengthen_volume(it, folder)),
            "extends" if value.is_string() => *value = json!({ "service": value }),
            "extends" => make_absolute(value.get_mut("file"), folder),
            "build" => lengthen_build(value, folder),
            _ => {}
        }
    }
}

fn lengthen_volume(volume: &mut Value, folder: &Path) {
    if let Some(text) = volume.as_str() {
        *volume = long_volume(text);
        if volume["type"] == "bind" {
            volume["bind"] = json!({ "create_host_path": true });
        }
    }
    if volume.get("type").is_some_and(|kind| kind == "bind") {
        make_absolute(volume.get_mut("source"), folder);
    }
}

fn lengthen_build(build: &mut Value, folder: &Path) {
    if build.is_string() {
        *build = json!({ "context": build });
    }
    let is_url = |text: &str| text.contains("://") || text.starts_with("git@");
    make_absolute(build.get_mut("context").filter(|it| !it.as_str().is_some_and(is_url)), folder);
    if let Some(args) = build.get_mut("args").and_then(untagged) {
        to_mapping(args, assignment);
    }
}
