//! What a diff starts from: the contents of every path that counts, in one bundle.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::{self, Blob, Writer};
use sandboxer_guest::tree::inventory::{Kind, Stamp};
use sandboxer_guest::tree::{Mtime, ancestors};
use serde::{Deserialize, Serialize};

use super::branches::{self, Refs};
use super::ignored::{self, Listing};
use super::repository::{self, Indexes, Outer};
use super::rules::{MAX_RULES, OuterRules, Rules};
use super::version::{Known, Version};
use super::view::{Fetched, Place, View};
use super::walk::{Seen, walk};
use super::{RelPath, to_path};
use crate::{Error, ErrorCode, Result};

const CANNOT_READ: &str = "cannot read the diff's base";

/// What was at a path. These are stored by position.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Node {
    Folder,
    Leaf(Blob, Option<Stamp>),
    /// Its contents were not kept.
    Ignored {
        is_folder: bool,
    },
    Unknown,
}

/// The index of a bundle of version 1.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The text of `.git/info/exclude`.
    pub exclude: Vec<u8>,
    pub nodes: HashMap<RelPath, Node>,
}

/// What follows that in version 2.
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

/// The default is that of an empty workspace.
#[derive(Default)]
pub(crate) struct Baseline {
    pub(super) index: Index,
    pub(super) extras: Extras,
    pub(super) contents: Option<File>,
}

impl Baseline {
    pub fn open(path: &Path) -> Result<Self> {
        let read = || -> io::Result<_> {
            let file = File::open(path)?;
            let bytes = bundle::index_bytes(&file)?;
            let (index, rest) = bundle::decode(&bytes)?;
            let extras = if rest.is_empty() { Extras::default() } else { bundle::decode(rest)?.0 };
            Ok(Self { index, extras, contents: Some(file) })
        };
        read().map_err(|error| {
            let code = match error.kind() {
                io::ErrorKind::InvalidData => ErrorCode::StateCorrupt,
                io::ErrorKind::Unsupported => ErrorCode::StateTooNew,
                _ => return Error::os(format_args!("{CANNOT_READ} {path:?}"), error),
            };
            Error::new(code, format!("{CANNOT_READ} {path:?}: {error}"))
        })
    }

    /// Stores the tree at `place` as `path`, whole or not at all. `before_setup` is the base that it
    /// would have been without `setup`.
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
            let refs = branches::read(view, &top)?;
            extras.refs.insert(top, refs);
        }

        let mut nodes = HashMap::with_capacity(seen.len());
        let (mut leaves, mut ignored) = (Vec::new(), Vec::new());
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
        view.fetch(&leaves, |index, fetched| {
            let node = match fetched {
                Fetched::Data(data) => return writer.append(data).context(action),
                Fetched::Whole(info) => {
                    let blob = Blob { kind: info.kind, offset, length: writer.end() - offset };
                    Some(Node::Leaf(blob, info.stamp))
                }
                Fetched::Denied => Some(Node::Unknown),
                Fetched::Missing => None,
            };
            nodes.extend(node.map(|node| (leaves[index].clone(), node)));
            offset = writer.end();
            Ok(())
        })?;
        let index = Index { exclude, nodes };
        if let Some(before) = before_setup {
            let contents = writer.file().context(action)?;
            extras.copied = before.where_it_differs(&index, contents, &listing)?;
        }
        seal(writer, &index, extras, &listing).context(action)?;
        Ok(name.persist(path).context(action)?)
    }

    /// Writes a copy at `path` that has only the paths which `keep` accepts.
    pub fn copy_part(&self, path: &Path, keep: impl Fn(&Path) -> bool) -> Result<()> {
        let keep = |path: &[u8]| keep(to_path(path)) && ancestors(path).all(|it| keep(to_path(it)));
        let mut listing = self.listing()?;
        listing.retain(|path, _| keep(path));
        let write = || -> io::Result<()> {
            let mut writer = Writer::new(File::create_new(path)?);
            let mut nodes = HashMap::new();
            for (path, node) in self.index.nodes.iter().filter(|(path, _)| keep(path)) {
                let node = match (*node, &self.contents) {
                    (Node::Leaf(blob, _), Some(from)) => Node::Leaf(writer.copy(blob, from)?, None),
                    (node, _) => node,
                };
                nodes.insert(path.clone(), node);
            }
            let Extras { outer_rules, refs, copied, newest, .. } = &self.extras;
            let copied = copied.iter().filter(|(path, _)| keep(path));
            let extras = Extras {
                outer_rules: outer_rules.clone(),
                refs: refs.clone(),
                copied: copied.map(|(path, known)| (path.clone(), *known)).collect(),
                newest: *newest,
                listing: None,
            };
            seal(writer, &Index { exclude: self.index.exclude.clone(), nodes }, extras, &listing)
        };
        Ok(write().context(|| format!("cannot write the diff's base {path:?}"))?)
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

    pub(super) fn blob(&self, path: &[u8]) -> Option<Blob> {
        self.index.blob(path)
    }

    pub(super) fn listing(&self) -> Result<Listing> {
        let Some((blob, contents)) = self.extras.listing.zip(self.contents.as_ref()) else {
            return Ok(Listing::new());
        };
        let blob = Blob { length: blob.length.min(bundle::MAX_INDEX), ..blob };
        let listing = blob.read(contents).and_then(|bytes| Ok(bundle::decode(&bytes)?.0));
        Ok(listing.context(|| CANNOT_READ)?)
    }

    fn state_of(&self, path: &[u8], listing: &Listing) -> Result<Known> {
        self.index.state_of(path, self.contents.as_ref(), listing)
    }

    /// What this base has at each path at which another one has something else.
    fn where_it_differs(
        &self,
        other: &Index,
        other_contents: &File,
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

    fn state_of(&self, path: &[u8], contents: Option<&File>, listing: &Listing) -> Result<Known> {
        match self.blob(path).zip(contents) {
            Some((blob, contents)) => {
                Ok(Known::Version(Version::of(blob, contents).context(|| CANNOT_READ)?))
            }
            None => Ok(listing.get(path).copied().unwrap_or(Known::Absent)),
        }
    }
}

fn seal(
    mut writer: Writer,
    index: &Index,
    mut extras: Extras,
    listing: &Listing,
) -> io::Result<()> {
    let offset = writer.end();
    writer.append(&bundle::encode(listing)?)?;
    extras.listing = Some(Blob { kind: Kind::File, offset, length: writer.end() - offset });
    writer.seal(&(index, extras)).map(drop)
}
