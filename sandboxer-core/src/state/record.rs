//! What is stored of a sandbox.

mod network;
mod spare;

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::wire::{FileAction, FileCall, MAX_RING, Request};
use serde::{Deserialize, Serialize};

pub(crate) use self::network::Gateway;
use super::{
    Durability, Folder, ImageCommand, Lock, Origin, Plan, ProcessStamp, parse_versioned,
    replace_file,
};
use crate::model::{Ids, format_duration};
use crate::profile::{DEFAULT_MAX_OUTPUT, MAX_OUTPUT_OF_V1, Profile};
use crate::{
    Enforced, Error, ErrorCode, Execution, ExecutionMode, Identity, Member, Reachability, Result,
    SandboxId, State, Status,
};

/// See [`Record::upgrade`] for version 1.
const VERSION: u32 = 2;
const CONTAINER_CAPABILITIES_OF_V1: &str =
    "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETFCAP SETGID SETUID";
const MIN_RING: u64 = 4 << 10;
pub(crate) const FILE: &str = "record.json";

/// Its version also covers the backend's notes beside it, and the sandbox's folder on another machine.
///
/// A field that is added here within a version needs a default. Any other change needs a new version and
/// a migration: that includes a new key of the profile, which an older release would take for damage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub id: SandboxId,
    #[serde(default)]
    pub name: Option<String>,
    /// As last written. A sandbox can end with nobody there to write it down: see `Manager::observe`.
    pub state: State,
    pub reason: Option<String>,
    pub backend: String,
    pub owner_exec: bool,
    pub identity: Identity,
    pub profile_name: String,
    pub profile: Profile,
    pub source: Option<PathBuf>,
    /// The key of the snapshot's storage that the sandbox was made from, or is layered on.
    #[serde(rename = "slot")]
    pub storage: Option<String>,
    #[serde(default)]
    pub base: Base,
    /// Whether that base is a snapshot, which holds work, and not the repo.
    #[serde(default)]
    pub base_is_snapshot: bool,
    /// The sandboxes that it descends from through forks and snapshots, nearest first.
    #[serde(default)]
    pub ancestors: Vec<Ancestor>,
    /// The process that it ends with. A detached sandbox has none once it is ready.
    pub creator: Option<ProcessStamp>,
    #[serde(default)]
    pub origin: Option<Origin>,
    pub created_at: Timestamp,
    pub ready_at: Option<Timestamp>,
    /// The start from which `max_ttl` counts, if that is not the first.
    #[serde(default)]
    pub resumed_at: Option<Timestamp>,
    /// How many guests have been started for work since it was first ready.
    #[serde(default)]
    pub restarts: u64,
    /// The most by which its machine's clock, and so the times of its files, has been found to be behind this host's.
    #[serde(default)]
    pub clock_lag: Duration,
    /// Whether its files were written to the disk after it ended.
    #[serde(default)]
    pub is_synced: bool,
    #[serde(default)]
    pub unclean_stop: Option<String>,
    pub expires_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    #[serde(flatten)]
    pub plan: Plan,
    /// Where it has accounts: that of the workload, if the profile names none.
    pub image_user: Option<String>,
    #[serde(default)]
    pub image_command: Option<ImageCommand>,

    /// The backend's own note of what it made.
    pub handle: serde_json::Value,
    pub reachability: Reachability,
    pub enforced: Enforced,
    /// Whether its loopback is the host's.
    #[serde(default)]
    pub shares_loopback: bool,
    /// The guest, if a gateway can give its network an interface.
    #[serde(default)]
    pub local_guest: Option<ProcessStamp>,
    #[serde(default)]
    pub gateway: Option<Gateway>,
    #[serde(default)]
    pub members: Vec<Member>,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub withheld: Vec<String>,
}

/// A sandbox that another descends from, through a fork or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ancestor {
    pub id: SandboxId,
    /// When that snapshot was taken. What it wrote later was not inherited.
    pub until: Timestamp,
}

impl Record {
    pub fn new(id: SandboxId) -> Self {
        Self {
            version: VERSION,
            id,
            state: State::Provisioning,
            reason: None,
            backend: String::new(),
            owner_exec: false,
            identity: Identity::default(),
            profile_name: String::new(),
            profile: Profile::default(),
            source: None,
            storage: None,
            base: Base::Missing,
            base_is_snapshot: false,
            ancestors: Vec::new(),
            creator: None,
            origin: None,
            created_at: Timestamp::now(),
            ready_at: None,
            name: None,
            resumed_at: None,
            restarts: 0,
            clock_lag: Duration::ZERO,
            is_synced: false,
            unclean_stop: None,
            expires_at: None,
            ended_at: None,
            plan: Plan::default(),
            image_user: None,
            image_command: None,

            handle: serde_json::Value::Null,
            reachability: Reachability::default(),
            enforced: Enforced::default(),
            shares_loopback: false,
            local_guest: None,
            gateway: None,
            members: Vec::new(),
            warnings: Vec::new(),
            withheld: Vec::new(),
        }
    }

    /// Stands in for a record that cannot be read.
    pub fn unreadable(folder: &Folder, error: &Error) -> Self {
        let changed = fs::metadata(folder.path()).and_then(|folder| folder.modified()).ok();
        let mut record = Self::new(folder.id().clone());
        record.created_at = changed.and_then(|at| at.try_into().ok()).unwrap_or(record.created_at);
        record.identity = Identity::new("", "");
        record.warnings.push(error.to_string());
        record.end(State::Failed, Some(error.code().as_str()), record.created_at);
        record
    }

    pub fn end(&mut self, state: State, reason: Option<&str>, at: Timestamp) {
        self.state = state;
        self.reason = reason.map(Into::into);
        self.ended_at = Some(at);
        self.reachability.pid = None;
        if matches!(state, State::Failed | State::Destroyed) {
            self.reachability = Reachability::default();
            // The values may be secret, and no command will need them again.
            self.profile.env.clear();
            self.profile.network.proxy = None;
        }
    }

    /// Adds each warning that the record does not have yet.
    pub fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    pub fn has_accounts(&self) -> bool {
        self.plan.ids != Ids::Single
    }

    /// Gives a record of version 1 what that version left unsaid.
    fn upgrade(&mut self) {
        self.base_is_snapshot = self.storage.is_some();
        if self.profile.exec.max_output == MAX_OUTPUT_OF_V1 {
            self.profile.exec.max_output = DEFAULT_MAX_OUTPUT;
        }
        if self.image_user.is_some() {
            let is_vm = self.enforced.isolation == "vm";
            let capabilities = if is_vm { "ALL" } else { CONTAINER_CAPABILITIES_OF_V1 };
            self.plan.capabilities = capabilities.split(' ').map(Into::into).collect();
            self.plan.setuid = is_vm;
            self.plan.ids = Ids::Range;
        }
    }

    /// The account that `setup` and the copy of the source use, where there is a choice.
    pub fn superuser(&self) -> Option<String> {
        self.has_accounts().then(|| "root".into())
    }

    /// How much the guest keeps of each stream of a background process. That comes out of the sandbox's
    /// memory, so the default is smaller under a memory limit.
    pub fn ring_size(&self) -> u32 {
        let bytes = match (self.profile.exec.max_output, self.enforced.limits.memory) {
            (DEFAULT_MAX_OUTPUT, Some(memory)) => (memory / 256).max(1 << 20),
            (bytes, _) => bytes,
        };
        bytes.clamp(MIN_RING, MAX_RING as u64) as u32
    }

    /// A call on the whole workspace, as root where there is one.
    pub fn on_workspace(&self, action: FileAction) -> Request {
        Request::File(FileCall { path: ".".into(), action, user: self.superuser() })
    }

    /// The ids of the sandbox, and then of its ancestors.
    pub fn lineage(&self) -> Vec<SandboxId> {
        [&self.id].into_iter().chain(self.ancestors.iter().map(|it| &it.id)).cloned().collect()
    }

    /// How much of `max_ttl` it has not used.
    pub fn time_left(&self) -> Duration {
        let lived = self.resumed_at.or(self.ready_at).map(|at| Timestamp::now().duration_since(at));
        self.profile
            .max_ttl
            .saturating_sub(lived.and_then(|lived| lived.try_into().ok()).unwrap_or_default())
    }

    /// Fails unless it may live for `ttl` when `left` remains of `max_ttl`.
    pub fn check_ttl(&self, ttl: Duration, left: Duration) -> Result<()> {
        if !ttl.is_zero() && ttl <= left {
            return Ok(());
        }
        let max_ttl = format_duration(self.profile.max_ttl);
        let message = format!(
            "the ttl must be more than zero and within max_ttl, which is {max_ttl} from ready"
        );
        let left = format_duration(Duration::from_secs(left.as_secs()));
        Err(Error::invalid(message).with_hint(format!("at most {left} is left")))
    }

    pub fn is_due(&self) -> bool {
        self.expires_at.is_some_and(|at| at <= Timestamp::now())
    }

    pub fn status(mut self) -> Status {
        self.describe_network();
        let to_the_second = |at: Timestamp| Timestamp::from_second(at.as_second()).unwrap_or(at);
        let mode = match self.reachability.ssh {
            Some(_) => ExecutionMode::Ssh,
            None => ExecutionMode::OwnerMediated,
        };
        let host = self.other_host();
        Status {
            sandbox_id: self.id,
            name: self.name,
            working_dir: self
                .plan
                .service
                .as_ref()
                .map(|it| it.command.cwd.to_string_lossy().into()),
            group: self.plan.service.as_ref().map(|service| service.group.clone()),
            service: self.plan.service.map(|service| service.name),
            repo: self.source,
            parent: self.ancestors.into_iter().next().map(|parent| parent.id),
            unclean_stop: self.unclean_stop,
            state: self.state,
            reason: self.reason,
            profile: self.profile_name,
            backend: self.backend,
            identity: self.identity,
            created_at: to_the_second(self.created_at),
            expires_at: self.expires_at.map(to_the_second),
            workdir: self.plan.workdir,
            reachability: self.reachability,
            execution: Execution { mode, owner_exec: self.owner_exec },
            enforced: self.enforced,
            warnings: self.warnings,
            withheld: self.withheld,
            host,
        }
    }
}

impl Folder {
    pub fn read(&self) -> Result<Record> {
        self.parse(&self.read_bytes()?)
    }

    fn read_bytes(&self) -> Result<Vec<u8>> {
        fs::read(self.path().join(FILE)).map_err(|error| self.failed("read", error))
    }

    fn parse(&self, bytes: &[u8]) -> Result<Record> {
        let id = self.id();
        let path = self.path().join(FILE);
        let parsed = parse_versioned(bytes, VERSION, format_args!("the record {path:?}"));
        let error = match parsed {
            Ok(mut record @ Record { version: 1.., .. }) if record.id == *id => {
                if record.version == 1 {
                    record.upgrade();
                }
                return Ok(Record { version: VERSION, ..record });
            }
            Ok(_) => Error::new(
                ErrorCode::StateCorrupt,
                format!("the record {path:?} is not this sandbox's"),
            ),
            Err(error) if error.code() == ErrorCode::StateTooNew => return Err(error),
            Err(error) => error,
        };
        Err(error.with_hint(format!(
            "save what you need from its folder, then `sandboxer destroy {id}`"
        )))
    }

    /// Replaces the record. A reader sees the old one or the new one.
    pub fn write(&self, lock: &Lock, record: &Record) -> Result<()> {
        #[derive(Deserialize)]
        struct Stored {
            state: State,
        }
        let stored = self.read_bytes().ok();
        let stored = stored.and_then(|bytes| serde_json::from_slice::<Stored>(&bytes).ok());
        self.store(FILE, record, durability(stored.as_ref().map(|it| it.state), record))?;
        if stored.is_none() && record.state == State::Provisioning && record.has_outside_resources()
        {
            self.write_spare(lock, record)?;
        }
        Ok(())
    }

    fn store(&self, name: &str, record: &Record, durability: Durability) -> Result<()> {
        let write =
            || replace_file(&self.path().join(name), &serde_json::to_vec(record)?, durability);
        write().map_err(|error| self.failed("write", error))
    }
}

/// How far `record` is synced when it replaces one in the state `stored`.
fn durability(stored: Option<State>, record: &Record) -> Durability {
    let is_create = stored.is_none_or(|state| state == State::Provisioning);
    match record.state {
        // There is no work to lose.
        State::Provisioning | State::Failed | State::Destroyed => Durability::Unsynced,
        // A sync would cost more than the rest of the create, and the files are no more synced themselves.
        State::Ready if is_create && !record.has_outside_resources() => Durability::Unsynced,
        State::Ready => Durability::Synced,
        // An end that is lost is observed again.
        _ => Durability::OldOrNew,
    }
}

/// Every request reads the record afresh. This spares it the parsing when nothing has changed.
#[derive(Default)]
pub(crate) struct RecordCache(Mutex<Option<(Vec<u8>, Arc<Record>)>>);

impl RecordCache {
    pub fn read(&self, folder: &Folder) -> Result<Arc<Record>> {
        let bytes = folder.read_bytes()?;
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, record)) = cached.as_ref().filter(|(known, _)| *known == bytes) {
            return Ok(Arc::clone(record));
        }
        let record = Arc::new(folder.parse(&bytes)?);
        *cached = Some((bytes, Arc::clone(&record)));
        Ok(record)
    }
}

/// Where the files are that a sandbox's diffs start from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Base {
    /// There is none.
    #[default]
    Missing,
    /// The workspace began empty.
    Empty,
    /// In the sandbox's own folder.
    Captured,
    /// The workspace began as the frozen tree that the sandbox holds on to.
    Frozen,
}

#[test]
fn a_record_that_guards_work_is_synced_and_a_create_on_this_host_is_not() {
    use {Durability::*, State::*};
    for (backend, stored, state, expected) in [
        ("namespace", None, Provisioning, Unsynced),
        ("namespace", Some(Provisioning), Ready, Unsynced),
        ("namespace", Some(Ready), Destroyed, Unsynced),
        ("namespace", Some(Ready), Ready, Synced),
        ("namespace", Some(Ready), Expired, OldOrNew),
        ("docker", Some(Provisioning), Ready, Synced),
    ] {
        let new = Record::new(SandboxId::random().unwrap());
        let record = Record { backend: backend.into(), state, ..new };
        assert_eq!(durability(stored, &record), expected, "{backend}: {stored:?} to {state}");
    }
}
