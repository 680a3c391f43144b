//! The operator's verbs on the state directory.

use std::time::Duration;

use sandboxer_core::{AuditEntry, Result, State, Status};
use serde_json::json;

use super::Context;
use crate::table;

pub async fn list(cx: &Context, state: Option<State>, project: Option<String>) -> Result<()> {
    let list = state.into_iter().fold(cx.broker.list(), |list, state| list.state(state));
    let statuses = project.into_iter().fold(list, |list, project| list.project(project)).await?;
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

pub async fn destroy(cx: &Context, id: &str) -> Result<()> {
    cx.broker.destroy(id).await?;
    // A record that was damaged is gone by now.
    let status = cx
        .broker
        .get(id)
        .await
        .map_or_else(|_| json!({ "sandbox_id": id, "state": State::Destroyed }), |it| json!(it));
    cx.output.show(&status, || format!("destroyed {id}\n"))
}

pub async fn gc(
    cx: &Context,
    older_than: Option<Duration>,
    dry_run: bool,
    all: bool,
) -> Result<u8> {
    let report = older_than
        .into_iter()
        .fold(cx.broker.gc().dry_run(dry_run).all(all), |gc, age| gc.older_than(age))
        .await?;
    cx.output.show(&report, || {
        let verb = if dry_run { "would remove" } else { "removed" };
        let removed = report.removed.iter().map(|id| format!("{verb} {id}\n"));
        let failed = report
            .failed
            .iter()
            .map(|it| format!("cannot remove {}: {}\n", it.sandbox_id, it.error));
        let spared = report.spared.iter().map(|it| {
    let (id, size) = (&it.sandbox_id, indicatif::HumanBytes(it.size));
    format!("spared {id} ({size}): its changes were never applied, pulled or snapshotted; --all removes it\n")
});
Some(removed.chain(spared).chain(failed).collect::<String>())
            .filter(|text| !text.is_empty())
            .unwrap_or("nothing to remove\n".into())
    })?;
    Ok((!report.failed.is_empty()).into())
}

pub async fn audit(cx: &Context, id: &str) -> Result<()> {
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
