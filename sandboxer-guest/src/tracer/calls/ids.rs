//! Reading and changing a thread's users and groups.

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::owner::MAX_ID;
use crate::tracer::call::{Action, Call, DONE, Outcome, require};
use crate::tracer::credentials::{Change, Ids};

const MAX_GROUPS: usize = 65_536;

#[derive(Clone, Copy)]
pub enum Kind {
    User,
    Group,
}

/// The id in an argument, where -1 means none.
pub fn id_in(call: &Call, index: usize) -> Option<u32> {
    Some(call.args[index] as u32).filter(|id| *id != u32::MAX)
}

pub fn get(id: u32) -> Outcome {
    Ok(Action::Return(id.into()))
}

pub fn get_all(call: &Call, ids: Ids) -> Outcome {
    call.args
        .iter()
        .zip(ids.all())
        .try_for_each(|(address, id)| call.write_words(*address, &[id]))
        .and(DONE)
}

fn change(call: &mut Call, kind: Kind, change: Change, result: u32) -> Outcome {
    call.change_credentials(|credentials| {
        match kind {
            Kind::User => credentials.change_user(change)?,
            Kind::Group => credentials.change_group(change)?,
        }
        Ok(result.into())
    })
}

pub fn set_one(call: &mut Call, kind: Kind) -> Outcome {
    change(call, kind, Change::One(id_in(call, 0)), 0)
}

pub fn set_two(call: &mut Call, kind: Kind) -> Outcome {
    change(call, kind, Change::RealAndEffective(id_in(call, 0), id_in(call, 1)), 0)
}

pub fn set_all(call: &mut Call, kind: Kind) -> Outcome {
    change(call, kind, Change::All([0, 1, 2].map(|index| id_in(call, index))), 0)
}

/// It gives the id that it had.
pub fn set_for_files(call: &mut Call, kind: Kind) -> Outcome {
    let before = match kind {
        Kind::User => call.credentials.user.files,
        Kind::Group => call.credentials.group.files,
    };
    change(call, kind, Change::Files(id_in(call, 0)), before)
}

pub fn get_groups(call: &mut Call) -> Outcome {
    let groups = &call.credentials.groups;
    let room = usize::try_from(call.int(0)).map_err(|_| Errno::INVAL)?;
    if room > 0 && !groups.is_empty() {
        require(groups.len() <= room, Errno::INVAL)?;
        call.write_words(call.args[1], groups)?;
    }
    get(groups.len() as u32)
}

pub fn set_groups(call: &mut Call) -> Outcome {
    require(call.has(CapabilitySet::SETGID), Errno::PERM)?;
    let count = call.int(0) as u32 as usize;
    require(count <= MAX_GROUPS, Errno::INVAL)?;
    let mut groups = call.read_words(call.args[1], count)?;
    groups.sort_unstable();
    require(groups.last() <= Some(&MAX_ID), Errno::INVAL)?;
    call.change_credentials(|credentials| {
        credentials.groups = groups;
        Ok(0)
    })
}
