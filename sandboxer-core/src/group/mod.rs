//! Groups: the services of a compose file, each a sandbox, with no engine.

mod fields;
mod health;
mod images;
mod mounts;
mod networks;
mod sandboxes;
mod spec;
mod start;
mod up;
mod volumes;
mod wiring;

use std::path::Path;

use futures_util::future::join_all;
use serde::Serialize;
pub use up::Up;

use crate::model::printable;
use crate::state::GroupRecord;
use crate::{Broker, Error, ErrorCode, Identity, Result, Sandbox, Status};

/// A handle on the services of a compose file. They share one identity and one expiry, and find each other by name.
///
/// ```no_run
/// # async fn example() -> sandboxer_core::Result<()> {
/// let group = sandboxer_core::Group::up(["compose.yaml"]).await?;
/// group.service("client")?.exec(["curl", "http://web:8080"]).await?;
/// group.down().await
/// # }
/// ```
///
/// Dropping it stops nothing: a group ends when it is taken down, when it expires, or with its creator.
#[derive(Clone, Debug)]
pub struct Group {
    id: String,
    name: Option<String>,
    services: Vec<(String, Sandbox)>,
    warnings: Vec<String>,
}

/// A group, as of one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupStatus {
    /// `grp-` and 16 hexadecimal digits.
    pub group_id: String,
    /// Its name, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Its services, in the order of the compose file.
    pub services: Vec<Status>,
    /// What is not as the compose file has it.
    pub warnings: Vec<String>,
}

impl Group {
    /// Brings up the services of one compose file, or of several that are merged as Compose merges them, with the
    /// default [`Broker`]. A folder stands for its compose file. It returns once each service runs, and is healthy
    /// if it has a check.
    pub fn up(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Up<'static> {
        Up::new(None, files)
    }

    fn new(id: String, record: GroupRecord, services: Vec<(String, Sandbox)>) -> Self {
        Self { id, name: record.name, services, warnings: record.warnings }
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Each service's name and sandbox, in the order of the compose file.
    pub fn services(&self) -> impl Iterator<Item = (&str, &Sandbox)> {
        self.services.iter().map(|(name, sandbox)| (name.as_str(), sandbox))
    }

    /// The sandbox of one service.
    pub fn service(&self, name: &str) -> Result<&Sandbox> {
        self.services().find(|(known, _)| *known == name).map(|(_, sandbox)| sandbox).ok_or_else(
            || {
                let names: Vec<_> = self.services().map(|(name, _)| name).collect();
                Error::new(ErrorCode::SandboxNotFound, format!("the group has no service {name:?}"))
                    .with_hint(format!("it has {names:?}"))
            },
        )
    }

    /// What is not as the compose file has it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Its status, as of now.
    pub async fn status(&self) -> Result<GroupStatus> {
        let mut services = Vec::new();
        for (_, sandbox) in &self.services {
            services.push(sandbox.status().await?);
        }
        Ok(GroupStatus {
            group_id: self.id.clone(),
            name: self.name.clone(),
            services,
            warnings: self.warnings.clone(),
        })
    }

    /// Destroys every service, and the group's volumes. It can be repeated.
    pub async fn down(&self) -> Result<()> {
        let destroys: Vec<_> = self.services.iter().map(|(_, sandbox)| sandbox.destroy()).collect();
        let results = join_all(destroys).await.into_iter();
        // One that had ended may have been collected.
        results
            .filter_map(Result::err)
            .find(|error| error.code() != ErrorCode::SandboxNotFound)
            .map_or(Ok(()), Err)
    }
}

impl Broker {
    /// Brings up a group. See [`Group::up`].
    pub fn up(&self, files: impl IntoIterator<Item = impl AsRef<Path>>) -> Up<'_> {
        Up::new(Some(self), files)
    }

    /// A handle on an existing group, by its id or by its name in the identity's project. The requests of its
    /// services give `identity`, and each is checked.
    pub fn attach_group(&self, group: impl AsRef<str>, identity: Identity) -> Result<Group> {
        identity.check()?;
        self.open_group(group.as_ref(), Some(&identity.project), Some(&identity))
    }

    /// Takes a group down whatever its identity. A name is looked for in `project`, or else in all.
    pub async fn down(&self, group: impl AsRef<str>, project: Option<&str>) -> Result<()> {
        let found = self.open_group(group.as_ref(), project, None)?;
        found.down().await?;
        // Its starter may have been killed, or a member's record lost.
        self.manager().sweep_groups().await.map(drop)
    }

    fn open_group(
        &self,
        typed: &str,
        project: Option<&str>,
        identity: Option<&Identity>,
    ) -> Result<Group> {
        let manager = self.manager();
        let folder = manager.find_group(typed, project)?;
        let gone =
            || Error::new(ErrorCode::SandboxNotFound, format!("there is no group {typed:?}"));
        let record = folder.read()?.ok_or_else(gone)?;
        let identity = identity.unwrap_or(&record.identity);
        let services = folder.members()?.into_iter().map(|member| {
            let own = manager.state().folder(member.sandbox_id);
            (member.service, Sandbox::new(manager.clone(), own, identity.clone(), None))
        });
        Ok(Group::new(folder.id.clone(), record.clone(), services.collect()))
    }
}

/// Says which service `work` has failed for.
async fn of_service<T>(name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    work.await.map_err(|error| error.because(&printable(&format!("the service {name:?}"))))
}
