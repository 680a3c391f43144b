//! Laying one compose file, or one service, over another. Both are in their [long forms](super::forms).

use serde_json::{Map, Value};

use super::yaml::{OVERRIDE, RESET};

/// These are one value, even as a list.
const REPLACED: [&str; 3] = ["command", "entrypoint", "test"];
/// An item of these takes the place of one with its target.
const MOUNTS: [&str; 3] = ["volumes", "configs", "secrets"];

/// Mappings merge key by key, and lists add up. No tag is left.
pub fn merge(base: &mut Value, change: Value) {
    merge_under("", base, change);
}

fn merge_under(key: &str, base: &mut Value, change: Value) {
    match (base, change) {
        (base, Value::Object(mut tagged)) if tagged.contains_key(OVERRIDE) => {
            *base = Value::Null;
            merge_under(key, base, tagged[OVERRIDE].take());
        }
        (Value::Object(base), Value::Object(changes)) => {
            for (key, change) in changes {
                if change.get(RESET).is_some() {
                    base.shift_remove(&key);
                } else {
                    merge_under(&key, base.entry(&key).or_insert(Value::Null), change);
                }
            }
        }
        (base, change @ Value::Object(_)) => {
            *base = Map::new().into();
            merge_under(key, base, change);
        }
        (Value::Array(base), Value::Array(items)) if !REPLACED.contains(&key) => {
            let identity = |item: &Value| match item.get("target").or(item.get("source")) {
                Some(place) if MOUNTS.contains(&key) => place.to_string(),
                _ => item.to_string(),
            };
            let new: std::collections::HashSet<_> = items.iter().map(identity).collect();
            base.retain(|item| !new.contains(&identity(item)));
            base.extend(items);
        }
        // As in `networks: [name]`, it only names what is there.
        (Value::Object(_), Value::Null) => {}
        (base, change) => *base = change,
    }
}

#[test]
fn files_merge_as_in_compose() {
    let read = |text: &str| {
        let mut document =
            super::yaml::parse(format!("services: {{a: {{{text}}}}}").as_bytes()).unwrap();
        super::forms::lengthen(&mut document, "/p".as_ref());
        document
    };
    let mut merged = read(
        "command: [a], environment: [A=1, B=1], networks: {n: {aliases: [x]}}, volumes: [v:/v, w:/w], \
         ports: [1], cap_add: [A], tmpfs: /a",
    );
    let change = "command: [b], environment: {B: '2'}, networks: [n, m], volumes: [./v:/v], \
        ports: !reset [], cap_add: !override [B], tmpfs: [/b]";
    merge(&mut merged, read(change));
    let expected = "command: [b], environment: [A=1, B=2], networks: {n: {aliases: [x]}, m: ~}, \
        volumes: [w:/w, /p/v:/v], cap_add: [B], tmpfs: [/a, /b]";
    assert_eq!(merged, read(expected));
}
