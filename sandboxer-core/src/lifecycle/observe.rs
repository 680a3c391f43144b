//! Finding out which state a sandbox is really in. It can end with nobody there to write that down.

use jiff::Timestamp;

use super::{Manager, restart};
use crate::backend::Condition;
use crate::state::{Folder, Location, Presence, Record};
use crate::{Result, State};

impl Manager {
    /// The record of a sandbox that is to be acted on, with the state that it is really in.
    pub async fn observe(&self, folder: &Folder) -> Result<Record> {
        let record = self.describe(folder).await?;
        record.must_be_on_this_host().map(|()| record)
    }

    /// The same of any sandbox. One on another host is as that host last wrote.
    pub async fn describe(&self, folder: &Folder) -> Result<Record> {
        let stored = folder.read()?;
        let mut record = stored.clone();
        // An end is written down when it is first seen, so that `gc` can count from it.
        if self.update(&mut record).await
            && let Ok(Some(lock)) = folder.try_lock()
            && folder
                .read()
                .is_ok_and(|now| (now.state, now.expires_at) == (stored.state, stored.expires_at))
        {
            let _ = folder.write(&lock, &record);
        }
        // A create that crashed stays `provisioning` on disk, which is how `gc` knows it.
        if (stored.profile.env != record.profile.env
            || stored.profile.network.proxy != record.profile.network.proxy)
            && let Ok(Some(lock)) = folder.try_lock()
            && let Ok(mut crashed @ Record { state: State::Provisioning, .. }) = folder.read()
        {
            crashed.profile.env.clear();
            crashed.profile.network.proxy = None;
            let _ = folder.write(&lock, &crashed);
        }
        Ok(record)
    }

    /// Brings the state up to date, and says whether the backend has confirmed an end.
    pub async fn update(&self, record: &mut Record) -> bool {
        let folder = self.state().folder(record.id.clone());
        match record.location(&folder) {
            Location::Here => {}
            Location::Moved => self.follow_move(&folder, record),
            Location::Copied => {
                self.show_as_copied(&folder, record);
                return false;
            }
            Location::OtherHost => return false,
        }
        let (now, due) = (Timestamp::now(), record.expires_at.filter(|_| record.is_due()));
        if record.state == State::Provisioning {
            match record.creator.as_ref().map(|creator| creator.presence()) {
                Some(Presence::Exited) => record.end(State::Failed, Some("creator_exited"), now),
                Some(Presence::EarlierBoot) => {
                    record.end(State::Failed, Some("host_restarted"), now)
                }
                _ => {}
            }
        }
        if record.state != State::Ready {
            return false;
        }
        let mut condition = match self.backend_for(record) {
            Ok(backend) => backend.inspect(&self.context(record)).await,
            Err(_) => Condition::Running,
        };
        if matches!(condition, Condition::Ended { .. }) && restart::has_replaced(&folder, record) {
            condition = Condition::Running;
        }
        // A read of its files stops one that is due, and may get there just before its own clock does.
        let was_due = |at: &Option<Timestamp>| {
            due.is_some_and(|due| at.is_none_or(|at| due.duration_since(at).as_secs() < 1))
        };
        match (&condition, due) {
            (Condition::Ended { reason, at }, _)
                if reason == "expired" || reason == "stopped" && was_due(at) =>
            {
                record.end(State::Expired, None, at.or(due).unwrap_or(now));
            }
            (Condition::Ended { reason, at }, _) => {
                record.end(State::Stopped, Some(reason), at.or(due).unwrap_or(now))
            }
            (Condition::Running, Some(due)) => record.end(State::Expired, None, due),
            (Condition::Running, None) => {}
        }
        matches!(condition, Condition::Ended { .. })
    }
}
