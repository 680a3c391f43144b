//! The caller or the guest is killed at a seeded moment of a sync, a merge, a stop, a resume or a rollback.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use sandboxer_core::{Identity, SnapKind};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::applying::at_home;
use super::changes::summary;
use crate::harness::*;

cases! {
    a_kill_in_a_sync_a_merge_a_stop_or_a_resume_loses_nothing,
    a_kill_in_a_rollback_to_a_strangers_snapshot_makes_nothing_look_deleted,
}

const VERBS: [&str; 4] = ["sync", "apply", "stop", "resume"];
pub const CALLER: (&str, role::Role) = ("@one-verb", run_one_verb);

/// Says when it is about to begin.
#[tokio::main(flavor = "current_thread")]
async fn run_one_verb(args: &[OsString]) -> Result<()> {
    let sandbox = Sandbox::attach("days", Identity::default())?;
    println!();
    // It fails if the guest is killed.
    let _ = match args[0].to_str() {
        Some("sync") => sandbox.sync().merge(true).await.map(drop),
        Some("apply") => merge_home(&sandbox).await,
        Some("rollback") => sandbox.rollback("theirs").await.map(drop),
        Some("stop") => sandbox.stop().await.map(drop),
        _ => sandbox.resume().await.map(drop),
    };
    Ok(())
}

async fn merge_home(sandbox: &Sandbox) -> sandboxer_core::Result<()> {
    sandbox.diff().await?.apply_to_source().merge(true).await.map(drop)
}

fn rounds(t: &Fixture) -> usize {
    let is_slow = t.can(Capability::Images) && !t.target.has_layers;
    kills().unwrap_or(if is_slow { 4 } else { 28 }) as usize
}

/// Returns when the verb is about to begin.
async fn start_caller(t: &Fixture, verb: &str) -> Result<tokio::process::Child> {
    let mut caller = t.play(&[CALLER.0, verb]).stdout(Stdio::piped()).spawn()?;
    BufReader::new(caller.stdout.take().unwrap()).lines().next_line().await?;
    Ok(caller)
}

async fn a_kill_in_a_sync_a_merge_a_stop_or_a_resume_loses_nothing(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "for i in $(seq 20); do seq 9 >f$i; done").await?;
    let sandbox = t.create().repo(repo).name("days").detach(true).await?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut lengths = BTreeMap::<_, Duration>::new();
    for (round, verb) in VERBS.into_iter().cycle().take(VERBS.len() + rounds(t)).enumerate() {
        sh(&sandbox, &format!("sed -i '1s/.*/inside-{round}/' f*")).await?;
        at_home(t, &format!("sed -i '9s/.*/host-{round}/' f*")).await?;
        if verb == "resume" {
            sandbox.stop().await?;
        }
        let mut caller = start_caller(t, verb).await?;
        let started = Instant::now();
        // The first run of each verb only measures it.
        if let Some(length) = lengths.get(verb) {
            std::thread::sleep(length.mul_f64(random.f64()));
            match sandbox.status().await?.reachability.pid.filter(|_| random.bool()) {
                Some(guest) => _ = kill_process(Pid::from_raw(guest as i32).unwrap(), Signal::KILL),
                None => caller.start_kill()?,
            }
        }
        caller.wait().await?;
        lengths.entry(verb).or_insert(started.elapsed());

        // A guest that has been killed, or was never made ready, may take a moment to go. So may the
        // process that writes to the host.
        eventually(&format!("round {round} was made good after a kill in {verb}"), async || {
            let repeat = async {
                sandbox.stop().await?;
                sandbox.resume().await?;
                sandbox.sync().merge(true).await?;
                merge_home(&sandbox).await
            };
            Ok(repeat.await.is_ok())
        })
        .await?;
        let look = "ls -A | sed /^f/d; ls | wc -l; for f in f*; do xargs <$f; done | uniq";
        let expected = format!("20\ninside-{round} 2 3 4 5 6 7 8 host-{round}\n");
        assert_eq!(sh(&sandbox, look).await?, expected, "{verb}");
        assert_eq!(at_home(t, look).await?, expected, "{verb}");
    }
    Ok(())
}

async fn a_kill_in_a_rollback_to_a_strangers_snapshot_makes_nothing_look_deleted(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", "echo old >file").await?;
    let stranger = t.create().repo(&repo).await?;
    stranger.snapshot().kind(SnapKind::Workspace).label("theirs").await?;
    at_home(t, "for i in $(seq 20); do seq 9 >new$i; done").await?;
    let sandbox = t.create().repo(repo).name("days").detach(true).await?;
    let ours = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut length = None::<Duration>;
    for round in 0..=rounds(t) {
        let mut caller = start_caller(t, "rollback").await?;
        let started = Instant::now();
        // The first run only measures it.
        if let Some(length) = length {
            std::thread::sleep(length.mul_f64(random.f64()));
            caller.start_kill()?;
        }
        caller.wait().await?;
        length.get_or_insert(started.elapsed());

        let changes = summary(&sandbox.diff().await?);
        assert!(!changes.iter().any(|it| it.starts_with("deleted")), "round {round}: {changes:?}");
        sandbox.rollback(&ours).await?;
        assert_eq!(summary(&sandbox.diff().await?), [""; 0], "round {round}");
    }
    Ok(())
}
