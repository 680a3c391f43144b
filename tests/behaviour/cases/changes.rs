//! `diff` and `apply`.

use std::path::{Path, PathBuf};

use sandboxer_core::{Diff, Identity, SnapKind};

use crate::harness::*;

cases! {
    the_patch_and_apply_both_reproduce_the_workspace,
    neither_the_source_nor_git_inside_moves_the_base,
    only_untracked_ignored_files_are_left_out,
    an_ignored_file_that_is_added_by_force_is_a_change,
    what_ignores_itself_is_named_and_can_be_shown,
    the_ignore_rules_above_a_subfolder_hold,
    an_edit_that_keeps_size_and_time_is_seen,
    what_no_patch_can_hold_is_named,
    a_conflict_applies_nothing,
    apply_follows_no_link_and_spares_git,
    a_diff_can_start_from_a_snapshot,
    work_outlasts_the_expiry: Reopen,
    a_diff_needs_the_identity,
}

const REPO: &str = "
    git init -q; seq 100 >text; printf 'a\\0b' >binary; echo x >gone; echo x >script; echo x >file
    mkdir folder; echo x >folder/inner; ln -s text link; echo x >becomes-link; git add .; git commit -qm first
";

const EDITS: &str = r#"
    sed -i 's/^50$/fifty/' text; head -c 700000 /dev/urandom >binary; rm gone; chmod +x script
    rm file; mkdir file; echo x >file/inner; rm -r folder; printf x >folder; ln -sf binary link
    rm becomes-link; ln -s /no/where becomes-link; : >empty; seq 900000 >large
    echo x >"$(printf 'new\nline\377')"; echo x >' "quoted" é '
"#;

/// A script that prints what git would keep of the tree that it runs in.
const AS_GIT_SEES_IT: &str = r"
    find . -name .git -prune -o -type l -printf '%p -> %l\n' -o -type f -perm -100 -printf '%p runs\n' \
        -o -type d -print | LC_ALL=C sort | od -c
    find . -name .git -prune -o -type f -exec cksum {} + | LC_ALL=C sort | od -c
";

pub fn summary(diff: &Diff) -> Vec<String> {
    diff.changes.iter().map(|change| format!("{} {}", change.kind, change.path.display())).collect()
}

async fn the_patch_and_apply_both_reproduce_the_workspace(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = t.create().repo(&repo).await?;
    assert_eq!(sandbox.diff().await?.changes, []);
    sh(&sandbox, EDITS).await?;
    let (diff, inside) = (sandbox.diff().await?, sh(&sandbox, AS_GIT_SEES_IT).await?);
    sandbox.destroy().await?;
    for expected in ["modified script", "deleted file", "added file/inner", "modified becomes-link"]
    {
        assert!(summary(&diff).contains(&expected.into()), "{diff:?}");
    }

    std::fs::write(t.path("patch"), diff.patch()?)?;
    let by_git = format!("cp -a repo by-git; cd by-git; git apply ../patch; {AS_GIT_SEES_IT}");
    assert_eq!(t.shell(&by_git).succeed().await?, inside);
    diff.apply(&repo).await?;
    assert_eq!(t.shell(AS_GIT_SEES_IT).current_dir(&repo).succeed().await?, inside);
    Ok(())
}

async fn neither_the_source_nor_git_inside_moves_the_base(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO} echo uncommitted >>text")).await?;
    let sandbox =
        t.create().repo(&repo).overrides(json!({"setup": [["touch", "from-setup"]]})).await?;
    t.shell("echo later >>repo/script; rm repo/gone").succeed().await?;
    sh(
        &sandbox,
        "echo new >new; git add .; git -c user.name=t -c user.email=t@t commit -qm second",
    )
    .await?;
    assert_eq!(summary(&sandbox.diff().await?), ["added new"]);
    sh(&sandbox, "echo '*' >.git/info/exclude; echo x >newer; rm -rf .git/index .git/objects")
        .await?;
    assert_eq!(summary(&sandbox.diff().await?), ["added new", "added newer"]);
    Ok(())
}

async fn only_untracked_ignored_files_are_left_out(t: &Fixture) -> Result<()> {
    let script = "git init -q; printf '*.log\\nbuild/\\n' >.gitignore; mkdir build; touch old.log kept.log build/kept build/old
                  git add .; git add -f kept.log build/kept; git commit -qm first; git worktree add -q ../linked";
    for repo in [t.folder("repo", script).await?, t.path("linked")] {
        let sandbox = t.create().repo(repo).await?;
        sh(&sandbox, "for f in old.log new.log kept.log build/kept build/old build/new; do echo x >>$f; done").await?;
        assert_eq!(summary(&sandbox.diff().await?), ["modified build/kept", "modified kept.log"]);
    }
    Ok(())
}

async fn an_ignored_file_that_is_added_by_force_is_a_change(t: &Fixture) -> Result<()> {
    let script = "git init -q; echo '*.log' >.gitignore; git add .; git commit -qm first";
    let sandbox = t.create().repo(t.folder("repo", script).await?).await?;
    sh(&sandbox, "echo x >wanted.log; echo x >other.log; git add -f wanted.log").await?;
    assert_eq!(summary(&sandbox.diff().await?), ["added wanted.log"]);
    Ok(())
}

async fn what_ignores_itself_is_named_and_can_be_shown(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    sh(&sandbox, "mkdir t; echo '*' >t/.gitignore; echo c >t/conftest.py").await?;
    let diff = sandbox.diff().await?;
    assert_eq!((json!(diff.omitted), diff.changes), (json!(["t/"]), vec![]));
    let with_ignored = sandbox.diff().ignored(true).await?;
    assert_eq!(summary(&with_ignored), ["added t/.gitignore", "added t/conftest.py"]);
    Ok(())
}

async fn the_ignore_rules_above_a_subfolder_hold(t: &Fixture) -> Result<()> {
    let script = "git init -q; printf '.env\\n/sub/out\\n' >.gitignore; mkdir sub; echo x >sub/file
        git add .; git commit -qm first";
    let sandbox = t.create().repo(t.folder("repo", script).await?.join("sub")).await?;
    sh(&sandbox, "echo secret >.env; echo x >out; echo y >file").await?;
    assert_eq!(summary(&sandbox.diff().await?), ["modified file"]);
    Ok(())
}

async fn an_edit_that_keeps_size_and_time_is_seen(t: &Fixture) -> Result<()> {
    let sandbox =
        t.create().repo(t.folder("repo", "echo 0 >file; touch -d 2001-01-01 file").await?).await?;
    for (digit, changes) in [(0, 0), (1, 1), (0, 0), (0, 0), (2, 1)] {
        sh(&sandbox, &format!("echo {digit} >file; touch -d 2001-01-01 file")).await?;
        assert_eq!(sandbox.diff().await?.changes.len(), changes);
    }
    Ok(())
}

async fn what_no_patch_can_hold_is_named(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", "mkdir shut; touch shut/file").await?).await?;
    sh(&sandbox, "mkfifo pipe; mkdir -p .GIT sub/.git; touch .GIT/config sub/.git/config sub/file")
        .await?;
    let diff = sandbox.diff().await?;
    assert_eq!(
        (summary(&diff), diff.omitted),
        (vec!["added sub/file".into()], [".GIT", "pipe"].map(PathBuf::from).into())
    );
    // What cannot be seen has not been deleted.
    sh(&sandbox, "chmod 0 shut").await?;
    assert_eq!(summary(&sandbox.diff().await?), ["added sub/file"]);
    Ok(())
}

async fn a_conflict_applies_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    sh(&sandbox, EDITS).await?;
    let diff = sandbox.diff().await?;
    for (meddling, path) in [
        ("echo 101 >>text", "text"),
        ("echo mine >empty", "empty"),
        ("echo mine >gone", "gone"),
        ("rm text", "text"),
        ("touch folder/mine", "folder"),
    ] {
        let before = t
            .shell(&format!("rm -rf copy; cp -a repo copy; cd copy; {meddling}; {AS_GIT_SEES_IT}"))
            .succeed()
            .await?;
        let error = fails(diff.apply(t.path("copy")).await, ErrorCode::Conflict);
        assert!(error.message().contains(path), "{error}");
        assert_eq!(t.shell(AS_GIT_SEES_IT).current_dir(t.path("copy")).succeed().await?, before);
    }
    fails(diff.apply(t.path("missing")).await, ErrorCode::FileNotFound);
    t.shell("echo unrelated >repo/mine").succeed().await?;
    diff.apply(t.path("repo")).await?;
    Ok(())
}

async fn apply_follows_no_link_and_spares_git(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "mkdir -p store/hooks; echo harm >store/hooks/pre-commit").await?;
    let diff = sandbox.diff().await?;
    let victim = t.folder("victim", "").await?;
    fails(
        diff.apply(t.folder("linked", "ln -s ../victim store").await?).await,
        ErrorCode::Conflict,
    );
    assert!(victim.read_dir()?.next().is_none());
    let repo = t.folder("repo", "git init -q --separate-git-dir store").await?;
    fails(diff.apply(&repo).await, ErrorCode::InvalidRequest);
    fails(diff.apply(t.folder("other/.git", "").await?).await, ErrorCode::InvalidRequest);
    assert!(!repo.join("store/hooks/pre-commit").exists());
    Ok(())
}

async fn a_diff_can_start_from_a_snapshot(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "echo x >first; echo x >second").await?;
    let snapshots =
        [sandbox.snapshot().await?, sandbox.snapshot().kind(SnapKind::Workspace).await?];
    sh(&sandbox, "rm first; echo x >third").await?;
    for snapshot in &snapshots {
        assert_eq!(
            summary(&sandbox.diff().since(snapshot).await?),
            ["deleted first", "added third"]
        );
        let restored = t.create().snapshot(snapshot).await?;
        sh(&restored, "echo y >second").await?;
        assert_eq!(summary(&restored.diff().await?), ["added first", "added second"]);
        assert_eq!(summary(&restored.diff().since(snapshot).await?), ["modified second"]);
    }
    assert_eq!(summary(&sandbox.diff().await?), ["added second", "added third"]);
    fails(sandbox.diff().since("nothing").await, ErrorCode::SnapshotNotFound);
    Ok(())
}

async fn work_outlasts_the_expiry(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("work", "done").await?;
    super::collecting::expire(t, &sandbox).await?;
    assert_eq!(sandbox.diff().await?.changes[0].path, Path::new("work"));
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    fails(sandbox.rollback(&snapshot).await, ErrorCode::Expired);
    assert_eq!(sandbox.fork().await?.read_text("work").await?, "done");
    sandbox.destroy().await?;
    fails(sandbox.diff().await, ErrorCode::NotReady);
    assert_eq!(t.create().snapshot(&snapshot).await?.read_text("work").await?, "done");
    Ok(())
}

async fn a_diff_needs_the_identity(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let stranger = t.broker.attach(sandbox.id(), Identity::new("other", "default"))?;
    fails(stranger.diff().await, ErrorCode::IdentityMismatch);
    fails(stranger.snapshot().await, ErrorCode::IdentityMismatch);
    fails(stranger.rollback(&snapshot).await, ErrorCode::IdentityMismatch);
    fails(stranger.fork().await, ErrorCode::IdentityMismatch);
    let audit = t.broker.audit(sandbox.id()).await?;
    let refused: Vec<_> = audit
        .iter()
        .filter(|entry| entry.outcome == "identity_mismatch")
        .map(|entry| &*entry.op)
        .collect();
    assert_eq!((refused, t.slots().len()), (vec!["diff", "snapshot", "rollback", "fork"], 1));
    Ok(())
}
