//! What a guest has once a host has claimed it.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Mutex, RwLock};

use super::accounts::members::{Member, Members};
use super::accounts::{Account, Accounts, prepare};
use super::commands::background::Background;
use super::commands::exec::{Actor, Commands};
use super::commands::shell::Shells;
use super::files::ownership::SharedWorkspace;
use super::files::pending::PendingChanges;
use super::limits::memory::Memory;
use super::ports::Ports;
use super::processes::reaper::Reaper;
use super::trust;
use crate::error::{Context, Fault, FaultKind};
use crate::wire::Claim;

pub struct Claimed {
    pub commands: Commands,
    pub background: Background,
    pub shells: Shells,
    pub members: Members,
    pub granting: Mutex<()>,
    pub ports: Ports,
    /// Write-locked while a rollback has neither the old files nor the new in place. Reads wait for that.
    pub swapping: RwLock<()>,
    pub changes: PendingChanges,
    pub accounts: Option<Accounts>,
}

impl Claimed {
    pub fn new(
        claim: &Claim,
        reaper: Rc<Reaper>,
        memory: Memory,
        max_processes: Option<u64>,
        may_splice: bool,
    ) -> Result<Self, Fault> {
        let accounts = claim.workload_user.clone().map(|workload_user| {
            if !claim.is_bare {
                prepare::system(claim.workdir.as_ref(), &workload_user.user)?;
            }
            Accounts::new(workload_user, claim.is_bare)
        });
        // After `prepare::system`, which makes the folders whose disks are watched.
        let trust = claim.trust.as_ref().map(trust::install).transpose();
        let trust =
            trust.context(|| "cannot put network.ca_files in /dev/shm")?.unwrap_or_default();
        let commands = Commands::new(claim, trust, reaper, memory, max_processes, may_splice);
        let commands = commands.context(|| "cannot start")?;

        Ok(Self {
            commands,
            background: Background::new(claim.background, claim.last_process),
            shells: Shells::new(claim.background),
            members: Members::default(),
            ports: Ports::new(),
            swapping: RwLock::default(),
            changes: PendingChanges::default(),
            granting: Mutex::default(),
            accounts: accounts.transpose()?,
        })
    }

    /// A request acts as the account that it names, or else as its member's.
    pub fn actor(&self, user: Option<&str>, member: Option<Rc<Member>>) -> Result<Actor, Fault> {
        let account = match (user, &member) {
            (None, Some(member)) if member.account.is_some() => member.account.clone(),
            _ => self.account(user)?,
        };
        Ok(Actor { account, member })
    }

    pub fn shared(&self) -> Option<SharedWorkspace> {
        let group = self.accounts.as_ref()?.group.get()?;
        Some(SharedWorkspace { group, workdir: self.commands.workdir().into() })
    }

    /// The account named `user`, or else the workload's. `None` where all runs as the guest's own user.
    pub fn account(&self, user: Option<&str>) -> Result<Option<Arc<Account>>, Fault> {
        match (&self.accounts, user) {
            (None, Some(_)) => {
                Err(Fault::new(FaultKind::UserNotFound, "the sandbox has no accounts"))
            }
            (accounts, _) => accounts.as_ref().map(|accounts| accounts.get(user)).transpose(),
        }
    }
}
