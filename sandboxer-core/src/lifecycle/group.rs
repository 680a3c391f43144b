//! A service's part in its group: joining it at each start, and leaving it at the end.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Seek, Write};

use jiff::Timestamp;
use rustix::fs::MemfdFlags;
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::peers::Links;

use super::Manager;
use crate::host::Tool;
use crate::state::{GroupFolder, GroupMember, Lock, Presence, Record, Service};
use crate::{Error, ErrorCode, Result, SandboxId, State};

impl Manager {
    fn group_of<'a>(&self, record: &'a Record) -> Option<(GroupFolder, &'a Service)> {
        let service = record.plan.service.as_deref()?;
        Some((self.state().group(&service.group)?, service))
    }

    /// Links a service's new guest to its peers that run. Those that start later link to it.
    pub(super) async fn join_group(&self, record: &Record) -> Result<()> {
        let Some((group, service)) = self.group_of(record) else { return Ok(()) };
        let lock = Lock::on_path(group.path()).await?;
        let guest = record.local_guest.clone();
        group.set_member(
            &lock,
            &GroupMember::new(
                service.number,
                service.name.clone(),
                record.id.clone(),
                guest.clone(),
            ),
        )?;
        let Some(guest) = guest.filter(|_| !service.addresses.is_empty()) else { return Ok(()) };

        let members = group.members()?;
        let peers = service.peers.iter().filter_map(|peer| {
            let member = members.iter().find(|member| member.number == peer.number)?;
            Some((peer.clone(), member.guest.as_ref()?.network().ok()?))
        });
        let links = Links {
            number: service.number,
            network: guest.network().context(|| "cannot enter the service's network")?,
            addresses: service.addresses.clone(),
            peers: peers.collect(),
        };
        let program = self.state().guest()?;
        let tool = Tool { program: program.clone(), guest: program, env: Vec::new() };
        let stdin = in_memory(&serde_json::json!(links).to_string())
            .context(|| "cannot link the service")?;
        tool.subprocess(["peers"]).stdin(stdin).run().await.map(drop)
    }

    /// The last service to leave takes the group and its volumes along.
    pub(super) async fn leave_group(&self, record: &Record) -> Result<()> {
        match self.group_of(record) {
            // A group that is still coming up is its starter's to remove.
            Some((group, service)) if is_whole(&group) && group.remove_member(service.number) => {
                self.images().remove(group.path()).await
            }
            _ => Ok(()),
        }
    }

    /// The records of the other services of its group that run.
    pub async fn running_peers(&self, record: &Record) -> Result<Vec<Record>> {
        let Some((group, _)) = self.group_of(record) else { return Ok(Vec::new()) };
        let mut peers = Vec::new();
        for member in group.members()?.into_iter().filter(|it| it.sandbox_id != record.id) {
            let peer = self.describe(&self.state().folder(member.sandbox_id)).await;
            peers.extend(peer.ok().filter(|peer| peer.state == State::Ready));
        }
        Ok(peers)
    }

    /// How long the rest of its group has left, if any of that runs.
    pub(super) async fn ttl_of_group(
        &self,
        record: &Record,
    ) -> Result<Option<std::time::Duration>> {
        let expiry =
            self.running_peers(record).await?.iter().filter_map(|peer| peer.expires_at).max();
        Ok(expiry.and_then(|at| at.duration_since(Timestamp::now()).try_into().ok()))
    }

    /// Removes every trace of a group that never became whole. Gives the sandboxes that it had.
    pub async fn erase_group(&self, group: &GroupFolder) -> Result<Vec<SandboxId>> {
        let mut erased = Vec::new();
        for id in self.sandboxes_of(group)? {
            let folder = self.state().folder(id);
            let lock = match folder.lock().await {
                Err(error) if error.code() == ErrorCode::SandboxNotFound => continue,
                lock => lock?,
            };
            self.erase(&folder, &lock, folder.read().ok().as_ref()).await?;
            erased.push(folder.id().clone());
        }
        self.images().remove(group.path()).await.map(|()| erased)
    }

    /// Its members, and the sandboxes that were being made for it: a service joins only once its guest runs.
    fn sandboxes_of(&self, group: &GroupFolder) -> Result<BTreeSet<SandboxId>> {
        // A loss of power may have damaged these.
        let members = group.members().unwrap_or_default();
        let mut ids: BTreeSet<_> = members.into_iter().map(|member| member.sandbox_id).collect();
        for folder in self.state().folders()? {
            let Ok(record) = folder.read() else { continue };
            if self.group_of(&record).is_some_and(|(own, _)| own.id == group.id) {
                ids.insert(folder.id().clone());
            }
        }
        Ok(ids)
    }

    /// Removes the groups whose starters were killed, and those that have no sandbox left.
    pub async fn sweep_groups(&self) -> Result<Vec<SandboxId>> {
        let mut erased = Vec::new();
        if self.state().groups().is_empty() {
            return Ok(erased);
        }
        let _lock = self.state().lock_groups().await?;
        for group in self.state().groups() {
            match group.read().map(|record| record.map(|record| record.starter)) {
                Ok(Some(Some((starter, origin)))) => {
                    let is_gone =
                        matches!(starter.presence(), Presence::Exited | Presence::EarlierBoot);
                    if is_gone && origin.is_this_host() {
                        erased.extend(self.erase_group(&group).await?);
                    }
                }
                Err(error) if error.code() == ErrorCode::StateTooNew => {}
                _ if self.has_no_sandbox(&group) => self.images().remove(group.path()).await?,
                _ => {}
            }
        }
        Ok(erased)
    }

    /// In doubt, it has one.
    fn has_no_sandbox(&self, group: &GroupFolder) -> bool {
        let is_gone = |member: GroupMember| match self.state().folder(member.sandbox_id).read() {
            Ok(record) => record.state == State::Destroyed,
            Err(error) => error.code() == ErrorCode::SandboxNotFound,
        };
        group.members().is_ok_and(|members| members.into_iter().all(is_gone))
    }

    /// The group with this id, or with this name in `project`. With no project, only one may have the name.
    pub fn find_group(&self, id_or_name: &str, project: Option<&str>) -> Result<GroupFolder> {
        let mut found = self.groups_named(id_or_name, project);
        found.extend(self.state().group(id_or_name).filter(|group| group.path().exists()));
        if found.len() > 1 {
            let ids: Vec<_> = found.iter().map(|group| &group.id).collect();
            return Err(Error::invalid(format!("{id_or_name:?} could be any of {ids:?}"))
                .with_hint("give the id"));
        }
        found.pop().ok_or_else(|| {
            Error::new(ErrorCode::SandboxNotFound, format!("there is no group {id_or_name:?}"))
                .with_hint("the status of each service names its group")
        })
    }

    pub fn groups_named(&self, name: &str, project: Option<&str>) -> Vec<GroupFolder> {
        let mut groups = self.state().groups();
        groups.retain(|group| {
            group.read().ok().flatten().is_some_and(|record| {
                record.name.as_deref() == Some(name)
                    && project.is_none_or(|it| it == record.identity.project)
            })
        });
        groups
    }
}

fn is_whole(group: &GroupFolder) -> bool {
    !matches!(group.read(), Ok(Some(record)) if record.starter.is_some())
}

fn in_memory(text: &str) -> std::io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(c"links", MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind().map(|()| file)
}
