//! From nothing to a ready sandbox, or back to nothing.
//!
//! The record is written before anything else is made, so that `gc` finds whatever a crash leaves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::wire::FileAction;
use tokio::sync::Mutex;
use tracing::Instrument;

use super::restore::Restore;
use super::selection;
use crate::backend::{Backend, Capability, PendingCopy, Plan, SandboxContext};
use crate::connection::{Channel, IDLE_TIMEOUT, Pause, within};
use crate::lifecycle::{Guest, Manager};
use crate::model::Listener;
use crate::profile::Profile;
use crate::sandbox::{restore_the_rest, run_setup};
use crate::snapshot::SnapshotRecord;
use crate::state::{Folder, Lock, Origin, ProcessStamp, Record};
use crate::task::BoxFuture;
use crate::workspace::Selection;
use crate::{AuditEntry, Error, ErrorCode, Identity, Progress, Result, Sandbox, Snapshot, State};

/// What to make.
pub struct CreateRequest {
    pub profile: Profile,
    pub source: Option<PathBuf>,
    /// The credentials that were left out of the context of its image's build.
    pub withheld: Vec<String>,
    pub restore: Option<Restore>,
    /// The record of the snapshot that it starts from, if that is one of ours.
    pub parent: Option<SnapshotRecord>,
    pub name: Option<String>,
    pub identity: Identity,
    pub detach: bool,
    pub listener: Listener,
}

impl CreateRequest {
    /// Those of the sandbox that it is made from, if it asks for the same. Whoever forks may have another `PATH`.
    pub fn tools_of_parent(&self, manager: &Manager) -> Option<crate::state::HostTools> {
        let parent = self
            .parent
            .as_ref()?
            .lineage
            .first()
            .filter(|_| !self.profile.toolchains.is_empty())?;
        let Record { profile, plan, .. } = manager.folder(&parent.id).ok()?.read().ok()?;
        let own = &self.profile;
        let is_same = (&profile.toolchains, &profile.mounts, &profile.read_only)
            == (&own.toolchains, &own.mounts, &own.read_only);
        is_same.then_some(plan.tools)
    }

    /// Whether the files in the workspace stay their owners', and are not given to the workload.
    fn keeps_owners(&self, has_files_of_the_image: bool, record: &Record) -> bool {
        let is_as_in_docker =
            record.plan.service.as_ref().is_some_and(|it| it.command.cwd == record.plan.workdir);
        let user = self.profile.user.as_deref().or(record.image_user.as_deref());
        let is_root =
            matches!(user, Some("root" | "0")) && record.plan.workdir != Path::new(WORKDIR);
        match (&self.restore, &self.parent) {
            _ if record.plan.has_volume_in_workspace() && self.source.is_none() => true,
            (Some(Restore::Saved(_)), Some(parent)) => {
                parent.profile.user() == self.profile.user.as_deref()
            }
            // An image may have made an empty folder for another of its users.
            (None, _) if self.source.is_none() && (is_as_in_docker || is_root) => true,
            (None, _) => {
                has_files_of_the_image
                    && self.source.is_none()
                    && record.plan.workdir != Path::new(WORKDIR)
            }
            _ => false,
        }
    }
}

pub fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, "the create was cancelled")
}

/// A sandbox in the making. If it is dropped, it is undone in the background.
pub struct Provisioning(Option<Unfinished>);

pub struct Unfinished {
    pub manager: Manager,
    pub folder: Folder,
    pub record: Record,
    /// Held by a thread that writes for it.
    pub writing: Arc<Mutex<()>>,
    /// Once a command has run inside, the audit log is worth keeping.
    ran_setup: bool,
}

impl Provisioning {
    pub async fn begin(
        manager: &Manager,
        backend: &dyn Backend,
        plan: Plan,
        request: &CreateRequest,
    ) -> Result<Self> {
        let creator = ProcessStamp::of(std::process::id()).context(|| "cannot read /proc")?;
        let (folder, lock) = manager.state().new_folder().await?;
        tracing::Span::current()
            .record("sandbox", folder.id().as_str())
            .record("backend", backend.name());
        let mut record = Record::new(folder.id().clone());
        record.backend = backend.name().into();
        record.owner_exec = backend.capabilities().contains(&Capability::OwnerExec);
        record.plan = plan;
        record.base_is_snapshot =
            request.parent.as_ref().is_some_and(|it| it.base.is_none() || it.base_is_snapshot);
        record.name = request.name.clone();
        record.identity = request.identity.clone();
        record.profile_name = request.profile.name().into();
        record.profile = request.profile.clone();
        record.source = request.source.clone();
        record.ancestors = request.parent.as_ref().map(|it| it.lineage.clone()).unwrap_or_default();
        let snapshot = request.parent.as_ref().map(|parent| &parent.snapshot);
        if let Some(Snapshot { withheld, .. }) = snapshot.filter(|it| !it.withheld.is_empty()) {
            let (count, first) = (withheld.len(), &withheld[..withheld.len().min(5)]);
            record.warnings.push(format!(
                "the snapshot was exported without {count} of its secrets, such as {first:?}"
            ));
        }
        if let Some(Snapshot { omits, .. }) =
            snapshot.filter(|it| it.is_layers() && !it.omits.is_empty())
        {
            record
                .warnings
                .push(format!("it lacks what was mounted at {omits:?}, which no snapshot holds"));
        }
        if !request.withheld.is_empty() {
            record.warnings.push(format!(
                "the build's context was without the credentials {:?}; workspace.include brings those that it lists",
                request.withheld
            ));
        }
        record.creator = Some(creator);
        record.origin = Some(Origin::of(&folder)?);
        if let Err(error) = folder.write(&lock, &record) {
            let _ = folder.remove(&lock).await;
            return Err(error);
        }
        Ok(Self(Some(Unfinished {
            manager: manager.clone(),
            folder,
            record,
            writing: Arc::default(),
            ran_setup: false,
        })))
    }

    pub async fn run(
        mut self,
        request: &CreateRequest,
        cancel: &mut BoxFuture<'_, ()>,
    ) -> Result<Sandbox> {
        let Some(unfinished) = &mut self.0 else { return Err(cancelled()) };
        let built = tokio::select! {
            biased;
            () = cancel => Err(cancelled()),
            built = unfinished.build(request) => built,
        };
        if let Err(error) = &built {
            unfinished.undo(error.code()).await;
        }
        self.0 = None;
        built
    }
}

impl Drop for Provisioning {
    fn drop(&mut self) {
        if let (Some(mut unfinished), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(
                async move { unfinished.undo(ErrorCode::Cancelled).await }.in_current_span(),
            );
        }
    }
}

impl Unfinished {
    async fn build(&mut self, request: &CreateRequest) -> Result<Sandbox> {
        let host_path = request.source.as_ref().map(AuditEntry::text);
        let entry = AuditEntry::new("create", Some(&request.identity));
        let pending = self.folder.begin(AuditEntry {
            host_path,
            snapshot: request.parent.as_ref().map(|parent| parent.snapshot.snapshot_id.clone()),
            ttl: Some(request.profile.ttl),
            ..entry
        })?;
        let channel = pending.end(self.make_ready(request).await)?;
        for warning in &self.record.warnings {
            tracing::warn!(sandbox = %self.record.id, "{warning}");
        }
        Ok(Sandbox::new(
            self.manager.clone(),
            self.folder.clone(),
            request.identity.clone(),
            channel,
        ))
    }

    async fn make_ready(&mut self, request: &CreateRequest) -> Result<Option<Channel>> {
        let manager = self.manager.clone();
        let profile = &request.profile;
        let backend = manager.backend_for(&self.record)?;
        let isolates = backend.capabilities().contains(&Capability::Isolation);
        if !isolates {
            self.record.warnings.push(format!(
                "the {} backend has no isolation: commands run on this host with all your files and its network",
                backend.name()
            ));
        }
        manager.take_name(&self.record).await?;
        let files = self.gather(backend, request).await?;
        let left_out = files.as_ref().map(Selection::left_out);

        let mut context = manager.context(&self.record);
        context.network = selection::setup_network(profile);
        context.listener = request.listener.clone();
        context.copy = PendingCopy::new(files);
        context.is_restored = request.restore.is_some();
        if let Some(Restore::Saved(storage)) = &request.restore {
            context.snapshot = Some(storage.clone());
        }
        let host_workspace = self.create(backend, &mut context).await?;
        let began_empty = host_workspace.is_some();
        let mut guest = manager.start(&mut self.record, &mut context).await?;

        if self.record.plan.build_step.is_some() {
            return self.declare_ready(guest, request).await;
        }

        let files = context.copy.take();
        if request.source.is_some() || files.is_some() || !profile.setup.is_empty() {
            // What follows may take long, and an operator may want to destroy it meanwhile.
            self.folder.write(&self.lock().await?, &self.record)?;
        }
        let channel = guest.as_ref().map(|guest| &guest.channel);
        let (mut has_own_files, mut keeps_owners) = (false, false);
        if let Some(channel) = channel.filter(|_| !began_empty) {
            has_own_files = self.has_files_of_the_image(channel, request, files.is_some()).await?;
            keeps_owners = request.keeps_owners(has_own_files, &self.record);
        }
        if let Some(files) = files {
            self.fill(files, host_workspace, channel, request).await?;
        }
        if let Some(left_out) = left_out {
            self.note_left_out(&left_out);
        }
        if let Some(channel) = channel {
            self.set_up(channel, request, has_own_files, keeps_owners).await?;
        }
        if isolates && context.network != profile.network.mode {
            // A process cannot be moved to another network namespace, so a new guest takes over the files.
            context.network = profile.network.mode;
            guest = manager.start(&mut self.record, &mut context).await?;
        }
        if let Some(Guest { channel, .. }) = &guest {
            if !keeps_owners {
                self.change_owners(channel, FileAction::HandOver).await?;
            }
            if let Some(Restore::Tree(storage)) = &request.restore {
                let left_out =
                    restore_the_rest(backend, &self.record, channel, storage, &request.listener)
                        .await?;
                self.record.warnings.extend(left_out);
            }
            self.record.base = self.take_base(channel, began_empty, request).await?;
            if let Some(layered) = backend.layered().filter(|_| self.ran_setup) {
                let pause = Pause::begin(channel).await?;
                layered.mark_start(&context).await?;
                pause.end().await?;
            }
            if self.record.plan.service.is_none() {
                manager.start_command(&self.record, channel).await?;
            }
        }
        self.declare_ready(guest, request).await
    }

    /// Has the backend make the storage. Gives the workspace, if that is a folder of this host.
    #[tracing::instrument(name = "storage", level = "debug", skip_all)]
    async fn create(
        &mut self,
        backend: &dyn Backend,
        context: &mut SandboxContext,
    ) -> Result<Option<PathBuf>> {
        let created = backend.create(context).await?;
        context.handle = created.handle.clone();
        self.record.handle = created.handle;
        if let Some(workdir) = created.workdir {
            self.record.plan.workdir = workdir;
            context.plan = self.record.plan.clone();
        }
        self.record.image_command = created.image_command;
        // An engine's image of a sandbox has another command than the one that it was created on.
        if let Some(storage) = context.snapshot().filter(|_| backend.layered().is_none()) {
            self.record.image_command = storage.read()?.image_command;
        }
        self.record.warn(context.copy.warning());
        self.record.warn(created.warnings);
        Ok(created.host_workspace)
    }

    /// Runs the profile's `setup`, if it has one.
    async fn set_up(
        &mut self,
        channel: &Channel,
        request: &CreateRequest,
        has_own_files: bool,
        keeps_owners: bool,
    ) -> Result<()> {
        let has_setup = !request.profile.setup.is_empty();
        // The workspace may be the SSH login's, and git would not work for root in that.
        if has_setup && !keeps_owners {
            self.change_owners(channel, FileAction::TakeOver).await?;
        }
        if request.source.is_some() && request.restore.is_none() && (has_setup || has_own_files) {
            self.note_what_was_copied(channel, request, has_own_files).await?;
        }
        for argv in &request.profile.setup {
            request.listener.tell(Progress::Setup { argv });
            self.ran_setup = true;
            run_setup(&self.folder, &self.record, channel, argv).await?;
        }
        Ok(())
    }

    /// Gives the workspace to root or to the workload, where those are two accounts.
    async fn change_owners(&self, channel: &Channel, action: FileAction) -> Result<()> {
        if self.record.has_accounts() {
            let stream = channel.request(self.record.on_workspace(action))?;
            within(IDLE_TIMEOUT, stream.recv_done()).await?;
        }
        Ok(())
    }

    /// Starts the sandbox's time, first in the guest and then in the record.
    async fn declare_ready(
        &mut self,
        guest: Option<Guest>,
        request: &CreateRequest,
    ) -> Result<Option<Channel>> {
        let lock = self.lock().await?;
        let now = Timestamp::now();
        let mut channel = None;
        if let Some(guest) = guest {
            guest.lease.ready(request.profile.ttl, request.detach).await?;
            channel = Some(guest.channel);
        }
        self.record.state = State::Ready;
        self.record.ready_at = Some(now);
        self.record.expires_at = Some(now + request.profile.ttl);
        if request.detach {
            self.record.creator = None;
        }
        self.folder.write(&lock, &self.record)?;
        Ok(channel)
    }

    /// The lock, unless an operator has destroyed the sandbox in the meantime.
    pub async fn lock(&self) -> Result<Lock> {
        let lock = self.folder.lock().await?;
        match self.folder.read()?.state {
            State::Provisioning => Ok(lock),
            _ => Err(Error::new(
                ErrorCode::NotReady,
                "the sandbox was destroyed while it was being created",
            )),
        }
    }

    async fn undo(&mut self, cause: ErrorCode) {
        let undone = async {
            let _writing = self.writing.lock().await;
            let (manager, folder, lock) = (&self.manager, &self.folder, self.folder.lock().await?);
            match folder.read() {
                Ok(stored) if stored.state == State::Destroyed => {
                    manager.release(folder, &lock, &mut self.record, State::Destroyed, None).await
                }
                _ if self.ran_setup => {
                    manager
                        .release(
                            folder,
                            &lock,
                            &mut self.record,
                            State::Failed,
                            Some(cause.as_str()),
                        )
                        .await
                }
                _ => manager.erase(folder, &lock, Some(&self.record)).await,
            }
        };
        if let Err(error) = undone.await {
            tracing::warn!(sandbox = %self.record.id, %error, "cannot undo the create; `gc` will once this process has ended");
        }
    }
}
