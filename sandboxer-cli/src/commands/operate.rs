//! The operator's verbs on the state directory.

use std::time::Duration;

use clap::Subcommand;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{GcOptions, ListOptions};
use sandboxer_core::{AuditEntry, Result, State, Status, build_reachability_report};
use serde_json::json;

use super::Context;
use super::target::{Operator, Target};
use super::values::duration;
use crate::terminal::table;

#[derive(Subcommand)]
pub enum Verb {
    /// Show a sandbox's status
    Get(Operator),
    /// List sandboxes, oldest first
    List {
        /// Only those in this state
        #[arg(long)]
        state: Option<State>,
        /// Only those of this project
        #[arg(long)]
        project: Option<String>,
    },
    /// Show where a sandbox is and how commands get to it
    Reachability(Operator),
    /// Move a sandbox's expiry
    SetTtl {
        #[command(flatten)]
        target: Target,
        /// Its time to live from now, such as 30m
        #[arg(value_parser = duration)]
        ttl: Duration,
    },
    /// Kill what runs in a sandbox and remove its files
    Destroy(Operator),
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
            Self::Get(sandbox) => output.show_record(&broker.get(sandbox.id).await?)?,
            Self::List { state, project } => list(cx, ListOptions { state, project }).await?,
            Self::Reachability(sandbox) => {
                output.show_record(&build_reachability_report(&broker.get(sandbox.id).await?))?
            }
            Self::SetTtl { target, ttl } => {
                output.show_record(&cx.attach(target)?.set_ttl(ttl).await?)?
            }
            Self::Destroy(sandbox) => destroy(cx, &sandbox.id).await?,
            Self::Gc { older_than, dry_run, all } => {
                return gc(cx, GcOptions { older_than, dry_run, all }).await;
            }
            Self::Audit(sandbox) => audit(cx, &sandbox.id).await?,
        }
        Ok(0)
    }
}

async fn list(cx: &Context, options: ListOptions) -> Result<()> {
    let statuses = cx.broker.list().with_options(options).await?;
    let row = |status: &Status| {
        [
            status.sandbox_id.to_string(),
            status
                .reason
                .as_ref()
                .map_or(status.state.to_string(), |reason| format!("{} ({reason})", status.state)),
            match &status.host {
                Some(host) => format!("{} on {host}", status.backend),
                None => status.backend.clone(),
            },
            status.identity.actor.clone(),
            status.identity.project.clone(),
            status.created_at.to_string(),
            status
                .expires_at
                .filter(|_| status.state == State::Ready)
                .map(|at| at.to_string())
                .unwrap_or_default(),
        ]
    };
    let heading = ["ID", "STATE", "BACKEND", "ACTOR", "PROJECT", "CREATED", "EXPIRES"];
    cx.output.show(&statuses, || table::rows(heading, statuses.iter().map(row)))
}

async fn destroy(cx: &Context, id: &str) -> Result<()> {
    cx.broker.destroy(id).await?;
    // A record that was damaged is gone by now.
    let status = match cx.broker.get(id).await {
        Ok(status) => json!(status),
        Err(_) => json!({ "sandbox_id": id, "state": State::Destroyed }),
    };
    cx.output.show(&status, || format!("destroyed {id}\n"))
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
    let (id, size) = (&it.sandbox_id, indicatif::HumanBytes(it.size));
    format!("spared {id} ({size}): its changes were never applied, pulled or snapshotted; --all removes it\n")
});
let text: String = removed.chain(spared).chain(failed).collect(); if text.is_empty() { "nothing to remove\n".into() } else { text }
    })?;
    Ok((!report.failed.is_empty()).into())
}

async fn audit(cx: &Context, id: &str) -> Result<()> {
    let entries = cx.broker.audit(id).await?;
    let row = |entry: &AuditEntry| {
        let number =
            entry.exit_code.or(entry.signal).map(|number| format!(" {number}")).unwrap_or_default();
        let subject = entry
            .path
            .clone()
            .or(entry.snapshot.clone())
            .or(entry.destination.clone())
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
