//! Making any image a normal Linux: temporary folders, accounts, a home, and names for the loopback.
//! What the image already has is left as it is.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Gid, Uid};

use super::{Account, GROUP, PASSWD, Table, parse_id};
use crate::error::{Context, Fault, FaultKind};
use crate::plan::WORKDIR;
use crate::sys::Credentials;

const HOSTS: &str = "/etc/hosts";
const SHADOW: &str = "/etc/shadow";
const FIRST_ID: u32 = 1000;
/// Clear of the ids that files in an image have, and within the 65,536 that rootless Podman maps.
const FIRST_MEMBER_ID: u32 = 20_000;
const MAX_NAME: usize = 32;

pub fn system(workdir: &Path, user: &str) -> Result<(), Fault> {
    let at = Path::new;
    let new_above: Vec<_> = workdir.ancestors().skip(1).take_while(|it| !it.exists()).collect();
    let folders =
        [(at("/etc"), 0o755), (at("/tmp"), 0o1777), (at("/var/tmp"), 0o1777), (workdir, 0o755)];
    for (path, mode) in folders {
        path.ancestors().for_each(|folder| move_aside_unless(folder, Path::is_dir));
        make_folder(path, mode).context(|| format!("cannot make {path:?}"))?;
    }
    lead_to(workdir);
    for table in [PASSWD, GROUP] {
        move_aside_unless(table.as_ref(), Path::is_file);
    }
    let users = Table::read(PASSWD);
    // The guest does its own work as root, under both names.
    let is_root = |key| Account::find(key).is_ok_and(|account| account.credentials.uid.is_root());
    if !is_root("root") || !is_root("0") {
        // First, since the first entry that matches counts, and Podman has by now added a user named `0`.
        write(PASSWD, &format!("root:x:0:0:root:/root:/bin/sh\n{}", users.text()), false)?;
    }
    if Table::read(GROUP).find("0").is_none() {
        append(GROUP, "root:x:0:")?;
    }
    name_the_loopback();
    add_user(user.split(':').next().unwrap_or(user))?;
    // The way to the workspace may have made the workload's home, which must not stay root's.
    let has_new_home = |account: &Account| new_above.contains(&Path::new(&account.home));
    if let Some(account) = Account::find(user).ok().filter(has_new_home) {
        let (uid, gid) = account.raw_ids();
        chown(&account.home, Some(uid), Some(gid))
            .context(|| format!("cannot make {:?}", account.home))?;
    }
    Ok(())
}

/// What the workload has put in place of a folder or a file of the system must not keep its work out of reach.
fn move_aside_unless(path: &Path, is_right: fn(&Path) -> bool) {
    if !resolve(path).is_some_and(|real| is_right(&real)) && path.symlink_metadata().is_ok() {
        let _ = fs::rename(
            path,
            path.with_extension(format!("moved-{:08x}", crate::sys::random().unwrap_or(0) as u32)),
        );
    }
}

/// Makes `/workspace` a link to a workspace that is elsewhere, unless the image has files there.
fn lead_to(workdir: &Path) {
    if !workdir.canonicalize().is_ok_and(|real| real.starts_with(WORKDIR)) {
        let _ = fs::remove_dir(WORKDIR);
        let _ = std::os::unix::fs::symlink(workdir, WORKDIR);
    }
}

/// A home that `account` can write to. That of `nobody`, say, is no place for one.
pub fn home(account: &Account) -> OsString {
    let (uid, gid) = account.raw_ids();
    let serves = |path: &PathBuf| match fs::metadata(path) {
        Ok(folder) => {
            let is_open = folder.gid() == gid && folder.mode() & 0o020 != 0;
            folder.is_dir() && (uid == 0 || folder.uid() == uid || is_open)
        }
        Err(_) if path.ends_with("nonexistent") => false,
        Err(_) => make_folder(path, 0o700).and_then(|()| chown(path, Some(uid), Some(gid))).is_ok(),
    };
    let candidates = [PathBuf::from(&account.home), Path::new("/home").join(&account.name)];
    candidates.into_iter().find(serves).map_or_else(|| account.home.clone(), Into::into)
}

/// Adds `user`, a name or a number, with a group of its own, unless it is there.
fn add_user(user: &str) -> Result<(), Fault> {
    let (users, groups) = (Table::read(PASSWD), Table::read(GROUP));
    if users.find(user).is_some() {
        return Ok(());
    }
    let is_free = |id: &u32| [&users, &groups].iter().all(|it| it.find(&id.to_string()).is_none());
    let (name, uid) = match parse_id(user) {
        Some(uid) => (format!("user{uid}"), uid),
        None => (user.to_owned(), (FIRST_ID..).find(is_free).unwrap_or(FIRST_ID)),
    };
    if !is_name(&name) {
        let rule = "up to 32 letters, digits and `_.-`, starting with a letter or `_`";
        let message = format!("there is no user {user:?}, and a new one's name must be {rule}");
        return Err(Fault::new(FaultKind::UserNotFound, message));
    }
    let gid = match groups.find(&name).or_else(|| groups.find(&uid.to_string())) {
        Some(group) => group.id,
        None => {
            append(GROUP, &format!("{name}:x:{uid}:"))?;
            uid
        }
    };
    add_entry(&name, uid, gid)
}

/// Adds the group in which members share the workspace.
pub fn add_group() -> Result<Gid, Fault> {
    let (name, gid) = unused("members", |_| false);
    append(GROUP, &format!("{name}:x:{gid}:"))?;
    Ok(Gid::from_raw(gid))
}

/// Adds an account that nobody has had, with a name as near to `member` as can be. `others` count
/// even if a workload has taken them out of the files.
pub fn add_member(member: &str, group: Gid, others: &[Arc<Account>]) -> Result<Account, Fault> {
    let plain =
        |c: char| if c.is_ascii_alphanumeric() || c == '-' { c.to_ascii_lowercase() } else { '_' };
    let stem: String = member.chars().take(MAX_NAME - 8).map(plain).collect();
    let stem = if is_name(&stem) { stem } else { format!("_{stem}") };
    let (name, uid) = unused(&stem, |key| {
        others.iter().any(|it| it.name == key || it.credentials.uid.as_raw().to_string() == key)
    });
    add_entry(&name, uid, group.as_raw())?;
    let credentials = Credentials { uid: Uid::from_raw(uid), gid: group, groups: vec![group] };
    let account = Account { home: format!("/home/{name}").into(), name, credentials };
    Ok(Account { home: home(&account), ..account })
}

/// A name from `stem`, and an id, that no user and no group has, and that `is_taken` does not know.
fn unused(stem: &str, is_taken: impl Fn(&str) -> bool) -> (String, u32) {
    let tables = [PASSWD, GROUP].map(Table::read);
    let rows = tables.iter().flat_map(Table::rows);
    let keys: HashSet<_> = rows.flat_map(|row| [row.field(0).into(), row.id.to_string()]).collect();
    let is_free = |key: &String| !keys.contains(key) && !is_taken(key);
    let mut names = [stem.into()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
    let name = names
        .find(|name| is_free(name) && Path::new("/home").join(name).symlink_metadata().is_err());
    let id = (FIRST_MEMBER_ID..).find(|id| is_free(&id.to_string()));
    (name.unwrap_or_default(), id.unwrap_or(FIRST_MEMBER_ID))
}

fn add_entry(name: &str, uid: u32, gid: u32) -> Result<(), Fault> {
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    // Without an entry there, PAM refuses `su` to the account.
    if Path::new(SHADOW).is_file() {
        append(SHADOW, &format!("{name}:*:::::::"))?;
    }
    // Git refuses to commit for an account with no full name.
    append(PASSWD, &format!("{name}:x:{uid}:{gid}:{name}:/home/{name}:{shell}"))
}

fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

/// Adds `localhost` and the host name to `/etc/hosts`. Programs get by without, so it may fail.
fn name_the_loopback() {
    let (hosts, system) = (Table::read(HOSTS), rustix::system::uname());
    for name in ["localhost", &system.nodename().to_string_lossy()] {
        if !hosts.text().split_whitespace().any(|word| word == name) {
            let _ = append(HOSTS, &format!("127.0.0.1 {name}"));
        }
    }
}

fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn append(path: &str, line: &str) -> Result<(), Fault> {
    let is_unfinished =
        Table::read(path).text().bytes().next_back().is_some_and(|last| last != b'\n');
    write(path, &format!("{}{line}\n", if is_unfinished { "\n" } else { "" }), true)
}

/// Writes in place, since a file that an engine has mounted cannot be renamed over. It does not
/// block, since the workload may have put a named pipe there.
fn write(path: &str, text: &str, append: bool) -> Result<(), Fault> {
    let mut options = File::options();
    options
        .write(true)
        .append(append)
        .create(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
    let real = resolve(path.as_ref()).unwrap_or(path.into());
    let written = options.open(real).and_then(|mut file| file.write_all(text.as_bytes()));
    written.context(|| format!("cannot write {path}"))
}

/// Follows links by their text, but to no file of the kernel's. The kernel itself would follow
/// `/proc/self/fd/N` to a file of the host's.
fn resolve(path: &Path) -> Option<PathBuf> {
    let is_kernels = |real: &Path| ["/proc", "/sys", "/dev"].iter().any(|it| real.starts_with(it));
    fs::canonicalize(path).ok().filter(|real| !is_kernels(real))
}
