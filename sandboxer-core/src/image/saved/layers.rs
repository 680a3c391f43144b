//! The layers of an image that an engine has saved: what each holds, and a copy with some of that changed.
//!
//! Nothing is unpacked. A layer is a tar, and an entry that stays is copied byte for byte, with its
//! owner and its extended attributes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use flate2::read::MultiGzDecoder;
use sandboxer_guest::layer::{self, OPAQUE, WHITEOUT};
use sandboxer_guest::plan::CONTAINER_GUEST;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::archive::{self, Manifest, Members};
use crate::image::AUTHOR;

const BLOCK: u64 = 512;

/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

#[derive(PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Symlink(PathBuf),
    /// Another name for an earlier entry of its layer.
    HardLink(PathBuf),
    /// It deletes a name, or with `None` all that lower layers have in its folder.
    Whiteout(Option<PathBuf>),
    /// No engine writes one. Its size is not what it takes up in the tar.
    Sparse,
    Other,
}

pub struct Entry {
    /// Absolute.
    pub path: PathBuf,
    pub kind: Kind,
    /// Where its first header starts. Those for a long name or extended attributes precede its own.
    start: u64,
    contents: Range<u64>,
}

/// Where an entry is: its layer, and its position in that.
pub type Index = (usize, usize);

/// For each entry of a layer that changes, by position: its new contents, or `None` to leave it out.
pub type Edits = BTreeMap<usize, Option<Vec<u8>>>;

pub struct Layer {
    pub entries: Vec<Entry>,
    /// Its name in the archive.
    member: PathBuf,
    /// Its tar, if the archive has that compressed.
    expanded: Option<File>,
}

pub struct Image {
    pub config: Value,
    /// The lowest first.
    pub layers: Vec<Layer>,
    members: Members,
    tags: Vec<String>,
    /// What a container would find at each path.
    visible: BTreeMap<PathBuf, Index>,
}

impl Image {
    /// Temporary files are made beside the archive.
    pub fn open(archive: &Path) -> io::Result<Self> {
        let members = Members::new(File::open(archive)?)?;
        let Manifest { config, layers, repo_tags } = members.manifest()?;
        let tags = repo_tags.unwrap_or_default();
        let config = serde_json::from_reader(members.open_json(&config)?)?;
        let mut image =
            Self { config, layers: Vec::new(), members, tags, visible: BTreeMap::new() };
        for member in layers {
            let mut start = Vec::new();
            image.members.open(&member)?.take(8).read_to_end(&mut start)?;
            let mut expanded = None;
            if start.starts_with(b"\x1f\x8b") {
                let file = expanded.insert(tempfile::tempfile_in(archive.with_file_name(""))?);
                io::copy(&mut MultiGzDecoder::new(image.members.open(&member)?), file)?;
            } else if archive::is_compressed(&start) {
                return Err(io::Error::other(
                    "a layer is compressed with something other than gzip",
                ));
            }
            let mut layer = Layer { entries: Vec::new(), member, expanded };
            layer.entries = list(image.tar_of(&layer)?)?;
            image.add(layer);
        }
        Ok(image)
    }

    fn add(&mut self, layer: Layer) {
        // Whiteouts act on lower layers alone, wherever in their own they stand.
        for entry in &layer.entries {
            match &entry.kind {
                Kind::Folder => {}
                Kind::Whiteout(None) => self.hide_below(entry.path.parent().unwrap_or(&entry.path)),
                Kind::Whiteout(Some(path)) => {
                    self.visible.remove(path);
                    self.hide_below(path);
                }
                _ => self.hide_below(&entry.path),
            }
        }
        for (position, entry) in layer.entries.iter().enumerate() {
            if !matches!(entry.kind, Kind::Whiteout(_)) {
                self.visible.insert(entry.path.clone(), (self.layers.len(), position));
            }
        }
        self.layers.push(layer);
    }

    fn hide_below(&mut self, folder: &Path) {
        let after = self.visible.range(folder.to_owned()..).map(|(path, _)| path);
        let below = after.take_while(|path| path.starts_with(folder)).filter(|it| *it != folder);
        for path in below.cloned().collect::<Vec<_>>() {
            self.visible.remove(&path);
        }
    }

    /// The lowest layer that a sandbox committed. Those below it are the image that it was created on.
    pub fn first_committed(&self) -> usize {
        // Counted from the top, since an imported image may have no history for its own layers.
        let history = self.config["history"].as_array().into_iter().flatten().rev();
        let authors = history.filter(|step| step["empty_layer"] != true).map(|it| &it["author"]);
        let layers = (0..self.layers.len()).rev();
        let by_author = layers.zip(authors).filter(|(_, author)| *author == AUTHOR).last();
        // An earlier release named no author. Each of its containers had the guest copied in.
        let has_guest =
            |layer: &Layer| layer.entries.iter().any(|it| it.path == Path::new(CONTAINER_GUEST));
        let found = [by_author.map(|(layer, _)| layer), self.layers.iter().position(has_guest)];
        found.into_iter().flatten().fold(self.layers.len().saturating_sub(1), usize::min)
    }

    pub fn entry(&self, (layer, position): Index) -> &Entry {
        &self.layers[layer].entries[position]
    }

    /// The entry that a container would find at `path`, in which no link is followed.
    pub fn find(&self, path: &Path) -> Option<Index> {
        self.visible.get(path).copied()
    }

    /// The absolute `path` with no link and no `..` in it.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        let mut pending: Vec<_> = path.components().rev().collect();
        let mut links = 0..MAX_LINKS;
        while let Some(component) = pending.pop() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => _ = resolved.pop(),
                _ => resolved.push(component),
            }
            if let Some(Kind::Symlink(target)) = self.find(&resolved).map(|it| &self.entry(it).kind)
                && links.next().is_some()
            {
                resolved.pop();
                pending.extend(target.components().rev());
            }
        }
        resolved
    }

    /// The entry that has the contents of this one: another, if this is a hard link.
    pub fn holder(&self, (layer, position): Index) -> Index {
        let entries = &self.layers[layer].entries;
        let Kind::HardLink(target) = &entries[position].kind else { return (layer, position) };
        (layer, entries[..position].iter().rposition(|it| it.path == *target).unwrap_or(position))
    }

    /// An entry's contents, which may be no longer than `limit`.
    pub fn read(&self, index: Index, limit: u64) -> io::Result<Vec<u8>> {
        let Entry { path, contents, .. } = self.entry(self.holder(index));
        if contents.end - contents.start > limit {
            let message = format!("{path:?} is too large to be searched");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        let mut tar = self.tar_of(&self.layers[index.0])?;
        tar.seek(SeekFrom::Start(contents.start))?;
        let mut bytes = vec![0; (contents.end - contents.start) as usize];
        tar.read_exact(&mut bytes).map(|()| bytes)
    }

    fn tar_of<'a>(&'a self, layer: &'a Layer) -> io::Result<io::Take<&'a File>> {
        match layer.expanded.as_ref() {
            Some(mut file) => file.rewind().and(Ok(file.take(file.metadata()?.len()))),
            None => self.members.open(&layer.member),
        }
    }

    /// Writes an archive of the image, with `edits` to the layers of those numbers.
    pub fn write(
        &self,
        to: &File,
        edits: &BTreeMap<usize, Edits>,
        unwanted: &AtomicBool,
    ) -> io::Result<()> {
        let mut config = self.config.clone();
        let mut archive = tar::Builder::new(to);
        for (number, layer) in self.layers.iter().enumerate() {
            if unwanted.load(Ordering::Relaxed) {
                return Err(io::Error::other("cancelled"));
            }
            let mut header = archive::header(0);
            let mut member = archive.append_writer(&mut header, archive::layer_name(number))?;
            if let Some(edits) = edits.get(&number) {
                let mut hashing = Hashing(&mut member, Sha256::new());
                self.copy_edited(layer, edits, &mut hashing)?;
                // An engine refuses a layer whose hash is not the one in the configuration.
                let diff_id = config.pointer_mut(&format!("/rootfs/diff_ids/{number}"));
                *diff_id.ok_or_else(|| io::Error::other("its configuration lacks a layer"))? =
                    format!("sha256:{:x}", hashing.1.finalize()).into();
            } else {
                io::copy(&mut self.members.open(&layer.member)?, &mut member)?;
            }
            member.finish()?;
        }
        archive::finish(archive, config, self.layers.len(), &self.tags)
    }

    fn copy_edited(&self, layer: &Layer, edits: &Edits, to: &mut impl Write) -> io::Result<()> {
        if layer.entries.iter().any(|entry| entry.kind == Kind::Sparse) {
            return Err(io::Error::other("a layer that has some also has a sparse file"));
        }
        let mut tar = self.tar_of(layer)?;
        for (position, replacement) in edits {
            let Entry { start, contents, .. } = &layer.entries[*position];
            let kept_until = if replacement.is_some() { contents.start - BLOCK } else { *start };
            let length = kept_until - tar.stream_position()?;
            io::copy(&mut (&mut tar).take(length), to)?;
            if let Some(bytes) = replacement {
                let mut header = tar::Header::new_old();
                tar.read_exact(header.as_mut_bytes())?;
                header.set_size(bytes.len() as u64);
                header.set_cksum();
                let padding = vec![0; bytes.len().next_multiple_of(BLOCK as usize) - bytes.len()];
                to.write_all(&[header.as_bytes(), &bytes[..], &padding].concat())?;
            }
            tar.seek(SeekFrom::Start(contents.end.next_multiple_of(BLOCK)))?;
        }
        io::copy(&mut tar, to).map(drop)
    }
}

fn list(mut tar: io::Take<&File>) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut start = 0;
    while let Some(entry) = layer::Entry::read(&mut tar)? {
        let path = absolute(OsStr::from_bytes(&entry.path).as_ref());
        let name = path.file_name().unwrap_or_default();
        let target = Path::new(OsStr::from_bytes(&entry.target));
        let kind = match (name.as_bytes().strip_prefix(WHITEOUT), entry.kind()) {
            _ if name == OPAQUE => Kind::Whiteout(None),
            (Some(name), _) => Kind::Whiteout(Some(path.with_file_name(OsStr::from_bytes(name)))),
            _ if entry.is_sparse() => Kind::Sparse,
            (_, tar::EntryType::Regular | tar::EntryType::Continuous) => Kind::File,
            (_, tar::EntryType::Directory) => Kind::Folder,
            (_, tar::EntryType::Symlink) => Kind::Symlink(target.into()),
            (_, tar::EntryType::Link) => Kind::HardLink(absolute(target)),
            _ => Kind::Other,
        };
        if entry.stored > tar.limit() {
            return Err(io::Error::other(format!("a layer is cut short in {path:?}")));
        }
        let position = tar.stream_position()?;
        let contents = position..position + entry.stored;
        let padding = entry.padding().min(tar.limit() - entry.stored);
        let next = tar.seek(SeekFrom::Start(contents.end + padding))?;
        entries.push(Entry { path, kind, start, contents });
        start = next;
    }
    Ok(entries)
}

/// A tar's names may start with `./`, with `/` or with neither.
fn absolute(name: &Path) -> PathBuf {
    Path::new("/").join(name).components().collect()
}

struct Hashing<W>(W, Sha256);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| self.1.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[test]
fn a_newline_in_a_pax_record_does_not_change_an_entrys_name() {
    let mut file = tempfile::tempfile().unwrap();
    let mut tar = tar::Builder::new(&file);
    let forged = ("SCHILY.xattr.user.note", &b"\n17 path=harmless"[..]);
    for (name, records) in [("root/.netrc", forged), ("short", ("path", b"root/a\nb/.env"))] {
        tar.append_pax_extensions([records]).unwrap();
        tar.append_data(&mut archive::header(6), name, &b"secret"[..]).unwrap();
    }
    tar.into_inner().unwrap();
    let length = file.stream_position().unwrap();
    file.rewind().unwrap();

    let entries = list((&file).take(length)).unwrap();
    let paths: Vec<_> = entries.iter().map(|entry| entry.path.to_str().unwrap()).collect();
    assert_eq!(paths, ["/root/.netrc", "/root/a\nb/.env"]);
    assert_eq!((entries[1].start, &entries[1].contents), (4 * BLOCK, &(7 * BLOCK..7 * BLOCK + 6)));
}
