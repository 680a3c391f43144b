//! The commits that a sync brings, and the refs that a rollback to the start returns to.

use std::path::{Path, PathBuf};

use super::applying::{AUTHOR, REPO, at_home};
use crate::harness::*;

cases! {
    a_commit_on_the_host_arrives_and_leaves_git_status_clean,
    a_branch_that_has_diverged_stays,
    staged_work_is_kept_and_can_hold_a_branch_back,
    a_conflict_brings_no_commit,
    head_follows_the_host_unless_the_sandbox_has_commits_there,
    a_commit_of_setup_is_not_taken_for_the_sources,
    commits_arrive_beside_a_command_and_run_no_hook,
    git_runs_only_if_a_ref_has_moved_and_is_named_if_it_fails,
    a_sandbox_without_git_gets_the_files,
    an_excluded_history_stays_out_of_a_sync,
    submodules_and_new_repositories_follow,
    a_rollback_to_the_start_returns_refs_stash_and_index,
    a_rollback_after_a_sync_returns_to_the_synced_commit,
    a_rollback_removes_a_repository_that_was_made_inside,
}

/// The stdout of a script inside, in which `git commit` works.
pub async fn git(sandbox: &Sandbox, script: &str) -> Result<String> {
    sh(sandbox, &format!("set -e; {AUTHOR}; {script}")).await
}

async fn on_repo(t: &Fixture) -> Result<Sandbox> {
    Ok(t.create().repo(t.folder("repo", REPO).await?).await?)
}

async fn a_commit_on_the_host_arrives_and_leaves_git_status_clean(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    at_home(t, "echo new >file; git commit -qam second; git tag -am v1 v1; git branch side")
        .await?;
    let report = sandbox.sync().await?;
    let expected = "refs/heads/main refs/heads/side refs/remotes/host/main refs/remotes/host/side \
        refs/remotes/host/tags/v1 refs/tags/v1";
    assert_eq!(report.refs.join(" "), expected);
    let look = "git status --short; git rev-parse HEAD side v1; git fsck --no-dangling";
    assert_eq!(git(&sandbox, look).await?, at_home(t, look).await?);
    let diff = sandbox.diff().await?;
    assert!(diff.changes.is_empty() && diff.branches.is_empty(), "{diff:?}");

    // A rewritten commit, and then one on top of the sandbox's own.
    at_home(t, "git commit -q --amend -m reworded").await?;
    sandbox.sync().await?;
    git(&sandbox, "echo inside >made; git add .; git commit -qm inside").await?;
    let brought = sandbox.fetch().await?.refs.remove(0);
    at_home(t, &format!("git merge -q {brought}; git rm -q file; git commit -qm last")).await?;
    sandbox.sync().await?;
    let log = git(&sandbox, "git status --short; git log --format=%s").await?;
    assert_eq!(log, "last\ninside\nreworded\nfirst\n");
    Ok(())
}

async fn a_branch_that_has_diverged_stays(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    git(&sandbox, "echo inside >file; git commit -qam inside").await?;
    at_home(t, "echo host >test/file; git commit -qam host").await?;
    assert_eq!(sandbox.sync().await?.refs, ["refs/remotes/host/main"]);
    let look = "git show -s --format=%s main host/main; cat test/file";
    assert_eq!(git(&sandbox, look).await?, "inside\nhost\nhost\n");
    assert_eq!(sandbox.diff().await?.branches.len(), 1);

    let merge =
        "git reset -q --hard; git merge -q --no-edit host/main; git status --short; cat test/file";
    assert_eq!(git(&sandbox, merge).await?, "host\n");
    Ok(())
}

async fn staged_work_is_kept_and_can_hold_a_branch_back(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    git(&sandbox, "echo staged >file; git add file; echo old >file").await?;
    at_home(t, "echo host >test/file; git commit -qam second").await?;
    sandbox.sync().await?;
    let look = "git log -1 --format=%s; git show :file; git status --short";
    assert_eq!(git(&sandbox, look).await?, "second\nstaged\nMM file\n");

    at_home(t, "echo host >file; git commit -qam third").await?;
    assert_eq!(sandbox.sync().await?.refs, ["refs/remotes/host/main"]);
    assert_eq!(git(&sandbox, look).await?, "second\nstaged\nMM file\n");

    git(&sandbox, "git reset -q").await?;
    sandbox.sync().await?;
    assert_eq!(git(&sandbox, look).await?, "third\nhost\n");
    Ok(())
}

async fn a_conflict_brings_no_commit(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    let look = "echo inside >file; git for-each-ref; git count-objects -v";
    let before = git(&sandbox, look).await?;
    at_home(t, "echo host >file; git commit -qam host").await?;
    fails(sandbox.sync().await, ErrorCode::Conflict);
    assert_eq!(git(&sandbox, look).await?, before);
    Ok(())
}

async fn head_follows_the_host_unless_the_sandbox_has_commits_there(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    let look = "git status --short --branch; git log -1 --format=%s";
    for step in [
        "git checkout -qb topic; echo topic >file; git commit -qam topic",
        "git checkout -q --detach main",
        "git checkout -q topic",
    ] {
        at_home(t, step).await?;
        sandbox.sync().await?;
        assert_eq!(git(&sandbox, look).await?, at_home(t, look).await?, "{step}");
    }
    git(&sandbox, "git commit -q --allow-empty -m inside").await?;
    at_home(t, "git checkout -qb other").await?;
    sandbox.sync().await?;
    assert_eq!(git(&sandbox, look).await?, "## topic\ninside\n");
    Ok(())
}

async fn a_commit_of_setup_is_not_taken_for_the_sources(t: &Fixture) -> Result<()> {
    let script = "git -c user.name=t commit -q --allow-empty -m setup && git checkout -qb work";
    let setup = json!([["sh", "-c", script]]).to_string();
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).set("setup", setup).await?;
    sandbox.sync().await?;
    let look = "git branch --show-current; git log --format=%s main";
    assert_eq!(git(&sandbox, look).await?, "work\nsetup\nfirst\n");
    Ok(())
}

async fn commits_arrive_beside_a_command_and_run_no_hook(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    let hook = "mkdir -p .git/hooks; cd .git/hooks; printf '#!/bin/sh\\nexit 1' >reference-transaction; chmod +x ref*";
    git(&sandbox, hook).await?;
    at_home(t, "echo new >file; git commit -qam second").await?;
    let wait = "touch .git/started; until git log | grep -q second; do sleep 0.1; done";
    let sync = async {
        appears(&sandbox, ".git/started").await?;
        Ok(sandbox.sync().await?)
    };
    let (_, report) = tokio::try_join!(git(&sandbox, wait), sync)?;
    assert!(report.refs.contains(&"refs/heads/main".into()), "{report:?}");
    Ok(())
}

async fn git_runs_only_if_a_ref_has_moved_and_is_named_if_it_fails(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    git(&sandbox, "cp .git/config .git/good; echo '[broken' >.git/config").await?;
    at_home(t, "echo new >file").await?;
    assert!(sandbox.sync().await?.omitted.is_empty());

    at_home(t, "echo newer >file; git commit -qam second").await?;
    let report = sandbox.sync().await?;
    assert_eq!(report.omitted, [Path::new(".git")]);
    assert_eq!(sandbox.read_text("file").await?, "newer\n");

    git(&sandbox, "mv .git/good .git/config").await?;
    assert!(sandbox.sync().await?.omitted.is_empty());
    assert_eq!(git(&sandbox, "git status --short; git log -1 --format=%s").await?, "second\n");
    Ok(())
}

async fn a_sandbox_without_git_gets_the_files(t: &Fixture) -> Result<()> {
    let sandbox =
        t.create().repo(t.folder("repo", REPO).await?).set("env.PATH", "/nowhere").await?;
    at_home(t, "echo new >file; git commit -qam second").await?;
    assert_eq!(sandbox.sync().await?.omitted, [Path::new(".git")]);
    sandbox.write_file("file", "inside").await?;
    sandbox.rollback_to_start().await?;
    assert_eq!(sandbox.read_text("file").await?, "new\n");

    let branch = sandbox.read_text(".git/refs/heads/main").await?;
    sandbox.write_file(".git/refs/heads/made", branch).await?;
    let failure = sandbox.rollback_to_start().await.unwrap_err();
    assert!(failure.message().contains(r#"rolled back, but not ".git""#), "{failure}");
    Ok(())
}

async fn an_excluded_history_stays_out_of_a_sync(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = t.create().repo(repo).set("workspace.exclude", r#"[".git"]"#).await?;
    at_home(t, "echo new >file; git commit -qam second").await?;
    assert_eq!(sandbox.sync().await?.omitted, [Path::new(".git")]);
    assert_eq!(sh(&sandbox, "test ! -e .git && cat file").await?, "new\n");
    Ok(())
}

async fn submodules_and_new_repositories_follow(t: &Fixture) -> Result<()> {
    t.folder("lib", REPO).await?;
    let add = "git -c protocol.file.allow=always submodule -q add ../lib";
    let script = format!("{REPO}; {add} lib; git -C lib checkout -q --detach; git commit -qm lib");
    let sandbox = t.create().repo(t.folder("repo", &script).await?).await?;
    let script = format!(
        "echo new >lib/file; git -C lib commit -qam new; {add} other; git commit -qam bump"
    );
    at_home(t, &script).await?;
    assert_eq!(sandbox.sync().await?.omitted, Vec::<PathBuf>::new());
    let look =
        "for dir in . lib other; do git -C $dir status --short; git -C $dir rev-parse HEAD; done";
    assert_eq!(git(&sandbox, look).await?, at_home(t, look).await?);
    assert_eq!(sandbox.diff().await?.branches, []);
    Ok(())
}

async fn a_rollback_to_the_start_returns_refs_stash_and_index(t: &Fixture) -> Result<()> {
    let script = "git branch old; echo stashed >file; git stash -q; echo staged >file; git add file; echo more >>file";
    let sandbox = t.create().repo(t.folder("repo", &format!("{REPO}; {script}")).await?).await?;
    let look = "git status --short --branch; git for-each-ref; git stash list; git show :file";
    let start = git(&sandbox, look).await?;
    let work = "git commit -qam one; git branch -qD old; git checkout -qb old/new; git tag v1
        git notes add -m note; echo x >file; git stash -q; git worktree add -q --detach build/tree
        git checkout -q --detach; echo y >new; git add new; touch .git/index.lock; git rev-parse main";
    let commit = git(&sandbox, work).await?;

    let replaced = sandbox.rollback_to_start().await?;
    assert_eq!(git(&sandbox, look).await?, start);
    git(&sandbox, "git add file").await?;
    assert_eq!(sandbox.diff().await?.branches, []);

    sandbox.rollback(&replaced.snapshot_id).await?;
    assert_eq!(git(&sandbox, "git rev-parse main").await?, commit);
    Ok(())
}

async fn a_rollback_after_a_sync_returns_to_the_synced_commit(t: &Fixture) -> Result<()> {
    let sandbox = on_repo(t).await?;
    git(&sandbox, "echo inside >file; git commit -qam inside").await?;
    at_home(t, "echo host >test/file; git commit -qam host").await?;
    sandbox.sync().await?;
    sandbox.rollback_to_start().await?;
    assert_eq!(git(&sandbox, "git status --short; git log --format=%s").await?, "host\nfirst\n");
    Ok(())
}

async fn a_rollback_removes_a_repository_that_was_made_inside(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", "touch kept").await?).await?;
    git(&sandbox, REPO).await?;
    sandbox.rollback_to_start().await?;
    assert_eq!(sh(&sandbox, "find . -type f").await?, "./kept\n");
    Ok(())
}
