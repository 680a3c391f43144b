//! The verbs, in groups. Each group's module has its arguments, whose doc comments are the help, and
//! for each verb one call of the library and a way to show the result.

mod audit;
mod changes;
mod create;
mod exit;
mod groups;
mod host;
mod images;
mod install;
mod lifecycle;
mod list;
mod live;
mod members;
mod network;
mod operate;
mod run;
mod snapshots;
mod start;
mod target;
mod transfer;
pub mod values;

use clap::Subcommand;
pub use create::{SandboxArgs, create, request};
pub use exit::CANNOT_RUN;
use sandboxer_core::{Broker, ErrorCode, Identity, Result, Sandbox, cancellable};
use target::Target;
pub use target::{IdentityArgs, SANDBOX};

use crate::terminal::output::Output;
use crate::terminal::progress::Meter;
use crate::terminal::signals::Signals;

#[derive(Subcommand)]
pub enum Verb {
    #[command(flatten)]
    Run(Box<run::Verb>),
    #[command(flatten)]
    Live(live::Verb),
    #[command(flatten)]
    Members(members::Verb),
    #[command(flatten)]
    Lifecycle(lifecycle::Verb),
    #[command(flatten)]
    Network(network::Verb),
    #[command(flatten)]
    Operate(operate::Verb),
    #[command(flatten)]
    Transfer(transfer::Verb),
    #[command(flatten)]
    Changes(changes::Verb),
    #[command(flatten)]
    Snapshots(snapshots::Verb),
    #[command(flatten)]
    Images(images::Verb),
    #[command(flatten)]
    Groups(groups::Verb),
    #[command(flatten)]
    Host(host::Verb),
}

impl Verb {
    /// Whether stdout and the exit code are a command's, and not ours.
    pub fn runs_a_command(&self) -> bool {
        use run::Verb::{Exec, Run, Shell};
        match self {
            Self::Run(verb) => matches!(**verb, Run { .. } | Exec { .. } | Shell { .. }),
            _ => matches!(self, Self::Live(live::Verb::Attach { .. })),
        }
    }

    /// Whether a pipe is there for something other than JSON.
    pub fn has_own_output(&self) -> bool {
        self.runs_a_command()
            || matches!(
                self,
                Self::Changes(changes::Verb::Diff { .. }) | Self::Live(live::Verb::Logs { .. })
            )
    }

    /// Whether the library's warnings are shown. For these verbs they say what stayed as it was, and why.
    pub fn shows_warnings(&self) -> bool {
        matches!(self, Self::Changes(_) | Self::Snapshots(snapshots::Verb::Rollback { .. }))
    }

    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Run(verb) => verb.run(cx).await,
            Self::Live(verb) => verb.run(cx).await,
            Self::Members(verb) => verb.run(cx).await,
            Self::Lifecycle(verb) => verb.run(cx).await,
            Self::Network(verb) => verb.run(cx).await,
            Self::Operate(verb) => verb.run(cx).await,
            Self::Transfer(verb) => verb.run(cx).await,
            Self::Changes(verb) => verb.run(cx).await,
            Self::Snapshots(verb) => verb.run(cx).await,
            Self::Images(verb) => verb.run(cx).await,
            Self::Groups(verb) => verb.run(cx).await,
            Self::Host(verb) => verb.run(cx).await,
        }
    }
}

/// What every verb works with.
pub struct Context {
    pub broker: Broker,
    pub output: Output,
}

impl Context {
    fn attach(&self, target: Target) -> Result<Sandbox> {
        let identity = Identity::from(target.identity);
        let id = self.broker.resolve(&target.id, Some(&identity.project))?;
        let sandbox = self.broker.attach(id, identity)?;
        match target.member {
            Some(member) => sandbox.as_member(member),
            None => Ok(sandbox),
        }
    }
}

/// Does work that shows its progress and that a signal cancels, shows the result, and returns the
/// exit code.
async fn long<T, F: IntoFuture<Output = Result<T>>>(
    work: impl FnOnce(&Meter) -> F,
    show: impl FnOnce(T) -> Result<()>,
) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let meter = Meter::new();
    let result = cancellable(work(&meter), signals.arrival()).await;
    drop(meter);
    match (result, signals.exit_code()) {
        (Err(error), Some(code)) if error.code() == ErrorCode::Cancelled => Ok(code),
        // A change that was made in spite of a signal is reported as made.
        (result, _) => show(result?).map(|()| 0),
    }
}
