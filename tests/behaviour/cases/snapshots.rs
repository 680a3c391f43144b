//! Snapshots, rollbacks, forks and layers.

use std::path::Path;

use sandboxer_core::{Broker, Identity, SnapKind};

use super::changes::summary;
use super::transfer::{FINGERPRINT, ODD_TREE};
use crate::harness::*;

cases! {
    a_workspace_survives_a_snapshot_a_file_and_a_restore,
    three_rounds_of_edits_all_hold,
    writers_stand_still_and_then_go_on: LiveSnapshots,
    a_label_is_unique_until_it_is_replaced,
    a_restore_skips_setup_and_takes_the_profile,
    a_rollback_restores_the_files_and_ends_the_processes,
    a_guest_killed_in_a_rollback_passes_on_no_hidden_folder: Layers,
    a_bound_folder_is_never_rolled_back: BindWorkspace,
    a_fork_goes_its_own_way,
    layers_share_one_frozen_base: Layers,
    deleting_a_snapshot_breaks_no_sandbox_on_it: Layers,
}

async fn a_workspace_survives_a_snapshot_a_file_and_a_restore(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let before = sh(&sandbox, &format!("{ODD_TREE} {FINGERPRINT} mkfifo pipe")).await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).label("v1.0").await?;
    assert_eq!((snapshot.size, &snapshot.omits[..]), (3_000_020, &[Path::new("pipe").into()][..]));
    sandbox.destroy().await?;
    t.broker.gc().older_than(secs(0.0)).await?;
    assert_eq!(t.broker.snapshots().await?, std::slice::from_ref(&snapshot));

    t.broker.export_snapshot("v1.0", t.path("file")).await?;
    fails(t.broker.import_snapshot(t.path("file")).await, ErrorCode::AlreadyExists);
    t.broker.delete_snapshot(&snapshot).await?;
    assert_eq!((t.broker.snapshots().await?, t.slots()), (vec![], vec![]));
    assert_eq!(t.broker.import_snapshot(t.path("file")).await?, snapshot);
    assert_eq!(sh(&t.create().snapshot("v1.0").await?, FINGERPRINT).await?, before);

    // On another backend, as on another machine.
    let elsewhere = Broker::builder().state_dir(t.path("elsewhere")).build()?;
    elsewhere.import_snapshot(t.path("file")).await?;
    let restored =
        elsewhere.create().snapshot("v1.0").backend("local").allow_unisolated(true).await?;
    assert_eq!(sh(&restored, FINGERPRINT).await?, before);
    Ok(restored.destroy().await?)
}

async fn three_rounds_of_edits_all_hold(t: &Fixture) -> Result<()> {
    let mode = if t.can(Capability::Layers) { "layered" } else { "copy" };
    let repo = t.folder("repo", "mkdir 0 1 2; touch 0/f 1/f 2/f").await?;
    let mut sandbox = t.create().repo(repo).set("workspace.mode", mode).await?;
    for round in 0..3 {
        sh(&sandbox, &format!("rm -r {round}; mkdir {round}; touch added-{round}")).await?;
        let snapshot = sandbox.snapshot().await?;
        sandbox.destroy().await?;
        sandbox = t.broker.create().snapshot(&snapshot).allow_unisolated(true).await?;
        t.broker.delete_snapshot(snapshot).await?;
    }
    assert_eq!(sh(&sandbox, "find . -type f | sort").await?, "./added-0\n./added-1\n./added-2\n");
    sandbox.destroy().await?;
    assert_eq!(t.slots(), [""; 0]);
    Ok(())
}

async fn writers_stand_still_and_then_go_on(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    // Between the two counters lies a file that takes a while to copy.
    let count =
        "head -c 20M /dev/urandom >m; (while :; do echo >>a; echo >>z; done) >/dev/null 2>&1 &";
    sh(&sandbox, count).await?;
    appears(&sandbox, "z").await?;
    let fork = sandbox.fork().await?;
    let (a, z) = (fork.stat("a").await?.size, fork.stat("z").await?.size);
    assert!(a == z || a == z + 1, "{a} and {z}");
    let now = sandbox.stat("z").await?.size;
    eventually("the writer went on", async || Ok(sandbox.stat("z").await?.size > now)).await
}

async fn a_label_is_unique_until_it_is_replaced(t: &Fixture) -> Result<()> {
    let (sandbox, label) = (t.create().await?, t.unique_label());
    for bad in ["", ".hidden", "-x", "a/b", "../x", "é", &"x".repeat(65), "snap-0123456789abcdef"]
    {
        fails(sandbox.snapshot().label(bad).await, ErrorCode::InvalidRequest);
        fails(t.broker.delete_snapshot(bad).await, ErrorCode::SnapshotNotFound);
    }
    let first = sandbox.snapshot().label(&label).await?;
    sandbox.write_file("second", "").await?;
    fails(sandbox.snapshot().label(&label).await, ErrorCode::AlreadyExists);
    let second = sandbox.snapshot().label(&label).replace(true).await?;
    let listed: Vec<_> =
        t.broker.snapshots().await?.into_iter().map(|it| (it.snapshot_id, it.label)).collect();
    assert_eq!(
        listed,
        [(first.snapshot_id.clone(), None), (second.snapshot_id, Some(label.clone()))]
    );
    assert_eq!(sh(&t.create().snapshot(&first).await?, "ls").await?, "");
    t.broker.delete_snapshot(&first).await?;
    assert_eq!(sh(&t.create().snapshot(&label).await?, "ls").await?, "second\n");
    fails(t.create().snapshot(&first).await, ErrorCode::SnapshotNotFound);
    fails(t.create().snapshot(&label).repo(".").await, ErrorCode::InvalidRequest);
    Ok(())
}

async fn a_restore_skips_setup_and_takes_the_profile(t: &Fixture) -> Result<()> {
    let profile = json!({"setup": [["sh", "-c", "echo ran >>setups"]], "env": {"A": "kept"}, "workspace": {"exclude": ["made"]}});
    let sandbox = t.create().overrides(profile).await?;
    sandbox.write_file("made", "inside\n").await?;
    let snapshot = sandbox.snapshot().await?;
    let restored =
        t.broker.create().snapshot(&snapshot).set("env.B", "new").allow_unisolated(true).await?;
    assert_eq!(sh(&restored, "cat setups made; echo $A $B").await?, "ran\ninside\nkept new\n");
    let (theirs, ours) = (restored.status().await?, sandbox.status().await?);
    assert_eq!((theirs.backend, theirs.profile), (ours.backend, ours.profile));
    assert_eq!(
        sh(&t.create().profile(t.profile()).snapshot(&snapshot).await?, "echo \"[$A]\"").await?,
        "[]\n"
    );
    Ok(())
}

async fn a_rollback_restores_the_files_and_ends_the_processes(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", ODD_TREE).await?;
    for mode in ["copy"].into_iter().chain(t.can(Capability::Layers).then_some("layered")) {
        let sandbox = t.create().repo(&repo).set("workspace.mode", mode).await?;
        let before = sh(&sandbox, &format!("echo x >mine; {FINGERPRINT}")).await?;
        let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
        sh(
            &sandbox,
            "rm -r folder; echo x >folder; mkdir -p new/shut; chmod 0 new/shut; echo x >~/home",
        )
        .await?;
        let sleeper = Sleeper::start_in(&sandbox).await?;
        fails(sandbox.rollback("nothing").await, ErrorCode::SnapshotNotFound);
        assert!(sleeper.is_running());

        sandbox.rollback(&snapshot).await?;
        sleeper.ends().await?;
        assert_eq!(sh(&sandbox, &format!("test -e ~/home; {FINGERPRINT}")).await?, before);
        assert_eq!(summary(&sandbox.diff().await?), ["added mine"]);
        sh(&sandbox, "echo writable >>folder/deep/file").await?;
    }
    Ok(())
}

async fn a_guest_killed_in_a_rollback_passes_on_no_hidden_folder(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "head -c 8000000 /dev/urandom >large").await?;
    let sandbox = t.create().repo(&repo).set("workspace.mode", "layered").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let folder = t.folder_of(&sandbox);
    let record: Value = serde_json::from_slice(&std::fs::read(folder.join("record.json"))?)?;
    let guest = record["handle"]["pid"].to_string();
    let killed = std::sync::OnceLock::new();
    let kill_once_staging = move |_: sandboxer_core::Progress| {
        let script = r#"find "$0" -name '.sandboxer-*' | grep -q . && kill -KILL "$1""#;
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", script]).arg(&folder).arg(&guest);
        if killed.get().is_none() && shell.output().unwrap().status.success() {
            killed.set(()).unwrap();
        }
    };
    assert!(sandbox.rollback(&snapshot).on_progress(kill_once_staging).await.is_err());

    sandbox.download(".", t.path("download")).await?;
    assert_eq!(std::fs::read_dir(t.path("download"))?.count(), 1);
    let saved = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    assert_eq!(sh(&t.create().snapshot(&saved).await?, "ls -A").await?, "large\n");
    Ok(())
}

async fn a_bound_folder_is_never_rolled_back(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "touch first").await?;
    let sandbox = t.create().repo(&repo).set("workspace.mode", "bind").await?;
    let snapshot = sandbox.snapshot().await?;
    sandbox.write_file("second", "").await?;
    fails(sandbox.rollback(&snapshot).await, ErrorCode::Unsupported);
    assert_eq!(summary(&sandbox.diff().await?), ["added second"]);
    sh(&sandbox.fork().await?, "rm first second").await?;
    assert_eq!(repo.read_dir()?.count(), 2);
    Ok(())
}

async fn a_fork_goes_its_own_way(t: &Fixture) -> Result<()> {
    let sandbox = t.create().identity(Identity::new("agt", "p")).await?;
    sandbox.write_file("file", "shared").await?;
    let (same, other) =
        (sandbox.fork().await?, sandbox.fork().identity(Identity::new("b", "q")).await?);
    same.write_file("file", "forked").await?;
    assert_eq!(sandbox.read_text("file").await?, "shared");
    sandbox.destroy().await?;
    assert_eq!(other.read_text("file").await?, "shared");
    assert_eq!(
        [same.status().await?.identity.actor, other.status().await?.identity.actor],
        ["agt", "b"]
    );
    assert_eq!(
        (summary(&same.diff().await?), t.broker.snapshots().await?),
        (vec!["added file".into()], vec![])
    );
    same.destroy().await?;
    other.destroy().await?;
    assert_eq!(t.slots(), [""; 0]);
    Ok(())
}

async fn layers_share_one_frozen_base(t: &Fixture) -> Result<()> {
    let repo =
        t.folder("repo", "mkdir folder; echo old >file; touch folder/f skipped; sleep 0.1").await?;
    let create = || {
        t.create()
            .repo(&repo)
            .overrides(json!({"workspace": {"mode": "layered", "exclude": ["skipped"]}}))
            .into_future()
    };
    let (first, second) = tokio::try_join!(create(), create())?;
    assert_eq!(t.slots().len(), 1);
    t.shell("echo new >repo/file").succeed().await?;
    sh(&first, &format!("echo mine >>{}/file; mv folder moved", repo.display())).await?;
    assert_eq!(sh(&second, "cat file; ls").await?, "old\nfile\nfolder\n");
    assert_eq!(create().await?.read_text("file").await?, "new\n");
    assert_eq!(std::fs::read_to_string(repo.join("file"))?, "new\n");
    let renamed = second.exec(["python3", "-c", "import os; os.rename('folder', 'other')"]).await?;
    assert!(renamed.stderr_text().contains("cross-device"), "{renamed:?}");

    super::collecting::expire(t, &first).await?;
    second.destroy().await?;
    assert_eq!(
        summary(&first.diff().await?),
        ["modified file", "deleted folder/f", "added moved/f"]
    );
    first.destroy().await?;
    assert_eq!(t.slots().len(), 1);
    Ok(())
}

async fn deleting_a_snapshot_breaks_no_sandbox_on_it(t: &Fixture) -> Result<()> {
    let source = t.create().repo(t.folder("repo", "echo x >file").await?).await?;
    let snapshot = source.snapshot().label("base").await?;
    let layered = t.create().snapshot("base").set("workspace.mode", "layered").await?;
    t.broker.delete_snapshot(&snapshot).await?;
    t.broker.gc().older_than(secs(0.0)).await?;
    assert_eq!(sh(&layered, "echo y >>file; cat file").await?, "x\ny\n");
    assert_eq!(summary(&layered.diff().await?), ["modified file"]);
    layered.destroy().await?;
    assert_eq!(t.slots(), [""; 0]);
    Ok(())
}
