//! `stop`, `resume`, `set-ttl` and `destroy`.

use std::time::Duration;

use clap::Subcommand;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::ResumeOptions;
use sandboxer_core::{Broker, Result, Sandbox, SandboxId, State};
use serde_json::{Value, json};

use super::Context;
use super::target::{Several, Target, name_or_id};
use super::values::duration;
use crate::terminal::output;

#[derive(Subcommand)]
pub enum Verb {
    /// End what runs in sandboxes, and keep their files
    Stop(Several),
    /// Start a sandbox that has stopped or expired, on the same files
    Resume {
        #[command(flatten)]
        target: Target,
        /// Its time to live from now [default: the one that it was created with]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        ttl: Option<Duration>,
    },
    /// Move a sandbox's expiry
    SetTtl {
        #[command(flatten)]
        target: Target,
        /// Its time to live from now, such as 30m
        #[arg(value_parser = duration)]
        ttl: Duration,
    },
    /// Kill what runs in sandboxes and remove their files
    Destroy(Several),
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Stop(sandboxes) => return each(cx, &sandboxes, "stopped", stop).await,
            Self::Resume { target, ttl } => resume(cx, &cx.attach(target)?, ttl).await?,
            Self::SetTtl { target, ttl } => {
                cx.output.show_record(&cx.attach(target)?.set_ttl(ttl).await?)?
            }
            Self::Destroy(sandboxes) => return each(cx, &sandboxes, "destroyed", destroy).await,
        }
        Ok(0)
    }
}

/// Acts on each sandbox, also after a failure, and returns the exit code. The JSON is the status or the
/// error, or for several sandboxes a list of those.
async fn each(
    cx: &Context,
    sandboxes: &Several,
    done: &str,
    act: impl AsyncFn(&Broker, &SandboxId) -> Result<Value>,
) -> Result<u8> {
    let mut reports = Vec::new();
    let mut has_failed = false;
    for (typed, id) in sandboxes.resolve(&cx.broker) {
        let result = async { act(&cx.broker, &id?).await }.await;
        has_failed |= result.is_err();
        match result {
            Ok(status) if cx.output.json => reports.push(status),
            Err(error) if cx.output.json => reports.push(json!({ "error": error })),
            Ok(_) => output::print(format!("{done} {typed}\n"))?,
            Err(error) => cx.output.error(&error),
        }
    }
    match &reports[..] {
        [only] => cx.output.show(only, String::new)?,
        several => cx.output.show(&several, String::new)?,
    }
    Ok(has_failed.into())
}

async fn stop(broker: &Broker, id: &SandboxId) -> Result<Value> {
    Ok(json!(broker.stop(id).await?))
}

async fn destroy(broker: &Broker, id: &SandboxId) -> Result<Value> {
    broker.destroy(id).await?;
    // A record that was damaged is gone by now.
    Ok(match broker.get(id).await {
        Ok(status) => json!(status),
        Err(_) => json!({ "sandbox_id": id, "state": State::Destroyed }),
    })
}

async fn resume(cx: &Context, sandbox: &Sandbox, ttl: Option<Duration>) -> Result<()> {
    let was_running = sandbox.status().await?.state == State::Ready;
    let status = sandbox.resume().with_options(ResumeOptions { ttl, detach: true }).await?;
    let name = name_or_id(&status);
    if was_running {
        output::note(format_args!(
            "{name} was running, and is left as it is; `set-ttl` moves its expiry"
        ));
    } else if let Some(reason) = &status.unclean_stop {
        output::warn(format_args!(
            "the last stop of {name} was not clean ({reason}): what it wrote last may be missing or cut short; \
             check with `sandboxer diff {name}`"
        ));
    }
    cx.output.show(&status, || {
        let until = status.expires_at.map(|at| format!(" until {at}")).unwrap_or_default();
        format!("{name} runs{until}\n")
    })
}
