//! What a diff starts from: the contents of every path that counts, in one bundle.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use flate2::Crc;
use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::{self, Blob, Writer};
use sandboxer_guest::tree::inventory::{Kind, Stamp};
use sandboxer_guest::tree::{Mtime, ancestors};
use serde::{Deserialize, Serialize};

use super::base_contents::{BaseContents, Checksums, checksum, damaged, unreadable};
use super::git::repository::{self, Indexes, Outer};
use super::git::{Refs, branches, marks};
use super::left_out::gitignore::{MAX_RULES, OuterRules, Rules};
use super::left_out::ignored::{self, Listing};
use super::left_out::walk::{Seen, walk};
use super::node::Node;
use super::synced::Synced;
use super::version::Known;
use super::view::{Fetched, Place, View};
use super::{RelPath, to_path};
use crate::Result;
use crate::workspace::git_index::MAX_INDEX;

/// Ends an index that has [`Checksums`] after its [`Extras`], and then the CRC-32 of all three.
const CHECKSUMMED: [u8; 8] = *b"sbxcrc32";

/// The index of a bundle of version 1.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The text of `.git/info/exclude`.
    pub exclude: Vec<u8>,
    pub nodes: HashMap<RelPath, Node>,
}

/// What follows the [`Index`] from version 2 on.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Extras {
    pub outer_rules: Vec<OuterRules>,
    /// By the top of each repository.
    pub refs: BTreeMap<RelPath, Refs>,
    /// What was copied from the source, at each path that `setup` has changed.
    pub copied: HashMap<RelPath, Known>,
    /// The latest time of modification of any file.
    pub newest: Mtime,
    /// Holds the [`Listing`], which few diffs need.
    listing: Option<Blob>,
}

/// An open base. The default is the base of an empty workspace.
#[derive(Default)]
pub(crate) struct Baseline {
    pub(super) index: Index,
    pub(super) extras: Extras,
    pub(super) contents: Option<BaseContents>,
    pub(super) synced: Synced,
}

impl Baseline {
    pub fn open(path: &Path) -> Result<Self> {
        let read = || -> io::Result<_> {
            let file = File::open(path)?;
            let (index, extras, checksums) = decode_index(&bundle::index_bytes(&file)?)?;
            let contents = BaseContents { path: path.into(), file, checksums, synced: None };
            Ok(Self { index, extras, contents: Some(contents), synced: Synced::default() })
        };
        let mut base = read().map_err(|error| unreadable(path, error))?;
        base.load_synced()?;
        Ok(base)
    }

    /// Stores the tree at `place` as `path`, whole or not at all. `before_setup` is the base of the
    /// same tree before `setup` ran.
    pub fn capture(
        place: &Place,
        outer: Option<&Outer>,
        before_setup: Option<&Self>,
        path: &Path,
        unwanted: &AtomicBool,
    ) -> Result<()> {
        let view = &mut View::new(place, unwanted);
        let exclude = repository::git_file(view, b"", "info/exclude", MAX_RULES)?;
        let outer_rules = outer.map(Outer::rules).unwrap_or_default();
        let mut extras = Extras { outer_rules, ..Extras::default() };
        let mut rules = Rules::new(&exclude, &extras.outer_rules);
        let seen = walk(view, &HashMap::new(), &mut rules, &mut Indexes::new(outer))?;
        for top in rules.into_repositories() {
            let mut refs = branches::read(view, &top)?;
            let earlier = before_setup.and_then(|before| before.extras.refs.get(&top));
            refs.extend(marks::read(view, &top, earlier)?);
            extras.refs.insert(top, refs);
        }

        let mut nodes = HashMap::with_capacity(seen.len());
        let mut leaves = Vec::new();
        let mut ignored = Vec::new();
        for (path, seen) in seen {
            match seen {
                Seen::Leaf(info) => {
                    extras.newest = extras.newest.max(info.modified);
                    leaves.push(path);
                }
                Seen::Ignored(info) => {
                    let is_folder = info.kind == Kind::Folder;
                    nodes.insert(path.clone(), Node::Ignored { is_folder });
                    ignored.push((path, info));
                }
                Seen::Folder { .. } => _ = nodes.insert(path, Node::Folder),
                Seen::Unknown => _ = nodes.insert(path, Node::Unknown),
                Seen::Unfit => {}
            }
        }
        let listed = ignored::list(view, &ignored)?.into_iter();
        let listing: Listing = listed.map(|(path, info)| (path, Known::listed(&info))).collect();

        let action = || format!("cannot write the diff's base {path:?}");
        let (file, name) =
            tempfile::NamedTempFile::new_in(path.with_file_name("")).context(action)?.into_parts();
        let mut writer = Writer::new(file);
        let mut offset = 0;
        let mut crc = Crc::new();
        let mut checksums = Checksums::default();
        view.fetch(&leaves, |index, fetched| {
            let node = match fetched {
                Fetched::Data(data) => {
                    crc.update(data);
                    return writer.append(data).context(action);
                }
                Fetched::Whole(info) => {
                    let blob = Blob { kind: info.kind, offset, length: writer.end() - offset };
                    checksums.add(blob, crc.sum());
                    Some(Node::Leaf(blob, info.stamp))
                }
                Fetched::Denied => Some(Node::Unknown),
                Fetched::Missing => None,
            };
            nodes.extend(node.map(|node| (leaves[index].clone(), node)));
            offset = writer.end();
            crc.reset();
            Ok(())
        })?;
        for (top, refs) in extras.refs.iter_mut().filter(|(_, refs)| !refs.is_empty()) {
            let bytes = repository::git_file(view, top, "index", MAX_INDEX)?;
            if !bytes.is_empty() {
                let blob =
                    Blob { kind: Kind::File, offset: writer.end(), length: bytes.len() as u64 };
                writer.append(&bytes).context(action)?;
                checksums.add(blob, checksum(&bytes));
                marks::note_index(refs, blob);
            }
        }

        let index = Index { exclude, nodes };
        if let Some(before) = before_setup {
            let file = writer.file().and_then(File::try_clone).context(action)?;
            let contents = BaseContents {
                path: path.into(),
                file,
                checksums: Checksums::default(),
                synced: None,
            };
            extras.copied = before.where_it_differs(&index, &contents, &listing)?;
        }
        seal(writer, &index, extras, &listing, checksums).context(action)?;
        Ok(name.persist(path).context(action)?)
    }

    /// Writes a copy at `path` that has only the paths which `keep` accepts.
    pub fn copy_part(&self, path: &Path, keep: impl Fn(&Path) -> bool) -> Result<()> {
        let keep = |path: &[u8]| keep(to_path(path)) && ancestors(path).all(|it| keep(to_path(it)));
        let mut listing = self.listing()?;
        listing.retain(|path, _| keep(path));
        let action = || format!("cannot write the diff's base {path:?}");
        let mut writer = Writer::new(File::create_new(path).context(action)?);
        let mut nodes = HashMap::new();
        let mut checksums = Checksums::default();
        for (path, node) in self.index.nodes.iter().filter(|(path, _)| keep(path)) {
            let mut node = *node;
            if let (Node::Leaf(blob, _), Some(contents)) = (node, &self.contents) {
                let (copy, checksum) =
                    contents.copy_unverified(blob, &mut writer).context(action)?;
                contents.verify(blob, checksum)?;
                checksums.add(copy, checksum);
                node = Node::Leaf(copy, None);
            }
            nodes.insert(path.clone(), node);
        }
        let Extras { outer_rules, refs, copied, newest, .. } = &self.extras;
        let copied = copied.iter().filter(|(path, _)| keep(path));
        let mut refs = refs.clone();
        // Git's indexes are not copied.
        refs.values_mut().for_each(|refs| _ = refs.remove(marks::INDEX));
        let extras = Extras {
            outer_rules: outer_rules.clone(),
            refs,
            copied: copied.map(|(path, known)| (path.clone(), *known)).collect(),
            newest: *newest,
            listing: None,
        };
        let index = Index { exclude: self.index.exclude.clone(), nodes };
        Ok(seal(writer, &index, extras, &listing, checksums).context(action)?)
    }

    /// What each of these paths is known to have held, in the base and as it was copied.
    pub fn known<'a>(&self, paths: impl Iterator<Item = &'a [u8]>) -> Result<Vec<Vec<Known>>> {
        let listing = self.listing()?;
        let known = |path| {
            let mut known = vec![self.state_of(path, &listing)?];
            known.extend(self.extras.copied.get(path));
            Ok(known)
        };
        paths.map(known).collect()
    }

    /// Whether a repository that is not among the refs was not there. A bundle of version 1 has no refs.
    pub fn has_every_repository(&self) -> bool {
        self.contents.is_none() || self.extras.listing.is_some()
    }

    pub(super) fn blob(&self, path: &[u8]) -> Option<Blob> {
        self.index.blob(path)
    }

    pub(super) fn listing(&self) -> Result<Listing> {
        let Some((blob, contents)) = self.extras.listing.zip(self.contents.as_ref()) else {
            return Ok(Listing::new());
        };
        let blob = Blob { length: blob.length.min(bundle::MAX_INDEX), ..blob };
        let mut bytes = Vec::new();
        contents.read(blob, |chunk| bytes.extend_from_slice(chunk))?;
        Ok(bundle::decode(&bytes).map_err(|error| unreadable(&contents.path, error))?.0)
    }

    fn state_of(&self, path: &[u8], listing: &Listing) -> Result<Known> {
        self.index.state_of(path, self.contents.as_ref(), listing)
    }

    /// What this base has at each path at which another one has something else.
    fn where_it_differs(
        &self,
        other: &Index,
        other_contents: &BaseContents,
        other_listing: &Listing,
    ) -> Result<HashMap<RelPath, Known>> {
        let listing = self.listing()?;
        let mut differing = HashMap::new();
        // The ignored files that only the other has need no entry: their absence is never a conflict.
        for path in self.index.nodes.keys().chain(other.nodes.keys()).chain(listing.keys()) {
            let stamps = [&self.index, other].map(|index| index.stamp(path));
            if stamps[0].is_some() && stamps[0] == stamps[1] {
                continue;
            }
            let ours = self.state_of(path, &listing)?;
            if ours != other.state_of(path, Some(other_contents), other_listing)? {
                differing.insert(path.clone(), ours);
            }
        }
        Ok(differing)
    }
}

impl Index {
    fn blob(&self, path: &[u8]) -> Option<Blob> {
        if let Some(Node::Leaf(blob, _)) = self.nodes.get(path) { Some(*blob) } else { None }
    }

    fn stamp(&self, path: &[u8]) -> Option<Stamp> {
        if let Some(Node::Leaf(_, stamp)) = self.nodes.get(path) { *stamp } else { None }
    }

    fn state_of(
        &self,
        path: &[u8],
        contents: Option<&BaseContents>,
        listing: &Listing,
    ) -> Result<Known> {
        match self.blob(path).zip(contents) {
            Some((blob, contents)) => contents.version(blob).map(Known::Version),
            None => Ok(listing.get(path).copied().unwrap_or(Known::Absent)),
        }
    }
}

/// Completes a base, in the layout that [`decode_index`] reads.
fn seal(
    mut writer: Writer,
    index: &Index,
    mut extras: Extras,
    listing: &Listing,
    mut checksums: Checksums,
) -> io::Result<()> {
    let listing = bundle::encode(listing)?;
    let blob = Blob { kind: Kind::File, offset: writer.end(), length: listing.len() as u64 };
    writer.append(&listing)?;
    checksums.add(blob, checksum(&listing));
    extras.listing = Some(blob);

    let parts = (index, extras, checksums);
    let index_checksum = checksum(&bundle::encode(&parts)?);
    writer.seal(&(parts, index_checksum.to_be_bytes(), CHECKSUMMED))?;
    Ok(())
}

fn decode_index(bytes: &[u8]) -> io::Result<(Index, Extras, Checksums)> {
    if let Some(bytes) = bytes.strip_suffix(&CHECKSUMMED) {
        let (parts, stored) = bytes.split_last_chunk().ok_or_else(damaged)?;
        if checksum(parts) != u32::from_be_bytes(*stored) {
            return Err(damaged());
        }
        return Ok(bundle::decode(parts)?.0);
    }
    let (index, rest) = bundle::decode(bytes)?;
    let (extras, rest) =
        if rest.is_empty() { (Extras::default(), rest) } else { bundle::decode(rest)? };
    // A base without checksums ends here. One that goes on has a damaged `CHECKSUMMED`.
    if !rest.is_empty() {
        return Err(damaged());
    }
    Ok((index, extras, Checksums::default()))
}
