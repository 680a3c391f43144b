//! The operator's verbs on the state directory.

use std::time::Duration;

use clap::Subcommand;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::GcOptions;
use sandboxer_core::{AuditEntry, Result, SandboxId, build_reachability_report};

use super::Context;
use super::list::{self, ListArgs};
use super::target::Operator;
use super::values::duration;
use crate::terminal::table;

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
    Audit(Operator),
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
            Self::Audit(sandbox) => audit(cx, &sandbox.resolve(broker)?).await?,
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

async fn audit(cx: &Context, id: &SandboxId) -> Result<()> {
    let entries = cx.broker.audit(id).await?;
    let row = |entry: &AuditEntry| {
        let number =
            entry.exit_code.or(entry.signal).map(|number| format!(" {number}")).unwrap_or_default();
        let subject = entry
            .path
            .clone()
            .or(entry.snapshot.clone())
            .or(entry.hint.clone())
            .or(entry.destination.clone())
            .or(entry.network.map(|mode| mode.to_string()))
            .or(entry.grantee.clone())
            .or(entry.port.map(|port| port.to_string()))
            .or(entry.process_id.clone().filter(|_| entry.argv.is_empty()))
            .or(entry.host_path.clone())
            .unwrap_or_else(|| table::command_line(&entry.argv));
        [
            format!("{:.0}", entry.time),
            match (&entry.member, &entry.identity, &entry.destination) {
                (Some(member), ..) => member.clone(),
                (_, Some(identity), _) => identity.actor.clone(),
                (.., Some(_)) => "(workload)".into(),
                _ => "(operator)".into(),
            },
            entry.op.clone(),
            format!("{}{number}", entry.outcome),
            entry.credential_routes.join(","),
            subject,
        ]
    };
    let heading = ["TIME", "ACTOR", "REQUEST", "OUTCOME", "ROUTES", "SUBJECT"];
    cx.output.show(&entries, || table::rows(heading, entries.iter().map(row)))
}
