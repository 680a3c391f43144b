//! The tools that compare, save and restore the sandbox's files.

use std::fmt::Write;

use sandboxer_core::embed::{WithOptions, blocking};
use sandboxer_core::options::DiffOptions;
use sandboxer_core::{Error, ErrorCode, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Call;
use super::session::Session;
use super::text::{self, MAX_ANSWER};

const START: &str = "start";

/// Gives the patch of all changes to the working directory since the start, but for files that git ignores.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// Only these files and folders.
    paths: Option<Vec<String>>,
    /// The id of a snapshot, to compare with in place of the start.
    since: Option<String>,
}

impl Call for Diff {
    const ONLY_READS: bool = true;

    async fn answer(self, session: &Session) -> Result<String> {
        if let Some(id) = &self.since {
            must_be_own(id, session).await?;
        }
        let paths = self.paths.into_iter().flatten().map(Into::into).collect();
        let options = DiffOptions { since: self.since, paths, ..DiffOptions::default() };
        let diff = session.sandbox.diff().with_options(options).await?;
        let mut list = String::new();
        for change in &diff.changes {
            let _ = writeln!(list, "{} {}", change.kind, change.path.display());
        }
        let shown = blocking(move |_| {
            // A slice refuses what does not fit, which ends the work on the patch.
            let mut patch = std::io::Cursor::new(vec![0; MAX_ANSWER].into_boxed_slice());
            match diff.write_patch(&mut patch) {
                Err(_) if patch.position() == MAX_ANSWER as u64 => Ok(None),
                written => written.map(|()| {
                    Some(
                        String::from_utf8_lossy(&patch.get_ref()[..patch.position() as usize])
                            .into_owned(),
                    )
                }),
            }
        });
        Ok(match shown.await? {
            _ if list.is_empty() => "[no file has changed]".into(),
            Some(patch) => patch,
            None => text::noted(
                &text::cut(list, "there are more"),
                "the patch is larger than 32 KiB: ask for some of these `paths`, or read the files",
            ),
        })
    }
}

/// Saves the sandbox's files as they are now, and gives an id for `rollback`. Use it before a risky change.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
// Some clients refuse an object's schema that has no `properties`.
#[schemars(extend("properties" = {}))]
pub struct Snapshot {}

impl Call for Snapshot {
    async fn answer(self, session: &Session) -> Result<String> {
        Ok(format!("saved as {}", session.sandbox.snapshot().await?.snapshot_id))
    }
}

/// Returns the sandbox's files to a snapshot, and ends every process. What it replaces is saved as another snapshot.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// An id from `snapshot` or `rollback`; or `start`, to undo all changes.
    snapshot: String,
}

impl Call for Rollback {
    async fn answer(self, session: &Session) -> Result<String> {
        let replaced = if self.snapshot == START {
            session.sandbox.rollback_to_start().await?
        } else {
            must_be_own(&self.snapshot, session).await?;
            session.sandbox.rollback(&self.snapshot).await?
        };
        session.processes.lock().await.clear();
        Ok(format!("rolled back; what was there is saved as {}", replaced.snapshot_id))
    }
}

/// The library lets a sandbox have any snapshot of its project. A model gets only those of its own.
async fn must_be_own(id: &str, session: &Session) -> Result<()> {
    let all = session.broker.snapshots().await?.into_iter();
    let own: Vec<_> =
        all.filter(|it| it.sandbox_id == *session.sandbox.id()).map(|it| it.snapshot_id).collect();
    if own.iter().any(|known| known == id) {
        return Ok(());
    }
    Err(Error::new(ErrorCode::SnapshotNotFound, format!("this sandbox has no snapshot {id:?}"))
        .with_hint(format!("it has {own:?}, oldest first")))
}
