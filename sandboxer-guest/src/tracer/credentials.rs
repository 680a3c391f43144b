//! A thread's users, groups and capabilities, by the rules of credentials(7) and capabilities(7).

use rustix::io::{Errno, Result};
use rustix::thread::{CapabilitiesSecureBits as SecureBits, CapabilitySet};

use super::call::require;
use crate::owner::{MAX_ID, Owner};
use crate::plan::launch::root_capabilities;

/// Those that follow the user with which files are reached.
const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::MKNOD);

/// The four ids of a user, or of a group.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub files: u32,
}

/// What one of the `set*id` calls asks for. `None` leaves an id as it is.
#[derive(Clone, Copy)]
pub enum Change {
    One(Option<u32>),
    RealAndEffective(Option<u32>, Option<u32>),
    All([Option<u32>; 3]),
    Files(Option<u32>),
}

impl Ids {
    pub fn all(self) -> [u32; 3] {
        [self.real, self.effective, self.saved]
    }

    fn changed(self, change: Change, is_privileged: bool) -> Result<Self> {
        let check = |id: Option<u32>, allowed: &[u32]| {
            require(id.is_none_or(|id| id <= MAX_ID), Errno::INVAL)?;
            require(is_privileged || id.is_none_or(|id| allowed.contains(&id)), Errno::PERM)
        };
        let [real, effective, saved] = match change {
            Change::One(None) => return Err(Errno::INVAL),
            Change::One(id) => {
                check(id, &[self.real, self.saved])?;
                if is_privileged { [id; 3] } else { [None, id, None] }
            }
            Change::RealAndEffective(real, effective) => {
                check(real, &[self.real, self.effective])?;
                check(effective, &self.all())?;
                let saves = real.is_some() || effective.is_some_and(|id| id != self.real);
                [real, effective, saves.then_some(effective.unwrap_or(self.effective))]
            }
            // With nothing to change, the kernel leaves the id for files alone too.
            Change::All([real, None, saved])
                if real.is_none_or(|id| id == self.real)
                    && saved.is_none_or(|id| id == self.saved) =>
            {
                return Ok(self);
            }
            Change::All(ids) => {
                ids.iter().try_for_each(|id| check(*id, &self.all())).map(|()| ids)?
            }
            // This one never fails.
            Change::Files(id) => {
                let id = id.filter(|_| check(id, &self.all()).is_ok());
                return Ok(Self { files: id.unwrap_or(self.files), ..self });
            }
        };
        let effective = effective.unwrap_or(self.effective);
        Ok(Self {
            real: real.unwrap_or(self.real),
            effective,
            saved: saved.unwrap_or(self.saved),
            files: effective,
        })
    }
}

#[derive(Clone)]
pub struct Credentials {
    pub user: Ids,
    pub group: Ids,
    /// In order.
    pub groups: Vec<u32>,
    pub effective: CapabilitySet,
    pub permitted: CapabilitySet,
    pub inheritable: CapabilitySet,
    pub bounding: CapabilitySet,
    pub ambient: CapabilitySet,
    pub secure_bits: SecureBits,
    pub no_new_privs: bool,
    /// If not, its files in `/proc` are root's.
    pub is_dumpable: bool,
}

/// What a program's file gives whoever runs it.
#[derive(Default)]
pub struct Program {
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub capabilities: Option<FileCapabilities>,
}

#[derive(Clone, Copy)]
pub struct FileCapabilities {
    pub permitted: CapabilitySet,
    pub inheritable: CapabilitySet,
    pub are_effective: bool,
}

impl Credentials {
    pub fn of_the_guest() -> Self {
        let own = root_capabilities() | CapabilitySet::SYS_PTRACE;
        Self {
            user: Ids::default(),
            group: Ids::default(),
            groups: Vec::new(),
            effective: own,
            permitted: own,
            inheritable: CapabilitySet::empty(),
            bounding: root_capabilities(),
            ambient: CapabilitySet::empty(),
            secure_bits: SecureBits::empty(),
            no_new_privs: false,
            is_dumpable: true,
        }
    }

    pub fn has(&self, capability: CapabilitySet) -> bool {
        self.effective.contains(capability)
    }

    /// Whether it is what every process really is, so that the kernel's own checks and ids are right.
    pub fn is_plain_root(&self) -> bool {
        self.user == Ids::default() && self.group == Ids::default() && self.has(root_capabilities())
    }

    /// As whom it reaches and makes files.
    pub fn owner(&self) -> Owner {
        Owner { uid: self.user.files, gid: self.group.files }
    }

    pub fn effective_owner(&self) -> Owner {
        Owner { uid: self.user.effective, gid: self.group.effective }
    }

    pub fn is_in(&self, group: u32) -> bool {
        group == self.group.files || self.groups.binary_search(&group).is_ok()
    }

    /// Those by which `access` judges.
    pub fn as_real(&self) -> Self {
        let mut real = self.clone();
        real.user.files = self.user.real;
        real.group.files = self.group.real;
        if !self.secure_bits.contains(SecureBits::NO_SETUID_FIXUP) {
            real.effective =
                if self.user.real == 0 { self.permitted } else { CapabilitySet::empty() };
        }
        real
    }

    pub fn change_group(&mut self, change: Change) -> Result<()> {
        let old = self.group;
        self.group = old.changed(change, self.has(CapabilitySet::SETGID))?;
        self.is_dumpable &= (old.effective, old.files) == (self.group.effective, self.group.files);
        Ok(())
    }

    pub fn change_user(&mut self, change: Change) -> Result<()> {
        let old = self.user;
        let new = old.changed(change, self.has(CapabilitySet::SETUID))?;
        self.user = new;
        self.is_dumpable &= (old.effective, old.files) == (new.effective, new.files);
        if self.secure_bits.contains(SecureBits::NO_SETUID_FIXUP) {
            return Ok(());
        }
        if old.all().contains(&0) && !new.all().contains(&0) {
            self.ambient = CapabilitySet::empty();
            if !self.secure_bits.contains(SecureBits::KEEP_CAPS) {
                self.permitted = CapabilitySet::empty();
                self.effective = CapabilitySet::empty();
            }
        }
        let (was_root, is_root, affected) = match change {
            Change::Files(_) => (old.files == 0, new.files == 0, FILE_CAPABILITIES),
            _ => (old.effective == 0, new.effective == 0, CapabilitySet::all()),
        };
        if was_root != is_root {
            self.effective -= affected;
            self.effective |=
                if is_root { self.permitted & affected } else { CapabilitySet::empty() };
        }
        Ok(())
    }

    pub fn set_capabilities(
        &mut self,
        [effective, permitted, inheritable]: [CapabilitySet; 3],
    ) -> Result<()> {
        let may_pass_on = self.has(CapabilitySet::SETPCAP)
            || (self.inheritable | self.permitted).contains(inheritable);
        let is_bounded = (self.inheritable | self.bounding).contains(inheritable);
        require(
            may_pass_on
                && is_bounded
                && self.permitted.contains(permitted)
                && permitted.contains(effective),
            Errno::PERM,
        )?;
        (self.effective, self.permitted, self.inheritable) = (effective, permitted, inheritable);
        self.ambient &= permitted & inheritable;
        Ok(())
    }

    /// Becomes what runs `program`. Says whether that must distrust its caller's environment.
    pub fn execute(&mut self, program: &Program) -> bool {
        let old = self.clone();
        if !self.no_new_privs {
            self.user.effective = program.user.unwrap_or(self.user.effective);
            self.group.effective = program.group.unwrap_or(self.group.effective);
        }
        let file = program.capabilities;
        let mut raises = file.is_some_and(|file| file.are_effective);
        self.permitted = file.map_or(CapabilitySet::empty(), |file| {
            self.bounding & file.permitted | self.inheritable & file.inheritable
        });
        // A set-user-id program with capabilities of its own gets only those.
        let is_root = self.user.real == 0 || self.user.effective == 0 && file.is_none();
        if is_root && !self.secure_bits.contains(SecureBits::NO_ROOT) {
            self.permitted = self.bounding | self.inheritable;
            raises |= self.user.effective == 0;
        }

        let is_set_id =
            self.user.effective != old.user.effective || !old.is_in(self.group.effective);
        let gains = !old.permitted.contains(self.permitted);
        if self.no_new_privs && (is_set_id || gains) {
            self.user.effective = self.user.real;
            self.group.effective = self.group.real;
            self.permitted &= old.permitted;
        }
        for ids in [&mut self.user, &mut self.group] {
            ids.saved = ids.effective;
            ids.files = ids.effective;
        }
        if file.is_some() || is_set_id {
            self.ambient = CapabilitySet::empty();
        }
        self.permitted |= self.ambient;
        self.effective = if raises { self.permitted } else { self.ambient };
        self.secure_bits -= SecureBits::KEEP_CAPS;

        let is_mixed =
            self.user.effective != self.user.real || self.group.effective != self.group.real;
        self.is_dumpable =
            !is_mixed && self.owner() == old.owner() && old.permitted.contains(self.permitted);
        is_set_id
            || is_mixed
            || self.user.real != 0 && (raises || !self.ambient.contains(self.permitted))
    }

    pub fn may_signal(&self, target: &Self) -> bool {
        let theirs = [target.user.real, target.user.saved];
        self.has(CapabilitySet::KILL)
            || theirs.contains(&self.user.real)
            || theirs.contains(&self.user.effective)
    }

    /// Whether it may see what the target has open.
    pub fn may_inspect(&self, target: &Self) -> bool {
        let is_same = target.user.all() == [self.user.files; 3]
            && target.group.all() == [self.group.files; 3];
        self.has(CapabilitySet::SYS_PTRACE)
            || is_same && target.is_dumpable && self.has(target.permitted)
    }
}
