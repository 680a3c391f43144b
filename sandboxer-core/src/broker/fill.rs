//! What a new sandbox's workspace starts with, and the base that its diffs start from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::tree::Tally;
use sandboxer_guest::wire::{FileAction, FileCall, Item, Message, Request};

use super::provision::{CreateRequest, Unfinished};
use super::restore::Restore;
use crate::backend::{Backend, Capability, PendingCopy};
use crate::changes::{Baseline, Outer, Place};
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::host::unprivileged_id;
use crate::profile::WorkspaceMode;
use crate::snapshot::{self, SnapshotStorage, share_base};
use crate::state::{Base, Lock, SNAPSHOTS, remove_tree};
use crate::task::blocking;
use crate::workspace::git::settings::Settings;
use crate::workspace::git::subfolder::{self, Subfolder};
use crate::workspace::{self, ForGit, LeftOut, Selection, View};
use crate::{Error, ErrorCode, Result};

/// In the sandbox's folder of changes, while `setup` runs.
const BEFORE_SETUP: &str = "before-setup";

/// Whether a failed capture only means that the sandbox will have no diff.
fn rules_out_a_base(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::TooLarge | ErrorCode::PermissionDenied)
}

/// Lets later sandboxes have this base too.
fn offer_base(base: &Path, shared: &Path) -> std::io::Result<()> {
    crate::state::sync(base)?;
    std::fs::create_dir_all(shared.with_file_name(""))?;
    std::fs::hard_link(base, shared)
}

impl Unfinished {
    /// Before there is a sandbox: settles what it rests on, and gives what is to be copied into it.
    pub(super) async fn gather(
        &mut self,
        backend: &dyn Backend,
        request: &CreateRequest,
    ) -> Result<Option<Selection>> {
        let mode = request.profile.workspace.mode;
        match (&request.restore, &request.source) {
            (Some(Restore::Tree(storage)), _) => {
                self.rest_on(storage).await?;
                Ok((mode == WorkspaceMode::Copy).then(|| Selection::all(&storage.tree())))
            }
            (Some(Restore::Saved(storage)), _) => {
                self.rest_on(storage).await?;
                Ok(None)
            }
            (None, Some(source)) => {
                let files = self.select(backend, source, request).await?;
                match mode {
                    WorkspaceMode::Copy => return Ok(Some(files)),
                    WorkspaceMode::Layered => self.rest_on_repo(files, request).await?,
                    WorkspaceMode::Bind => self.guard_bound(backend, files).await?,
                }
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    async fn select(
        &mut self,
        backend: &dyn Backend,
        source: &Path,
        CreateRequest { profile, .. }: &CreateRequest,
    ) -> Result<Selection> {
        let shown: Vec<_> =
            profile.read_only.iter().chain(self.record.plan.tools.in_place()).cloned().collect();
        let view = match backend.capabilities() {
            can if !can.contains(&Capability::Isolation) => View::Everything,
            can if can.contains(&Capability::HostPaths) => View::Paths(&shown),
            _ => View::Nothing,
        };
        let files = Selection::new(source, self.manager.state().path()).resolved();
        let mut files = files.without_credentials_but(&profile.workspace.include)?;
        files.exclude(&profile.workspace.exclude)?;
        let is_copy = profile.workspace.mode != WorkspaceMode::Bind;
        if is_copy {
            let for_git = self.prepare_git(&files).await?;
            files = files.with_working_git(for_git);
        }
        self.record.warnings.extend(workspace::advise(&mut files, &view, is_copy));
        Ok(files)
    }

    /// What the copy of a repo needs so that git works in it as it does in the source.
    async fn prepare_git(&mut self, files: &Selection) -> Result<ForGit> {
        let state = self.manager.state();
        let source = files.root();
        let Some(top) = subfolder::top_of(source) else { return Ok(ForGit::default()) };
        let mut for_git = ForGit { settings: Settings::of(state, top).await?, repository: None };
        if top != source
            && files.copies_folder(".git/objects".as_ref())
            && let Some(inherited) = Outer::of(source).and_then(|outer| outer.inherited())
            && let Some(subfolder) = Subfolder::of(state, source)?
        {
            match subfolder.make_repository(state, &inherited, &for_git.settings).await {
                Err(error) if error.code() == ErrorCode::BackendFailed => {
                    self.record.warnings.push(format!(
"git will not work inside: cannot read the enclosing repository {top:?}: {}",
error.message()
));
                }
                made => for_git.repository = made?,
            }
        }
        Ok(for_git)
    }

    /// Settles what is shown in place of a bound folder's credentials, hooks and git configuration.
    async fn guard_bound(&mut self, backend: &dyn Backend, files: Selection) -> Result<()> {
        // No other backend mounts the covers, so its status must not claim that they hold.
        if !matches!(backend.name(), "namespace" | "bwrap") {
            return Ok(());
        }
        workspace::bound::check(files.root(), &self.manager.state().with_neighbours())?;
        let left_out = files.left_out();
        let folder = self.folder.clone();
        let writing = Arc::clone(&self.writing).lock_owned().await;
        let prepared = blocking(move |unwanted| {
            let _writing = writing;
            workspace::bound::prepare(&files, &folder, unprivileged_id()?, unwanted)
        });
        self.record.warnings.extend(prepared.await?);
        self.note_left_out(&left_out);
        Ok(())
    }

    pub(super) fn note_left_out(&mut self, left_out: &LeftOut) {
        let credentials = left_out.credentials();
        self.record.withheld = credentials.iter().map(|it| it.to_string_lossy().into()).collect();
        self.record.warnings.extend(left_out.warning());
    }

    /// Records that the sandbox needs `storage`, which is then kept for as long as the sandbox is.
    async fn rest_on(&mut self, storage: &SnapshotStorage) -> Result<()> {
        let lock = self.lock().await?;
        self.record.storage = Some(storage.key().into());
        self.folder.write(&lock, &self.record)?;
        storage.add_user(&self.folder)
    }

    /// Rests the sandbox on a frozen copy of the repo: an earlier one, if the repo has not changed since.
    async fn rest_on_repo(&mut self, files: Selection, request: &CreateRequest) -> Result<()> {
        let manager = self.manager.clone();
        let (files, name) = blocking(move |_| {
            let name = snapshot::fingerprint(&files)?;
            // The same files make another tree if other secrets are taken out of them.
            let scrubbed: Vec<_> = files.scrub_git_files()?.into_keys().collect();
            let hash = |name| blake3::hash(format!("{name}{scrubbed:?}").as_bytes());
            Ok((files, name.map(|name| format!(".{}", hash(name).to_hex()))))
        })
        .await?;
        self.note_left_out(&files.left_out());
        let names = manager.names();
        let existing = async || match name.as_ref().and_then(|name| Some((name, names.key(name)?)))
        {
            Some((name, key)) => names.open(name, &key).await,
            None => Ok(None),
        };
        if let Some(storage) = existing().await? {
            return self.rest_on(&storage).await;
        }
        // Of many creates that start together, one copies and the others wait for it.
        let _turn = Lock::on_path(&manager.state().make(SNAPSHOTS)?).await?;
        if let Some(storage) = existing().await? {
            return self.rest_on(&storage).await;
        }

        let storage = SnapshotStorage::new(manager.state()).await?;
        self.rest_on(&storage).await?;
        let (filled, listener) = (storage.clone(), request.listener.clone());
        let writing = Arc::clone(&self.writing).lock_owned().await;
        let frozen = blocking(move |unwanted| {
            let (_writing, filled) = (writing, filled);
            Ok(snapshot::freeze(
                &mut files.copied(),
                &filled.tree(),
                u64::MAX,
                &listener,
                unwanted,
            )?)
        });
        self.note_copy(frozen.await)?;
        match name {
            Some(name) => names.set(&names.lock().await?, &name, &storage),
            None => Ok(()),
        }
    }

    #[tracing::instrument(level = "debug", skip_all)]
    pub(super) async fn fill(
        &mut self,
        files: Selection,
        host_workspace: Option<PathBuf>,
        guest: Option<&Channel>,
        CreateRequest { listener, .. }: &CreateRequest,
    ) -> Result<()> {
        let copied = match (host_workspace, guest) {
            (Some(folder), _) => {
                let writing = Arc::clone(&self.writing).lock_owned().await;
                workspace::copy(files, folder, listener.clone(), writing).await
            }
            (None, Some(guest)) => {
                let upload = self.record.on_workspace(FileAction::Upload);
                workspace::upload(files, guest.request(upload)?, listener.clone(), None).await
            }
            // A backend with no guest sees to the source itself.
            _ => return Ok(()),
        };
        self.note_copy(copied)
    }

    fn note_copy(&mut self, copied: Result<Tally>) -> Result<()> {
        let copy = PendingCopy::default();
        copy.delivered(copied)?;
        self.record.warnings.extend(copy.warning());
        Ok(())
    }

    /// Whether the image has files in the workspace. It removes them if a snapshot's are to go there, or those of a
    /// service's bind.
    pub(super) async fn has_files_of_the_image(
        &self,
        guest: &Channel,
        request: &CreateRequest,
        is_to_be_filled: bool,
    ) -> Result<bool> {
        let is_bare = request.source.is_none() && request.restore.is_none();
        let is_filled = matches!(request.restore, Some(Restore::Saved(_) | Restore::Foreign));
        // Nothing would come of the answer.
        if is_filled || is_bare && self.record.plan.workdir == Path::new(WORKDIR) {
            return Ok(false);
        }
        let is_bind = self.record.plan.service.is_some() && request.source.is_some();
        if request.restore.is_none() && !is_bind {
            let stream = guest.request(self.record.on_workspace(FileAction::List))?;
            return Ok(matches!(
                within(IDLE_TIMEOUT, stream.recv()).await?,
                Item::Message(Message::Info(_))
            ));
        }
        // A backend that has taken the copy for itself has put those there.
        if is_to_be_filled {
            self.clear_workspace(guest).await?;
        }
        Ok(false)
    }

    /// A service's volumes stay, and so do the folders on the way to them.
    async fn clear_workspace(&self, guest: &Channel) -> Result<()> {
        let plan = &self.record.plan;
        let own = plan.service.iter().flat_map(|service| &service.folders);
        let kept: Vec<_> =
            own.chain(plan.volumes().iter().map(|it| &it.target)).map(Path::new).collect();
        let call = |path: &Path, action| {
            let user = self.record.superuser();
            guest.request(Request::File(FileCall { path: path.into(), action, user }))
        };
        let mut folders = vec![plan.workdir.clone()];
        while let Some(folder) = folders.pop() {
            let (stream, mut paths) = (call(&folder, FileAction::List)?, Vec::new());
            while let Item::Message(Message::Info(entry)) =
                within(IDLE_TIMEOUT, stream.recv()).await?
            {
                paths.push(folder.join(entry.name));
            }
            for path in paths.into_iter().filter(|path| !kept.contains(&path.as_path())) {
                if kept.iter().any(|volume| volume.starts_with(&path)) {
                    folders.push(path);
                } else {
                    let stream = call(&path, FileAction::Remove { recursive: true })?;
                    within(IDLE_TIMEOUT, stream.recv_done()).await?;
                }
            }
        }
        Ok(())
    }

    /// Captures the workspace before `setup`, so that an apply and a sync can tell the host's files as copied.
    pub(super) async fn note_what_was_copied(
        &self,
        guest: &Channel,
        request: &CreateRequest,
        has_files_of_the_image: bool,
    ) -> Result<()> {
        let path = self.folder.changes().join(BEFORE_SETUP);
        match self.capture(guest, request, path.clone()).await {
            // The base will then fail too, and say so.
            Err(error) if rules_out_a_base(&error) => return Ok(()),
            captured => captured?,
        }
        let Some(source) = request.source.clone().filter(|_| has_files_of_the_image) else {
            return Ok(());
        };
        // A sync would take a file that only the image has for one that the source has deleted.
        blocking(move |_| {
            let all = Baseline::open(&path)?;
            remove_tree(&path)?;
            all.copy_part(&path, |file| source.join(file).symlink_metadata().is_ok())
        })
        .await
    }

    async fn capture(&self, guest: &Channel, request: &CreateRequest, to: PathBuf) -> Result<()> {
        let place = Place::workspace(guest.clone(), self.record.superuser());
        let changes = self.folder.changes();
        let outer = request.source.as_deref().and_then(Outer::of);
        let writing = Arc::clone(&self.writing).lock_owned().await;
        let captured = blocking(move |unwanted| {
            let _writing = writing;
            std::fs::create_dir_all(&changes).context(|| format!("cannot make {changes:?}"))?;
            let earlier = changes.join(BEFORE_SETUP);
            let before_setup = earlier.exists().then(|| Baseline::open(&earlier)).transpose()?;
            Baseline::capture(&place, outer.as_ref(), before_setup.as_ref(), &to, unwanted)?;
            before_setup.map_or(Ok(()), |_| remove_tree(&earlier))
        });
        captured.await
    }

    /// Settles what diffs start from. `began_empty` says that the backend made an empty workspace.
    #[tracing::instrument(level = "debug", skip_all)]
    pub(super) async fn take_base(
        &mut self,
        guest: &Channel,
        began_empty: bool,
        request: &CreateRequest,
    ) -> Result<Base> {
        if let (Some(Restore::Tree(storage) | Restore::Saved(storage)), Some(base)) =
            (&request.restore, request.parent.as_ref().and_then(|parent| parent.base))
        {
            if base == Base::Captured {
                storage.share_first_baseline(&self.folder.baseline())?;
            }
            return Ok(base);
        }
        let is_frozen =
            self.record.storage.is_some() && !matches!(request.restore, Some(Restore::Saved(_)));
        match (began_empty && request.profile.setup.is_empty(), is_frozen, &request.source) {
            (true, true, _) => return Ok(Base::Frozen),
            (true, false, None) => return Ok(Base::Empty),
            _ => {}
        }
        let is_image_alone = request.source.is_none()
            && request.restore.is_none()
            && request.profile.setup.is_empty()
            && !self.record.plan.has_volume_in_workspace();
        let layered = self.manager.backend_for(&self.record)?.layered().filter(|_| is_image_alone);
        let shared =
            layered.map(|it| it.shared_base(&self.manager.context(&self.record))).transpose()?;
        if let Some(shared) = shared.as_ref().filter(|path| path.exists()) {
            let changes = self.folder.changes();
            std::fs::create_dir(&changes).context(|| format!("cannot make {changes:?}"))?;
            return share_base(shared, &self.folder.baseline()).map(|()| Base::Captured);
        }
        match self.capture(guest, request, self.folder.baseline()).await {
            Err(error) if rules_out_a_base(&error) => {
                self.record.warnings.push(format!("diff will not work: {error}"));
                Ok(Base::Missing)
            }
            captured => {
                captured?;
                // If this fails, the next sandbox captures its own.
                let _ = shared.map(|shared| offer_base(&self.folder.baseline(), &shared));
                Ok(Base::Captured)
            }
        }
    }
}
