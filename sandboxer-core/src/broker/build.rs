//! Building an image, by itself or for a create.

use std::path::Path;

use sandboxer_guest::plan::launch::Volume;

use super::provision::{CreateRequest, Provisioning};
use super::{Broker, selection};
use crate::apply::refuse_sandbox_links;
use crate::build::{self, Request};
use crate::image::{Intake, Name};
use crate::lifecycle::Manager;
use crate::model::{Listener, unsupported};
use crate::profile::{Build, NetworkMode, Profile};
use crate::task::BoxFuture;
use crate::{Identity, Image, Progress, Result, Sandbox};

/// A build, from [`Broker::build_image`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct BuildImage<'a> {
    broker: &'a Broker,
    build: Build,
    name: Option<String>,
    no_cache: bool,
    with_secrets: bool,
    listener: Listener,
}

impl Broker {
    /// Builds the image of the Dockerfile in `context`, with no engine. Each step that is finished is kept for
    /// later builds, also if this one fails or is killed. Credentials stay out of the context, and the result's
    /// [`withheld`](Image::withheld) names them.
    pub fn build_image(&self, context: impl AsRef<Path>) -> BuildImage<'_> {
        BuildImage {
            broker: self,
            build: Build::of(context.as_ref().into()),
            name: None,
            no_cache: false,
            with_secrets: false,
            listener: Listener::default(),
        }
    }
}

impl BuildImage<'_> {
    /// Reads this Dockerfile. A relative path starts at the context.
    pub fn dockerfile(mut self, path: impl AsRef<Path>) -> Self {
        self.build.dockerfile = Some(path.as_ref().into());
        self
    }

    /// Builds this stage, and not the last.
    pub fn target(mut self, stage: impl Into<String>) -> Self {
        self.build.target = Some(stage.into());
        self
    }

    /// Gives values to `ARG`s.
    pub fn args(
        mut self,
        args: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.build.args.extend(args.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// Gives the image this name. An image that had the name stays, under its digest.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// What `RUN` reaches. The default is the internet.
    pub fn network(mut self, mode: NetworkMode) -> Self {
        self.build.network = mode;
        self
    }

    /// Makes each step anew.
    pub fn no_cache(self, no_cache: bool) -> Self {
        Self { no_cache, ..self }
    }

    /// Lets the Dockerfile copy the credentials in its context.
    pub fn with_secrets(self, with_secrets: bool) -> Self {
        Self { with_secrets, ..self }
    }

    /// Reports each step, and what it writes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "build_image", skip_all)]
    async fn send(self) -> Result<Image> {
        let Self { broker, build, name, no_cache, with_secrets, listener } = self;
        let name = name.as_deref().map(Name::parse_tag).transpose()?;
        let profile = broker.manager.load_profile(None, Vec::new())?;
        let _shared = broker.manager.images().share().await?;
        let request = Request { name, no_cache, with_secrets, ..Request::new(build, profile) };
        build_image(&broker.manager, &request, listener).await
    }
}

crate::task::awaitable!(BuildImage => Image);

/// The store must be shared.
pub(crate) async fn build_image(
    manager: &Manager,
    request: &Request,
    listener: Listener,
) -> Result<Image> {
    refuse_sandbox_links(&request.build.context)?;
    let intake = Intake::for_choice(request.profile.ids, listener)?;
    build::build(request, &manager.images(), &intake, &step_creator(manager), None).await
}

/// Builds a profile's image, for its backend. Gives the name of that, and the credentials that were left out. The
/// store must be shared.
pub(super) async fn build_for_create(
    manager: &Manager,
    request: &Request,
    listener: Listener,
) -> Result<(String, Vec<String>)> {
    let backend = selection::candidates(&request.profile)[0];
    if backend == "namespace" {
        let image = build_image(manager, request, listener).await?;
        return Ok((image.digest, image.withheld));
    }
    let builder = manager.backend(backend)?.image_builder().ok_or_else(|| {
        unsupported(backend, "build an image")
            .with_hint("use namespace, podman or docker, or build the image first")
    })?;
    refuse_sandbox_links(&request.build.context)?;
    let intake = Intake::new(None, listener)?;
    let built =
        build::build_for(builder, request, &manager.images(), &intake, &step_creator(manager))
            .await?;
    Ok((built.name, built.withheld))
}

fn step_creator(
    manager: &Manager,
) -> impl Fn(Profile, Vec<Volume>) -> BoxFuture<'static, Result<Sandbox>> + Sync {
    move |profile, volumes| Box::pin(create_step(manager.clone(), profile, volumes))
}

async fn create_step(manager: Manager, profile: Profile, volumes: Vec<Volume>) -> Result<Sandbox> {
    let request = CreateRequest {
        profile,
        withheld: Vec::new(),
        source: None,
        restore: None,
        parent: None,
        name: None,
        identity: Identity::default(),
        detach: false,
        listener: Listener::default(),
    };
    let backend = manager.backend_with(&request.profile.backend, &request.profile)?;
    let mut plan = backend.plan(&request.profile).await?;
    plan.build_step = Some(volumes);
    let mut never: BoxFuture<'_, ()> = Box::pin(std::future::pending());
    Provisioning::begin(&manager, backend, plan, &request).await?.run(&request, &mut never).await
}
