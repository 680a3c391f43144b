//! `gc` spares the work that is nowhere else.

use std::time::Duration;

use sandboxer_core::{GcReport, SnapKind};

use super::applying::{AUTHOR, REPO};
use super::containers::engine;
use super::ssh::is_there;
use crate::harness::*;

cases! {
    an_emptied_record_costs_no_work_and_orphans_nothing: Reopen,
    work_is_spared_until_it_is_applied_pulled_or_snapshotted: Reopen,
    a_commit_or_a_file_outside_the_workspace_is_work_too: Reopen,
    what_was_written_after_the_last_save_is_spared: Reopen,
    what_a_forks_apply_has_displaced_is_spared: Reopen,
}

pub async fn expire(t: &Fixture, sandbox: &Sandbox) -> Result<()> {
    // Through an engine, the expiry can come before the answer does.
    let _ = sandbox.set_ttl(secs(0.01)).await;
    reaches(t, sandbox.id().as_str(), State::Expired).await
}

pub async fn collect(t: &Fixture) -> Result<GcReport> {
    let report = t.broker.gc().older_than(Duration::ZERO).await?;
    anyhow::ensure!(report.failed.is_empty(), "{report:?}");
    Ok(report)
}

/// A sandbox that has expired after `script`.
async fn expired_after(t: &Fixture, script: &str) -> Result<Sandbox> {
    let sandbox = t.create().repo(t.path("repo")).await?;
    sh(&sandbox, script).await?;
    expire(t, &sandbox).await.map(|()| sandbox)
}

async fn work_is_spared_until_it_is_applied_pulled_or_snapshotted(t: &Fixture) -> Result<()> {
    t.folder("repo", REPO).await?;
    let idle = expired_after(t, "cat file").await?;
    assert_eq!(collect(t).await?.removed, [idle.id().clone()]);

    for way in ["apply", "pull", "snapshot"] {
        let sandbox = expired_after(t, &format!("head -c 100000 /dev/urandom >{way}")).await?;
        let report = collect(t).await?;
        assert_eq!((&report.spared[0].sandbox_id, report.removed), (sandbox.id(), vec![]));
        assert!(report.spared[0].size >= 100_000);
        match way {
            "apply" => drop(sandbox.diff().await?.apply_to_source().await?),
            "pull" => drop(sandbox.download(way, t.path(way)).await?),
            _ => drop(sandbox.snapshot().kind(SnapKind::Workspace).await?),
        }
        assert_eq!(collect(t).await?.removed, [sandbox.id().clone()], "{way}");
    }
    Ok(())
}

async fn a_commit_or_a_file_outside_the_workspace_is_work_too(t: &Fixture) -> Result<()> {
    t.folder("repo", REPO).await?;
    expired_after(t, &format!("{AUTHOR}; git commit -qm empty --allow-empty")).await?;
    expired_after(t, "echo result >~/result").await?;
    assert_eq!(collect(t).await?.spared.len(), 2);
    assert_eq!(t.broker.gc().older_than(Duration::ZERO).all(true).await?.removed.len(), 2);
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn what_was_written_after_the_last_save_is_spared(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    // Compose's files are read from a copy, in which all that was ever written is new.
    let cache = if t.target.backend == "compose-ssh" { "" } else { "~/cache" };
    for (later, spared) in [("/dev/null", 0), ("file", 1), ("build/model", 2), ("~/result", 3)] {
        let sandbox = t.create().repo(&repo).await?;
        sh(&sandbox, &format!("mkdir build; echo x | tee new build/cache {cache}; sleep 0.1"))
            .await?;
        sandbox.diff().await?.apply_to_source().await?;
        sh(&sandbox, &format!("echo later >{later}")).await?;
        expire(t, &sandbox).await?;
        assert_eq!(collect(t).await?.spared.len(), spared, "{later}");
    }
    Ok(())
}

async fn what_a_forks_apply_has_displaced_is_spared(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let fork = sandbox.fork().await?;
    for applied in [&sandbox, &fork] {
        applied.write_file("file", applied.id().to_string()).await?;
        applied.diff().await?.apply_to_source().await?;
    }
    expire(t, &sandbox).await?;
    assert_eq!(collect(t).await?.spared.len(), 1);
    Ok(())
}

/// A loss of power can leave a file empty that was never synced.
async fn an_emptied_record_costs_no_work_and_orphans_nothing(t: &Fixture) -> Result<()> {
    for is_collected in [false, true] {
        let sandbox = t.create().await?;
        let id = sandbox.id();
        sandbox.write_file("work", "unsaved").await?;
        expire(t, &sandbox).await?;
        std::fs::write(t.folder_of(&sandbox).join("record.json"), "")?;

        let gc = || t.broker.gc().older_than(secs(0.0));
        eventually("gc spared the sandbox", async || {
            let report = gc().await?;
            assert_eq!(report.removed, []);
            Ok(report.spared.len() == 1)
        })
        .await?;
        if is_collected {
            assert_eq!(gc().all(true).await?.removed, std::slice::from_ref(id));
        } else {
            sandbox.destroy().await?;
        }
        assert_eq!(t.leftovers(), [""; 0]);
        match t.target.backend.as_str() {
            "docker" | "podman" => assert!(!engine(t, "ps --all").await?.contains(id.as_str())),
            "compose-ssh" => assert!(!is_there(id.as_str())),
            _ => {}
        }
    }
    Ok(())
}
