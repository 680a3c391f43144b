//! The accounts of a system in which the guest is root. Only its files are read: the guest is
//! static, and loads no name service of the image's.

pub mod members;
pub mod prepare;
pub mod sole;

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::error::{Context, Fault, FaultKind};
use crate::sys::Credentials;
use crate::wire::WorkloadUser;

pub const PASSWD: &str = "/etc/passwd";
pub const GROUP: &str = "/etc/group";

/// How much of each file is read. A workload that is root decides what they hold.
const MAX_TABLE: u64 = 4 << 20;

const MIN_RANGE: u32 = 65_535;

/// The kernel's `NGROUPS_MAX`, less the account's own group and that of the members.
const MAX_OTHER_GROUPS: usize = 65_536 - 2;

/// A file of lines whose fields are separated by colons, the first a name and the third an id.
pub struct Table(String);

impl Table {
    pub fn read(path: &str) -> Self {
        let mut bytes = Vec::new();
        if let Ok((file, _)) = crate::tree::open_regular(Path::new(path)) {
            let _ = file.take(MAX_TABLE).read_to_end(&mut bytes);
        }
        Self(String::from_utf8_lossy(&bytes).into())
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.0.lines().filter_map(|line| {
            let fields: Vec<_> = line.split(':').collect();
            Some(Row { id: parse_id(fields.get(2)?)?, fields })
        })
    }

    /// The row of that id if `key` is a number, and otherwise of that name.
    pub fn find(&self, key: &str) -> Option<Row<'_>> {
        let id = parse_id(key);
        self.rows().find(|row| id.map_or(row.field(0) == key, |id| row.id == id))
    }
}

pub struct Row<'a> {
    pub id: u32,
    fields: Vec<&'a str>,
}

impl Row<'_> {
    pub fn field(&self, index: usize) -> &str {
        self.fields.get(index).copied().unwrap_or_default()
    }
}

/// The largest number means "unchanged" to the kernel, which would leave a command root.
pub fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX && !text.starts_with('+'))
}

/// Whether a tracer emulates all ids but root's.
pub fn are_emulated() -> bool {
    crate::sys::ask_tracer(rustix::process::Pid::INIT).is_some()
}

/// A test of whether this user namespace has an id. `map` is `uid_map` or `gid_map`.
fn existing_ids(map: &str) -> impl Fn(u32) -> bool {
    let text = OnceCell::new();
    move |id| {
        // Every range has these, and so most commands are spared the look.
        if id < MIN_RANGE || id <= crate::owner::MAX_ID && are_emulated() {
            return true;
        }
        let text = text.get_or_init(|| std::fs::read_to_string(format!("/proc/self/{map}")).ok());
        text.as_ref().is_none_or(|text| crate::plan::ids::is_mapped(text, id))
    }
}

/// The kernel would only call such an id an invalid argument.
fn past_the_range(what: &str, id: u32, ranges: &str) -> Fault {
    let message = format!(
        "the {what} {id} is past the sandbox's range of ids; a larger one in {ranges} would hold it"
    );
    Fault::new(FaultKind::UserNotFound, message)
}

/// Whom a command or a file call acts as.
pub struct Account {
    pub name: String,
    pub home: OsString,
    pub credentials: Credentials,
}

impl Account {
    /// `spec` is `USER` or `USER:GROUP`, each a name or a number. A number needs no entry.
    pub fn find(spec: &str) -> Result<Self, Fault> {
        let (user, group) = spec.split_once(':').map_or((spec, None), |(u, g)| (u, Some(g)));
        let (users, groups) = (Table::read(PASSWD), Table::read(GROUP));
        let missing = |what: &str, name: &str| {
            Fault::new(FaultKind::UserNotFound, format!("the sandbox has no {what} {name:?}"))
        };
        let row = users.find(user);
        let uid = row.as_ref().map(|row| row.id).or(parse_id(user));
        let uid = uid.ok_or_else(|| missing("user", user))?;
        let field = |index| row.as_ref().map(|row| row.field(index)).filter(|it| !it.is_empty());
        let name = field(0).unwrap_or(user);
        let gid = match group {
            Some(group) => (groups.find(group).map(|row| row.id).or(parse_id(group)))
                .ok_or_else(|| missing("group", group))?,
            None => field(3).and_then(parse_id).unwrap_or(uid),
        };
        if !existing_ids("uid_map")(uid) {
            return Err(past_the_range("user", uid, "/etc/subuid"));
        }
        let group_exists = existing_ids("gid_map");
        if !group_exists(gid) {
            return Err(past_the_range("group", gid, "/etc/subgid"));
        }
        let lists = |row: &Row| group.is_none() && row.field(3).split(',').any(|it| it == name);
        let listed = groups.rows().filter(lists).map(|row| row.id);
        // No file can have a group that does not exist, and `setgroups` would refuse the whole list for it.
        let others = listed.filter(|id| *id != gid && group_exists(*id)).take(MAX_OTHER_GROUPS);
        let credentials = Credentials {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            groups: [gid].into_iter().chain(others).map(Gid::from_raw).collect(),
        };
        Ok(Self { name: name.into(), home: field(5).unwrap_or("/").into(), credentials })
    }

    /// The same as Docker has it: a number with no entry is in root's group.
    pub fn find_as_docker(spec: &str) -> Result<Self, Fault> {
        let is_unlisted = parse_id(spec).is_some() && Table::read(PASSWD).find(spec).is_none();
        match spec {
            // An image need not have any account.
            "root" if Table::read(PASSWD).find(spec).is_none() => Self::find("0:0"),
            _ if is_unlisted => Self::find(&format!("{spec}:0")),
            _ => Self::find(spec),
        }
    }

    pub fn variables(&self) -> [(OsString, OsString); 3] {
        let name = || OsString::from(&self.name);
        [("HOME", self.home.clone()), ("USER", name()), ("LOGNAME", name())]
            .map(|(key, value)| (key.into(), value))
    }

    pub fn raw_ids(&self) -> (u32, u32) {
        (self.credentials.uid.as_raw(), self.credentials.gid.as_raw())
    }

    /// Makes a pipe this account's. Opening `/dev/stdout` opens the pipe anew, which checks its owner.
    pub fn chown(&self, fd: impl AsFd) {
        let _ = rustix::fs::fchown(fd, Some(self.credentials.uid), Some(self.credentials.gid));
    }

    /// Does `work` with this account's permissions, on this thread alone. Its real and saved ids
    /// stay root's, so that the account cannot signal it, and it can come back.
    pub fn act<T>(&self, work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        let Credentials { uid, gid, groups } = &self.credentials;
        // The thread may still be acting as another account, and only root may change groups.
        set_thread_res_uid(None, Uid::ROOT, None)
            .and_then(|()| set_thread_groups(groups))
            .and_then(|()| set_thread_res_gid(None, *gid, None))
            .and_then(|()| set_thread_res_uid(None, *uid, None))
            .context(|| format!("cannot become {:?}", self.name))?;
        work()
    }
}

/// The user and the group that `spec` names.
pub fn ids_of(spec: &str) -> Result<(u32, u32), Fault> {
    Ok(Account::find(spec)?.raw_ids())
}

/// The accounts of one sandbox.
pub struct Accounts {
    workload_user: WorkloadUser,
    /// See [`Claim::is_bare`](crate::wire::Claim::is_bare).
    is_bare: bool,
    /// The `HOME` that the image sets, if the workload is the user that it is meant for.
    image_home: Option<OsString>,
    workload: RefCell<Arc<Account>>,
    /// The group of the members, once there are any.
    pub group: Cell<Option<Gid>>,
}

impl Accounts {
    pub fn new(workload_user: WorkloadUser, is_bare: bool) -> Result<Self, Fault> {
        // Unless the image sets one, an engine gives the guest the home of root.
        let root_home = Account::find("0")?.home;
        let uid = |spec| Account::find(spec).ok().map(|account| account.credentials.uid);
        let is_image_user = uid(&workload_user.user) == uid(&workload_user.image_user);
        let image_home = std::env::var_os("HOME")
            .filter(|home| is_image_user && !home.is_empty() && home != "/" && *home != root_home);
        let workload = RefCell::new(Arc::new(Account::find("0")?));
        let accounts =
            Self { workload_user, is_bare, image_home, workload, group: Cell::new(None) };
        accounts.refresh()?;
        Ok(accounts)
    }

    /// Looks up the workload's account again, since `setup` may have changed it.
    pub fn refresh(&self) -> Result<Arc<Account>, Fault> {
        if self.is_bare {
            self.workload.replace(Arc::new(Account::find_as_docker(&self.workload_user.user)?));
            return self.get(None);
        }
        let mut account = Account::find(&self.workload_user.user)?;
        account.home = match &self.image_home {
            Some(home) => home.clone(),
            None => prepare::home(&account),
        };
        account.credentials.groups.extend(self.group.get());
        self.workload.replace(Arc::new(account));
        self.get(None)
    }

    /// Makes the members' group, unless it is there, and puts the workload in it.
    pub fn share(&self) -> Result<Gid, Fault> {
        if let Some(group) = self.group.get() {
            return Ok(group);
        }
        let group = prepare::add_group()?;
        self.group.set(Some(group));
        rustix::process::umask(rustix::fs::Mode::WOTH);
        self.refresh()?;
        Ok(group)
    }

    /// The account of that name, or else the workload's.
    pub fn get(&self, user: Option<&str>) -> Result<Arc<Account>, Fault> {
        let workload = Arc::clone(&self.workload.borrow());
        let Some(mut account) = user.map(Account::find).transpose()? else { return Ok(workload) };
        if account.credentials.uid == workload.credentials.uid {
            account.home = workload.home.clone();
            account.credentials.groups.extend(self.group.get());
        }
        Ok(Arc::new(account))
    }
}
