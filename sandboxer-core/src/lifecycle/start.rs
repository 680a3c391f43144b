//! The one way in which a guest is started, and is told of its sandbox.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use sandboxer_guest::wire::{Claim, Trust, WorkloadUser};

use super::{Manager, restart, stop};
use crate::Result;
use crate::backend::{Purpose, SandboxContext, Transport};
use crate::connection::{Channel, Lease};
use crate::network;
use crate::profile::WhenBusy;
use crate::snapshot::SnapshotStorage;
use crate::state::{Lock, Record};

/// Each start numbers its background processes from a multiple of this, so that the id of one that ended with an
/// earlier guest finds no other.
const PROCESSES_PER_START: u64 = 1_000_000;

/// A guest that has been claimed. It ends when this is dropped, unless its lease has been made ready.
pub(crate) struct Guest {
    pub channel: Channel,
    pub lease: Lease,
}

impl Manager {
    /// Starts a guest for work, and notes in `record` and `context` what the backend says of it. The caller
    /// stores the record. A backend with no connection to its sandbox gives no guest.
    pub async fn start(
        &self,
        record: &mut Record,
        context: &mut SandboxContext,
    ) -> Result<Option<Guest>> {
        let backend = self.backend_for(record)?;
        let trust = network::trust(&record.profile)?;
        record.gateway = None;
        let (gateway, started) = tokio::join!(
            self.start_gateway(record, context.network()),
            backend.start(context, Purpose::Work)
        );
        let started = started?;
        if !started.handle.is_null() {
            record.handle = started.handle;
            context.handle = record.handle.clone();
        }
        if started.image_user.is_some() {
            record.image_user = started.image_user;
        }
        record.restarts += u64::from(record.ready_at.is_some());
        record.enforced = started.enforced;
        if record.has_accounts() {
            record.enforced.ids = Some(record.plan.ids);
        }
        record.shares_loopback = started.shares_loopback;
        record.local_guest = started.local_guest;
        record.reachability = backend.reachability(context);
        record.warn(started.warnings);
        record.profile.limits.must_hold(&record.enforced.limits)?;
        if !record.owner_exec {
            return Ok(None);
        }
        // On the host's own loopback, there is nothing for it to do.
        let gateway = gateway?.filter(|_| !record.shares_loopback);
        record.gateway = gateway.as_ref().map(|it| it.record.clone());
        let (link_failure, joined, guest) = tokio::join!(
            self.attach_gateway(record),
            self.join_group(record),
            self.claim(record, context, started.transport, trust)
        );
        let guest = guest?;
        joined?;
        if record.has_outside_resources() {
            let ask = || async { Ok(guest.channel.probe().await?.now) };
            record.clock_lag = record.clock_lag.max(clock_lag(ask).await?);
        }
        self.configure_gateway(record, link_failure).await?;
        Ok(Some(guest))
    }

    /// Starts a guest that only reads the files of a sandbox that has ended. `None` if it has been resumed
    /// since `record` was read.
    pub async fn start_for_reading(&self, record: &Record) -> Result<Option<Guest>> {
        let folder = self.folder(&record.id)?;
        restart::wait(&folder).await;
        let lock = match stop::readers(&folder) {
            Ok(path) => {
                Some(Lock::wait_for(|| Ok(File::open(&path).and_then(Lock::try_shared)?)).await?)
            }
            // The files must be within reach on a full disk too, and no resume can start on one.
            Err(_) => None,
        };
        if folder.read()?.restarts != record.restarts {
            return Ok(None);
        }
        let context = self.context(record);
        let started = self.backend_for(record)?.start(&context, Purpose::ReadFiles).await?;
        let transport = started.transport.map(|transport| transport.holding(lock));
        self.claim(record, &context, transport, None).await.map(Some)
    }

    /// Starts a guest that only reads the files of a snapshot of layers. `record` is of a sandbox that has such.
    pub async fn start_on_snapshot(
        &self,
        record: &Record,
        storage: &SnapshotStorage,
    ) -> Result<Guest> {
        let mut context = self.context(record);
        context.snapshot = Some(storage.clone());
        let started = self.backend_for(record)?.start(&context, Purpose::ReadFiles).await?;
        self.claim(record, &context, started.transport, None).await
    }

    /// A new connection to the guest of a sandbox that runs.
    pub async fn connect(&self, record: &Record) -> Result<Channel> {
        restart::wait(&self.folder(&record.id)?).await;
        let (backend, context) = (self.backend_for(record)?, self.context(record));
        let connected = async { Channel::open(backend.connect(&context).await?).await }.await;
        if connected.is_err() {
            // So that the caller, who looks next, finds that the sandbox has ended.
            crate::backend::kit::launcher::wait_if_exiting(&context).await;
        }
        connected
    }

    async fn claim(
        &self,
        record: &Record,
        context: &SandboxContext,
        transport: Option<Transport>,
        trust: Option<Trust>,
    ) -> Result<Guest> {
        let transport = match transport {
            Some(transport) => transport,
            None => self.backend_for(record)?.connect(context).await?,
        };
        let channel = Channel::open(transport).await?;
        let lease = channel.claim(claim_for(record, trust)).await?;
        Ok(Guest { channel, lease })
    }
}

/// How far a guest's clock is behind ours, at most. A virtual machine's starts from whole seconds.
async fn clock_lag<F: Future<Output = Result<Duration>>>(ask: impl Fn() -> F) -> Result<Duration> {
    let now = || UNIX_EPOCH.elapsed().unwrap_or_default();
    let asked = now();
    let theirs = ask().await?;
    if theirs >= asked {
        return Ok(Duration::ZERO);
    }
    // The time that an answer takes is counted as lag, and a machine that has just started answers slowly.
    let mut lag = now().saturating_sub(theirs);
    for _ in 0..3 {
        let theirs = ask().await?;
        lag = lag.min(now().saturating_sub(theirs));
    }
    Ok(lag)
}

fn claim_for(record: &Record, trust: Option<Trust>) -> Claim {
    let profile = &record.profile;
    let workload_user = record.has_accounts().then(|| {
        let image_user = record.image_user.clone().unwrap_or_else(|| "root".into());
        WorkloadUser {
            user: profile.user.clone().unwrap_or_else(|| image_user.clone()),
            image_user,
        }
    });
    Claim {
        workdir: record.plan.workdir.clone().into(),
        env: profile.env.clone().into_iter().collect(),
        background: profile.exec.max_background,
        is_bare: record.plan.build_step.is_some(),
        trust,
        slots: profile.exec.max_concurrent,
        wait_for_slot: profile.exec.when_busy == WhenBusy::Wait,
        deadline: profile.max_ttl.max(Duration::from_secs(24 * 3600)),
        limits: record.enforced.limits.for_kernel(),
        polled: record.enforced.for_polling(),
        min_free_disk: record.enforced.limits.min_free_disk,
        expendable: record.enforced.isolation != "none",
        workload_user,
        last_process: record.restarts * PROCESSES_PER_START,
    }
}

#[tokio::test]
async fn a_slow_answer_is_not_taken_for_a_clock_that_is_behind() {
    let (behind, delay) = (Duration::from_secs(60), Duration::from_secs(3600));
    let first_delay = std::cell::Cell::new(delay);
    let ask = || async { Ok(UNIX_EPOCH.elapsed().unwrap() - behind - first_delay.take()) };
    let lag = clock_lag(ask).await.unwrap();
    assert!(behind <= lag && lag < delay, "{lag:?}");
}
