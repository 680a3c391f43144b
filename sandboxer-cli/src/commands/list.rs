//! `list`.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use futures_util::{StreamExt, stream};
use sandboxer_core::embed::{WithOptions, has_changes};
use sandboxer_core::options::ListOptions;
use sandboxer_core::{Broker, Result, State, Status, Timestamp};
use tokio::time::{Instant, timeout_at};

use super::Context;
use crate::terminal::table;

/// How long the table waits to learn which sandboxes have changes, and how many it asks at a time.
const CHANGES_TIMEOUT: Duration = Duration::from_secs(2);
const CHANGES_AT_ONCE: usize = 8;

const HEADING: [&str; 10] =
    ["NAME", "ID", "STATE", "BACKEND", "ACTOR", "PROJECT", "AGE", "EXPIRES", "CHANGES", "REPO"];

#[derive(Args)]
pub struct ListArgs {
    /// Also show those that were destroyed, which JSON always has
    #[arg(long, short)]
    all: bool,
    /// Only those in this state
    #[arg(long)]
    state: Option<State>,
    /// Only those of this project
    #[arg(long)]
    project: Option<String>,
}

pub async fn run(cx: &Context, ListArgs { all, state, project }: ListArgs) -> Result<()> {
    let mut statuses = cx.broker.list().with_options(ListOptions { state, project }).await?;
    if cx.output.json {
        return cx.output.show(&statuses, String::new);
    }
    if !all && state.is_none() {
        statuses.retain(|status| status.state != State::Destroyed);
    }
    let deadline = Instant::now() + CHANGES_TIMEOUT;
    let rows = stream::iter(&statuses).map(async |status| {
        let changes = changes(&cx.broker, status, deadline).await;
        row(status, changes)
    });
    let rows: Vec<_> = rows.buffered(CHANGES_AT_ONCE).collect().await;
    cx.output.show(&statuses, || table::rows(HEADING, rows))
}

async fn changes(broker: &Broker, status: &Status, deadline: Instant) -> &'static str {
    if !matches!(status.state, State::Ready | State::Expired | State::Stopped) {
        return "";
    }
    if Instant::now() >= deadline {
        return "?";
    }
    match timeout_at(deadline, has_changes(broker, &status.sandbox_id)).await {
        Ok(Some(true)) => "yes",
        Ok(Some(false)) => "no",
        Ok(None) | Err(_) => "?",
    }
}

fn row(status: &Status, changes: &str) -> [String; 10] {
    let now = Timestamp::now().as_second();
    let expires_at = status.expires_at.filter(|_| status.state == State::Ready);
    [
        status.name.clone().unwrap_or_default(),
        status.sandbox_id.to_string(),
        match &status.reason {
            Some(reason) if reason != status.state.as_str() => {
                format!("{} ({reason})", status.state)
            }
            _ => status.state.to_string(),
        },
        match &status.host {
            Some(host) => format!("{} on {host}", status.backend),
            None => status.backend.clone(),
        },
        status.identity.actor.clone(),
        status.identity.project.clone(),
        rounded(now - status.created_at.as_second()),
        expires_at.map(|at| format!("in {}", rounded(at.as_second() - now))).unwrap_or_default(),
        changes.into(),
        status.repo.as_deref().map(with_tilde).unwrap_or_default(),
    ]
}

/// A time in the largest unit of which it has at least two.
fn rounded(seconds: i64) -> String {
    let units = [("d", 24 * 3600), ("h", 3600), ("m", 60)];
    let (unit, length) =
        units.into_iter().find(|(_, length)| seconds >= 2 * length).unwrap_or(("s", 1));
    format!("{}{unit}", (seconds.max(0) + length / 2) / length)
}

fn with_tilde(path: &Path) -> String {
    let home = std::env::home_dir().filter(|home| home.parent().is_some());
    match home.and_then(|home| path.strip_prefix(home).ok()) {
        Some(below) => format!("~/{}", below.display()),
        None => path.display().to_string(),
    }
}

#[test]
fn an_age_has_one_unit_and_is_never_negative() {
    assert_eq!(
        [-5, 119, 120, 7100, 14_399, 200_000].map(rounded),
        ["0s", "119s", "2m", "118m", "4h", "2d"]
    );
}
