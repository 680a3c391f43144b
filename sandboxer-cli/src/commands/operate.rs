//! The operator's verbs on the state directory.

use std::time::Duration;

use clap::Subcommand;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::GcOptions;
use sandboxer_core::{Result, build_reachability_report};

use super::Context;
use super::audit::{self, AuditArgs};
use super::list::{self, ListArgs};
use super::target::Operator;
use super::values::duration;

const UNSAVED: &str = "its changes were never applied, pulled or snapshotted; --all removes it";

#[derive(Subcommand)]
pub enum Verb {
    /// Show a sandbox's status
    Get(Operator),
    /// List the sandboxes that are not destroyed, oldest first
    List(ListArgs),
    /// Show where a sandbox is and how commands get to it
    Reachability(Operator),

    /// Remove the sandboxes that ended long ago, and what crashes left
    Gc {
        /// How long ago they must have ended [default: 24h]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        older_than: Option<Duration>,
        /// Only say what would be removed
        #[arg(long)]
        dry_run: bool,
        /// Also remove those whose changes were never applied, pulled or snapshotted
        #[arg(long)]
        all: bool,
    },
    /// Show every request that was made of a sandbox
    Audit(AuditArgs),
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        let Context { broker, output } = cx;
        match self {
            Self::Get(sandbox) => {
                output.show_record(&broker.get(sandbox.resolve(broker)?).await?)?
            }
            Self::List(args) => list::run(cx, args).await?,
            Self::Reachability(sandbox) => {
                let status = broker.get(sandbox.resolve(broker)?).await?;
                output.show_record(&build_reachability_report(&status))?
            }
            Self::Gc { older_than, dry_run, all } => {
                return gc(cx, GcOptions { older_than, dry_run, all }).await;
            }
            Self::Audit(args) => audit::run(cx, args).await?,
        }
        Ok(0)
    }
}

async fn gc(cx: &Context, options: GcOptions) -> Result<u8> {
    let verb = if options.dry_run { "would remove" } else { "removed" };
    let report = cx.broker.gc().with_options(options).await?;
    cx.output.show(&report, || {
        let removed = report.removed.iter().map(|id| format!("{verb} {id}\n"));
        let failed = report
            .failed
            .iter()
            .map(|it| format!("cannot remove {}: {}\n", it.sandbox_id, it.error));
        let spared = report.spared.iter().map(|it| {
            let size = indicatif::HumanBytes(it.size);
            format!("spared {} ({size}): {UNSAVED}\n", it.sandbox_id)
        });
        let unchecked = report.unchecked.iter().map(|it| format!("{it}\n"));
        let text: String = removed.chain(spared).chain(failed).chain(unchecked).collect();
        if text.is_empty() { "nothing to remove\n".into() } else { text }
    })?;
    Ok((!report.failed.is_empty() || !report.unchecked.is_empty()).into())
}
