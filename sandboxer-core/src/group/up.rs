//! Bringing a group up: whole, or not at all.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use serde_json::{Value, json};

use super::sandboxes::{self, Parts};
use super::spec::Spec;
use super::start::{self, Startup};
use super::volumes::Volumes;
use super::{Group, images, of_service, wiring};
use crate::compose::Project;
use crate::image::Intake;
use crate::lifecycle::check_name;
use crate::model::{Listener, format_duration};
use crate::profile::{Override, Profile};
use crate::state::{GroupFolder, GroupRecord};
use crate::task::{Abandoned, Cancel, blocking, settle};
use crate::{Broker, Error, ErrorCode, Identity, Progress, Result, Sandbox, Timestamp};

/// A group to bring up, from [`Group::up`] or [`Broker::up`]. Await it.
///
/// One that fails or is cancelled leaves nothing behind, but for the images that it has pulled or built.
#[must_use = "nothing happens until it is awaited"]
pub struct Up<'a> {
    broker: Option<&'a Broker>,
    state_dir: Option<PathBuf>,
    request: Request,
}

#[derive(Default)]
struct Request {
    files: Vec<PathBuf>,
    project_dir: Option<PathBuf>,
    env: BTreeMap<String, String>,
    profile: Option<PathBuf>,
    overrides: Vec<Override>,
    name: Option<String>,
    takes_project_name: bool,
    identity: Identity,
    detach: bool,
    listener: Listener,
}

impl<'a> Up<'a> {
    pub(super) fn new(
        broker: Option<&'a Broker>,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Self {
        let files = files.into_iter().map(|path| path.as_ref().into()).collect();
        Self { broker, state_dir: None, request: Request { files, ..Request::default() } }
    }

    /// The folder that the files' paths start at, and cannot leave. The default is that of the first file.
    pub fn project_dir(mut self, path: impl AsRef<Path>) -> Self {
        self.request.project_dir = Some(path.as_ref().into());
        self
    }

    /// Gives values to the files' `${VARIABLES}`, over those in `.env`. They get none from this process.
    pub fn env(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.request
            .env
            .extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// The profile of every service, by name or by path. It says what they reach beyond the group.
    pub fn profile(mut self, reference: impl AsRef<Path>) -> Self {
        self.request.profile = Some(reference.as_ref().into());
        self
    }

    /// Overrides one key of the profile. See [`Create::set`](crate::Create::set).
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.overrides.push(Override::Typed(key.into(), value.into()));
        self
    }

    /// Overrides any keys of the profile. See [`Create::overrides`](crate::Create::overrides).
    pub fn overrides(mut self, tables: Value) -> Self {
        self.request.overrides.push(Override::Tables(tables));
        self
    }

    /// Overrides the profile's `ttl`, which counts from when the whole group is up.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.overrides(json!({ "ttl": format_duration(ttl) }))
    }

    /// A name that no other group of its project has. Each service's sandbox is then named `NAME-SERVICE`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.request.name = Some(name.into());
        self
    }

    /// Unless it is given a name, it gets the one that Compose would give it: the file's, or its folder's.
    #[doc(hidden)]
    pub fn named_as_in_compose(mut self) -> Self {
        self.request.takes_project_name = true;
        self
    }

    /// What every service is bound to.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.request.identity = identity;
        self
    }

    /// Lets the group outlive this process, until its expiry.
    pub fn detach(mut self, detach: bool) -> Self {
        self.request.detach = detach;
        self
    }

    /// Keeps its state here, and not in the broker's or the default state directory.
    pub fn state_dir(self, path: impl AsRef<Path>) -> Self {
        Self { state_dir: Some(path.as_ref().into()), ..self }
    }

    /// Reports pulls, builds, and what it waits for.
    pub fn on_progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.request.listener = Listener::new(callback);
        self
    }

    #[tracing::instrument(name = "up", skip_all)]
    async fn send(self) -> Result<Group> {
        let broker = match (self.broker, self.state_dir) {
            (_, Some(path)) => Broker::builder().state_dir(path).build()?,
            (Some(broker), None) => broker.clone(),
            (None, None) => Broker::new()?,
        };
        settle(Abandoned::default(), |cancel| self.request.run(broker, cancel)).await
    }
}

crate::task::awaitable!(Up => Group);

/// A group that is coming up.
struct Launch<'a> {
    request: &'a Request,
    broker: &'a Broker,
    profile: &'a Profile,
    spec: &'a Spec,
    group: &'a GroupFolder,
    cancel: &'a Cancel,
}

impl Request {
    async fn run(self, broker: Broker, cancel: Cancel) -> Result<Group> {
        let manager = broker.manager();
        self.identity.check()?;
        let profile = manager.load_profile(self.profile.as_deref(), self.overrides.clone())?;
        sandboxes::check_profile(&profile)?;
        let (files, folder, env) = (self.files.clone(), self.project_dir.clone(), self.env.clone());
        let allows_host_paths = profile.group.allow_host_paths;
        let read =
            blocking(move |_| Project::read(&files, folder.as_deref(), env, allows_host_paths));
        let Project { name, document, mut warnings } = read.await?;
        let spec = Spec::read(document)?;
        spec.services.iter().try_for_each(|service| sandboxes::check_grants(service, &profile))?;
        if !spec.ignored.is_empty() {
            warnings.push(format!("these keys have no effect in a group: {:?}", spec.ignored));
        }

        let name = self.name.clone().or(self.takes_project_name.then(|| as_name(&name)));
        let (group, mut record) = self.register(&broker, name).await?;
        record.warnings = warnings;
        let launch = Launch {
            request: &self,
            broker: &broker,
            profile: &profile,
            spec: &spec,
            group: &group,
            cancel: &cancel,
        };
        match launch.run(&mut record).await {
            Ok(sandboxes) => {
                let names = spec.services.iter().map(|service| service.name.clone());
                Ok(Group::new(group.id.clone(), record, names.zip(sandboxes).collect()))
            }
            Err(error) => {
                if let Err(failure) = manager.erase_group(&group).await {
                    tracing::warn!(%failure, "cannot undo the group; `gc` will once this process has ended");
                }
                Err(error)
            }
        }
    }

    async fn register(
        &self,
        broker: &Broker,
        name: Option<String>,
    ) -> Result<(GroupFolder, GroupRecord)> {
        let manager = broker.manager();
        if let Some(name) = &name {
            check_name(name)?;
            // One whose starter was killed may still have the name.
            manager.sweep_groups().await?;
        }
        let lock = manager.state().lock_groups().await?;
        let is_taken =
            |name: &&String| !manager.groups_named(name, Some(&self.identity.project)).is_empty();
        if let Some(name) = name.as_ref().filter(is_taken) {
            return Err(Error::new(
                ErrorCode::AlreadyExists,
                format!("there is a group {name:?} already"),
            )
            .with_hint(format!("`sandboxer down {name}`, or choose another name")));
        }
        manager.state().new_group(&lock, name, self.identity.clone())
    }
}

/// As Compose does, it leaves out what a name cannot hold.
fn as_name(project: &str) -> String {
    let kept = project.chars().filter(|c| c.is_ascii_alphanumeric() || "_-".contains(*c));
    let name: String = kept.skip_while(|c| !c.is_ascii_alphanumeric()).take(32).collect();
    if name.is_empty() { "group".into() } else { name }
}

impl Launch<'_> {
    async fn run(&self, record: &mut GroupRecord) -> Result<Vec<Sandbox>> {
        let Self { request, broker, profile, spec, group, cancel } = *self;
        let wiring = wiring::wire(spec)?;
        let store = &broker.manager().images();
        let intake = &Intake::for_choice(profile.ids, request.listener.clone())?;
        // Until the sandboxes rest on their images, a prune could take those.
        let shared = cancel.or(store.share()).await?;
        let images = &cancel.or(images::obtain(broker.manager(), spec, profile, intake)).await?;
        start::check(spec, images)?;
        let volumes = Volumes { spec, images, profile, group, store, intake };
        let (storage, warnings) = cancel.or(volumes.make()).await?;
        record.warnings.extend(warnings);

        let parts = (0..spec.services.len()).map(|number| Parts {
            number,
            spec: &spec.services[number],
            image: &images[number],
            wiring: &wiring[number],
            storage: &storage[number],
        });
        let creates = parts
            .map(|parts| of_service(&parts.spec.name, self.create(parts, record.name.as_deref())));
        // Each is awaited even after a failure, so that none is still being made when the group is undone.
        let sandboxes: Vec<_> =
            join_all(creates.collect::<Vec<_>>()).await.into_iter().collect::<Result<_>>()?;
        drop(shared);
        let startup = Startup {
            spec,
            images,
            sandboxes: &sandboxes,
            listener: &request.listener,
            time_limit: profile.exec.timeout,
        };
        cancel.or(startup.run()).await?;

        for (number, sandbox) in sandboxes.iter().enumerate() {
            let (name, withheld) = (&spec.services[number].name, &images[number].withheld);
            let mut warnings = sandbox.status().await?.warnings;
            warnings.extend((!withheld.is_empty()).then(|| {
                format!("its build's context was without the credentials {withheld:?}; workspace.include brings those that it lists")
            }));
            record.warnings.extend(warnings.iter().map(|warning| format!("{name}: {warning}")));
        }
        cancel.check()?;
        let now = Timestamp::now();
        let lives =
            sandboxes.iter().map(|sandbox| sandbox.begin_life(now, profile.ttl, request.detach));
        try_join_all(lives.collect::<Vec<_>>()).await?;
        record.starter = None;
        group.commit(record).map(|()| sandboxes)
    }

    async fn create(&self, parts: Parts<'_>, group_name: Option<&str>) -> Result<Sandbox> {
        let Request { profile, overrides, identity, .. } = self.request;
        let create = self.broker.create().service(parts.service(&self.group.id), overrides.clone());
        let mut create = create.overrides(parts.overrides(self.profile)).identity(identity.clone());
        if let Some(profile) = profile {
            create = create.profile(profile);
        }
        if let Some(name) = group_name {
            create = create.name(format!("{name}-{}", parts.spec.name));
        }
        if let Some(repo) = &parts.storage.repo {
            create = create.repo(repo);
        }
        let sandbox = create.cancel_on(self.cancel.wait()).await?;
        for folder in &parts.storage.owned {
            sandbox.hand_over(folder).await?;
        }
        Ok(sandbox)
    }
}
