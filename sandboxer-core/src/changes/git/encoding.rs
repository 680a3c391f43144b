//! The attribute `working-tree-encoding`. Git converts such a file to UTF-8 before it applies a patch.

use std::collections::{BTreeMap, HashMap};

use ignore::gitignore::Gitignore;
use sandboxer_guest::tree::{ancestors, join};

use crate::Result;
use crate::changes::left_out::gitignore::{MAX_RULES, below};
use crate::changes::left_out::pattern;
use crate::changes::{Baseline, Delta, RelPath, to_path};

pub const ATTRIBUTES: &[u8] = b".gitattributes";
const NAME: &str = "working-tree-encoding";

/// How many lines of one file of attributes may name an encoding. Each can cost a regular expression.
const MAX_LINES: usize = 1000;

/// A pattern, and the encoding that it sets. That is empty if it unsets the attribute.
type Rule = (Gitignore, String);

/// The encoding of each changed file that has one, by the attributes of the base: a patch is for that.
pub fn of_changes(base: &Baseline, deltas: &[Delta]) -> Result<BTreeMap<RelPath, String>> {
    let mut rules = HashMap::<&[u8], Vec<Rule>>::new();
    let mut encodings = BTreeMap::new();
    for Delta { path, .. } in deltas {
        for folder in ancestors(path).chain([&b""[..]]) {
            if !rules.contains_key(folder) {
                rules.insert(folder, read_rules(base, folder)?);
            }
            let name = to_path(below(folder, path));
            let rule = rules[folder].iter().rfind(|it| it.0.matched(name, false).is_ignore());
            if let Some((_, encoding)) = rule {
                encodings.insert(path.clone(), encoding.clone());
                break;
            }
        }
    }
    Ok(encodings)
}

fn read_rules(base: &Baseline, folder: &[u8]) -> Result<Vec<Rule>> {
    let blob = base.blob(&join(folder, ATTRIBUTES)).filter(|it| it.length <= MAX_RULES as u64);
    let mut text = Vec::new();
    if let Some((blob, contents)) = blob.zip(base.contents.as_ref()) {
        contents.read(blob, |chunk| text.extend_from_slice(chunk))?;
    }
    let rule = |line: &str| {
        let mut words = line.split_whitespace();
        let glob = words.next()?;
        let value =
            words.rev().find_map(|it| it.trim_start_matches(['-', '!']).strip_prefix(NAME))?;
        Some((pattern::compile([glob]), value.trim_start_matches('=').to_ascii_uppercase()))
    };
    Ok(String::from_utf8_lossy(&text).lines().filter_map(rule).take(MAX_LINES).collect())
}

/// `bytes` in UTF-8. `None` if they are not in `encoding`, which is in upper case, or that is unknown.
pub fn decode(bytes: &[u8], encoding: &str) -> Option<String> {
    let name = encoding.replace(['-', '_'], "");
    if let Some(order) = name.strip_prefix("UTF16") {
        let units = code_units(bytes, 2, order)?.into_iter().map(|unit| unit as u16);
        return char::decode_utf16(units).map(Result::ok).collect();
    }
    if let Some(order) = name.strip_prefix("UTF32") {
        return code_units(bytes, 4, order)?.into_iter().map(char::from_u32).collect();
    }
    // On the web, whose names the crate goes by, these mean Windows-1252.
    if matches!(&*name, "ISO88591" | "LATIN1") {
        return Some(bytes.iter().copied().map(char::from).collect());
    }
    let label = if name == "CP932" { "sjis" } else { encoding };
    let known = encoding_rs::Encoding::for_label(label.as_bytes())?;
    known.decode_without_bom_handling_and_without_replacement(bytes).map(Into::into)
}

/// The units of `width` bytes. Unless `order` is `LE` or `BE`, a byte order mark comes first, and is dropped.
fn code_units(bytes: &[u8], width: usize, order: &str) -> Option<Vec<u32>> {
    let has_mark = !matches!(order, "LE" | "BE");
    let is_little = if has_mark { bytes.starts_with(b"\xff\xfe") } else { order == "LE" };
    let unit = |chunk: &[u8]| {
        let push = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
        if is_little { chunk.iter().rfold(0, push) } else { chunk.iter().fold(0, push) }
    };
    let chunks = bytes.chunks_exact(width);
    if !chunks.remainder().is_empty() {
        return None;
    }
    let mut units = chunks.map(unit);
    if has_mark && units.next().is_some_and(|mark| mark != 0xfeff) {
        return None;
    }
    Some(units.collect())
}
