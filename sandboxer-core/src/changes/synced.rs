//! What syncs have changed of a diff's base.
//!
//! A base is large and shared, and is never written again. So these changes lie beside it, in a small bundle
//! that each sync replaces.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flate2::Crc;
use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::{self, Blob, Writer};
use sandboxer_guest::tree::{Mtime, ancestors};
use serde::{Deserialize, Serialize};

use super::base_contents::{BaseContents, Checksums, SYNCED, checksum, damaged, unreadable};
use super::baseline::Baseline;
use super::node::Node;
use super::{Refs, RelPath};
use crate::Result;

/// The index of that bundle, which its CRC-32 follows. It is stored by position.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Synced {
    /// What the source had at each path, and when that was synced.
    files: BTreeMap<RelPath, (Option<Blob>, Mtime)>,
    /// The refs that have moved, by the top of each repository.
    refs: BTreeMap<RelPath, Refs>,
}

/// Where the changes to the base at `base` are kept.
pub(crate) fn synced_path(base: &Path) -> PathBuf {
    let mut path = base.as_os_str().to_owned();
    path.push(".synced");
    path.into()
}

/// When a sync last moved the base at each path.
pub(crate) type SyncTimes = BTreeMap<RelPath, Mtime>;

/// Those of the base at `base`, which is not read.
pub(crate) fn sync_times(base: &Path) -> Result<SyncTimes> {
    let path = synced_path(base);
    match File::open(&path).and_then(|file| read_index(&file)) {
        Ok((synced, _)) => Ok(synced.times()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(SyncTimes::new()),
        Err(error) => Err(unreadable(&path, error)),
    }
}

impl Synced {
    fn times(&self) -> SyncTimes {
        self.files.iter().map(|(path, (_, at))| (path.clone(), *at)).collect()
    }
}

impl Baseline {
    pub fn sync_times(&self) -> SyncTimes {
        self.synced.times()
    }

    /// When a sync last moved the base at `path`.
    pub fn synced_at(&self, path: &[u8]) -> Option<Mtime> {
        self.synced.files.get(path).map(|(_, at)| *at)
    }

    /// The refs of each repository, by its top.
    pub fn refs(&self) -> &BTreeMap<RelPath, Refs> {
        &self.extras.refs
    }

    /// Lays the changes that are stored beside it over a base that has just been read.
    pub(super) fn load_synced(&mut self) -> Result<()> {
        let Some(contents) = &mut self.contents else { return Ok(()) };
        let path = synced_path(&contents.path);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file.map_err(|error| unreadable(&path, error))?,
        };
        let (synced, checksums) = read_index(&file).map_err(|error| unreadable(&path, error))?;
        contents.synced = Some(Box::new(BaseContents { path, file, checksums, synced: None }));

        let nodes = &mut self.index.nodes;
        // Deletions first: a file may have made way for a folder.
        for path in synced.files.keys() {
            nodes.remove(path);
            self.extras.copied.remove(path);
        }
        for (path, (blob, _)) in &synced.files {
            let Some(blob) = blob else { continue };
            nodes.extend(ancestors(path).map(|folder| (folder.to_vec(), Node::Folder)));
            nodes.insert(
                path.clone(),
                Node::Leaf(Blob { offset: blob.offset | SYNCED, ..*blob }, None),
            );
        }
        for (top, refs) in &synced.refs {
            self.extras.refs.entry(top.clone()).or_default().extend(refs.clone());
        }
        self.synced = synced;
        Ok(())
    }

    /// Prepares a move of the base to `files`, whose contents are in `from`, and to `refs`. The move takes
    /// effect when the result is persisted as [`synced_path`].
    pub fn stage_move(
        &self,
        files: &BTreeMap<RelPath, Option<Blob>>,
        from: &File,
        refs: &BTreeMap<RelPath, Refs>,
        folder: &Path,
    ) -> Result<tempfile::TempPath> {
        let action = || format!("cannot move the diff's base in {folder:?}");
        let (file, name) = tempfile::NamedTempFile::new_in(folder).context(action)?.into_parts();
        let mut writer = Writer::new(file);
        let mut checksums = Checksums::default();
        let mut next = Synced { files: BTreeMap::new(), refs: self.synced.refs.clone() };

        let earlier = self.contents.as_ref().and_then(|contents| contents.synced.as_deref());
        for (path, (blob, at)) in
            self.synced.files.iter().filter(|(path, _)| !files.contains_key(*path))
        {
            let mut copy = None;
            if let Some((blob, earlier)) = blob.zip(earlier) {
                let (copied, checksum) =
                    earlier.copy_unverified(blob, &mut writer).context(action)?;
                earlier.verify(blob, checksum)?;
                checksums.add(copied, checksum);
                copy = Some(copied);
            }
            next.files.insert(path.clone(), (copy, *at));
        }
        let now = super::to_mtime(jiff::Timestamp::now());
        for (path, blob) in files {
            let copy = blob.map(|blob| append(blob, from, &mut writer, &mut checksums));
            next.files.insert(path.clone(), (copy.transpose().context(action)?, now));
        }
        for (top, refs) in refs {
            next.refs.entry(top.clone()).or_default().extend(refs.clone());
        }

        let index = (next, checksums);
        let index_checksum = checksum(&bundle::encode(&index).context(action)?);
        writer.seal(&(index, index_checksum.to_be_bytes())).context(action)?;
        Ok(name)
    }
}

fn append(blob: Blob, from: &File, to: &mut Writer, checksums: &mut Checksums) -> io::Result<Blob> {
    let copy = Blob { offset: to.end(), ..blob };
    let mut reader = blob.reader(from);
    let mut crc = Crc::new();
    let mut chunk = [0; 64 << 10];
    while let length @ 1.. = reader.read(&mut chunk)? {
        crc.update(&chunk[..length]);
        to.append(&chunk[..length])?;
    }
    checksums.add(copy, crc.sum());
    Ok(copy)
}

fn read_index(file: &File) -> io::Result<(Synced, Checksums)> {
    // A loss of power can leave it empty. The base is then older than the files, which the next sync mends.
    if file.metadata()?.len() == 0 {
        return Ok(Default::default());
    }
    let bytes = bundle::index_bytes(file)?;
    let (index, stored) = bytes.split_last_chunk().ok_or_else(damaged)?;
    if checksum(index) != u32::from_be_bytes(*stored) {
        return Err(damaged());
    }
    Ok(bundle::decode(index)?.0)
}
