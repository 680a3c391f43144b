//! A request for a new sandbox.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::provision::{CreateRequest, Provisioning};
use super::restore::Reference;
use super::selection;
use crate::apply::refuse_sandbox_links;
use crate::backend::Capability;
use crate::backends::built_in;
use crate::build::Request;
use crate::lifecycle::{Manager, check_name};
use crate::model::{Listener, format_duration, unsupported};
use crate::profile::{Override, Pull, WorkspaceMode};
use crate::snapshot::SnapshotStorage;
use crate::state::{Service, StateDir};
use crate::task::BoxFuture;
use crate::{Error, ErrorCode, Identity, Progress, Result, Sandbox, workspace};

/// A sandbox to create, from [`Sandbox::create`] or [`Broker::create`](crate::Broker::create). Await it.
///
/// Overrides apply in the order in which they are given. A create that fails or is cancelled leaves
/// nothing behind, except the record and the audit log of one whose `setup` had begun.
#[must_use = "nothing happens until it is awaited"]
pub struct Create<'a> {
    manager: Option<Manager>,
    state_dir: Option<PathBuf>,
    profile: Option<PathBuf>,
    overrides: Vec<Override>,
    repo: Option<PathBuf>,
    roots: Option<Vec<PathBuf>>,
    snapshot: Option<Reference>,
    name: Option<String>,
    identity: Identity,
    detach: bool,
    allow_unisolated: bool,
    service: Option<Service>,
    listener: Listener,
    cancel: BoxFuture<'a, ()>,
}

impl<'a> Create<'a> {
    pub(crate) fn new(manager: Option<Manager>) -> Self {
        Self {
            manager,
            state_dir: None,
            profile: None,
            overrides: Vec::new(),
            repo: None,
            roots: None,
            snapshot: None,
            name: None,
            identity: Identity::default(),
            detach: false,
            allow_unisolated: false,
            service: None,
            listener: Listener::default(),
            cancel: Box::pin(std::future::pending()),
        }
    }

    /// The profile, by name or by path. The default is `agent-dev`.
    pub fn profile(self, reference: impl AsRef<Path>) -> Self {
        Self { profile: Some(reference.as_ref().into()), ..self }
    }

    /// The folder that the workspace is made from. Without one, the workspace starts empty.
    pub fn repo(self, path: impl AsRef<Path>) -> Self {
        Self { repo: Some(crate::model::at_home(path)), ..self }
    }

    /// The first key in which a sandbox has other walls than this create would give it.
    #[cfg(feature = "embed")]
    pub(crate) fn difference_from(
        &self,
        manager: &Manager,
        id: &crate::SandboxId,
    ) -> Result<Option<&'static str>> {
        let record = manager.folder(id)?.read()?;
        let asked = manager.load_profile(self.profile.as_deref(), self.overrides.clone())?;
        let repo = self.repo.as_deref().map(workspace::resolve).transpose()?;
        let [asked, found] = [&asked, &record.profile].map(|profile| serde_json::json!(profile));
        let differs = |key: &&str| asked.pointer(key) != found.pointer(key);
        let key = ["/network", "/workspace/mode", "/read_only", "/mounts", "/toolchains"]
            .into_iter()
            .find(differs);
        Ok(match key {
            _ if repo.is_some() && repo != record.source => Some("repo"),
            _ if record.enforced.isolation == "none" && !self.allow_unisolated => Some("backend"),
            key => key.map(|key| &key[1..]),
        })
    }

    /// For a repo that someone else names: refuses one that is not under any of these folders, by way
    /// of a link or `..` too, and also if it becomes a link meanwhile. It cannot be bound.
    pub fn repo_within(self, roots: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self { roots: Some(roots.into_iter().map(|root| root.as_ref().into()).collect()), ..self }
    }

    /// Starts from a snapshot, by id or by a label of its project, and not from a repo. `setup` does not run. Unless
    /// another profile is given, that of the snapshot's sandbox is used.
    pub fn snapshot(self, snapshot: impl AsRef<str>) -> Self {
        Self { snapshot: Some(Reference::Name(snapshot.as_ref().into())), ..self }
    }

    pub(crate) fn forking(self, storage: SnapshotStorage, listener: Listener) -> Self {
        Self { snapshot: Some(Reference::SnapshotStorage(storage)), listener, ..self }
    }

    /// Makes it a service of a group, whose `command` is left for that to start. `overrides` come first.
    pub(crate) fn service(self, service: Service, overrides: Vec<Override>) -> Self {
        Self { service: Some(service), overrides, ..self }
    }

    /// Overrides the profile's `backend`.
    pub fn backend(self, name: impl AsRef<str>) -> Self {
        self.overrides(json!({ "backend": name.as_ref() }))
    }

    /// Overrides the profile's `image`.
    pub fn image(self, image: impl AsRef<str>) -> Self {
        self.overrides(json!({ "image": image.as_ref() }))
    }

    /// Builds its image from the Dockerfile in `context`, which overrides the profile's `build.context`.
    pub fn build(self, context: impl AsRef<Path>) -> Self {
        self.overrides(json!({ "build": { "context": context.as_ref().to_string_lossy() } }))
    }

    /// Overrides the profile's `ttl`.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.overrides(json!({ "ttl": format_duration(ttl) }))
    }

    /// Overrides one key, as in `set("exec.timeout", "30s")`. The value is TOML, or else plain text.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.overrides.push(Override::Typed(key.into(), value.into()));
        self
    }

    /// Overrides any keys, given in the shape of a profile. Tables merge key by key, and a null
    /// returns a key to its default.
    pub fn overrides(mut self, tables: Value) -> Self {
        self.overrides.push(Override::Tables(tables));
        self
    }

    /// A name for it, which no other sandbox of its project has until it is destroyed: 1 to 64 of
    /// `A-Za-z0-9._-`, not starting with `.` or `-`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// What the sandbox is bound to.
    pub fn identity(self, identity: Identity) -> Self {
        Self { identity, ..self }
    }

    /// Lets the sandbox outlive this process, until its expiry.
    pub fn detach(self, detach: bool) -> Self {
        Self { detach, ..self }
    }

    /// Consents to a backend that has no isolation.
    pub fn allow_unisolated(self, allow_unisolated: bool) -> Self {
        Self { allow_unisolated, ..self }
    }

    /// Keeps its state here, and not in the broker's or the default state directory.
    pub fn state_dir(self, path: impl AsRef<Path>) -> Self {
        Self { state_dir: Some(path.as_ref().into()), ..self }
    }

    /// Reports the copy and the setup as they go.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    /// Gives up with `cancelled` when `signal` completes, once all is undone. Dropping the future
    /// undoes it too, but in the background.
    pub fn cancel_on<'b>(self, signal: impl Future<Output = ()> + Send + 'b) -> Create<'b>
    where
        'a: 'b,
    {
        Create { cancel: Box::pin(signal), ..self }
    }

    #[tracing::instrument(name = "create", skip_all, fields(sandbox, backend))]
    async fn send(mut self) -> Result<Sandbox> {
        let manager = match (self.manager, self.state_dir) {
            (Some(manager), None) => manager,
            (manager, state_dir) => {
                let backends = manager.map_or_else(built_in, |manager| manager.backends().into());
                Manager::new(StateDir::open(state_dir)?, backends)
            }
        };
        self.identity.check()?;
        self.name.as_deref().map(check_name).transpose()?;
        let (profile, overrides) = (self.profile.as_deref(), self.overrides);
        let (restore, mut profile, source, parent) = match (self.snapshot, self.repo) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid(
                    "a sandbox starts from a repo or from a snapshot, not from both",
                ));
            }
            (Some(reference), None) => {
                let project = &self.identity.project;
                let (restore, profile, record) =
                    manager.restore(reference, project, profile, overrides).await?;
                let source = record.as_ref().and_then(|record| record.source.clone());
                (Some(restore), profile, source, record)
            }
            (None, repo) => {
                let profile = manager.load_profile(profile, overrides)?;
                repo.as_deref().map(refuse_sandbox_links).transpose()?;
                let resolve = |repo: PathBuf| match &self.roots {
                    Some(roots) => workspace::resolve_within(&repo, roots, manager.state().path()),
                    None => workspace::resolve(&repo),
                };
                (None, profile, repo.map(resolve).transpose()?, None)
            }
        };
        if profile.workspace.mode == WorkspaceMode::Bind {
            if self.roots.is_some() {
                let message = "a repo that must stay under a root cannot be bound: it could be swapped for a link";
                return Err(Error::new(ErrorCode::Unsupported, message)
                    .with_hint("use a profile that copies it"));
            }
            if source.is_none() {
                return Err(Error::invalid("workspace.mode = \"bind\" needs a repo to bind"));
            }
            if !profile.workspace.exclude.is_empty() {
                return Err(profile
                    .mistake("workspace.exclude", "a bound folder cannot have parts left out"));
            }
        }
        // Until the sandbox rests on the image that is built, a prune could take that.
        let mut _shared = None;
        let mut withheld = Vec::new();
        if let Some(build) = profile.build.take().filter(|_| restore.is_none()) {
            _shared = Some(manager.images().share().await?);
            let request = Request::new(build, profile.clone());
            let (image, left_out) = tokio::select! {
                built = super::build::build_for_create(&manager, &request, self.listener.clone()) => built?,
                () = &mut self.cancel => return Err(super::provision::cancelled()),
            };
            (profile.image, profile.pull, withheld) = (Some(image), Pull::Never, left_out);
        }
        let request = CreateRequest {
            withheld,
            profile,
            source,
            restore,
            parent,
            name: self.name,
            identity: self.identity,
            detach: self.detach,
            listener: self.listener,
        };

        let mut unavailable = None;
        for name in selection::candidates(&request.profile) {
            let backend = manager.backend_with(name, &request.profile)?;
            selection::check(backend, &request.profile, self.allow_unisolated)?;
            if request.restore.is_some() && !backend.capabilities().contains(&Capability::OwnerExec)
            {
                return Err(unsupported(name, "restore a snapshot"));
            }
            let created = async {
                let mut plan = tokio::select! {
                    plan = backend.plan(&request.profile) => plan?,
                    () = &mut self.cancel => return Err(super::provision::cancelled()),
                };
                selection::check_plan(name, &request.profile, &plan)?;
                if let Some(dir) = &request.profile.workspace.dir {
                    plan.workdir = dir.clone();
                }
                if let Some(tools) = request.tools_of_parent(&manager) {
                    plan.tools = tools;
                }
                plan.service = self.service.clone().map(Box::new);
                Provisioning::begin(&manager, backend, plan, &request)
                    .await?
                    .run(&request, &mut self.cancel)
                    .await
            };
            match created.await {
                Err(error) if error.code() == ErrorCode::BackendUnavailable => {
                    tracing::debug!(backend = name, %error, "unavailable");
                    unavailable.get_or_insert(error);
                }
                created => return created,
            }
        }
        Err(unavailable.unwrap_or_else(|| Error::new(ErrorCode::Internal, "no backend was tried")))
    }
}

crate::task::awaitable!(Create => Sandbox);
