//! What the backends share whose sandbox is on another machine.
//!
//! ```text
//! caller ─> shim ─> ssh ─> relay ─> shim ─> guest        and beside these, a supervisor
//!           (here)           (there)
//! ```
//!
//! The shim there holds the expiry, so that needs no caller. The one here watches the creator, spares
//! each new process an SSH handshake, and connects again after a drop.
//!
//! A remote shell only ever runs the few fixed lines in [`link`]. All else goes as data to a guest there,
//! the [`Runner`].

mod link;
mod runner;
mod ssh;

use std::path::PathBuf;

use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::{AGAIN, Supervisor, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launcher;
use crate::backend::SandboxContext;
use crate::connection::Transport;
use crate::state::{Lock, ProcessStamp, remove_tree};
use crate::{Error, ErrorCode, Result, SandboxId};

pub use link::{Link, check_machine};
pub use runner::{Runner, SHORT};
pub use ssh::{OPTIONS as SSH_OPTIONS, Ssh, quote};

/// In the sandbox's folder here, for as long as the other machine may hold anything of it.
const NOTE: &str = "remote.json";

/// Below the home folder there. With an id at its end, it is safe in a shell's command line.
fn folder_of(id: &SandboxId) -> String {
    format!(".local/state/sandboxer-remote/{id}")
}

/// A sandbox's folder on the other machine, and what its backend has to remember.
#[derive(Serialize, Deserialize)]
pub struct RemoteDir<T> {
    pub dir: PathBuf,
    pub facts: T,
}

impl<T: Serialize + DeserializeOwned> RemoteDir<T> {
    /// Makes the remote folder, with an empty workspace. The note comes first, so that `gc` finds it.
    pub async fn create(context: &SandboxContext, runner: &Runner, facts: T) -> Result<Self> {
        let remote = Self { dir: runner.home().join(folder_of(context.id())), facts };
        remote.note(context)?;
        let make = r#"umask 077 && mkdir -p "$1" && mkdir -m 755 "$1/workspace""#;
        runner.script(make, [&remote.dir]).await?;
        Ok(remote)
    }

    pub fn note(&self, context: &SandboxContext) -> Result<()> {
        context.write_note(NOTE, self)
    }

    /// The sandbox's remote folder, or `None` if nothing was made.
    pub fn of(context: &SandboxContext) -> Result<Option<Self>> {
        context.read_note(NOTE)
    }

    pub fn required(context: &SandboxContext) -> Result<Self> {
        Self::of(context)?.ok_or_else(|| {
            Error::new(ErrorCode::NotReady, format!("{} is on no machine", context.id()))
        })
    }

    pub fn workspace(&self) -> PathBuf {
        self.dir.join("workspace")
    }

    /// Starts the supervisor, which must be there before anything that it is to end.
    pub async fn supervise(&self, runner: &Runner, plan: &Supervisor) -> Result<()> {
        runner.role("supervise", &self.dir, encode(plan)).await
    }

    pub async fn has_supervisor(&self, runner: &Runner) -> Result<bool> {
        match runner.role("is-supervised", &self.dir, Vec::new()).await {
            Err(error) if error.code() == ErrorCode::BackendFailed => Ok(false),
            answered => answered.map(|()| true),
        }
    }

    async fn start_far_shim(&self, runner: &Runner, plan: &ShimPlan) -> Result<()> {
        runner.role("start-shim", &self.dir, encode(plan)).await
    }

    /// Starts a shim there on `plan`, and one here that reaches it.
    pub async fn start(
        &self,
        context: &SandboxContext,
        runner: &Runner,
        plan: &ShimPlan,
    ) -> Result<(ProcessStamp, Transport)> {
        self.start_far_shim(runner, plan).await?;
        runner.link().relay(&folder_of(context.id()), Some(context)).await
    }

    /// Starts both shims for a guest that ends with this one connection.
    pub async fn start_for_reading(
        &self,
        context: &SandboxContext,
        runner: &Runner,
        plan: &ShimPlan,
    ) -> Result<Transport> {
        self.start_far_shim(runner, plan).await?;
        Ok(runner.link().relay(&folder_of(context.id()), None).await?.1)
    }

    /// Ends the guest and the shim there, and leaves all else running for their successors.
    pub async fn stop_guest(&self, runner: &Runner) -> Result<()> {
        runner.write(&self.dir.join(AGAIN), Vec::new(), 0o600).await?;
        runner.role("stop", &self.dir, Vec::new()).await
    }

    /// Ends all that runs. If the machine could not be reached, the shim here is ended all the same.
    pub async fn stop_all(&self, context: &SandboxContext, runner: Result<Runner>) -> Result<()> {
        let there = async { runner?.role("stop-all", &self.dir, Vec::new()).await };
        let (here, there) = tokio::join!(launcher::stop(context), there);
        here.and(there)
    }

    /// Removes the remote folder, once nothing else is left.
    pub async fn remove(&self, context: &SandboxContext, runner: &Runner) -> Result<()> {
        runner.role("wipe", &self.dir, Vec::new()).await?;
        runner.script(r#"[ ! -e "$1" ] || rmdir "$1""#, [&self.dir]).await?;
        launcher::tidy(context.dir())?;
        remove_tree(&context.dir().join(NOTE))
    }
}

/// Takes the lock for restarting or removing what the other machine holds of a sandbox. It is on the
/// audit log, since that always exists, and a full disk has no room for a new file.
pub async fn turn(context: &SandboxContext) -> Result<Lock> {
    Lock::on_path(&context.dir().join(sandboxer_guest::plan::launch::AUDIT_LOG)).await
}
