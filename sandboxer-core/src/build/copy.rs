//! `COPY`, `ADD` and `WORKDIR`: the steps that make files and run nothing.

use std::path::PathBuf;

use sandboxer_guest::error::Context;
use sandboxer_guest::layer::Placement;
use serde_json::{Value, json};

use super::context::Wanted;
use super::dockerfile::{Source, Step};
use super::stage::{Current, Turn};
use super::{Builder, failed};
use crate::Result;
use crate::image::{DiffIds, StepRecord, StepWork};

/// Files that a step copies or mounts.
pub enum Input {
    Context { wanted: Vec<Wanted>, unpacks: bool, digest: String },
    Image { files: DiffIds, patterns: Vec<String> },
}

impl Input {
    /// All that matters of it, for a step's key.
    pub fn summary(&self) -> Value {
        match self {
            Self::Context { digest, .. } => json!(digest),
            Self::Image { files, patterns } => json!([files, patterns]),
        }
    }
}

impl Builder<'_> {
    /// Looks at what is `wanted` of the context, or `from` a stage or an image.
    pub(super) async fn input(
        &mut self,
        from: Option<&str>,
        wanted: Vec<Wanted>,
        unpacks: bool,
        current: &Current,
    ) -> Result<Input> {
        let Some(from) = from else {
            let digest = self.context.pack(&wanted, unpacks, None).await?.digest;
            return Ok(Input::Context { wanted, unpacks, digest });
        };
        let patterns = wanted.into_iter().map(|wanted| match wanted {
            Wanted::Pattern(pattern) => Ok(pattern),
            Wanted::Text { .. } => Err(failed("a heredoc cannot come from another stage")),
        });
        let patterns = patterns.collect::<Result<_>>()?;
        Ok(Input::Image { files: self.files_from(from, current).await?, patterns })
    }

    /// The input as tars, and for each whether it is an archive of the user's.
    pub(super) async fn tars(
        &self,
        input: &Input,
        work: &mut StepWork,
    ) -> Result<Vec<(PathBuf, bool)>> {
        match input {
            Input::Image { files, patterns } => {
                Ok(vec![(work.select(files, patterns.clone()).await?, false)])
            }
            Input::Context { wanted, unpacks, digest } => {
                let packed = self.context.pack(wanted, *unpacks, Some(work.scratch()?)).await?;
                // The layer would be kept under the key of other files.
                if packed.digest != *digest {
                    return Err(
                        failed("its files have changed during the build").with_hint("build again")
                    );
                }
                work.note_omitted(packed.omitted);
                Ok(packed.tars)
            }
        }
    }

    pub(super) async fn copy(
        &mut self,
        step: &Step,
        sources: &[Source],
        to: &str,
        unpacks: bool,
        current: &Current,
    ) -> Result<StepRecord> {
        let scope = current.scope();
        let expand = |text: &str| scope.expand(text).map_err(failed);
        let mut wanted = Vec::new();
        for source in sources {
            wanted.push(match source {
                Source::Pattern(pattern) => match expand(pattern)? {
                    url if unpacks && (url.contains("://") || url.starts_with("git@")) => {
                        return Err(failed("an ADD of a URL is not supported")
                            .with_hint("fetch it in a RUN"));
                    }
                    pattern => Wanted::Pattern(pattern),
                },
                Source::Heredoc(heredoc) => {
                    let text = heredoc.text();
                    let text = if heredoc.expands() {
                        scope.expand_text(&text).map_err(failed)?
                    } else {
                        text
                    };
                    Wanted::Text { name: heredoc.name.clone(), text }
                }
            });
        }
        let placement = Placement {
            to: current.draft.absolute(&expand(to)?),
            owner: step.flag("chown").map(expand).transpose()?.map(with_group),
            mode: step.flag("chmod").map(|mode| parse_mode(&expand(mode)?)).transpose()?,
            ..Placement::default()
        };
        let input = self.input(step.flag("from"), wanted, unpacks, current).await?;
        self.place(step, Some(&input), placement, current).await
    }

    /// As in Docker, a folder that is missing is made for the stage's user.
    pub(super) async fn workdir(
        &mut self,
        step: &Step,
        path: &str,
        current: &mut Current,
    ) -> Result<StepRecord> {
        let path = current.scope().expand(path).map_err(failed)?;
        let to = current.draft.absolute(&format!("{path}/."));
        current.draft.set_workdir(&to);
        let owner =
            current.draft.user().filter(|user| *user != "root").map(|it| with_group(it.into()));
        self.place(step, None, Placement { to, owner, ..Placement::default() }, current).await
    }

    async fn place(
        &self,
        step: &Step,
        input: Option<&Input>,
        placement: Placement,
        current: &Current,
    ) -> Result<StepRecord> {
        let key = self.key(current, json!(["copy", placement, input.map(Input::summary)]));
        let mut work = match self.turn(step, &key, current).await? {
            Turn::Cached(made) => return Ok(made),
            Turn::Work(work) => work,
        };
        let made = async {
            let mut tars = match input {
                Some(input) => self.tars(input, &mut work).await?,
                None => Vec::new(),
            };
            if tars.is_empty() {
                tars.push((empty_file(&work)?, false));
            }
            for (tar, is_archive) in tars {
                work.place(&tar, Placement { is_archive, ..placement.clone() }).await?;
            }
            work.finish(&key).await
        };
        let made = made.await;
        work.remove().await;
        made
    }
}

fn empty_file(work: &StepWork) -> Result<PathBuf> {
    let path = work.scratch()?;
    std::fs::write(&path, "").context(|| format!("cannot write {path:?}"))?;
    Ok(path)
}

/// A user's number with no group stands for both.
fn with_group(owner: String) -> String {
    if owner.parse::<u32>().is_ok() { format!("{owner}:{owner}") } else { owner }
}

pub fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| failed(format!("the mode {text:?} is not an octal number")))
}
