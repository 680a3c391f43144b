//! Sharing a sandbox among named members.

use std::sync::Arc;

use sandboxer_guest::wire::{Item, Message, Request, Stream};

use super::{Sandbox, Shared};
use crate::connection::{IDLE_TIMEOUT, within};
use crate::model::{printable, unsupported};
use crate::task::Cancel;
use crate::{AuditEntry, Error, ErrorCode, Member, Result};

const MAX_NAME: usize = 256;
const MAX_MEMBERS: usize = 256;

/// A grant, from [`Sandbox::grant`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Grant<'a> {
    sandbox: &'a Sandbox,
    name: String,
    sudo: bool,
}

impl Sandbox {
    /// A handle whose requests are that member's, and are refused unless they are a driver. The
    /// identity's actor is the owner.
    pub fn as_member(&self, member: impl Into<String>) -> Result<Self> {
        let name = member.into();
        check_name(&name)?;
        if self.0.member.as_ref() != Some(&name) {
            self.must_be_owner("act as another member")?;
        }
        let Shared { manager, folder, identity, local, .. } = &*self.0;
        let member = Some(name).filter(|name| *name != identity.actor);
        Ok(Self(Arc::new(Shared {
            manager: manager.clone(),
            folder: folder.clone(),
            identity: identity.clone(),
            member,
            local: Arc::clone(local),
        })))
    }

    /// Makes a member a driver, with an account of their own where the backend has accounts. Granting
    /// again only sets [`sudo`](Grant::sudo); taking that away ends what they started.
    pub fn grant(&self, member: impl Into<String>) -> Grant<'_> {
        Grant { sandbox: self, name: member.into(), sudo: false }
    }

    /// Takes a grant back, and ends what that member started. It can be repeated.
    #[tracing::instrument(skip_all, fields(sandbox = %self.id()))]
    pub async fn revoke(&self, member: impl AsRef<str>) -> Result<()> {
        let name = member.as_ref().to_owned();
        let entry = self.about_member("revoke", &name);
        self.change(
            entry,
            |sandbox, cancel| async move { sandbox.remove_member(&name, cancel).await },
        )
        .await
    }

    async fn remove_member(&self, name: &str, cancel: Cancel) -> Result<()> {
        let folder = &self.0.folder;
        let lock = cancel.or(folder.lock()).await?;
        let mut record = Arc::unwrap_or_clone(cancel.or(self.admit()).await?);
        self.may_change_member(name)?;
        record.members.retain(|member| member.name != name);
        // The record and the guest each shut the member out, so go on even if the disk is full.
        let written = folder.with_reserve(|| folder.write(&lock, &record));
        let stream = self.channel(&record).await?.request(Request::Revoke(name.into()))?;
        self.explained(within(IDLE_TIMEOUT, stream.recv_done()).await).await?;
        written
    }

    /// The drivers, in the order of their grants. The owner is not among them.
    pub async fn members(&self) -> Result<Vec<Member>> {
        let pending = self.0.folder.begin(self.entry("members"))?;
        pending.end(self.admit().await.map(|record| record.members.clone()))
    }

    fn about_member(&self, op: &str, name: &str) -> AuditEntry {
        AuditEntry { grantee: Some(name.chars().take(MAX_NAME).collect()), ..self.entry(op) }
    }

    fn may_change_member(&self, name: &str) -> Result<()> {
        self.must_be_owner("grant or revoke")?;
        check_name(name)?;
        if name == self.0.identity.actor {
            return Err(Error::invalid(format!(
                "{name:?} is the sandbox's owner, who needs no grant"
            )));
        }
        Ok(())
    }
}

fn check_name(name: &str) -> Result<()> {
    match name.len() {
        1..=MAX_NAME => Ok(()),
        _ => Err(Error::invalid(format!("a member's name must have 1 to {MAX_NAME} bytes"))),
    }
}

impl Grant<'_> {
    /// Lets the member name another `user`, root included, on a backend that has accounts.
    pub fn sudo(self, sudo: bool) -> Self {
        Self { sudo, ..self }
    }

    #[tracing::instrument(name = "grant", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Member> {
        let Self { sandbox, name, sudo } = self;
        let entry = AuditEntry { sudo: Some(sudo), ..sandbox.about_member("grant", &name) };
        let grant = |sandbox: Sandbox, cancel: Cancel| async move {
            let folder = &sandbox.0.folder;
            let lock = cancel.or(folder.lock()).await?;
            let mut record = Arc::unwrap_or_clone(cancel.or(sandbox.admit()).await?);
            sandbox.may_change_member(&name)?;
            let index = record.members.iter().position(|member| member.name == name);
            if sudo && !record.has_accounts() {
                return Err(unsupported(&record.backend, "give sudo: it has no accounts"));
            } else if index.is_none() && record.members.len() >= MAX_MEMBERS {
                return Err(Error::new(
                    ErrorCode::TooLarge,
                    format!("a sandbox has at most {MAX_MEMBERS} members"),
                ));
            }
            let channel = sandbox.channel(&record).await?;
            if index.is_some_and(|index| record.members[index].sudo && !sudo) {
                // The member may still have a root shell.
                let stream = channel.request(Request::Revoke(name.clone()))?;
                sandbox.explained(within(IDLE_TIMEOUT, stream.recv_done()).await).await?;
            }
            let stream = channel.request(Request::Grant(name.clone(), None))?;
            let Item::Message(Message::Account(user)) =
                sandbox.explained(within(IDLE_TIMEOUT, stream.recv()).await).await?
            else {
                return Err(Stream::out_of_turn().into());
            };
            let member = Member { name, sudo, user: user.as_deref().map(printable) };
            match index {
                Some(index) => record.members[index] = member.clone(),
                None => record.members.push(member.clone()),
            }
            folder.with_reserve(|| folder.write(&lock, &record))?;
            Ok(member)
        };
        sandbox.change(entry, grant).await
    }
}

crate::task::awaitable!(Grant => Member);
