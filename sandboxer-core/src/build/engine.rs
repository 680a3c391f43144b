//! Building an image for a sandbox on Podman or Docker.
//!
//! An engine's builder gives a step either no network or the engine's own, which reaches the host and its
//! neighbours. So it builds for `none` and `open`. For a filtered network ours does, on the engine's images.

use std::fs::{self, File};
use std::path::Path;

use sandboxer_guest::error::Context as _;

use super::dockerfile::{Dockerfile, Instruction, Setting, Step};
use super::{Context, CreateStep, Request, Wanted, failed};
use crate::backend::builder::{Engine, ImageBuilder};
use crate::backend::kit::dockerfile::step_with_own_network;
use crate::image::{Digest, Intake, Store, must_be_a_name};
use crate::model::printable;
use crate::profile::{Build, NetworkMode};
use crate::task::blocking;
use crate::{ErrorCode, Progress, Result};

/// An image that an engine has.
pub(crate) struct Built {
    pub name: String,
    pub withheld: Vec<String>,
}

/// An engine, as a source of base images.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    builder: &'a dyn ImageBuilder,
    engine: &'a Engine<'a>,
}

impl Source<'_> {
    /// Brings one of the engine's images into the store.
    pub(super) async fn obtain(
        &self,
        name: &str,
        store: &Store,
        intake: &Intake,
    ) -> Result<Digest> {
        must_be_a_name(name)?;
        let id = self.builder.obtain_image(self.engine, name).await?;
        // An engine's id is the digest of the configuration, and so is ours of an image from its file.
        let digest = Digest::parse(&format!("sha256:{}", id.trim_start_matches("sha256:")));
        if let Some(digest) = digest.filter(|digest| store.has(digest)) {
            return Ok(digest);
        }
        let scratch = store.scratch().await?;
        let archive = scratch.path().join("image.tar");
        let imported = async {
            self.builder.save_image(self.engine, &id, &archive).await?;
            store.import_unnamed(&archive, intake).await
        };
        let imported = imported.await;
        scratch.remove().await;
        imported
    }
}

/// The store must be [shared](Store::share).
pub(crate) async fn build_for(
    builder: &dyn ImageBuilder,
    request: &Request,
    store: &Store,
    intake: &Intake,
    create: CreateStep<'_>,
) -> Result<Built> {
    let on_line = |line: &str| {
        intake.listener.tell(Progress::BuildOutput { bytes: format!("{line}\n").as_bytes() })
    };
    let engine = Engine { state: &store.0, profile: &request.profile, on_line: &on_line };
    let source = Source { builder, engine: &engine };
    let scratch = store.scratch().await?;
    let built = match request.build.network.is_filtered() {
        true => by_ours(source, request, store, intake, create, scratch.path()).await,
        false => by_its_own(source, request, scratch.path()).await,
    };
    scratch.remove().await;
    built
}

async fn by_ours(
    source: Source<'_>,
    request: &Request,
    store: &Store,
    intake: &Intake,
    create: CreateStep<'_>,
    scratch: &Path,
) -> Result<Built> {
    let built = super::build(request, store, intake, create, Some(source)).await;
    let image = built.map_err(|error| match error.code() {
        ErrorCode::BackendUnavailable => error.with_hint(
            "a build with a filtered network takes the namespace backend; with build.network = \"none\" or \"open\" the engine builds",
        ),
        _ => error,
    })?;
    let name = format!("localhost/sandboxer-build:{}", image.digest.trim_start_matches("sha256:"));
    if source.builder.find_image(source.engine, &name).await?.is_none() {
        intake.listener.tell(Progress::Engine { step: "loading the image" });
        let archive = scratch.join("image.tar");
        store.write_archive(&store.find(&image.digest)?.0, name.clone(), archive.clone()).await?;
        source.builder.load_image(source.engine, &archive).await?;
    }
    Ok(Built { name, withheld: image.withheld })
}

/// The engine gets a copy of the context, which has no credentials.
async fn by_its_own(source: Source<'_>, request: &Request, scratch: &Path) -> Result<Built> {
    let (context, path, text) = request.open().await?;
    let file = Dockerfile::parse(&text).map_err(|mistake| mistake.in_file(&path))?;
    must_name_no_host_file(&file, &request.build)
        .map_err(|error| error.because(&path.display().to_string()))?;
    if request.build.network == NetworkMode::None
        && let Some(step) = step_with_own_network(&text)
    {
        return Err(failed(format!("the engine would give `{}` a network", printable(&step))));
    }

    let dockerfile = scratch.join("Dockerfile");
    fs::write(&dockerfile, text.replace("\r\n", "\n"))
        .context(|| format!("cannot write {dockerfile:?}"))?;
    let copy = copy_of(&context, scratch).await?;
    let build = Build { context: copy, dockerfile: Some(dockerfile), ..request.build.clone() };
    let name = source.builder.build(source.engine, &build, scratch).await?;
    Ok(Built { name, withheld: context.withheld() })
}

async fn copy_of(context: &Context, scratch: &Path) -> Result<std::path::PathBuf> {
    let all = [Wanted::Pattern(".".into())];
    let tars = context.pack(&all, false, Some(scratch.join("context"))).await?.tars;
    let scratch = scratch.to_owned();
    blocking(move |_| {
        for (tar, _) in tars {
            let unpack = |file| {
                let mut archive = tar::Archive::new(file);
                archive.set_preserve_permissions(true);
                archive.unpack(&scratch)
            };
            File::open(&tar).and_then(unpack).context(|| "cannot copy the context")?;
        }
        Ok(scratch.join(sandboxer_guest::layer::TREES))
    })
    .await
}

/// Podman takes `dir:PATH` and the like for an image, also in an `ONBUILD` of an earlier stage.
fn must_name_no_host_file(file: &Dockerfile, build: &Build) -> Result<()> {
    let globals = super::stage::globals(file, build)?;
    for step in file.stages.iter().flat_map(|stage| [&stage.from].into_iter().chain(&stage.steps)) {
        let checked = match &step.instruction {
            Instruction::From { image, .. } => {
                globals.expand(image).map_err(failed).and_then(|name| must_be_plain(&name))
            }
            Instruction::Setting(Setting::Onbuild(text)) => {
                let triggers = Step::parse_triggers(text, step, file.escape);
                let triggers = triggers.map_err(|mistake| failed(mistake.cause));
                triggers.and_then(|steps| steps.iter().try_for_each(must_read_no_host_file))
            }
            _ => must_read_no_host_file(step),
        };
        checked.map_err(|error| error.because(&format!("line {}", step.line.number)))?;
    }
    Ok(())
}

fn must_read_no_host_file(step: &Step) -> Result<()> {
    let flags = step.flags.iter();
    let mut names = flags.flat_map(|(flag, value)| {
        let fields = value.split(',').filter(move |_| flag == "mount");
        // Any field could become a `from`, once an engine has taken off quotes and replaced variables.
        let mounted = fields.filter_map(|field| match field.split_once('=') {
            Some((key, name)) if key.eq_ignore_ascii_case("from") => Some(name),
            Some((key, _)) if key.chars().all(|c| c.is_ascii_alphabetic()) => None,
            _ => Some(field),
        });
        mounted.chain((flag == "from").then_some(value.as_str()))
    });
    names.try_for_each(|name| match name.contains(['$', '"', '\'', '\\']) {
        true => Err(failed(format!("{name:?} must be plain text for an engine's builder"))
            .with_hint("give the image a stage of its own, as in `FROM $IMAGE AS name`")),
        false => must_be_plain(name),
    })
}

/// A stage's name has neither of these.
fn must_be_plain(name: &str) -> Result<()> {
    if name.contains([':', '/']) { must_be_a_name(name) } else { Ok(()) }
}
