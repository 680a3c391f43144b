//! Compares a tree with a base. Only a file whose stamp differs is read.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::bundle::{self, Blob, Writer};
use sandboxer_guest::tree::inventory::{Info, Kind, Stamp};
use sandboxer_guest::tree::{MAX_OMITTED, Mtime, ancestors};

use super::baseline::Baseline;
use super::diff::{Commits, Contents, Delta, Origin};
use super::draft::Draft;
use super::git::repository::{Indexes, Outer};
use super::git::{branches, encoding, marks};
use super::left_out::gitignore::Rules;
use super::left_out::ignored::{self, Gone, Listing};
use super::left_out::walk::{Seen, walk};
use super::node::Node;
use super::version::Known;
use super::view::{Fetched, Place, View};
use super::{Diff, RelPath, to_mtime, to_path};
use crate::state::StateDir;
use crate::workspace::Selection;
use crate::{Error, ErrorCode, Result};

/// Stamps at which files were found equal to the base, besides those that the base has. Each holds only
/// until a sync moves the base at its path.
type Stamps = HashMap<RelPath, (Stamp, Option<Mtime>)>;

const CANNOT_KEEP: &str = "cannot keep the diff";

/// What to compare, beyond the tree and its base.
#[derive(Default)]
pub(crate) struct Scope {
    /// Whether ignored files count.
    pub ignored: bool,
    /// Paths that an earlier apply wrote. The diff holds them even if they are as in the base again.
    pub applied: BTreeSet<RelPath>,
    /// A file that spares the next comparison with this base some reading. It may be lost.
    pub stamps: Option<PathBuf>,
    pub origin: Origin,
    /// How far the times of the tree's files may be behind this host's clock.
    pub clock_lag: Duration,
    /// Set if the tree is the source repo. What a copy of that would leave out is left out, and so are the
    /// objects of commits.
    pub source: Option<Selection>,
}

impl Scope {
    fn on_our_clock(&self, at: Mtime) -> Mtime {
        let theirs = jiff::Timestamp::new(at.seconds, at.nanos as i32);
        theirs.and_then(|at| at.checked_add(self.clock_lag)).map_or(at, to_mtime)
    }

    /// Whether the file that the tree has at `path` is compared.
    pub fn includes(&self, path: &[u8]) -> bool {
        self.origin.covers(path)
            && self.source.as_ref().is_none_or(|source| source.copies_as_it_is(to_path(path)))
    }
}

/// `file` is empty, and is to hold the diff's contents.
pub(crate) fn compare(
    place: &Place,
    base: &Baseline,
    scope: &Scope,
    file: File,
    state: StateDir,
    unwanted: &AtomicBool,
) -> Result<Diff> {
    let view = &mut View::new(place, unwanted);
    let read_stamps = |path| bundle::index(&File::open(path).ok()?).ok();
    let mut comparison = Comparison {
        base,
        scope,
        listing: None,
        equal: scope.stamps.as_ref().and_then(read_stamps).unwrap_or_default(),
        candidates: BTreeSet::new(),
        gone: BTreeSet::new(),
        first_names: HashMap::new(),
        other_names: Vec::new(),
        private_folders: BTreeMap::new(),
        omitted: Vec::new(),
        ignored: Vec::new(),
        mixed_folders: HashSet::new(),
    };
    let repositories = comparison.classify_paths(view)?;
    comparison.look_into_ignored(view)?;
    comparison.narrow();

    let mut draft = Draft::new(file, base.contents.as_ref());
    let deltas = comparison.read(view, &mut draft)?;
    let mut commits = Vec::new();
    // A commit holds other paths too.
    for top in repositories.into_iter().filter(|_| scope.origin.paths.is_empty()) {
        commits.extend(match &scope.source {
            Some(source) => moved_in_source(source.root(), base, top, unwanted)?,
            None => comparison.commits(view, &mut draft, top)?,
        });
    }

    let ignored = comparison.names_of_ignored(&deltas);
    let Comparison { mut omitted, private_folders, .. } = comparison;
    omitted.sort();
    omitted.extend(ignored);
    omitted.truncate(MAX_OMITTED);
    let top_refs = base.extras.refs.get(&b""[..]);
    let reverted = deltas.iter().filter(|it| !it.is_change && scope.applied.contains(&it.path));
    let contents = Contents {
        reverted: reverted.map(|delta| delta.path.clone()).collect(),
        encodings: encoding::of_changes(base, &deltas)?,
        deltas,
        private_folders,
        commits,
        omitted,
        base_commit: top_refs.and_then(|refs| marks::real(refs).next()).map(|(_, id)| id.clone()),
        origin: scope.origin.clone(),
    };
    let bundle = draft.writer.seal(&contents).context(|| CANNOT_KEEP)?;
    Ok(Diff::new(bundle, contents, state))
}

struct Comparison<'a> {
    base: &'a Baseline,
    scope: &'a Scope,
    /// The ignored files of the base, read on first use.
    listing: Option<Listing>,
    equal: Stamps,
    /// The paths to read.
    candidates: BTreeSet<RelPath>,
    /// The files of the base that are no longer there.
    gone: BTreeSet<&'a RelPath>,
    /// The first path of each file that has hard links, by device and inode.
    first_names: HashMap<(u64, u64), RelPath>,
    other_names: Vec<(RelPath, (u64, u64))>,
    private_folders: BTreeMap<RelPath, u32>,
    omitted: Vec<RelPath>,
    /// The ignored paths that have not been looked into.
    ignored: Vec<(RelPath, Info)>,
    /// The folders that hold a file which is not ignored. Empty if nothing is ignored.
    mixed_folders: HashSet<RelPath>,
}

impl Comparison<'_> {
    /// Walks the tree, and gives the tops of its repositories.
    fn classify_paths(&mut self, view: &mut View) -> Result<BTreeSet<RelPath>> {
        let Baseline { index, extras, .. } = self.base;
        let outer = self.scope.origin.source.as_deref().and_then(Outer::of);
        let mut indexes = Indexes::new(outer.as_ref());
        let mut rules = Rules::new(&index.exclude, &extras.outer_rules);
        let seen = walk(view, &index.nodes, &mut rules, &mut indexes)?;
        self.check_paths(&seen)?;
        let mut present = HashSet::with_capacity(seen.len());
        let mut unknown = HashSet::new();
        for (path, seen) in &seen {
            match seen {
                Seen::Leaf(info) => {
                    present.insert(&path[..]);
                    self.note_hard_link(path, info);
                    let is_same = match index.nodes.get(path) {
                        Some(Node::Leaf(_, then)) => info.stamp.is_some_and(|stamp| {
                            *then == Some(stamp)
                                || self.equal.get(path) == Some(&(stamp, self.base.synced_at(path)))
                        }),
                        // A rule that is gone does not make a change of a file that it had covered.
                        _ => {
                            self.is_as_listed(path, info)?
                                && !indexes.cover(view, rules.repository_of(path), path)?
                        }
                    };
                    if !is_same {
                        self.candidates.insert(path.clone());
                    }
                }
                Seen::Folder { mode } if mode & 0o055 != 0o055 => {
                    self.private_folders.insert(path.clone(), *mode);
                }
                Seen::Folder { .. } => {}
                Seen::Ignored(info) if self.is_as_listed(path, info)? => {}
                Seen::Ignored(info) => self.ignored.push((path.clone(), *info)),
                Seen::Unfit => self.omitted.push(path.clone()),
                Seen::Unknown => {
                    unknown.insert(&path[..]);
                    self.omitted.push(path.clone());
                }
            }
        }
        if !self.ignored.is_empty() {
            let folders: HashSet<_> = present.iter().flat_map(|path| ancestors(path)).collect();
            self.mixed_folders = folders.into_iter().map(Vec::from).collect();
        }
        let is_unknown =
            |path| unknown.contains(path) || ancestors(path).any(|it| unknown.contains(it));
        for (path, node) in &index.nodes {
            if matches!(node, Node::Leaf(..)) && !present.contains(&path[..]) && !is_unknown(path) {
                self.gone.insert(path);
            }
        }
        Ok(rules.into_repositories())
    }

    /// Fails if the diff is narrowed to a path that neither the tree nor the base has: that is a slip.
    fn check_paths(&self, seen: &[(RelPath, Seen)]) -> Result<()> {
        for wanted in &self.scope.origin.paths {
            let matches = |(path, seen): &(RelPath, Seen)| {
                path == wanted
                    || matches!(seen, Seen::Ignored(_)) && ancestors(wanted).any(|it| it == path)
            };
            let was_applied =
                self.scope.applied.iter().any(|it| to_path(it).starts_with(to_path(wanted)));
            if !self.base.index.nodes.contains_key(wanted)
                && !was_applied
                && !seen.iter().any(matches)
            {
                let message =
                    format!("neither the workspace nor its base has {:?}", to_path(wanted));
                return Err(Error::new(ErrorCode::FileNotFound, message));
            }
        }
        Ok(())
    }

    /// Drops the paths that the scope leaves out.
    fn narrow(&mut self) {
        let scope = self.scope;
        self.candidates.retain(|path| scope.includes(path));
        self.first_names.retain(|_, path| scope.includes(path));
        self.gone.retain(|path| scope.origin.covers(path));
        self.omitted.retain(|path| scope.includes(path));
        self.ignored.retain(|(path, _)| scope.origin.covers(path));
    }

    /// The ignored paths, as `git status --ignored` lists them: a wholly ignored folder is one entry.
    fn names_of_ignored(&self, deltas: &[Delta]) -> BTreeSet<RelPath> {
        let changed: HashSet<_> = deltas.iter().flat_map(|delta| ancestors(&delta.path)).collect();
        let is_all_ignored =
            |folder: &&[u8]| !self.mixed_folders.contains(*folder) && !changed.contains(folder);
        let name = |(path, info): &(RelPath, Info)| {
            let outermost = ancestors(path).filter(is_all_ignored).min_by_key(|it| it.len());
            match outermost.or((info.kind == Kind::Folder).then_some(path)) {
                Some(folder) => [folder, b"/"].concat(),
                None => path.clone(),
            }
        };
        self.ignored.iter().map(name).collect()
    }

    fn note_hard_link(&mut self, path: &RelPath, info: &Info) {
        if info.has_other_names && info.kind != Kind::Link {
            let inode = (info.device, info.inode);
            self.other_names.push((path.clone(), inode));
            let first = self.first_names.entry(inode).or_insert(path.clone());
            if path < first {
                first.clone_from(path);
            }
        }
    }

    fn listed(&mut self, path: &[u8]) -> Result<Option<Known>> {
        if self.listing.is_none() {
            self.listing = Some(self.base.listing()?);
        }
        Ok(self.listing.as_ref().and_then(|listing| listing.get(path).copied()))
    }

    /// Whether `path` was ignored in the base, and has not changed since.
    fn is_as_listed(&mut self, path: &[u8], info: &Info) -> Result<bool> {
        Ok(info.kind != Kind::Folder && self.listed(path)? == Some(Known::listed(info)))
    }

    /// Finds the ignored files that count: all that have changed if they are asked for, and otherwise
    /// those that a deleted file was moved to.
    fn look_into_ignored(&mut self, view: &mut View) -> Result<()> {
        if !self.scope.ignored && self.gone.is_empty() {
            return Ok(());
        }
        let mut new = Vec::new();
        for (path, info) in ignored::list(view, &self.ignored)? {
            if !self.is_as_listed(&path, &info)? {
                new.push((path, info));
            }
        }
        if self.scope.ignored {
            self.ignored.clear();
            for (path, info) in new {
                self.note_hard_link(&path, &info);
                self.candidates.insert(path);
            }
        } else if let Some(contents) = &self.base.contents {
            let describe = |path: &&'_ RelPath| match self.base.index.nodes.get_key_value(*path)? {
                (path, &Node::Leaf(blob, stamp)) => Some(Gone { path, blob, stamp }),
                _ => None,
            };
            let gone: Vec<_> = self.gone.iter().filter_map(describe).collect();
            let newest = self.base.extras.newest;
            self.candidates.extend(ignored::moved(view, &gone, contents, newest, &new)?);
        }
        Ok(())
    }

    /// The first path of each file that has gained a hard link.
    fn hard_link_targets(&self) -> impl Iterator<Item = RelPath> {
        let new = self
            .other_names
            .iter()
            .filter(|(path, _)| self.candidates.contains(path) && self.base.blob(path).is_none());
        new.filter_map(|(_, inode)| self.first_names.get(inode).cloned())
    }

    /// The deltas, sorted by path.
    fn read(&mut self, view: &mut View, draft: &mut Draft) -> Result<Vec<Delta>> {
        let Scope { applied, stamps, .. } = self.scope;
        // An apply makes a hard link only to a path that it has checked.
        let first_names = BTreeSet::from_iter(self.hard_link_targets());
        let pinned = |path| applied.contains(path) || first_names.contains(path);
        let paths = BTreeSet::from_iter(self.candidates.iter().chain(applied).chain(&first_names));
        let paths: Vec<_> = paths.into_iter().cloned().collect();
        let base = self.base;
        let mut found = Vec::new();
        let mut has_new_stamps = false;
        view.fetch(&paths, |index, fetched| {
            let path = &paths[index];
            let old = base.blob(path);
            let info = match fetched {
                Fetched::Data(data) => return draft.feed(old, data).context(|| CANNOT_KEEP),
                Fetched::Denied => {
                    self.omitted.push(path.clone());
                    return draft.skip().context(|| CANNOT_KEEP);
                }
                Fetched::Missing => None,
                Fetched::Whole(info) => Some(info),
            };
            self.gone.remove(path);
            let kind = info.map(|info| info.kind);
            let differs = draft.differs(old, kind);
            if let Some(stamp) = info.and_then(|info| info.stamp).filter(|_| !differs) {
                let known = (stamp, base.synced_at(path));
                has_new_stamps |= self.equal.insert(path.clone(), known) != Some(known);
            }
            if !differs && !pinned(path) {
                return draft.skip_unchanged(old).context(|| CANNOT_KEEP);
            }
            found.push((path, draft.keep(old, kind).context(|| CANNOT_KEEP)?, info, differs));
            Ok(())
        })?;
        for path in std::mem::take(&mut self.gone) {
            let blobs = draft.keep(base.blob(path), None).context(|| CANNOT_KEEP)?;
            found.push((path, blobs, None, true));
        }
        // Before the stamps are kept: they spare the next diff from reading these blobs.
        draft.verify_base()?;
        if let Some(path) = stamps.as_deref().filter(|_| has_new_stamps) {
            let _ = write_stamps(path, &self.equal);
        }

        found.sort_by_key(|(path, ..)| *path);
        let mut deltas = Vec::with_capacity(found.len());
        for (path, [old, new], info, differs) in found {
            let listed = self.listed(path)?;
            let is_as_listed = listed.is_some() && listed == info.as_ref().map(Known::listed);
            let first_name = info.and_then(|info| self.first_names.get(&(info.device, info.inode)));
            deltas.push(Delta {
                path: path.clone(),
                old,
                new,
                mode: info.map_or(0, |info| info.mode),
                written: info.map(|info| self.scope.on_our_clock(info.changed)),
                same_as: first_name.filter(|first| *first != path).cloned(),
                copied: listed.iter().chain(base.extras.copied.get(path)).copied().collect(),
                is_change: differs && (!is_as_listed || self.candidates.contains(path)),
            });
        }
        let changed: HashSet<_> = deltas.iter().map(|delta| &delta.path).collect();
        self.ignored.retain(|(path, info)| info.kind == Kind::Folder || !changed.contains(path));
        Ok(deltas)
    }

    /// `None` if no ref of the repository at `top` has been made or moved.
    fn commits(&self, view: &mut View, draft: &mut Draft, top: RelPath) -> Result<Option<Commits>> {
        let mut refs = branches::read(view, &top)?;
        let before = self.base.extras.refs.get(&top);
        if let Some(before) = before {
            refs.retain(|name, id| before.get(name) != Some(id));
        }
        if refs.is_empty() {
            return Ok(None);
        }
        let source = self.scope.origin.source.as_deref();
        let objects = branches::new_objects(view, &top, source)?;
        let lfs_objects = branches::new_lfs_objects(view, &top, source)?;
        Ok(Some(Commits {
            refs,
            objects: keep_objects(view, draft, objects)?,
            lfs_objects: keep_objects(view, draft, lfs_objects)?,
            is_of_subfolder: before.is_some_and(|marks| marks.contains_key(marks::SOURCE_COMMIT)),
            top,
        }))
    }
}

/// Puts these files of a git directory into the diff. Each is given by its path, and has a name.
fn keep_objects(
    view: &mut View,
    draft: &mut Draft,
    files: Vec<(RelPath, String)>,
) -> Result<Vec<(String, Blob)>> {
    let (paths, names): (Vec<_>, Vec<_>) = files.into_iter().unzip();
    let mut objects = Vec::new();
    view.fetch(&paths, |index, fetched| {
        let taken = match fetched {
            Fetched::Data(data) => draft.feed(None, data),
            Fetched::Whole(_) => draft.keep(None, Some(Kind::File)).map(|[_, blob]| {
                objects.extend(blob.map(|blob| (names[index].clone(), blob)));
            }),
            Fetched::Missing | Fetched::Denied => draft.skip(),
        };
        taken.context(|| format!("cannot keep {:?}", to_path(&paths[index])))
    })?;
    Ok(objects)
}

/// The refs of the source's repository at `top` that differ from the base, and its `HEAD` if that does.
fn moved_in_source(
    source: &Path,
    base: &Baseline,
    top: RelPath,
    unwanted: &AtomicBool,
) -> Result<Option<Commits>> {
    let mut refs =
        branches::refs_on_host(&source.join(to_path(&top)), source, unwanted)?.unwrap_or_default();
    if let Some(before) = base.extras.refs.get(&top) {
        // Not every base knows what was checked out.
        refs.retain(|name, id| {
            before.get(name).map_or(name != marks::SOURCE_HEAD, |old| old != id)
        });
    }
    Ok((!refs.is_empty()).then(|| Commits { top, refs, ..Commits::default() }))
}

fn write_stamps(path: &Path, stamps: &Stamps) -> io::Result<()> {
    let (file, name) = tempfile::NamedTempFile::new_in(path.with_file_name(""))?.into_parts();
    Writer::new(file).seal(stamps)?;
    Ok(name.persist(path)?)
}
