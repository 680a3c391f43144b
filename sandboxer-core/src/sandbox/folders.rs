//! The workload's folders, as the parts of a snapshot.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::tree::{Pack, transfer};
use sandboxer_guest::wire::{FileAction, FileCall, FolderInfo, Item, Message, Request, Stream};

use crate::backend::{Backend, Capability};
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::model::Listener;
use crate::snapshot::{self, Part, SnapshotStorage, Thawed};
use crate::state::Record;
use crate::task::Cancel;
use crate::{Result, workspace};

/// So many paths fit in a request, however long they are.
const MODES_AT_ONCE: usize = 60;

/// Where each of `parts` is inside. One that the sandbox does not have for itself is left out.
pub(super) async fn locate(
    backend: &dyn Backend,
    channel: &Channel,
    parts: &[Part],
) -> Result<Vec<(Part, FolderInfo)>> {
    let stream = channel.request(Request::Folders)?;
    let Item::Message(Message::Folders(folders)) = within(IDLE_TIMEOUT, stream.recv()).await?
    else {
        return Err(Stream::out_of_turn().into());
    };
    let can = |capability| backend.capabilities().contains(&capability);
    let is_its_own = |part: &&Part| match part {
        Part::Workspace => true,
        // With no isolation, no variable can move this one away from the host's.
        Part::VarTmp => can(Capability::Isolation),
        Part::Home | Part::Tmp => can(Capability::Isolation) || can(Capability::PrivateFolders),
    };
    let located = parts.iter().filter(is_its_own);
    Ok(located.filter_map(|part| Some((*part, part.inside(&folders)?.clone()))).collect())
}

/// A call on one of the workload's folders, as root where there is one.
pub(super) fn on_folder(record: &Record, folder: &FolderInfo, action: FileAction) -> Request {
    Request::File(FileCall { path: folder.path.clone(), action, user: record.superuser() })
}

/// The frozen `tree`, less what would land on a path that is no part of `folder`.
pub(super) fn thaw<'a>(tree: &Path, folder: &'a FolderInfo) -> Result<Thawed<Pack<'a>>> {
    let blocking = in_the_way(tree, folder);
    let fits = move |path: &Path, _| {
        !blocking.contains(path)
            && folder.foreign.iter().all(|it| it != path.as_os_str().as_bytes())
    };
    Thawed::new(tree, Pack::filtered(tree, fits))
}

/// A warning for each link or file of the frozen `tree` that a mount keeps out of `folder`.
pub(super) fn left_out(tree: &Path, folder: &FolderInfo) -> Vec<String> {
    let warning = |path: PathBuf| {
        let path = Path::new(&folder.path).join(path);
        format!(
            "the snapshot's {path:?} was not restored: it is no folder, and a mount lies below it"
        )
    };
    in_the_way(tree, folder).into_iter().map(warning).collect()
}

/// The links and files of the frozen `tree` that lie where `folder` needs a folder, on the way to a mount.
fn in_the_way(tree: &Path, folder: &FolderInfo) -> BTreeSet<PathBuf> {
    let is_no_folder = |it: &&Path| tree.join(it).symlink_metadata().is_ok_and(|it| !it.is_dir());
    let first_on_the_way_to = |mount: &Vec<u8>| {
        let way = Vec::from_iter(Path::new(OsStr::from_bytes(mount)).ancestors().skip(1));
        // From the top, so that no link is followed.
        way.into_iter().rev().find(is_no_folder).map(PathBuf::from)
    };
    folder.foreign.iter().filter_map(first_on_the_way_to).collect()
}

/// For a new sandbox whose workspace has the files of the snapshot in `storage`: gives those their true
/// modes, and restores the other parts. Gives a warning for each part that has no place here.
pub(crate) async fn restore_the_rest(
    backend: &dyn Backend,
    record: &Record,
    channel: &Channel,
    storage: &SnapshotStorage,
    listener: &Listener,
) -> Result<Vec<String>> {
    for modes in snapshot::locked(&storage.tree())?.chunks(MODES_AT_ONCE) {
        let stream = channel.request(record.on_workspace(FileAction::SetModes(modes.into())))?;
        within(IDLE_TIMEOUT, stream.recv_done()).await?;
    }
    let mut warnings = Vec::new();
    if storage.read()?.snapshot.omits.iter().any(|path| path == Path::new("/")) {
        warnings.push(
            "only the workspace, the home, /tmp and /var/tmp were restored: the snapshot has nothing that \
             was written elsewhere, such as a package"
                .into(),
        );
    }
    let has_entries =
        |part: &Part| storage.part(*part).read_dir().is_ok_and(|mut it| it.next().is_some());
    let mut parts = storage.parts();
    parts.retain(|part| *part != Part::Workspace && has_entries(part));
    if parts.is_empty() {
        return Ok(warnings);
    }
    for (part, folder) in locate(backend, channel, &parts).await? {
        parts.retain(|other| *other != part);
        warnings.extend(left_out(&storage.part(part), &folder));
        let stream = channel.request(on_folder(record, &folder, FileAction::Restore))?;
        let (storage, listener) = (storage.clone(), listener.clone());
        let never = Cancel::default();
        let restored = workspace::relayed(stream, &never, move |relay, unwanted| {
            let mut source = thaw(&storage.part(part), &folder)?;
            transfer(&mut source, relay, workspace::observer(&listener, unwanted))?;
            Ok(relay.recv_done()?)
        });
        restored.await?;
    }
    let name = backend.name();
    let warning = |part: &Part| {
        format!(
            "the snapshot's {:?} was not restored: on {name}, this sandbox has none of its own",
            part.shown()
        )
    };
    warnings.extend(parts.iter().map(warning));
    Ok(warnings)
}
