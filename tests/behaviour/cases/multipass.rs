//! What is particular to Multipass.

use sandboxer_core::{SnapKind, cancellable};

use crate::harness::*;

cases! {
    limits_size_the_machine_and_the_rest_is_refused,
    a_snapshot_holds_the_disk_and_outlasts_its_sandbox,
    members_and_the_expiry_outlast_a_snapshot,
    after_a_cancelled_snapshot_the_machine_runs_or_the_status_says_stopped,
    a_rollback_replaces_the_disk_or_keeps_the_old_one,
}

async fn has(t: &Fixture, name: &str) -> Result<bool> {
    Ok(t.shell("multipass list --format=json").succeed().await?.contains(name))
}

async fn limits_size_the_machine_and_the_rest_is_refused(t: &Fixture) -> Result<()> {
    let limits = json!({"memory": 2_u64 << 30, "cpus": 2.0, "disk": 8_u64 << 30});
    let sandbox = t.create().overrides(json!({ "limits": limits })).await?;
    assert_eq!(json!(sandbox.status().await?.enforced.limits), limits);
    let info = t.shell(&format!("multipass info --format=json {}", sandbox.id())).json().await?;
    assert_eq!(info["info"][sandbox.id().as_str()]["cpu_count"], "2");
    for key in ["limits.shm", "limits.min_free_disk"] {
        let error = fails(t.create().set(key, "1GiB").await, ErrorCode::Unsupported);
        assert!(error.message().contains(&format!("cannot enforce {key}")), "{error}");
    }
    for (key, value) in [("limits.pids", "100"), ("limits.cpus", "0.5"), ("network.mode", "none")] {
        fails(t.create().set(key, value).await, ErrorCode::Unsupported);
    }
    fails(t.create().image("localhost/missing").await, ErrorCode::BackendFailed);
    assert_eq!(t.leftovers(), [sandbox.id().as_str()]);
    Ok(())
}

async fn a_snapshot_holds_the_disk_and_outlasts_its_sandbox(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("/etc/installed", "yes").user("root").await?;
    let snapshot = sandbox.snapshot().label("tools").await?;
    let holder = format!("sandboxer-snapshot-{}", t.slots()[0]);
    assert!(snapshot.kind == SnapKind::Multipass && snapshot.size > 0, "{snapshot:?}");
    fails(t.broker.export_snapshot("tools", t.path("file")).await, ErrorCode::Unsupported);
    sandbox.destroy().await?;
    t.broker.gc().older_than(secs(0.0)).await?;
    assert!(!has(t, sandbox.id().as_str()).await? && has(t, &holder).await?);

    let restored = t.broker.create().snapshot("tools").set("limits.cpus", "3").await?;
    assert_eq!(restored.read_text("/etc/installed").await?, "yes");
    t.broker.delete_snapshot("tools").await?;
    restored.destroy().await?;
    assert!(!has(t, &holder).await?);
    Ok(())
}

async fn members_and_the_expiry_outlast_a_snapshot(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.grant("bob").await?;
    let (bob, before) = (sandbox.as_member("bob")?, sandbox.status().await?);
    sh(&bob, "echo mine >~/note; echo first >shared").await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    t.cli("snapshot", &[sandbox.id().as_str()]).succeed().await?;
    assert!(!sleeper.is_running());
    assert_eq!(sh(&bob, "whoami; cat ~/note; echo second >>shared").await?, "bob\nmine\n");
    assert_eq!(sandbox.status().await?, before);
    Ok(())
}

/// Each snapshot is cut short once it has stopped the machine, which ends the sleeper.
async fn after_a_cancelled_snapshot_the_machine_runs_or_the_status_says_stopped(
    t: &Fixture,
) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("work", "kept").await?;

    let sleeper = Sleeper::start_in(&sandbox).await?;
    let has_stopped = async { sleeper.ends().await.unwrap() };
    fails(cancellable(sandbox.snapshot(), has_stopped).await, ErrorCode::Cancelled);
    assert_eq!(sh(&sandbox, "cat work").await?, "kept");

    let sleeper = Sleeper::start_in(&sandbox).await?;
    tokio::select! {
        taken = sandbox.snapshot().into_future() => panic!("{taken:?}"),
        ended = sleeper.ends() => ended?,
    }
    assert_eq!(sh(&sandbox, "cat work").await?, "kept");
    assert_eq!(t.broker.snapshots().await?, []);

    let sleeper = Sleeper::start_in(&sandbox).await?;
    let mut caller = t.cli("snapshot", &[sandbox.id().as_str()]).spawn()?;
    sleeper.ends().await?;
    caller.kill().await?;
    reaches(t, sandbox.id().as_str(), State::Stopped).await?;
    sandbox.download("work", t.path("out")).await?;
    assert_eq!(std::fs::read_to_string(t.path("out"))?, "kept");
    Ok(())
}

async fn a_rollback_replaces_the_disk_or_keeps_the_old_one(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "echo old >/etc/installed").await?;
    let snapshot = sandbox.snapshot().await?;
    sandbox.grant("bob").await?;
    sh(&sandbox, "echo new >/etc/installed").await?;
    let before = sandbox.status().await?;

    // The first clone of the snapshot fails, when the old instance has been deleted.
    let failing = r#"
        printf '#!/bin/sh\ncase "$1 $2" in "clone sandboxer-snapshot-"*) exit 1;; esac\n' >multipass
        echo "exec $(command -v multipass) \"\$@\"" >>multipass; chmod +x multipass"#;
    let path = format!("{}:{}", t.folder("bin", failing).await?.display(), std::env::var("PATH")?);
    let mut rollback = t.cli("rollback", &[sandbox.id().as_str(), &snapshot.snapshot_id]);
    let (_, said, _) = rollback.env("PATH", path).finish().await?;
    assert!(said.contains("changed no file"), "{said}");
    assert_eq!(sandbox.read_text("/etc/installed").await?, "new\n");

    sh(&sandbox.as_member("bob")?, "echo mine >~/note").await?;
    let replaced = sandbox.rollback(&snapshot).await?;
    assert!(replaced.automatic && replaced.kind == SnapKind::Multipass, "{replaced:?}");
    assert_eq!(sh(&sandbox.as_member("bob")?, "whoami; cat /etc/installed").await?, "bob\nold\n");
    assert_eq!(sandbox.status().await?, before);
    assert!(!has(t, &format!("{}-previous", sandbox.id())).await?);

    sandbox.rollback(&replaced).await?;
    assert_eq!(sh(&sandbox.as_member("bob")?, "cat /etc/installed ~/note").await?, "new\nmine\n");
    let holders = t.slots();
    t.broker.delete_snapshot(&snapshot).await?;
    sandbox.destroy().await?;
    for key in holders {
        assert!(!has(t, &format!("sandboxer-snapshot-{key}")).await?);
    }
    Ok(())
}
