//! Reads a tree, perhaps through a guest that lies: every answer is checked and bounded here.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxer_guest::error::{Fault, FaultKind};
use sandboxer_guest::tree::inventory::{self, Info, Kind, Piece, Query, Reach};
use sandboxer_guest::tree::{Force, MAX_DEPTH, Relay, is_one_name, join};
use sandboxer_guest::wire::{FileAction, FileCall, Request, Stream};

use super::version::{Version, Versioner};
use super::{MAX_BYTES, RelPath, to_path};
use crate::Result;
use crate::connection::{Channel, IDLE_TIMEOUT};
use crate::model::format_size;
use crate::workspace::MAX_ENTRIES;

/// Every path is held in memory.
const MAX_PATH_BYTES: usize = 512 << 20;

const MAX_LINK: usize = 4095;

/// How many bytes of paths go in one request.
const BATCH: usize = 1 << 20;

/// Where a tree is.
pub(crate) enum Place {
    Folder(PathBuf, Force),
    /// A folder of a guest's, and the account to read it as.
    Guest {
        channel: Channel,
        folder: PathBuf,
        user: Option<String>,
    },
}

impl Place {
    /// A guest's workspace.
    pub fn workspace(channel: Channel, user: Option<String>) -> Self {
        Self::Guest { channel, folder: ".".into(), user }
    }
}

pub struct Found {
    pub name: Vec<u8>,
    pub info: Info,
}

/// A step in the fetch of one file or link.
pub enum Fetched<'a> {
    Data(&'a [u8]),
    Whole(Info),
    Missing,
    Denied,
}

pub struct View<'a> {
    place: &'a Place,
    unwanted: &'a AtomicBool,
    entries: u64,
    path_bytes: usize,
    bytes: u64,
}

impl<'a> View<'a> {
    pub fn new(place: &'a Place, unwanted: &'a AtomicBool) -> Self {
        Self { place, unwanted, entries: 0, path_bytes: 0, bytes: 0 }
    }

    /// The entries of each folder, sorted. `None` for one that may not be read.
    pub fn list(&mut self, folders: &[RelPath]) -> Result<Vec<Option<Vec<Found>>>> {
        let mut listings = Vec::new();
        let mut listing = Vec::<Found>::new();
        let mut entries = self.entries;
        let mut path_bytes = self.path_bytes;
        self.ask(Query::List, folders, |index, piece| {
            match piece {
                Piece::Found { name, info }
                    if is_one_name(to_path(name).as_os_str())
                        && listing.last().is_none_or(|last| *last.name < *name) =>
                {
                    entries += 1;
                    path_bytes += folders[index].len() + name.len();
                    listing.push(Found { name: name.into(), info });
                }
                Piece::End(reach) => {
                    let listing = std::mem::take(&mut listing);
                    listings.push((reach != Reach::Denied).then_some(listing));
                }
                _ => return Err(Stream::out_of_turn()),
            }
            match (entries > MAX_ENTRIES, path_bytes > MAX_PATH_BYTES) {
                (true, _) => Err(too_large(format!("{MAX_ENTRIES} entries"))),
                (_, true) => Err(too_large(format_size(MAX_PATH_BYTES as u64) + " of paths")),
                _ => Ok(()),
            }
        })?;
        (self.entries, self.path_bytes) = (entries, path_bytes);
        Ok(listings)
    }

    /// All but the folders below `folders`. Only folders that `enter` accepts are looked into.
    pub fn leaves_below(
        &mut self,
        mut folders: Vec<RelPath>,
        enter: impl Fn(&[u8], &Info) -> bool,
    ) -> Result<Vec<(RelPath, Info)>> {
        let mut leaves = Vec::new();
        while !folders.is_empty() {
            let level = std::mem::take(&mut folders);
            for (listing, folder) in self.list(&level)?.into_iter().zip(&level) {
                let is_deepest = to_path(folder).components().count() + 1 >= MAX_DEPTH;
                for Found { name, info } in listing.into_iter().flatten() {
                    let path = join(folder, &name);
                    if info.kind != Kind::Folder {
                        leaves.push((path, info));
                    } else if !is_deepest && enter(&path, &info) {
                        folders.push(path);
                    }
                }
            }
        }
        Ok(leaves)
    }

    /// What is at each path. `None` unless it is a file or a link that can be read.
    pub fn versions(&mut self, paths: &[RelPath]) -> Result<Vec<Option<Version>>> {
        let mut versions = Vec::with_capacity(paths.len());
        let mut versioner = Versioner::default();
        self.fetch(paths, |_, fetched| {
            match fetched {
                Fetched::Data(data) => versioner.update(data),
                Fetched::Whole(info) => versions.push(Some(versioner.finish(info.kind))),
                Fetched::Missing | Fetched::Denied => {
                    versioner = Versioner::default();
                    versions.push(None);
                }
            }
            Ok(())
        })?;
        Ok(versions)
    }

    /// Gives `take` the contents of each path in turn, with its index, and then how that went.
    pub fn fetch(
        &mut self,
        paths: &[RelPath],
        mut take: impl FnMut(usize, Fetched) -> Result<(), Fault>,
    ) -> Result<()> {
        let mut current = None::<Info>;
        let mut length = 0;
        let mut bytes = self.bytes;
        self.ask(Query::Fetch, paths, |index, piece| match (piece, current) {
            (Piece::Found { info: Info { kind: Kind::Folder | Kind::Special, .. }, .. }, _) => {
                Err(Stream::out_of_turn())
            }
            (Piece::Found { info, .. }, None) => {
                (current, length) = (Some(info), 0);
                Ok(())
            }
            (Piece::Data(data @ [_, ..]), Some(Info { kind, .. })) => {
                length += data.len();
                if kind == Kind::Link && length > MAX_LINK {
                    return Err(Stream::out_of_turn());
                }
                bytes += data.len() as u64;
                if bytes > MAX_BYTES {
                    return Err(too_large(
                        format_size(MAX_BYTES) + " to compare, not counting what is ignored",
                    ));
                }
                take(index, Fetched::Data(data))
            }
            (Piece::End(reach), _) => match (reach, current.take()) {
                (Reach::Whole, Some(info)) => take(index, Fetched::Whole(info)),
                (Reach::Denied, _) => take(index, Fetched::Denied),
                _ => take(index, Fetched::Missing),
            },
            _ => Err(Stream::out_of_turn()),
        })?;
        self.bytes = bytes;
        Ok(())
    }

    /// The contents of each path. One that is no regular file, or does not fit in what is left of
    /// `budget`, reads as empty.
    pub fn read(&mut self, paths: &[RelPath], budget: &mut usize) -> Result<Vec<Vec<u8>>> {
        let mut files = Vec::new();
        let mut file = Some(Vec::new());
        self.fetch(paths, |_, fetched| {
            if let Fetched::Data(data) = fetched {
                file = file.take().filter(|file| file.len() + data.len() <= *budget);
                file.iter_mut().for_each(|file| file.extend_from_slice(data));
            } else {
                let is_file = matches!(fetched, Fetched::Whole(info) if info.kind != Kind::Link);
                let file = file.replace(Vec::new()).filter(|_| is_file).unwrap_or_default();
                *budget -= file.len();
                files.push(file);
            }
            Ok(())
        })?;
        Ok(files)
    }

    /// Sends `query` in batches. On success, `take` has had exactly one `End` for each path.
    fn ask(
        &self,
        query: fn(Vec<RelPath>) -> Query,
        paths: &[RelPath],
        mut take: impl FnMut(usize, Piece) -> Result<(), Fault>,
    ) -> Result<()> {
        let mut next = 0;
        while next < paths.len() {
            let mut size = 0;
            let fits = |path: &&RelPath| {
                size += path.len() + 4;
                size <= BATCH
            };
            let batch: Vec<_> = paths[next..].iter().take_while(fits).cloned().collect();
            let end = next + batch.len();
            let mut take = |piece: Piece| {
                if self.unwanted.load(Ordering::Relaxed) || next == end {
                    return Err(Stream::out_of_turn());
                }
                let index = next;
                next += usize::from(matches!(piece, Piece::End(_)));
                take(index, piece)
            };
            match self.place {
                Place::Folder(root, force) => {
                    inventory::answer(root, &query(batch), *force, &mut take)?
                }
                Place::Guest { channel, folder, user } => {
                    let stream = channel.request(Request::File(FileCall {
                        path: folder.into(),
                        action: FileAction::Ask(query(batch)),
                        user: user.clone(),
                    }))?;
                    inventory::receive(&Relay::new(&stream, Some(IDLE_TIMEOUT)), &mut take)?;
                }
            }
            if next < end {
                return Err(Stream::out_of_turn().into());
            }
        }
        Ok(())
    }
}

fn too_large(what: String) -> Fault {
    Fault::new(FaultKind::TooLarge, format!("the workspace has more than {what}"))
}
