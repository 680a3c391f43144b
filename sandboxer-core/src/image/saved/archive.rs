//! Rewriting an image archive: one that is not trusted, or one that declares volumes.
//!
//! An engine would give the image any tag that the archive asks for, such as that of the default
//! image. So it gets a new archive: one configuration, its layers, and no name.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use flate2::read::MultiGzDecoder;
use sandboxer_guest::layer::Entry;
use serde::Deserialize;

use crate::model::{format_size, printable};
use crate::{Error, ErrorCode, Result};

const MAX_MEMBERS: usize = 4096;
/// The names of all members are kept in memory. No part of an image has a longer one.
const MAX_NAME: usize = 4096;
const MAX_JSON: u64 = 16 << 20;

/// Whether a file starts as gzip, bzip2, xz or zstd does. An engine would expand it with no bound.
pub fn is_compressed(start: &[u8]) -> bool {
    let magics: [&[u8]; 4] = [b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"];
    magics.iter().any(|magic| start.starts_with(magic))
        || matches!(start, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Manifest {
    pub config: PathBuf,
    pub layers: Vec<PathBuf>,
    pub repo_tags: Option<Vec<String>>,
}

/// An archive, and the offset and the length of each file in it.
pub struct Members {
    archive: File,
    files: HashMap<PathBuf, (u64, u64)>,
}

pub fn rewrite(from: &Path, to: &Path, max_bytes: u64) -> Result<()> {
    let rewritten =
        File::open(from).and_then(Members::new).and_then(|members| members.rewrite(to, max_bytes));
    rewritten.map_err(|error| match (error.kind(), error.raw_os_error()) {
        (_, Some(_)) => Error::os("cannot import the image", error),
        (io::ErrorKind::FileTooLarge, _) => Error::new(
            ErrorCode::TooLarge,
            format!("the snapshot has more than {}", format_size(max_bytes)),
        ),
        _ => Error::new(
            ErrorCode::StateCorrupt,
            format!("the snapshot's image is damaged: {}", printable(&error.to_string())),
        ),
    })
}

/// Copies what `docker save` wrote, as an image named `tag` that declares no volume.
pub fn drop_volumes(from: File, to: &File, tag: &str) -> io::Result<()> {
    let members = Members::new(from)?;
    let Manifest { config, layers, .. } = members.manifest()?;
    let mut config: serde_json::Value = serde_json::from_reader(members.open_json(&config)?)?;
    if let Some(settings) = config.get_mut("config").and_then(|it| it.as_object_mut()) {
        settings.remove("Volumes");
    }
    let mut archive = tar::Builder::new(to);
    for (index, layer) in layers.iter().enumerate() {
        let contents = members.open(layer)?;
        archive.append_data(&mut header(contents.limit()), layer_name(index), contents)?;
    }
    finish(archive, config, layers.len(), &[tag.into()])
}

pub fn layer_name(index: usize) -> String {
    format!("{index}.tar")
}

/// Ends an archive that has its `layers`, each under its [`layer_name`].
pub fn finish(
    mut archive: tar::Builder<&File>,
    config: serde_json::Value,
    layers: usize,
    tags: &[String],
) -> io::Result<()> {
    let names: Vec<_> = (0..layers).map(layer_name).collect();
    let manifest =
        serde_json::json!([{ "Config": "config.json", "RepoTags": tags, "Layers": names }]);
    for (name, document) in [("config.json", config), ("manifest.json", manifest)] {
        let text = document.to_string();
        archive.append_data(&mut header(text.len() as u64), name, text.as_bytes())?;
    }
    archive.finish()
}

pub fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(0o644);
    header.set_size(size);
    header
}

impl Members {
    pub fn new(mut file: File) -> io::Result<Self> {
        let mut files = HashMap::new();
        let mut links = Vec::new();
        for _ in 0..MAX_MEMBERS {
            let Some(entry) = Entry::read(&mut file)? else { break };
            let offset = file.stream_position()?;
            let length = entry.stored.saturating_add(entry.padding());
            let length = i64::try_from(length).map_err(io::Error::other)?;
            file.seek(SeekFrom::Current(length))?;
            if entry.path.len().max(entry.target.len()) > MAX_NAME {
                continue;
            }
            let path = plain(Path::new(OsStr::from_bytes(&entry.path)));
            if entry.target.is_empty() {
                files.insert(path, (offset, entry.stored));
            } else {
                // Docker saves a layer that recurs as a link to `../ID/layer.tar`.
                links.push((path, plain(Path::new(OsStr::from_bytes(&entry.target)))));
            }
        }
        for (path, target) in links {
            files.extend(files.get(&target).copied().map(|place| (path, place)));
        }
        Ok(Self { archive: file, files })
    }

    pub fn has(&self, path: &str) -> bool {
        self.files.contains_key(Path::new(path))
    }

    pub fn open(&self, path: &Path) -> io::Result<io::Take<&File>> {
        let place = self.files.get(&plain(path));
        let (offset, length) =
            place.ok_or_else(|| io::Error::other(format!("it lacks {path:?}")))?;
        (&self.archive).seek(SeekFrom::Start(*offset))?;
        Ok((&self.archive).take(*length))
    }

    pub fn open_json(&self, path: &Path) -> io::Result<impl Read> {
        Ok(io::BufReader::new(self.open(path)?.take(MAX_JSON)))
    }

    pub fn manifest(&self) -> io::Result<Manifest> {
        let [manifest] = serde_json::from_reader(self.open_json("manifest.json".as_ref())?)?;
        Ok(manifest)
    }

    fn rewrite(&self, to: &Path, mut room: u64) -> io::Result<()> {
        let Manifest { config, layers, .. } = self.manifest()?;
        let mut archive = tar::Builder::new(File::create_new(to)?);
        let mut add = |name: &str, contents: &mut dyn Read| {
            let mut header = header(0);
            let mut member = archive.append_writer(&mut header, name)?;
            let length = io::copy(&mut contents.take(room.saturating_add(1)), &mut member)?;
            room = room.checked_sub(length).ok_or(io::ErrorKind::FileTooLarge)?;
            member.finish()
        };

        add("config.json", &mut self.open(&config)?.take(MAX_JSON))?;
        let names: Vec<_> = (0..layers.len().min(MAX_MEMBERS)).map(layer_name).collect();
        for (name, layer) in names.iter().zip(&layers) {
            let (mut start, mut contents) = peek(Box::new(self.open(layer)?))?;
            if start.starts_with(b"\x1f\x8b") {
                (start, contents) = peek(Box::new(MultiGzDecoder::new(contents)))?;
            }
            if is_compressed(&start) {
                return Err(io::Error::other(
                    "a layer is compressed with something other than gzip",
                ));
            }
            add(name, &mut contents)?;
        }
        let manifest =
            serde_json::json!([{ "Config": "config.json", "RepoTags": [], "Layers": names }]);
        add("manifest.json", &mut manifest.to_string().as_bytes())?;
        archive.finish()
    }
}

/// A member's name, with no `.` and no `..`.
fn plain(name: &Path) -> PathBuf {
    name.components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

/// The first bytes of `reader`, and all of it.
fn peek<'a>(mut reader: Box<dyn Read + 'a>) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    (&mut reader).take(8).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(io::Cursor::new(start).chain(reader))))
}

#[test]
fn tags_are_dropped_and_expansion_is_bounded() {
    let scratch = tempfile::tempdir().unwrap();
    let [from, small, large] = ["from", "small", "large"].map(|name| scratch.path().join(name));
    let mut layer =
        flate2::read::GzEncoder::new(io::repeat(0).take(1 << 20), flate2::Compression::best());
    let mut packed = Vec::new();
    layer.read_to_end(&mut packed).unwrap();
    let manifest =
        br#"[{"Config": "c", "RepoTags": ["debian:stable-slim"], "Layers": ["l", "l"]}]"#;
    let mut archive = tar::Builder::new(File::create(&from).unwrap());
    for (name, contents) in [
        ("c", &b"{}"[..]),
        ("l", &packed),
        ("repositories", b"debian"),
        ("manifest.json", manifest),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, name, contents).unwrap();
    }
    archive.finish().unwrap();

    assert_eq!(rewrite(&from, &small, 3 << 19).unwrap_err().code(), ErrorCode::TooLarge);
    rewrite(&from, &large, 3 << 20).unwrap();
    let bytes = std::fs::read(large).unwrap();
    assert!(bytes.len() > 2 << 20 && !bytes.windows(6).any(|window| window == b"debian"));
}
