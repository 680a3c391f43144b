//! The file that a snapshot is exported to. `docs/snapshots.md` gives the format.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use sandboxer_guest::error::{Context, FaultKind};
use sandboxer_guest::tree::{Source, Tally, open_regular, transfer};
use serde::{Deserialize, Serialize};

use super::entries::{Decoder, Encoder};
use super::{Part, Snapshot, check_label, freeze, is_id};
use crate::model::{Listener, printable};
use crate::profile::SavedProfile;
use crate::state::Base;
use crate::workspace::observer;
use crate::{Error, ErrorCode, Result, SnapKind};

const MAGIC: &[u8; 8] = b"\x89SBXSNAP";
/// Version 1 has one tree or file, no hard links and no holes.
const VERSION: u32 = 2;

/// The magic, the version and the header's length.
const PREAMBLE: u64 = 16;
const MAX_HEADER: u64 = 16 << 20;

/// The length of all before it, and the hash of that.
const TRAILER: u64 = 40;
const BUFFER: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub snapshot: Snapshot,
    pub profile: SavedProfile,
    /// The trees that follow. An image is one file in place of the workspace.
    #[serde(default = "only_the_workspace")]
    pub parts: Vec<Part>,
    /// What the diffs of its sandbox started from. If `Captured`, that follows the trees, as a file.
    #[serde(default)]
    pub base: Option<Base>,
}

fn only_the_workspace() -> Vec<Part> {
    vec![Part::Workspace]
}

/// A snapshot's file in the making. It appears whole or not at all.
pub(crate) struct Output {
    path: PathBuf,
    /// The contents come first: only they tell what the header has to name as withheld.
    encoder: Encoder<BufWriter<GzEncoder<File>>>,
}

impl Output {
    pub fn new(path: &Path) -> Result<Self> {
        let action = || format!("cannot write {path:?}");
        if path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
            let message = format!("{}: something that is not a regular file is there", action());
            let code = if path.is_dir() { ErrorCode::IsADirectory } else { ErrorCode::NotAFile };
            return Err(Error::new(code, message));
        }
        let contents = tempfile::tempfile_in(path.with_file_name("."));
        // Its errors name the temporary file, and hide their number.
        let contents =
            contents.or_else(|error| path.with_file_name(".").metadata().and(Err(error)));
        let compressed = GzEncoder::new(contents.context(action)?, Compression::new(2));
        Ok(Self {
            path: path.into(),
            encoder: Encoder(BufWriter::with_capacity(BUFFER, compressed)),
        })
    }

    /// Adds a tree, or one file.
    pub fn add(
        &mut self,
        source: &mut dyn Source,
        listener: &Listener,
        unwanted: &AtomicBool,
    ) -> Result<()> {
        Ok(transfer(source, &mut self.encoder, observer(listener, unwanted)).map(drop)?)
    }

    pub fn finish(self, header: &Header) -> Result<()> {
        let Self { path, encoder } = self;
        let header = serde_json::json!(header).to_string();
        let lengths = [VERSION, header.len() as u32].map(u32::to_be_bytes).concat();
        let write = || -> io::Result<()> {
            let mut contents = encoder.0.into_inner()?.finish()?;
            let temporary =
                tempfile::Builder::new().prefix(".sandboxer-").tempfile_in(path.with_file_name(""));
            let (mut file, name) = temporary?.into_parts();
            file.write_all(&[MAGIC, &lengths[..], header.as_bytes()].concat())?;
            contents.rewind()?;
            io::copy(&mut contents, &mut file)?;
            let length = file.stream_position()?;
            (&file).write_all(&trailer(&file, length)?)?;
            file.sync_all()?;
            Ok(name.persist(&path)?)
        };
        Ok(write().context(|| format!("cannot write {path:?}"))?)
    }
}

/// The trailer for the first `length` bytes of `file`. It leaves the file's position at `length`.
fn trailer(mut file: &File, length: u64) -> io::Result<Vec<u8>> {
    file.rewind()?;
    let hash = blake3::Hasher::new().update_reader(file.take(length))?.finalize();
    Ok([&length.to_be_bytes()[..], hash.as_bytes()].concat())
}

/// A file whose checksum holds. Its contents are still not trusted.
pub(crate) struct Opened {
    pub header: Header,
    path: PathBuf,
    decoder: Decoder<BufReader<GzDecoder<io::Take<File>>>>,
}

impl Opened {
    pub fn new(path: &Path) -> Result<Self> {
        let action = || format!("cannot read {path:?}");
        let (mut file, stat) = open_regular(path)?;
        let mut preamble = Vec::new();
        (&file).take(PREAMBLE).read_to_end(&mut preamble).context(action)?;
        if !preamble.starts_with(MAGIC) {
            let message = format!("{path:?} is not a snapshot's file");
            return Err(Error::new(ErrorCode::StateCorrupt, message));
        }
        let (numbers, _) = preamble[MAGIC.len()..].as_chunks();
        let (&[version, header_length], Some(length @ PREAMBLE..)) =
            (numbers, (stat.st_size as u64).checked_sub(TRAILER))
        else {
            return Err(damaged(path, "it is cut short"));
        };
        let version = u32::from_be_bytes(version);
        if version > VERSION {
            let message = format!(
                "the snapshot {path:?} has version {version}; this release reads {VERSION}"
            );
            return Err(Error::new(ErrorCode::StateTooNew, message).with_hint("upgrade sandboxer"));
        }

        let mut stored = [0; TRAILER as usize];
        file.read_exact_at(&mut stored, length).context(action)?;
        if !stored.starts_with(&length.to_be_bytes()) {
            return Err(damaged(path, "it is cut short, or has been added to"));
        }
        if trailer(&file, length).context(action)? != stored {
            return Err(damaged(path, "its checksum does not match"));
        }

        file.seek(SeekFrom::Start(PREAMBLE)).context(action)?;
        let (mut payload, mut json) = (file.take(length - PREAMBLE), Vec::new());
        let header_length = MAX_HEADER.min(u32::from_be_bytes(header_length).into());
        (&mut payload).take(header_length).read_to_end(&mut json).context(action)?;
        let mut header: Header =
            serde_json::from_slice(&json).map_err(|error| damaged(path, &error.to_string()))?;
        if version == 1 {
            header.profile.upgrade();
        }
        let Snapshot { snapshot_id, label, .. } = &header.snapshot;
        if !is_id(snapshot_id) || label.as_deref().is_some_and(|label| check_label(label).is_err())
        {
            return Err(damaged(path, "its id or its label is malformed"));
        }
        let Header { snapshot, parts, .. } = &header;
        let is_in_order = Part::ALL.iter().filter(|part| parts.contains(part)).eq(parts);
        let may_have_more = snapshot.kind == SnapKind::Filesystem && snapshot.is_trees();
        if !is_in_order
            || parts.first() != Some(&Part::Workspace)
            || parts.len() > 1 && !may_have_more
        {
            return Err(damaged(path, "its parts are not those of its kind"));
        }
        let decoder = Decoder(BufReader::with_capacity(BUFFER, GzDecoder::new(payload)));
        Ok(Self { header, path: path.into(), decoder })
    }

    /// Writes the next part at `to`. It must be a tree if `is_tree`, and otherwise one file.
    pub fn unpack(
        &mut self,
        to: &Path,
        is_tree: bool,
        max_bytes: u64,
        listener: &Listener,
        unwanted: &AtomicBool,
    ) -> Result<Tally> {
        match freeze(&mut self.decoder, to, max_bytes, listener, unwanted) {
            Ok(_) if to.is_dir() != is_tree => {
                Err(damaged(&self.path, "its contents are not of its kind"))
            }
            Err(fault)
                if matches!(
                    fault.kind,
                    FaultKind::Lost | FaultKind::AlreadyExists | FaultKind::NotFound
                ) =>
            {
                Err(damaged(&self.path, &fault.message))
            }
            tally => Ok(tally?),
        }
    }
}

fn damaged(path: &Path, cause: &str) -> Error {
    let message = format!("the snapshot {path:?} is damaged: {}", printable(cause));
    Error::new(ErrorCode::StateCorrupt, message)
}

#[cfg(test)]
mod tests {
    use sandboxer_guest::tree::{Entry, Mtime, Sink};

    use super::*;
    use crate::profile::Profile;
    use crate::{SandboxId, SnapKind};

    /// A file with a true checksum around `entries`, in which each file holds a mebibyte.
    fn forge(folder: &Path, entries: Vec<Entry>) -> PathBuf {
        let snapshot =
            Snapshot::new(SnapKind::Workspace, SandboxId::random().unwrap(), "p".into()).unwrap();
        let header = serde_json::json!(Header {
            snapshot,
            profile: SavedProfile::new("p", &Profile::default()),
            parts: only_the_workspace(),
            base: None,
        })
        .to_string();
        let mut encoder = Encoder(GzEncoder::new(Vec::new(), Compression::best()));
        for entry in entries {
            let is_file = matches!(entry, Entry::File { .. });
            encoder.entry(entry).unwrap();
            if is_file {
                Sink::write(&mut encoder, vec![7; 1 << 20].into())
                    .and_then(|()| encoder.end_file())
                    .unwrap();
            }
        }
        let lengths = [VERSION, header.len() as u32].map(u32::to_be_bytes).concat();
        let body = [MAGIC, &lengths[..], header.as_bytes(), &encoder.0.finish().unwrap()].concat();
        let path = folder.join("forged");
        let length = (body.len() as u64).to_be_bytes();
        let bytes = [&body[..], &length, blake3::hash(&body).as_bytes()].concat();
        std::fs::write(&path, bytes).unwrap();
        path
    }

    #[test]
    fn a_forged_file_writes_nothing_outside_and_no_more_than_the_limit() {
        let scratch = tempfile::tempdir().unwrap();
        let (outside, to) = (scratch.path().join("outside"), scratch.path().join("new/tree"));
        std::fs::create_dir(&outside).unwrap();
        let mtime = Mtime { seconds: 0, nanos: 0 };
        let dir = |name: &str| Entry::Dir { name: name.into(), mode: 0o755, mtime };
        let file = |name: &str| Entry::File { name: name.into(), mode: 0o644, mtime };
        let link = |name: &str, target: PathBuf| Entry::Link {
            name: name.into(),
            target: target.into(),
            mtime,
        };
        let corrupt = Some(ErrorCode::StateCorrupt);
        let cases = [
            (vec![file("../../outside/x")], corrupt),
            (vec![file(outside.join("x").to_str().unwrap())], corrupt),
            (vec![dir(".."), file("x"), Entry::Up], corrupt),
            (vec![link("a", outside.clone()), dir("a"), file("x"), Entry::Up], corrupt),
            (vec![link("a", outside.join("x")), file("a")], corrupt),
            (vec![dir("never-left")], corrupt),
            (vec![dir("deep"); 300], Some(ErrorCode::TooLarge)),
            (vec![file("a"), file("b"), file("c")], Some(ErrorCode::TooLarge)),
            (vec![file("a"), link("b", outside.clone())], None),
        ];
        for (entries, expected) in cases {
            let path =
                forge(scratch.path(), [vec![dir("")], entries.clone(), vec![Entry::Up]].concat());
            let unpacked = Opened::new(&path).unwrap().unpack(
                &to,
                true,
                2 << 20,
                &Listener::default(),
                &AtomicBool::new(false),
            );
            assert_eq!(unpacked.err().map(|error| error.code()), expected, "{entries:?}");
            assert_eq!(to.exists(), expected.is_none());
            assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 0);
        }
    }
}
