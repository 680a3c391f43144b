//! `sandboxer audit`, which prints each entry as it is read.

use std::io::{self, BufWriter, Write};

use clap::Args;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::AuditOptions;
use sandboxer_core::{AuditEntries, AuditEntry, Result, Timestamp};
use serde::ser::{SerializeSeq, Serializer};

use super::Context;
use super::target::Operator;
use super::values::moment;
use crate::terminal::{output, table};

const HEADING: [&str; 6] = ["TIME", "ACTOR", "REQUEST", "OUTCOME", "ROUTES", "SUBJECT"];

/// A table is aligned, and so held, in pages of this many rows.
const PAGE: usize = 1000;

#[derive(Args)]
pub struct AuditArgs {
    #[command(flatten)]
    sandbox: Operator,
    /// Only the last N requests
    #[arg(long, value_name = "N")]
    tail: Option<usize>,
    /// Only those since a time, such as 2030-01-31T09:00:00Z, or of the last DURATION, such as 10m
    #[arg(long, value_name = "TIME|DURATION", value_parser = moment)]
    since: Option<Timestamp>,
}

pub async fn run(cx: &Context, AuditArgs { sandbox, tail, since }: AuditArgs) -> Result<()> {
    let audit = cx.broker.audit(sandbox.resolve(&cx.broker)?);
    let entries = audit.with_options(AuditOptions { tail, since }).entries().await?;
    let mut stdout = BufWriter::new(io::stdout().lock());
    let print = if cx.output.json { print_json } else { print_table };
    match print(entries, &mut stdout).and_then(|()| Ok(stdout.flush()?)) {
        Err(error) if output::is_broken_pipe(&error) => Ok(()),
        printed => printed,
    }
}

fn print_json(entries: AuditEntries, to: &mut dyn Write) -> Result<()> {
    let mut json = serde_json::Serializer::pretty(&mut *to);
    let mut list = json.serialize_seq(None).map_err(io::Error::from)?;
    for entry in entries {
        list.serialize_element(&entry?).map_err(io::Error::from)?;
    }
    list.end().map_err(io::Error::from)?;
    Ok(writeln!(to)?)
}

fn print_table(entries: AuditEntries, to: &mut dyn Write) -> Result<()> {
    let mut rows = entries.map(|entry| entry.map(|entry| row(&entry))).peekable();
    loop {
        let page: Vec<_> = rows.by_ref().take(PAGE).collect::<Result<_>>()?;
        to.write_all(table::rows(HEADING, page).as_bytes())?;
        if rows.peek().is_none() {
            return Ok(());
        }
    }
}

fn row(entry: &AuditEntry) -> [String; 6] {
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
}
