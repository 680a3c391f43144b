//! What a fork, a snapshot and a rollback hold: all that the workload wrote, and the diff's base.

use std::path::PathBuf;

use sandboxer_core::{Identity, SnapKind};

use super::applying::{ARE_ONE_SPARSE_FILE, REPO, at_home};
use super::changes::summary;
use crate::harness::*;

cases! {
    the_apply_of_a_fork_brings_its_parents_edits_too,
    a_fork_takes_back_only_what_it_has_inherited,
    the_base_survives_an_export,
    home_and_tmp_are_in_a_fork_and_a_snapshot: PrivateFolders,
    a_rollback_restores_all_and_can_be_undone: PrivateFolders,
    the_last_three_rollbacks_are_kept,
    the_host_follows_a_rollback,
    a_rollback_to_a_strangers_snapshot_deletes_nothing_of_the_hosts,
    what_a_rollback_replaces_is_kept_without_a_copy: HostPaths,
    a_label_belongs_to_a_project,
    files_that_keep_their_owner_out_are_kept_with_their_modes,
    holes_and_hard_links_are_kept,
    an_export_has_no_secret_unless_asked_to: PrivateFolders,
}

/// A script that writes `text` in the workspace, the home folder and the folder of temporary files.
fn write_everywhere(text: &str) -> String {
    format!(r#"echo {text} | tee file ~/file "${{TMPDIR:-/tmp}}/file""#)
}

const READ_EVERYWHERE: &str = r#"cat file ~/file "${TMPDIR:-/tmp}/file" | xargs"#;

async fn the_apply_of_a_fork_brings_its_parents_edits_too(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    sandbox.write_file("file", "first\n").await?;
    let fork = sandbox.fork().await?;
    sandbox.destroy().await?;
    fork.write_file("new", "second\n").await?;
    fork.diff().await?.apply_to_source().await?;
    assert_eq!(at_home(t, "cat file new").await?, "first\nsecond\n");
    Ok(())
}

async fn a_fork_takes_back_only_what_it_has_inherited(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    sh(&sandbox, "echo x >before; sleep 0.1").await?;
    let fork = sandbox.fork().await?;
    sh(&sandbox, "sleep 0.1; echo x | tee after file; rm test/file").await?;
    sandbox.diff().await?.apply_to_source().await?;
    sh(&fork, "mv before own").await?;
    fork.diff().await?.apply_to_source().await?;
    let status = at_home(t, "git status --porcelain").await?;
    assert_eq!(status, " M file\n D test/file\n?? after\n?? own\n");
    Ok(())
}

async fn the_base_survives_an_export(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = t.create().repo(&repo).await?;
    sh(&sandbox, "echo new >file; rm test/file").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    t.broker.export_snapshot(&snapshot, t.path("exported")).await?;
    sandbox.destroy().await?;
    t.broker.delete_snapshot(&snapshot).await?;

    let imported = t.broker.import_snapshot(t.path("exported")).await?;
    let diff = t.create().snapshot(imported).await?.diff().await?;
    assert_eq!(summary(&diff), ["modified file", "deleted test/file"]);
    // A file from elsewhere does not choose where on this host its changes go.
    fails(diff.apply_to_source().await, ErrorCode::InvalidRequest);
    diff.apply(&repo).await?;
    assert_eq!(at_home(t, "cat file").await?, "new\n");
    Ok(())
}

async fn home_and_tmp_are_in_a_fork_and_a_snapshot(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, &write_everywhere("kept")).await?;
    assert_eq!(sh(&sandbox.fork().await?, READ_EVERYWHERE).await?, "kept kept kept\n");

    let snapshot = sandbox.snapshot().kind(SnapKind::Filesystem).await?;
    for create in [t.create(), t.broker.create().profile("agent-dev").backend("namespace")] {
        assert_eq!(
            sh(&create.snapshot(&snapshot).await?, READ_EVERYWHERE).await?,
            "kept kept kept\n"
        );
    }
    Ok(())
}

async fn a_rollback_restores_all_and_can_be_undone(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, &write_everywhere("old")).await?;
    let snapshot = sandbox.snapshot().await?;
    sh(&sandbox, &format!("{}; touch ~/later", write_everywhere("new"))).await?;

    let replaced = sandbox.rollback(&snapshot).await?;
    let old = sh(&sandbox, &format!("test ! -e ~/later && {READ_EVERYWHERE}")).await?;
    sandbox.rollback(&replaced).await?;
    let new = sh(&sandbox, &format!("test -e ~/later && {READ_EVERYWHERE}")).await?;
    assert_eq!([old, new], ["old old old\n", "new new new\n"]);
    Ok(())
}

async fn the_last_three_rollbacks_are_kept(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let start = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let mut replaced = Vec::new();
    for round in 0..4 {
        sandbox.write_file("round", round.to_string()).await?;
        replaced.push(sandbox.rollback(&start).await?);
    }
    fails(sandbox.rollback(&replaced[0]).await, ErrorCode::SnapshotNotFound);
    sandbox.rollback(&replaced[1]).await?;
    assert_eq!(sandbox.read_text("round").await?, "1");

    sandbox.destroy().await?;
    assert_eq!((t.broker.snapshots().await?, t.slots().len()), (vec![start], 1));
    Ok(())
}

async fn what_a_rollback_replaces_is_kept_without_a_copy(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let empty = sandbox.snapshot().await?;
    let inode = sh(&sandbox, "echo x >work; stat -c %i work").await?;
    sandbox.rollback(&empty).await?;
    let search = r#"find "$SANDBOXER_STATE_DIR/snapshots" -name work -printf '%i\n'"#;
    assert_eq!(t.shell(search).succeed().await?, inode);
    Ok(())
}

async fn the_host_follows_a_rollback(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let start = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    sh(&sandbox, "echo new | tee file new").await?;
    sandbox.diff().await?.apply_to_source().await?;
    assert_eq!(at_home(t, "git status --porcelain").await?, " M file\n?? new\n");
    sandbox.rollback(&start).await?;
    let diff = sandbox.diff().await?;
    assert!(
        diff.changes.is_empty() && diff.reverted == ["file", "new"].map(PathBuf::from),
        "{diff:?}"
    );
    diff.apply_to_source().await?;
    assert_eq!(at_home(t, "git status --porcelain").await?, "");
    assert!(sandbox.diff().await?.reverted.is_empty());
    Ok(())
}

async fn a_rollback_to_a_strangers_snapshot_deletes_nothing_of_the_hosts(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let stranger = t.create().repo(&repo).await?;
    stranger.write_file("theirs", "theirs\n").await?;
    let snapshot = stranger.snapshot().await?;
    at_home(t, "echo mine | tee mine file").await?;
    let sandbox = t.create().repo(&repo).await?;
    sh(&sandbox, "echo edited >>mine").await?;
    sandbox.diff().await?.apply_to_source().await?;

    let replaced = sandbox.rollback(&snapshot).await?;
    assert_eq!(summary(&sandbox.diff().await?), ["added theirs"]);
    sandbox.diff().await?.apply_to_source().await?;
    let all = "mine\nmine\nedited\ntheirs\n";
    assert_eq!(at_home(t, "cat file mine theirs").await?, all);
    sandbox.sync().await?;
    assert_eq!(sh(&sandbox, "cat file mine theirs").await?, all);

    sandbox.rollback(&replaced).await?;
    assert_eq!(summary(&sandbox.diff().await?), ["modified mine"]);
    Ok(())
}

async fn a_label_belongs_to_a_project(t: &Fixture) -> Result<()> {
    let create = |project| t.create().identity(Identity::new("agent", project));
    let (ours, theirs) = (create("ours").await?, create("theirs").await?);
    theirs.write_file("file", "theirs").await?;
    let snapshot = theirs.snapshot().kind(SnapKind::Workspace).label("start").await?;
    fails(ours.rollback("start").await, ErrorCode::SnapshotNotFound);
    fails(ours.diff().since("start").await, ErrorCode::SnapshotNotFound);
    fails(create("ours").snapshot("start").await, ErrorCode::SnapshotNotFound);

    ours.write_file("file", "ours").await?;
    ours.snapshot().kind(SnapKind::Workspace).label("start").await?;
    ours.rollback(&snapshot).await?;
    assert_eq!(ours.read_text("file").await?, "theirs");
    ours.rollback("start").await?;
    assert_eq!(ours.read_text("file").await?, "ours");
    Ok(())
}

async fn files_that_keep_their_owner_out_are_kept_with_their_modes(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let empty = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    sh(&sandbox, "echo x >shut; chmod 0 shut; mkdir d; echo y >d/f; chmod 644 d").await?;
    let look = "stat -c %a shut d; chmod 700 shut d; cat shut d/f; chmod 0 shut; chmod 644 d";
    let expected = "0\n644\nx\ny\n";

    assert_eq!(summary(&sandbox.diff().await?), ["added d/f", "added shut"]);
    sandbox.download(".", t.path("out")).await?;
    assert_eq!(t.shell(look).current_dir(t.path("out")).succeed().await?, expected);
    assert_eq!(sh(&sandbox.fork().await?, look).await?, expected);
    let replaced = sandbox.rollback(&empty).await?;
    assert_eq!(sh(&sandbox, "ls -A").await?, "");
    sandbox.rollback(&replaced).await?;
    assert_eq!(sh(&sandbox, look).await?, expected);

    // Now the workspace itself keeps its owner out. The command cannot go on, and fails.
    sandbox.exec(["chmod", "-R", "644", "."]).await?;
    assert_eq!(sandbox.diff().await?.changes.len(), 2);
    assert_eq!(sandbox.download(".", t.path("again")).await?.files, 2);
    sandbox.rollback(&empty).await?;
    assert_eq!(sh(&sandbox, "ls -A").await?, "");
    Ok(())
}

async fn holes_and_hard_links_are_kept(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "truncate -s 300M a; ln a b").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    t.broker.export_snapshot(&snapshot, t.path("exported")).await?;
    t.broker.delete_snapshot(&snapshot).await?;
    t.broker.import_snapshot(t.path("exported")).await?;

    sh(&t.create().snapshot(&snapshot).await?, ARE_ONE_SPARSE_FILE).await?;
    sh(&sandbox, "rm a b").await?;
    sandbox.rollback(&snapshot).await?;
    sh(&sandbox, ARE_ONE_SPARSE_FILE).await?;
    // An engine's own snapshot is a tar file, which has no holes.
    if !t.can(Capability::Images) {
        sh(&sandbox.fork().await?, ARE_ONE_SPARSE_FILE).await?;
    }
    Ok(())
}

async fn an_export_has_no_secret_unless_asked_to(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; echo hunter1 | tee .env >.env.local")).await?;
    let profile = json!({
        "env": {"DB_PASSWORD": "hunter2", "PYTHONPATH": "/opt/lib"},
        "workspace": {"include": [".env*"]},
    });
    let sandbox = t.create().repo(repo).overrides(profile).await?;
    // The first is now in the diff's base alone.
    let script = "rm .env.local; mkdir ~/.aws; echo hunter3 >~/.aws/credentials
        mkdir -p ~/.config/git; git config -f ~/.config/git/config http.extraheader hunter5
        git remote add origin https://me:hunter4@git.test/repo";
    sh(&sandbox, script).await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Filesystem).await?;
    let plain = t.broker.export_snapshot(&snapshot, t.path("plain")).await?;
    t.broker.export_snapshot(&snapshot, t.path("whole")).with_secrets(true).await?;
    let withheld = match t.target.has_layers {
        true => ".env .env.local .git/config /root/.aws /root/.config/git/config env.DB_PASSWORD",
        false => ".env .env.local .git/config env.DB_PASSWORD ~/.aws ~/.config/git/config",
    };
    assert_eq!(plain.withheld.join(" "), withheld);

    let search = r#"{
        env; cat .env .git/config ~/.aws/* ~/.config/git/*
    } 2>/dev/null | grep -oE 'hunter.|/opt/lib' | LC_ALL=C sort -u | xargs"#;
    for (file, found, has_base) in [
        ("plain", "/opt/lib\n", false),
        ("whole", "/opt/lib hunter1 hunter2 hunter3 hunter4 hunter5\n", true),
    ] {
        t.broker.delete_snapshot(&snapshot).await?;
        t.broker.import_snapshot(t.path(file)).await?;
        let restored = t.broker.create().backend("namespace").snapshot(&snapshot).await?;
        assert_eq!(sh(&restored, search).await?, found);
        let warnings = restored.status().await?.warnings.concat();
        assert_eq!(warnings.contains("of its secrets"), file == "plain", "{warnings}");
        let patch = restored.diff().await?.patch()?;
        assert_eq!(String::from_utf8_lossy(&patch).contains("hunter1"), has_base);
    }
    Ok(())
}
