//! Following the steps of a stage, and of the stages that it needs.

use sandboxer_guest::layer::Owners;
use serde_json::Value;

use super::config::Draft;
use super::dockerfile::{Dockerfile, Instruction, Pair, Step};
use super::words::Scope;
use super::{Builder, failed};
use crate::image::{ARCHITECTURES, DiffIds, StepRecord, StepWork};
use crate::model::printable;
use crate::profile::Build;
use crate::task::BoxFuture;
use crate::{Error, ErrorCode, Progress, Result};

/// How much of an instruction an error quotes.
const QUOTED: usize = 80;

/// A stage, as far as it has come.
pub struct Current {
    pub index: usize,
    pub draft: Draft,
    /// Its `ARG`s that have values.
    pub args: Scope,
}

impl Current {
    /// An `ENV` hides an `ARG` of its name.
    pub fn scope(&self) -> Scope {
        self.args.with([self.args.variables.clone(), self.draft.env()].concat())
    }
}

/// Where a step's layer comes from.
pub enum Turn {
    Cached(StepRecord),
    Work(StepWork),
}

/// The `ARG`s before the first `FROM`, and those that tell the platform.
pub fn globals(file: &Dockerfile, build: &Build) -> Result<Scope> {
    let architecture = ARCHITECTURES[0];
    let platform = format!("linux/{architecture}");
    let facts =
        [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", architecture), ("VARIANT", "")];
    let facts = ["BUILD", "TARGET"]
        .map(|side| facts.map(|(name, value)| (format!("{side}{name}"), value.into())));
    let mut globals = Scope::new(file.escape, facts.concat());
    for step in &file.globals {
        if let Instruction::Arg(pairs) = &step.instruction {
            declare(pairs, build, &globals.clone(), &mut globals, &[])
                .map_err(|error| error.because(&format!("line {}", step.line.number)))?;
        }
    }
    Ok(globals)
}

/// The value of an `ARG` is the caller's, or else its own default, or else that of a global one.
fn declare(
    pairs: &[Pair],
    build: &Build,
    globals: &Scope,
    args: &mut Scope,
    env: &[(String, String)],
) -> Result<()> {
    for (name, default) in pairs {
        let scope = args.with([&args.variables, env].concat());
        let default =
            default.as_deref().map(|text| scope.expand(text)).transpose().map_err(failed)?;
        let value = build.args.get(name).cloned().or(default).or(globals.get(name).map(Into::into));
        args.variables.extend(value.map(|value| (name.clone(), value)));
    }
    Ok(())
}

impl Builder<'_> {
    /// The image that a stage gives, and its `ARG`s.
    pub(super) fn stage(&mut self, index: usize) -> BoxFuture<'_, Result<(Draft, Scope)>> {
        Box::pin(async move {
            if let Some(done) = &self.stages[index] {
                return Ok(done.clone());
            }
            let stage = &self.file.stages[index];
            let based = self.base(index, &stage.from).await;
            let (mut draft, args) = based.map_err(|error| self.at(&stage.from, error))?;
            let triggers = self.triggers(&stage.from, draft.begin_stage())?;
            let mut current = Current { index, draft, args };
            for step in triggers.iter().chain(&stage.steps) {
                let followed = self.follow(step, &mut current).await;
                let made = followed.map_err(|error| self.at(step, error))?;
                current.draft.note(step, made.as_ref());
                self.omits.extend(made.into_iter().flat_map(|made| made.omits));
            }
            Ok(self.stages[index].insert((current.draft, current.args)).clone())
        })
    }

    async fn base(&mut self, index: usize, from: &Step) -> Result<(Draft, Scope)> {
        let Instruction::From { image, .. } = &from.instruction else {
            return Err(failed("expected FROM"));
        };
        if let Some(platform) = from.flag("platform") {
            let platform = self.globals.expand(platform).map_err(failed)?;
            let architecture = platform.trim_start_matches("linux/").split('/').next();
            if !platform.is_empty() && architecture != Some(ARCHITECTURES[0]) {
                return Err(failed(format!("this machine is linux/{}", ARCHITECTURES[0])));
            }
        }
        let image = self.globals.expand(image).map_err(failed)?;
        if let Some(earlier) = self.file.stage_named(&image).filter(|earlier| *earlier < index) {
            return self.stage(earlier).await;
        }
        self.announce(from, false);
        Ok((self.image(&image).await?, self.globals.with(Vec::new())))
    }

    async fn image(&self, name: &str) -> Result<Draft> {
        if name == "scratch" {
            return Ok(Draft::on(Value::Null));
        }
        let digest = match &self.engine {
            Some(engine) => engine.obtain(name, self.store, self.intake).await?,
            None => self.store.obtain_named(name, self.request.profile.pull, self.intake).await?,
        };
        Ok(Draft::on(self.store.full_config(&digest)?))
    }

    /// The files that `--from` names: those of an earlier stage, by its name or its number, or of an image.
    pub(super) async fn files_from(&mut self, name: &str, current: &Current) -> Result<DiffIds> {
        let name = self.globals.expand(name).map_err(failed)?;
        match self.file.stage_named(&name).or(name.parse().ok()) {
            Some(index) if index < current.index => Ok(self.stage(index).await?.0.files),
            Some(_) => Err(failed(format!("the stage {name:?} does not come before this one"))),
            None => Ok(self.image(&name).await?.files),
        }
    }

    /// The steps that the base image's `ONBUILD`s add. They stand on the line of the `FROM`.
    fn triggers(&self, from: &Step, texts: Vec<String>) -> Result<Vec<Step>> {
        let steps = Step::parse_triggers(&texts.join("\n"), from, self.file.escape);
        steps.map_err(|mistake| {
            self.at(from, failed(format!("an ONBUILD of the image: {}", mistake.cause)))
        })
    }

    async fn follow(&mut self, step: &Step, current: &mut Current) -> Result<Option<StepRecord>> {
        match &step.instruction {
            Instruction::Run(command) => return self.run(step, command, current).await.map(Some),
            Instruction::Copy { sources, to, unpacks } => {
                return self.copy(step, sources, to, *unpacks, current).await.map(Some);
            }
            Instruction::Workdir(path) => return self.workdir(step, path, current).await.map(Some),
            Instruction::Arg(pairs) => {
                let env = current.draft.env();
                declare(pairs, &self.request.build, &self.globals, &mut current.args, &env)?
            }
            Instruction::Setting(setting) => {
                current.draft.apply(setting, step, &current.scope()).map_err(failed)?;
            }
            Instruction::From { .. } => return Err(failed("FROM cannot stand here")),
        }
        Ok(None)
    }

    /// The key of a step: all that it depends on. The files before it stand for all earlier steps.
    pub(super) fn key(&self, current: &Current, inputs: Value) -> String {
        // Stored keys hold these very values.
        let ids = match self.intake.ids.owners() {
            Owners::Real => Value::from(false),
            Owners::Dropped => Value::from(true),
            Owners::Remembered => Value::from("emulated"),
        };
        let inputs = serde_json::json!([current.draft.files, ids, inputs]);
        blake3::hash(inputs.to_string().as_bytes()).to_string()
    }

    /// Finds a step in the cache, also if another build is making it just now.
    pub(super) async fn turn(&self, step: &Step, key: &str, current: &Current) -> Result<Turn> {
        let cached = || self.store.cached_step(key).filter(|_| !self.request.no_cache);
        let turn = match cached() {
            Some(made) => Turn::Cached(made),
            None => {
                self.store.sweep_staging().await?;
                let work = self.store.begin_step(key, &current.draft.files, self.intake).await?;
                match cached() {
                    Some(made) => {
                        work.remove().await;
                        Turn::Cached(made)
                    }
                    None => Turn::Work(work),
                }
            }
        };
        self.announce(step, matches!(turn, Turn::Cached(_)));
        Ok(turn)
    }

    fn announce(&self, step: &Step, is_cached: bool) {
        self.intake.listener.tell(Progress::Building {
            instruction: &quoted(step),
            line: step.line.number,
            step: step.number,
            steps: self.file.steps,
            is_cached,
        });
    }

    /// Says which step has failed, unless `error` is of a step in another stage, and says so already.
    fn at(&self, step: &Step, error: Error) -> Error {
        use ErrorCode::*;
        let file = self.path.display().to_string();
        let code = match error.code() {
            _ if error.message().starts_with(&format!("{file}, line ")) => return error,
            Cancelled => return error,
            code @ (ImageNotFound | NoSpace | TooLarge | BackendUnavailable | Unauthenticated) => {
                code
            }
            _ => BuildFailed,
        };
        let place = format!(
            "{file}, line {}, step {} of {}",
            step.line.number, step.number, self.file.steps
        );
        error.reword(code, |cause| format!("{place}: {}: {cause}", quoted(step)))
    }
}

fn quoted(step: &Step) -> String {
    let text = step.line.text.split_whitespace().collect::<Vec<_>>().join(" ");
    let more = if text.chars().count() > QUOTED { "..." } else { "" };
    printable(&text.chars().take(QUOTED).collect::<String>()) + more
}
