//! The sandboxes that the service has made, and what its operator allows.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use blake3::Hash;
use sandboxer_core::embed::{SnapshotOptions, WithOptions};
use sandboxer_core::options::{CreateOptions, ResumeOptions};
use sandboxer_core::{
    Broker, Error, ErrorCode, ExecResult, Identity, Result, Sandbox, SandboxId, SnapKind, Snapshot,
    State, Status,
};
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};

use super::refusal::Refusal;
use super::tokens::{self, Tokens};
use super::{ServeArgs, large};
use crate::api::{CreateRequest, Created};
use crate::terminal::output;

/// How many files and patches may be on their way to clients: in all, and from one sandbox.
const MAX_READS: usize = 8;
const MAX_READS_OF_ONE: usize = 2;

/// How much output of commands that have ended may wait for its clients.
const MAX_UNREAD_OUTPUT: usize = 512 << 20;

const MAX_SNAPSHOTS: usize = 64;

pub struct Owner {
    pub broker: Broker,
    roots: Vec<PathBuf>,
    profiles: Vec<String>,
    tokens: Tokens,
    tenants: Mutex<HashMap<SandboxId, Tenant>>,
    permits: Arc<Semaphore>,
    max_sandboxes: usize,
    reads: Arc<Semaphore>,
    unread_output: Arc<Semaphore>,
}

#[derive(Default)]
struct Tenant {
    hash: Option<Hash>,
    /// Counts against `--max-sandboxes` for as long as the sandbox may be live.
    permit: Option<OwnedSemaphorePermit>,
    /// Kept for its connection, with the identity that it gives.
    handle: Option<(Identity, Sandbox)>,
    /// A resume locks this alone. A review would otherwise see the sandbox still stopped, and take its permit.
    resuming: Arc<RwLock<()>>,
    turns: Arc<Turns>,
}

/// What a sandbox's requests wait for among themselves.
struct Turns {
    reads: Arc<Semaphore>,
    /// Held from counting its snapshots until there is one more.
    snapshot: tokio::sync::Mutex<()>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { reads: Arc::new(Semaphore::new(MAX_READS_OF_ONE)), snapshot: Default::default() }
    }
}

impl Tenant {
    fn release(&mut self) {
        self.permit = None;
        self.handle = None;
    }
}

fn short(profile: &str) -> &str {
    profile.strip_prefix("profile.").unwrap_or(profile)
}

impl Owner {
    pub fn new(broker: Broker, args: &ServeArgs) -> Result<Self> {
        let resolve = |root: &PathBuf| {
            let real = root.canonicalize().ok().filter(|root| root.is_dir());
            real.ok_or_else(|| {
                Error::new(
                    ErrorCode::FileNotFound,
                    format!("--allow-root: there is no folder {root:?}"),
                )
            })
        };
        let owner = Self {
            roots: args.allow_root.iter().map(resolve).collect::<Result<_>>()?,
            profiles: args.allow_profile.clone(),
            tokens: Tokens::open(broker.state_dir())?,
            tenants: Mutex::default(),
            permits: Arc::new(Semaphore::new(args.max_sandboxes)),
            max_sandboxes: args.max_sandboxes,
            reads: Arc::new(Semaphore::new(MAX_READS)),
            unread_output: Arc::new(Semaphore::new(MAX_UNREAD_OUTPUT)),
            broker,
        };
        owner.profiles.iter().try_for_each(|name| owner.check_profile(name))?;
        let tenant = |(id, hash)| (id, Tenant { hash, ..Tenant::default() });
        owner.tenants().extend(owner.tokens.all()?.into_iter().map(tenant));
        Ok(owner)
    }

    fn tenants(&self) -> MutexGuard<'_, HashMap<SandboxId, Tenant>> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A sandbox that is not there gets the same answer, so that ids cannot be probed.
    pub fn authenticate(&self, id: &str, token: &[u8]) -> Result<SandboxId> {
        let is_right = |id: &SandboxId| {
            self.tenants()
                .get(id)
                .and_then(|tenant| tenant.hash)
                .is_some_and(|hash| tokens::matches(token, &hash))
        };
        id.parse().ok().filter(is_right).ok_or_else(|| {
            Error::new(
                ErrorCode::Unauthenticated,
                "the token is missing, or is not that of this sandbox",
            )
            .with_hint("send `Authorization: Bearer TOKEN`, with the token that its create gave")
        })
    }

    pub fn attach(&self, id: &SandboxId, identity: Identity) -> Result<Sandbox> {
        let mut tenants = self.tenants();
        match tenants.get_mut(id).map(|tenant| &mut tenant.handle) {
            Some(Some((kept, sandbox))) if *kept == identity => Ok(sandbox.clone()),
            Some(handle) => {
                Ok(handle.insert((identity.clone(), self.broker.attach(id, identity)?)).1.clone())
            }
            None => self.broker.attach(id, identity),
        }
    }

    fn check_profile(&self, name: &str) -> Result<()> {
        let mut named = self.broker.profiles();
        // A file of the operator's may have taken the built-in profile's name.
        named.retain(|entry| {
            entry.path.is_none() || self.profiles.iter().any(|it| short(it) == short(&entry.name))
        });
        let offered: Vec<_> = named.iter().map(|entry| short(&entry.name)).collect();
        if offered.contains(&short(name)) && !name.ends_with(".toml") {
            return Ok(());
        }
        Err(Error::new(ErrorCode::InvalidProfile, format!("the service has no profile {name:?}"))
            .with_hint(format!(
                "it has {offered:?}; its operator offers more with --allow-profile"
            )))
    }

    pub async fn create(&self, request: CreateRequest) -> Result<Created, Refusal> {
        self.check_profile(&request.profile)?;
        let create = self.broker.create().with_options(CreateOptions {
            profile: Some(request.profile.into()),
            repo: request.inputs.repo.map(Into::into),
            identity: Some(request.identity),
            detach: true,
            ..CreateOptions::default()
        });
        self.admit(create.repo_within(&self.roots)).await
    }

    /// Makes a sandbox, if the limit allows one more, and gives it a token.
    pub async fn admit(
        &self,
        make: impl IntoFuture<Output = Result<Sandbox>>,
    ) -> Result<Created, Refusal> {
        let permit = self.permit().await?;
        let sandbox = make.await?;
        let (token, hash) = match self.tokens.issue(sandbox.id()) {
            Ok(issued) => issued,
            Err(error) => {
                sandbox.destroy().await?;
                return Err(error.into());
            }
        };
        let tenant = Tenant { hash: Some(hash), permit: Some(permit), ..Tenant::default() };
        self.tenants().insert(sandbox.id().clone(), tenant);
        Ok(Created { status: sandbox.status().await?, token })
    }

    /// Starts a sandbox again, if the limit allows one more. If that fails, the next review frees its permit.
    pub async fn resume(
        &self,
        sandbox: &Sandbox,
        ttl: Option<Duration>,
    ) -> Result<Status, Refusal> {
        let id = sandbox.id();
        let resuming = self.tenants().get(id).map(|tenant| Arc::clone(&tenant.resuming));
        let _alone = resuming.unwrap_or_default().write_owned().await;
        let is_counted = self.tenants().get(id).is_some_and(|tenant| tenant.permit.is_some());
        if !is_counted {
            let permit = self.permit().await?;
            if let Some(tenant) = self.tenants().get_mut(id) {
                tenant.permit = Some(permit);
            }
        }
        let resume = sandbox.resume().with_options(ResumeOptions { ttl, detach: true });
        Ok(resume.keep_max_ttl(true).await?)
    }

    /// The right to one more live sandbox.
    async fn permit(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        if self.permits.available_permits() == 0 {
            self.review().await;
        }
        let permit = Arc::clone(&self.permits).try_acquire_owned();
        permit.map_err(|_| Refusal::over("live sandboxes", self.max_sandboxes, "--max-sandboxes"))
    }

    pub async fn destroy(&self, id: &SandboxId) -> Result<()> {
        self.broker.destroy(id).await?;
        if let Some(tenant) = self.tenants().get_mut(id) {
            tenant.release();
        }
        Ok(())
    }

    fn turns(&self, id: &SandboxId) -> Arc<Turns> {
        self.tenants().get(id).map(|tenant| Arc::clone(&tenant.turns)).unwrap_or_default()
    }

    /// Waits for the room to hold a file or a patch.
    pub async fn room_to_read(&self, id: &SandboxId) -> Vec<OwnedSemaphorePermit> {
        let mut room = Vec::new();
        for reads in [&self.turns(id).reads, &self.reads] {
            room.extend(Arc::clone(reads).acquire_owned().await);
        }
        room
    }

    /// The room to hold a command's output. To wait for it would be to hold that output without.
    pub fn room_for(&self, result: &ExecResult) -> Result<Vec<OwnedSemaphorePermit>> {
        let bytes = (result.stdout.len() + result.stderr.len()).saturating_sub(large::SMALL);
        let room = Arc::clone(&self.unread_output).try_acquire_many_owned(bytes as u32);
        room.map(|room| vec![room]).map_err(|_| {
            let message = format!(
                "the command ran ({}), but its output is dropped: 512 MiB of other output is still unread",
                result.outcome
            );
            Error::new(ErrorCode::ResourceExhausted, message)
                .with_hint("read each reply as it comes, or set `stream`")
        })
    }

    /// Takes a snapshot that goes with its sandbox, if the limit allows one more.
    pub async fn take_snapshot(
        &self,
        sandbox: &Sandbox,
        kind: Option<SnapKind>,
    ) -> Result<Snapshot> {
        let turns = self.turns(sandbox.id());
        let _turn = turns.snapshot.lock().await;
        let snapshots = self.snapshots(sandbox.id()).await?;
        if snapshots.iter().filter(|snapshot| !snapshot.automatic).count() >= MAX_SNAPSHOTS {
            let message =
                format!("the service keeps at most {MAX_SNAPSHOTS} snapshots of a sandbox");
            return Err(Error::new(ErrorCode::ResourceExhausted, message).with_hint("delete one"));
        }
        let options = SnapshotOptions { kind, ..SnapshotOptions::default() };
        sandbox.snapshot().with_options(options).temporary().await
    }

    /// The snapshots that were taken of this sandbox. Its token opens no others.
    pub async fn snapshots(&self, id: &SandboxId) -> Result<Vec<Snapshot>> {
        Ok(self.broker.snapshots().await?.into_iter().filter(|it| it.sandbox_id == *id).collect())
    }

    pub async fn snapshot(&self, id: &SandboxId, snapshot_id: &str) -> Result<Snapshot> {
        let found = self.snapshots(id).await?.into_iter().find(|it| it.snapshot_id == snapshot_id);
        found.ok_or_else(|| {
            Error::new(ErrorCode::SnapshotNotFound, format!("{id} has no snapshot {snapshot_id:?}"))
        })
    }

    /// Gives a permit to each sandbox that is live, and to no other. Forgets those that are gone.
    async fn review(&self) {
        let known: Vec<_> = self
            .tenants()
            .iter()
            .map(|(id, tenant)| (id.clone(), Arc::clone(&tenant.resuming)))
            .collect();
        for (id, resuming) in known {
            let Ok(_no_resume) = resuming.try_read() else { continue };
            let state = self.broker.get(&id).await.map(|status| status.state);
            let mut tenants = self.tenants();
            let Some(tenant) = tenants.get_mut(&id) else { continue };
            match state {
                Ok(State::Ready) if tenant.permit.is_some() => {}
                Ok(State::Ready) => {
                    tenant.permit = Arc::clone(&self.permits).try_acquire_owned().ok()
                }
                Ok(_) => tenant.release(),
                Err(error) if error.code() == ErrorCode::SandboxNotFound => {
                    tenants.remove(&id);
                    self.tokens.remove(&id);
                }
                Err(_) => {}
            }
        }
    }

    pub async fn collect(&self, older_than: Duration) {
        self.review().await;
        // Others may use the same state directory.
        let own: Vec<_> = self.tenants().keys().cloned().collect();
        match self.broker.gc().only(own).older_than(older_than).await {
            Ok(report) => report.failed.iter().for_each(|it| {
                output::warn(format_args!("gc cannot remove {}: {}", it.sandbox_id, it.error))
            }),
            Err(error) => output::warn(format_args!("gc failed: {error}")),
        }
        self.review().await;
    }
}
