//! A change that is cancelled is settled, as done or as not done, before the caller goes on.

use std::time::{Duration, Instant};

use sandboxer_core::{SnapKind, cancellable};

use crate::harness::*;

cases! {
    a_dropped_write_never_lands_on_a_later_one,
    the_result_and_the_log_say_whether_a_rollback_was_done,
    the_result_says_whether_a_snapshot_was_taken,
    a_dropped_fork_leaves_no_storage: LiveSnapshots,
    destroy_removes_the_storage_of_a_snapshot_whose_caller_died: LiveSnapshots,
    the_result_says_whether_a_process_was_started,
}

/// Waits less than a tick of tokio's timers can measure.
async fn spin(delay: Duration) {
    let started = Instant::now();
    while started.elapsed() < delay {
        tokio::task::yield_now().await;
    }
}

/// Delays from none to twice `length`, and then one that any call ends within.
fn delays(length: Duration, count: u32) -> impl Iterator<Item = Duration> {
    (0..count).map(move |step| 2 * length * step / count).chain([secs(60.0)])
}

async fn a_dropped_write_never_lands_on_a_later_one(t: &Fixture) -> Result<()> {
    let (sandbox, large) = (t.create().await?, pattern(200_000));
    let started = Instant::now();
    sandbox.write_file("file", large.clone()).await?;
    let length = started.elapsed();
    for delay in delays(length, if length < secs(0.02) { 400 } else { 20 }) {
        tokio::select! {
            written = sandbox.write_file("file", large.clone()).into_future() => written?,
            () = spin(delay) => {}
        }
        sandbox.write_file("file", "new").await?;
        assert!(sandbox.read_file("file").await? == b"new", "lost after {delay:?}");
    }
    Ok(())
}

async fn the_result_and_the_log_say_whether_a_rollback_was_done(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("file", "old").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let started = Instant::now();
    sandbox.rollback(&snapshot).await?;
    let mut outcomes = Vec::new();
    for delay in delays(started.elapsed(), 24) {
        sandbox.write_file("file", "work").await?;
        let logged = t.broker.audit(sandbox.id()).await?.len();
        let result = cancellable(sandbox.rollback(&snapshot), spin(delay)).await;
        let outcome = result.map_or_else(|error| error.code().as_str(), |_| "ok");
        let entries = t.broker.audit(sandbox.id()).await?;
        // One that is cancelled before it begins is not logged.
        assert_eq!(entries.get(logged).map_or("cancelled", |entry| &entry.outcome), outcome);
        let expected = if outcome == "ok" { "old" } else { "work" };
        assert_eq!(sandbox.read_text("file").await?, expected, "{outcome} after {delay:?}");
        outcomes.push(outcome);
    }
    outcomes.sort();
    outcomes.dedup();
    assert_eq!(outcomes, ["cancelled", "ok"]);
    Ok(())
}

async fn the_result_says_whether_a_process_was_started(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let started = Instant::now();
    sandbox.spawn(["true"]).await?;
    let mut count = 1;
    for delay in delays(started.elapsed(), 12) {
        count += usize::from(cancellable(sandbox.spawn(["true"]), spin(delay)).await.is_ok());
        assert_eq!(sandbox.processes().await?.len(), count);
    }
    Ok(())
}

async fn the_result_says_whether_a_snapshot_was_taken(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let started = Instant::now();
    let mut taken = vec![sandbox.snapshot().kind(SnapKind::Workspace).await?];
    for delay in delays(started.elapsed(), 12) {
        match cancellable(sandbox.snapshot().kind(SnapKind::Workspace), spin(delay)).await {
            Ok(snapshot) => taken.push(snapshot),
            Err(error) => assert_eq!(error.code(), ErrorCode::Cancelled, "{error}"),
        }
        assert_eq!(t.broker.snapshots().await?, taken);
    }
    assert!((2..14).contains(&taken.len()));
    sandbox.destroy().await?;
    assert_eq!(t.slots().len(), taken.len());
    Ok(())
}

async fn a_dropped_fork_leaves_no_storage(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("file", pattern(1 << 20)).await?;
    let has_begun = async {
        while t.slots().is_empty() {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        biased;
        () = has_begun => {}
        forked = sandbox.fork().into_future() => panic!("{forked:?}"),
    }
    eventually("the storage was removed", async || Ok(t.slots().is_empty())).await
}

async fn destroy_removes_the_storage_of_a_snapshot_whose_caller_died(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let caller = sandbox.clone();
    let storage = t.broker.state_dir().join("snapshots");
    // A runtime that is shut down in the middle of a call cleans up no more than a killed process does.
    let die_in_a_snapshot = move || -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut snapshot = caller.snapshot().kind(SnapKind::Workspace).into_future();
        runtime.block_on(async {
            while storage.read_dir().map_or(0, Iterator::count) == 0 {
                tokio::select! {
                    biased;
                    taken = &mut snapshot => panic!("{taken:?}"),
                    () = std::future::ready(()) => tokio::task::yield_now().await,
                }
            }
        });
        Ok(())
    };
    std::thread::spawn(die_in_a_snapshot).join().unwrap()?;
    assert_eq!(t.slots().len(), 1);
    t.broker.destroy(sandbox.id()).await?;
    assert_eq!(t.slots(), [""; 0]);
    Ok(())
}
