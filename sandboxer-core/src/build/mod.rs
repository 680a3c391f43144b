//! Building an image from a Dockerfile. A `RUN` is an exec in a sandbox of its own, and what that writes is a layer.

mod config;
mod context;
mod copy;
mod dockerfile;
mod engine;
mod lines;
mod mounts;
mod run;
mod stage;
mod words;

use std::path::PathBuf;

use config::Draft;
pub(crate) use context::{Context, Wanted};
use dockerfile::Dockerfile;
pub(crate) use engine::build_for;
use sandboxer_guest::plan::launch::Volume;
use words::Scope;

use crate::image::{Intake, Name, Store};
use crate::model::printable;
use crate::profile::{Build, Profile, excludes};
use crate::task::{BoxFuture, blocking};
use crate::{Error, ErrorCode, Image, Result, Sandbox};

/// Creates the sandbox for a `RUN`, from its profile and what is mounted in it.
pub(crate) type CreateStep<'a> =
    &'a (dyn Fn(Profile, Vec<Volume>) -> BoxFuture<'static, Result<Sandbox>> + Sync);

/// What to build.
pub(crate) struct Request {
    pub build: Build,
    /// Gives each `RUN` its limits, and its network's `allow`, `proxy` and `ca_files`.
    pub profile: Profile,
    pub name: Option<Name>,
    pub no_cache: bool,
    pub with_secrets: bool,
    /// The Dockerfile's text, if it is no file.
    pub inline: Option<String>,
}

impl Request {
    pub fn new(build: Build, profile: Profile) -> Self {
        Self { build, profile, name: None, no_cache: false, with_secrets: false, inline: None }
    }

    /// The context, and the Dockerfile's name and text.
    async fn open(&self) -> Result<(Context, PathBuf, String)> {
        let (Build { context, dockerfile, .. }, inline) = (self.build.clone(), self.inline.clone());
        let includes =
            excludes(&self.profile.workspace.include).ok().filter(|_| !self.with_secrets);
        blocking(move |_| Context::open(&context, dockerfile.as_deref(), inline, includes)).await
    }
}

/// What is wrong with a line of a Dockerfile.
#[derive(Debug)]
struct Mistake {
    line: usize,
    cause: String,
}

impl Mistake {
    fn new(line: usize, cause: impl Into<String>) -> Self {
        Self { line, cause: cause.into() }
    }

    fn in_file(self, path: &std::path::Path) -> Error {
        let Self { line, cause } = self;
        Error::new(
            ErrorCode::BuildFailed,
            format!("{}, line {line}: {}", path.display(), printable(&cause)),
        )
    }
}

/// The cause of a step's failure. The step is added later.
fn failed(cause: impl Into<String>) -> Error {
    Error::new(ErrorCode::BuildFailed, cause.into())
}

struct Builder<'a> {
    request: &'a Request,
    store: &'a Store,
    intake: &'a Intake,
    create: CreateStep<'a>,
    /// Where base images come from, if not from the store.
    engine: Option<engine::Source<'a>>,
    context: Context,
    path: PathBuf,
    file: &'a Dockerfile,
    /// The `ARG`s before the first `FROM`, and those that tell the platform.
    globals: Scope,
    /// What each stage has given, once it was needed.
    stages: Vec<Option<(Draft, Scope)>>,
    omits: Vec<String>,
}

/// Builds an image. The store must be [shared](Store::share).
pub(crate) async fn build(
    request: &Request,
    store: &Store,
    intake: &Intake,
    create: CreateStep<'_>,
    engine: Option<engine::Source<'_>>,
) -> Result<Image> {
    let (context, path, text) = request.open().await?;
    let file = Dockerfile::parse(&text).map_err(|mistake| mistake.in_file(&path))?;
    let last = match &request.build.target {
        None => file.stages.len() - 1,
        Some(name) => file.stage_named(name).ok_or_else(|| {
            let names: Vec<_> = file.stages.iter().filter_map(|it| it.name.as_deref()).collect();
            failed(format!("{} has no stage {name:?}", path.display()))
                .with_hint(printable(&format!("its stages are {names:?}")))
        })?,
    };

    let globals = stage::globals(&file, &request.build)
        .map_err(|error| error.because(&path.display().to_string()))?;
    let mut builder = Builder {
        request,
        store,
        intake,
        create,
        engine,
        context,
        path,
        file: &file,
        globals,
        stages: vec![None; file.stages.len()],
        omits: Vec::new(),
    };
    let (draft, _) = builder.stage(last).await?;
    let digest = store.add_built(draft.to_bytes(), request.name.clone(), intake).await?;
    let mut image = store.describe(&digest)?;
    image.omits.extend(builder.omits);
    image.withheld = builder.context.withheld();
    Ok(image)
}
