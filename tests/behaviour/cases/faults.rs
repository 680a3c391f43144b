//! The caller, the shim or the guest is killed at a seeded moment of a sandbox's life.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rustix::process::{Pid, Signal, kill_process};
use sandboxer_core::{Broker, Identity, SandboxId, SnapKind, Snapshot};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::*;

cases! {
    a_kill_at_any_moment_loses_nothing_and_leaves_nothing,
}

/// The caller names each before it starts it, and so acknowledges the one before.
const STEPS: [&str; 8] =
    ["create", "exec", "write", "snapshot", "write again", "rollback", "destroy", "done"];

pub const CALLER: (&str, role::Role) = ("@caller", live_one_life);

fn note(version: u8) -> Vec<u8> {
    [pattern(300_000), vec![version]].concat()
}

#[tokio::main(flavor = "current_thread")]
async fn live_one_life(args: &[OsString]) -> Result<()> {
    let [profile, overrides, detach] = args else { anyhow::bail!("wrong arguments") };
    let overrides: Value = serde_json::from_slice(overrides.as_encoded_bytes())?;
    let (first, second, mut steps) = (note(1), note(2), STEPS.iter());
    let mut next = || println!("{}", steps.next().unwrap());
    let create = Broker::new()?.create().profile(profile).overrides(overrides).repo("repo");
    let life = async {
        next();
        let sandbox = create.detach(detach == "true").await?;
        next();
        sandbox.exec(["sh", "-c", "echo changed | tee folder/*"]).await?;
        next();
        sandbox.write_file("note", first).await?;
        next();
        sandbox.snapshot().label("kept").kind(SnapKind::Workspace).await?;
        next();
        sandbox.write_file("note", second).await?;
        next();
        sandbox.rollback("kept").await?;
        next();
        sandbox.destroy().await.map(|()| next())
    };
    if let Err(error) = life.await {
        println!("{}: {error}", error.code());
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Caller,
    Guest,
    Shim,
}

#[derive(Clone, Copy, Debug)]
struct Blow {
    victim: Victim,
    step: usize,
    /// From the start of that step.
    delay: Duration,
    is_detached: bool,
}

async fn a_kill_at_any_moment_loses_nothing_and_leaves_nothing(t: &Fixture) -> Result<()> {
    t.folder("repo", "mkdir folder; for i in $(seq 40); do echo $i >folder/$i; done").await?;
    let survey = "find repo -printf '%p %m %s %T@ %C@\\n' | sort";
    let source = t.shell(survey).succeed().await?;
    let victims = [Victim::Caller, Victim::Guest, Victim::Shim];
    let (victims, wanted) = if has_engine(t) { (&victims[..], 6) } else { (&victims[..2], 30) };
    let (wanted, lengths) = (kills().unwrap_or(wanted), round(t, None).await?.lengths);
    let (mut random, mut landed) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    while landed.values().sum::<u64>() < wanted {
        let (victim, step) =
            (victims[random.usize(..victims.len())], random.usize(..lengths.len()));
        let delay = lengths[step].mul_f64(random.f64());
        let blow = Blow { victim, step, delay, is_detached: random.bool() };
        let life = round(t, Some(blow)).await.with_context(|| format!("{blow:?}"))?;
        *landed.entry((victim, STEPS[step])).or_default() += u64::from(life.was_hit);
    }
    assert_eq!(t.shell(survey).succeed().await?, source);
    if kills().is_some() {
        println!("{landed:?}");
    }
    Ok(())
}

fn has_engine(t: &Fixture) -> bool {
    t.can(Capability::Images) && !t.target.has_layers
}

#[derive(Default)]
struct Life {
    /// How long each step that was acknowledged took.
    lengths: Vec<Duration>,
    was_hit: bool,
    ids: Vec<String>,
}

async fn round(t: &Fixture, blow: Option<Blow>) -> Result<Life> {
    let limits = if t.can(Capability::Limits) { json!({"pids": 64}) } else { json!({}) };
    let overrides = json!({"backend": t.target.backend, "limits": limits}).to_string();
    let detach = blow.is_some_and(|blow| blow.is_detached).to_string();
    let mut reaper = t.play(&[role::REAPER, CALLER.0]);
    let mut reaper =
        reaper.arg(t.profile()).args([overrides, detach]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(reaper.stdout.take().unwrap()).lines();
    let (mut life, mut starts) = (Life::default(), Vec::new());
    while let Some(line) = lines.next_line().await? {
        if !STEPS.contains(&&*line) {
            let causes = ["connection_lost", "not_ready", "backend_failed"];
            ensure!(life.was_hit && causes.iter().any(|code| line.starts_with(code)), "{line}");
            continue;
        }
        starts.push(Instant::now());
        if let Some(blow) = blow.filter(|blow| STEPS[blow.step] == line) {
            let pid = find(t, blow.victim, reaper.id().unwrap());
            std::thread::sleep(blow.delay);
            let pid = pid.or_else(|| find(t, blow.victim, reaper.id().unwrap()));
            life.was_hit = pid.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok());
            life.ids = t.leftovers();
        }
    }
    life.lengths = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
    nothing_is_lost(t, STEPS[life.lengths.len()]).await?;
    eventually("no process was left", async || {
        Ok(collect(t).await? && reaper.try_wait()?.is_some())
    })
    .await?;
    for id in &life.ids {
        let engine = if has_engine(t) { &t.target.backend } else { "true" };
        let traces = format!(
            "grep {id} /proc/self/mountinfo || true; find /sys/fs/cgroup -name '*{id}*' 2>/dev/null || true
            {engine} ps --all --quiet --filter name={id}"
        );
        assert_eq!(t.shell(&traces).succeed().await?, "", "{blow:?}");
    }
    Ok(life)
}

/// Only a process below our reaper, or the one that our own sandbox's record names.
fn find(t: &Fixture, victim: Victim, reaper: u32) -> Option<Pid> {
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();
    let children = |pid| read(format!("/proc/{pid}/task/{pid}/children"));
    let (mut family, mut next) = (vec![reaper.to_string()], 0);
    while let Some(pid) = family.get(next).cloned() {
        family.extend(children(pid).split_whitespace().map(Into::into));
        next += 1;
    }
    let named = |name| family.iter().find(|pid| read(format!("/proc/{pid}/comm")).trim() == name);
    let pid = match victim {
        Victim::Caller => family[1..]
            .iter()
            .find(|pid| read(format!("/proc/{pid}/cmdline")).contains(CALLER.0))?
            .clone(),
        Victim::Shim => named("sandboxer-shim")?.clone(),
        Victim::Guest if !has_engine(t) => named("sandboxer-guest")?.clone(),
        Victim::Guest => {
            let folder = t.broker.state_dir().join("sandboxes").join(t.leftovers().first()?);
            let record = fs::read(folder.join("record.json")).ok()?;
            serde_json::from_slice::<Value>(&record).ok()?["handle"]["guest"]["pid"].to_string()
        }
    };
    Pid::from_raw(pid.parse().ok()?)
}

/// `step` is the first that was not acknowledged.
async fn nothing_is_lost(t: &Fixture, step: &str) -> Result<()> {
    let statuses = t.broker.list().await?;
    for status in &statuses {
        ensure!(status.reason.as_deref() != Some("state_corrupt"), "{status:?}");
        t.broker.audit(&status.sandbox_id).await?;
    }
    let versions: &[u8] = match step {
        "snapshot" => &[1],
        "write again" => &[1, 2],
        _ => &[],
    };
    if !versions.is_empty() {
        let sandbox = t.broker.attach(&statuses[0].sandbox_id, Identity::default())?;
        // A sandbox may be in the middle of stopping.
        let download = async || Ok(sandbox.download("note", t.path("note")).await.is_ok());
        eventually("the note could be downloaded", download).await?;
        let found = fs::read(t.path("note"))?;
        ensure!(versions.iter().any(|version| found == note(*version)), "a write was lost");
    }

    let (replaced, snapshots): (Vec<_>, Vec<_>) =
        t.broker.snapshots().await?.into_iter().partition(|snapshot| snapshot.automatic);
    if step == "rollback" {
        the_second_note_is_somewhere(t, &statuses[0].sandbox_id, &replaced).await?;
    }
    ensure!(STEPS[..4].contains(&step) || snapshots.len() == 1, "the snapshot was lost");
    for snapshot in snapshots {
        let plain = t.broker.create().profile("agent-dev").backend("namespace");
        let restored = plain.snapshot(&snapshot).await?;
        ensure!(restored.read_file("note").await? == note(1), "the snapshot is not whole");
        assert_eq!(sh(&restored, "cat folder/* | uniq -c | xargs").await?, "40 changed\n");
        restored.destroy().await?;
        t.broker.delete_snapshot(snapshot).await?;
    }
    Ok(())
}

/// In the sandbox, or in what its rollback has replaced.
async fn the_second_note_is_somewhere(
    t: &Fixture,
    id: &SandboxId,
    replaced: &[Snapshot],
) -> Result<()> {
    let sandbox = t.broker.attach(id, Identity::default())?;
    // The files are exchanged by a process that outlives the caller.
    eventually("the second note was found", async || {
        let downloaded = sandbox.download("note", t.path("note")).await;
        let mut is_found = downloaded.is_ok() && fs::read(t.path("note"))? == note(2);
        for snapshot in replaced {
            let plain = t.broker.create().profile("agent-dev").backend("namespace");
            if let Ok(restored) = plain.snapshot(snapshot).await {
                is_found |= restored.read_file("note").await? == note(2);
                restored.destroy().await?;
            }
        }
        Ok(is_found)
    })
    .await
}

/// Whether `gc` has left nothing. It spares a sandbox that runs, so that is destroyed first.
async fn collect(t: &Fixture) -> Result<bool> {
    for status in t.broker.list().state(State::Ready).await? {
        t.broker.destroy(&status.sandbox_id).await?;
    }
    let report = t.broker.gc().older_than(Duration::ZERO).all(true).await?;
    ensure!(report.failed.is_empty(), "{report:?}");
    Ok(t.leftovers().is_empty() && t.slots().is_empty())
}
