//! Listing sandboxes.

use tokio::task::JoinSet;

use super::Broker;
use crate::lifecycle::Manager;
use crate::state::{Folder, Record};
use crate::{ErrorCode, Result, State, Status};

/// A long list is shared out between tasks.
const MAX_TASKS: usize = 4;
const MIN_SHARE: usize = 128;

/// A listing, from [`Broker::list`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct List<'a> {
    manager: &'a Manager,
    state: Option<State>,
    project: Option<String>,
}

impl Broker {
    /// Every sandbox, oldest first. One whose record cannot be read is listed as `failed`, with the
    /// error's code as its reason.
    pub fn list(&self) -> List<'_> {
        List { manager: &self.manager, state: None, project: None }
    }
}

impl List<'_> {
    /// Only those in this state.
    pub fn state(self, state: State) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Only those of this project.
    pub fn project(self, project: impl Into<String>) -> Self {
        Self { project: Some(project.into()), ..self }
    }

    #[tracing::instrument(name = "list", level = "debug", skip_all)]
    async fn send(self) -> Result<Vec<Status>> {
        let folders = self.manager.state().folders()?;
        let shares = folders.chunks(folders.len().div_ceil(MAX_TASKS).max(MIN_SHARE));
        let tasks = JoinSet::from_iter(shares.map(|it| observe(self.manager.clone(), it.into())));
        let mut records = Vec::new();
        for share in tasks.join_all().await {
            records.extend(share?);
        }
        records.retain(|record| {
            self.state.is_none_or(|state| state == record.state)
                && self.project.as_ref().is_none_or(|project| *project == record.identity.project)
        });
        records.sort_by_key(|record| record.created_at);
        Ok(records.into_iter().map(Record::status).collect())
    }
}

async fn observe(manager: Manager, folders: Vec<Folder>) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for folder in folders {
        match manager.describe(&folder).await {
            Ok(record) => records.push(record),
            // It is just being made, or has just been removed.
            Err(error) if error.code() == ErrorCode::SandboxNotFound => {}
            Err(error) if error.code() == ErrorCode::ResourceExhausted => return Err(error),
            Err(error) => records.push(Record::unreadable(&folder, &error)),
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(records)
}

crate::task::awaitable!(List => Vec<Status>);
