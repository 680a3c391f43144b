//! Finding a profile by name or by path.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::mistake::nearest;
use super::origin::Origin;
use crate::model::xdg_dir;
use crate::{Error, ErrorCode, Result};

const PREFIX: &str = "profile.";
const BUILT_IN: &str = "agent-dev";
const MAX_BYTES: u64 = 1 << 20;

/// A profile that can be named.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProfileEntry {
    /// Its name, with the `profile.` prefix.
    pub name: String,
    /// Its file. The built-in one has none.
    pub path: Option<PathBuf>,
}

fn folder() -> Option<PathBuf> {
    Some(xdg_dir("XDG_CONFIG_HOME", ".config")?.join("profiles"))
}

fn full_name(name: &str) -> String {
    format!("{PREFIX}{}", name.strip_prefix(PREFIX).unwrap_or(name))
}

/// The user's profiles and the built-in one, unless a file of the same name replaces it.
pub fn list() -> Vec<ProfileEntry> {
    let files =
        folder().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let mut entries: Vec<_> = files
        .filter_map(|file| {
            let name = full_name(file.file_name().to_str()?.strip_suffix(".toml")?);
            Some(ProfileEntry { name, path: Some(file.path()) })
        })
        .chain([ProfileEntry { name: full_name(BUILT_IN), path: None }])
        .collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries.dedup_by(|later, first| later.name == first.name);
    entries
}

/// A reference with a slash or a `.toml` ending is a path. Any other is a name, and is never looked
/// for in the working directory, where a repo could have put it.
pub(super) fn find(reference: Option<&Path>) -> Result<Origin> {
    let reference = reference.unwrap_or(Path::new(BUILT_IN));
    let text = reference.to_string_lossy();
    if text.contains('/') || text.ends_with(".toml") {
        let stem = reference.file_name().unwrap_or_default().to_string_lossy();
        return read(
            full_name(stem.strip_suffix(".toml").unwrap_or(&stem)),
            &crate::model::at_home(reference),
        );
    }
    let name = full_name(&text);
    let entries = list();
    match entries.iter().find(|entry| entry.name == name) {
        Some(ProfileEntry { path: Some(path), .. }) => read(name, path),
        Some(_) => Ok(Origin { name, ..Origin::default() }),
        None => {
            let names = entries.iter().map(|entry| &entry.name[PREFIX.len()..]);
            let near = nearest(&name[PREFIX.len()..], names).unwrap_or(BUILT_IN);
            let folder = folder().map_or("the configuration folder".into(), |it| format!("{it:?}"));
            Err(Error::new(ErrorCode::InvalidProfile, format!("there is no profile {text:?}")).with_hint(
                format!("the nearest is `{near}`; add yours to {folder}, or give a path such as ./my.toml"),
            ))
        }
    }
}

fn read(name: String, path: &Path) -> Result<Origin> {
    let invalid = |cause: &str| {
        Error::new(ErrorCode::InvalidProfile, format!("the profile {path:?} {cause}"))
    };
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            Error::os(format_args!("cannot read the profile {path:?}"), error)
                .reword(ErrorCode::InvalidProfile, str::to_owned)
        })?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(invalid("is larger than 1 MiB"));
    }
    let text =
        decode(bytes).ok_or_else(|| invalid("is not UTF-8 text").with_hint("save it as UTF-8"))?;
    Ok(Origin { name, path: Some(path.to_owned()), text, ..Origin::default() })
}

/// Undoes what editors and shells on other systems do to a text file.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else { return None };
        char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).ok()?,
    };
    Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
