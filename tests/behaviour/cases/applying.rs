//! `apply` over many rounds, the commits that it brings, and `undo`.

use sandboxer_core::ApplyReport;

use super::changes::summary;
use crate::harness::*;

cases! {
    a_file_moved_into_an_ignored_folder_arrives,
    an_apply_can_be_repeated_and_takes_back_what_was_undone,
    a_file_that_setup_rewrote_too_is_no_conflict,
    a_dry_run_says_the_same_and_writes_nothing,
    undo_puts_back_one_apply_after_another,
    a_branch_that_was_left_is_named_and_brought,
    a_commit_that_was_brought_is_never_lost,
    every_stash_and_note_is_brought,
    nothing_that_git_inside_names_runs_on_the_host,
    a_repository_that_was_pulled_leads_to_no_program_and_no_other_repository,
    a_ref_that_cannot_be_brought_holds_up_nothing_else,
    a_git_directory_under_another_name_is_left_out_by_name,
    a_work_tree_inside_a_bare_repository_takes_an_apply,
    a_subfolder_of_the_repo_is_refused,
    a_mode_is_never_wider_than_it_was_or_than_the_umask,
    holes_and_hard_links_arrive,
}

pub const REPO: &str = "git init -qb main; echo build/ >.gitignore; echo old >file; mkdir test
    echo old >test/file; git add .; git commit -qm first";

/// Makes `git commit` work in a script that runs inside.
pub const AUTHOR: &str = "export GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@t";

async fn apply(sandbox: &Sandbox) -> Result<ApplyReport> {
    Ok(sandbox.diff().await?.apply_to_source().await?)
}

/// The stdout of a script that runs in the host's repo.
pub async fn at_home(t: &Fixture, script: &str) -> Result<String> {
    t.shell(script).current_dir(t.path("repo")).succeed().await
}

async fn a_file_moved_into_an_ignored_folder_arrives(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; echo only copy >notes.txt")).await?;
    let sandbox = t.create().repo(&repo).await?;
    sh(&sandbox, "mkdir build; mv notes.txt build/; echo junk >build/junk").await?;
    apply(&sandbox).await?;
    assert_eq!(at_home(t, "test ! -e notes.txt; cat build/*").await?, "only copy\n");

    t.broker.undo(&repo).await?;
    assert_eq!(at_home(t, "test ! -e build/notes.txt; cat notes.txt").await?, "only copy\n");

    let fork = t.create().repo(&repo).await?.fork().await?;
    sh(&fork, "mkdir -p build; mv notes.txt build/; echo more >>build/notes.txt").await?;
    apply(&fork).await?;
    assert_eq!(at_home(t, "cat build/notes.txt").await?, "only copy\nmore\n");
    Ok(())
}

async fn an_apply_can_be_repeated_and_takes_back_what_was_undone(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    for round in ["one", "two"] {
        sh(&sandbox, &format!("echo {round} | tee file new; rm -f test/file")).await?;
        apply(&sandbox).await?;
        assert_eq!(at_home(t, "cat file new").await?, format!("{round}\n{round}\n"));
    }
    assert_eq!(apply(&sandbox).await?.changes, []);

    sh(&sandbox, "rm new; git checkout -q .").await?;
    assert_eq!(apply(&sandbox).await?.changes.len(), 3);
    assert_eq!(at_home(t, "git status --porcelain").await?, "");

    // What was taken back is the host's again.
    at_home(t, "echo mine >file").await?;
    assert_eq!(apply(&sandbox).await?.changes, []);
    Ok(())
}

async fn a_file_that_setup_rewrote_too_is_no_conflict(t: &Fixture) -> Result<()> {
    let setup = json!({"setup": [["sh", "-c", "echo setup >file"]]});
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).overrides(setup).await?;
    sh(&sandbox, "echo workload >>file").await?;
    apply(&sandbox).await?;
    assert_eq!(at_home(t, "cat file").await?, "setup\nworkload\n");
    Ok(())
}

async fn a_dry_run_says_the_same_and_writes_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    sh(&sandbox, &format!("{AUTHOR}; echo new >file; git commit -qam second")).await?;
    let survey = "find . -printf '%p %s %T@\\n' | sort";
    let (before, diff) = (at_home(t, survey).await?, sandbox.diff().await?);
    let planned = diff.apply_to_source().dry_run(true).await?;
    assert_eq!(at_home(t, survey).await?, before);
    assert_eq!((planned.changes.len(), planned.refs.len()), (1, 1));
    assert_eq!(diff.apply_to_source().await?, planned);
    Ok(())
}

async fn undo_puts_back_one_apply_after_another(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; chmod 640 file")).await?;
    let sandbox = t.create().repo(&repo).await?;
    for script in ["echo one >file; rm -r test", "echo two >file; echo two >new"] {
        sh(&sandbox, script).await?;
        apply(&sandbox).await?;
    }
    sandbox.destroy().await?;

    at_home(t, "echo mine >new").await?;
    fails(t.broker.undo(&repo).await, ErrorCode::Conflict);
    at_home(t, "echo two >new").await?;
    let kept = t.broker.undo(&repo).await?.kept.context("nothing was kept")?;
    assert_eq!(at_home(t, "test ! -e new; cat file").await?, "one\n");
    assert_eq!(std::fs::read_to_string(kept.join("new"))?, "two\n");

    t.broker.undo(&repo).await?;
    assert_eq!(at_home(t, "git status --porcelain; stat -c %a file").await?, "640\n");
    fails(t.broker.undo(&repo).await, ErrorCode::FileNotFound);
    Ok(())
}

async fn a_branch_that_was_left_is_named_and_brought(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let script =
        "git checkout -qb fix; echo fixed >file; git commit -qam fix; git checkout -q main";
    sh(&sandbox, &format!("{AUTHOR}; {script}")).await?;
    let (diff, own) = (sandbox.diff().await?, at_home(t, "git show-ref --heads").await?);
    sandbox.destroy().await?;
    assert_eq!((summary(&diff), &*diff.branches[0].name), (vec![], "fix"));

    let brought = format!("refs/remotes/sandboxer/{}/fix", sandbox.id());
    assert_eq!(diff.apply_to_source().await?.refs, [brought.as_str()]);
    assert_eq!(
        at_home(t, &format!("git fsck --strict; git show {brought}:file")).await?,
        "fixed\n"
    );
    assert_eq!(at_home(t, "git show-ref --heads; git status --porcelain").await?, own);
    Ok(())
}

async fn a_commit_that_was_brought_is_never_lost(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let mut commits = Vec::new();
    for script in [
        "git commit -qam one",
        "git commit -qam amended --amend",
        "git commit -qam packed; git gc -q",
        "git checkout -q --detach; git commit -qam detached",
    ] {
        let script = format!("{AUTHOR}; echo x >>file; {script}; git rev-parse HEAD");
        commits.push(sh(&sandbox, &script).await?);
        apply(&sandbox).await?;
    }
    let reachable = at_home(t, "git gc -q --prune=now; git rev-list --all").await?;
    assert!(commits.iter().all(|commit| reachable.contains(commit)), "{commits:?}\n{reachable}");
    Ok(())
}

async fn every_stash_and_note_is_brought(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let script = "for text in one two three; do echo $text >file; git stash -q; done
        git notes add -m note; git worktree add -q --detach build; git -C build commit -qm x --allow-empty
        git rev-parse stash@{0} stash@{1} stash@{2} refs/notes/commits worktrees/build/HEAD | sort";
    let commits = sh(&sandbox, &format!("{AUTHOR}; {script}")).await?;
    apply(&sandbox).await?;
    assert_eq!(at_home(t, "git show-ref | grep /sandboxer/ | cut -c-40 | sort").await?, commits);
    Ok(())
}

async fn nothing_that_git_inside_names_runs_on_the_host(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let script = format!(
        r#"{AUTHOR}; echo new >file; git commit -qam second; mkdir -p .git/hooks
        printf '#!/bin/sh\ntouch {}\n' >.git/hooks/reference-transaction; chmod +x .git/hooks/*
        for key in core.fsmonitor uploadpack.packObjectsHook core.alternateRefsCommand; do
            git config $key "$PWD/.git/hooks/reference-transaction"
        done"#,
        t.path("ran").display()
    );
    sh(&sandbox, &script).await?;
    let config = at_home(t, "cat .git/config").await?;
    assert_eq!(apply(&sandbox).await?.refs.len(), 1);
    assert!(!t.path("ran").exists() && !t.path("repo/.git/hooks/reference-transaction").exists());
    assert_eq!(at_home(t, "cat .git/config").await?, config);
    Ok(())
}

async fn a_repository_that_was_pulled_leads_to_no_program_and_no_other_repository(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; git clone -q . ../other")).await?;
    let sandbox = t.create().repo(&repo).await?;
    let (ran, other) = (t.path("ran"), t.path("other/.git"));
    let script = format!(
        "{AUTHOR}; mkdir out; echo 'gitdir: {}' >out/.git; git init -q lib; cd lib
        git config protocol.ext.allow always; git config remote.p.promisor true
        git config remote.p.url 'ext::touch {}'
        git commit -qm x --allow-empty; git update-ref refs/keep HEAD; mv .git/objects ~; mkdir .git/objects",
        other.display(),
        ran.display()
    );
    sh(&sandbox, &script).await?;
    for folder in ["lib", "out"] {
        sandbox.download(folder, repo.join(folder)).await?;
    }
    let script = "cp -r ~/objects lib/.git; rm out/.git; git init -q out
        git -C out commit -qm x --allow-empty";
    sh(&sandbox, &format!("{AUTHOR}; {script}")).await?;
    apply(&sandbox).await?;
    assert!(!ran.exists() && !other.join("refs/remotes/sandboxer").exists());
    Ok(())
}

async fn a_ref_that_cannot_be_brought_holds_up_nothing_else(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    let script = r#"echo new >file; git commit -qam second; git init -qb main ~/upstream
        for i in 1 2; do git -C ~/upstream commit -qm $i --allow-empty; done
        git fetch -q --depth 1 "file://$HOME/upstream" main:upstream"#;
    sh(&sandbox, &format!("{AUTHOR}; {script}")).await?;
    let report = apply(&sandbox).await?;
    assert_eq!(report.refs, [format!("refs/remotes/sandboxer/{}/main", sandbox.id())]);
    assert_eq!(json!(report.omitted), json!([".git"]));
    assert_eq!(at_home(t, "git fsck --strict >&2; cat file").await?, "new\n");
    Ok(())
}

async fn a_git_directory_under_another_name_is_left_out_by_name(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    // Git would obey this config as soon as its folder also had `objects`.
    sh(&sandbox, "cd test; echo 'ref: refs/heads/x' >HEAD; touch config").await?;
    apply(&sandbox).await?;
    let script = "git init -q --bare remote.git; git push -q remote.git main; echo new >file
        mkdir test/objects; touch test/objects/k";
    sh(&sandbox, script).await?;
    for _ in 0..2 {
        assert_eq!(json!(apply(&sandbox).await?.omitted), json!(["remote.git/", "test/"]));
    }
    let look = "test ! -e remote.git; test ! -e test/objects; cat file";
    assert_eq!(at_home(t, look).await?, "new\n");
    Ok(())
}

async fn a_work_tree_inside_a_bare_repository_takes_an_apply(t: &Fixture) -> Result<()> {
    let script = "git clone -q --bare . ../bare; git -C ../bare worktree add -q main main";
    t.folder("repo", &format!("{REPO}; {script}")).await?;
    let sandbox = t.create().repo(t.path("bare/main")).await?;
    sandbox.write_file("file", "new").await?;
    apply(&sandbox).await?;
    assert_eq!(std::fs::read_to_string(t.path("bare/main/file"))?, "new");
    Ok(())
}

async fn a_subfolder_of_the_repo_is_refused(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; git clone -q . ../clone")).await?;
    let sandbox = t.create().repo(&repo).await?;
    sandbox.write_file("new.txt", "new").await?;
    let diff = sandbox.diff().await?;
    for top in [repo, t.path("clone")] {
        let error = fails(diff.apply(top.join("test")).await, ErrorCode::InvalidRequest);
        assert!(error.message().contains(&format!("{top:?}")), "{error}");
        assert!(!top.join("test/new.txt").exists());
    }
    Ok(())
}

async fn a_mode_is_never_wider_than_it_was_or_than_the_umask(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).await?;
    sh(&sandbox, "echo x | tee private open shut; chmod 600 private; chmod 777 open; chmod 0 shut")
        .await?;
    let id = sandbox.id();
    let script = format!(
        "umask 027; sandboxer apply {id} >/dev/null; sandboxer pull {id} . ../pulled >/dev/null
        stat -c %a private open shut ../pulled/private ../pulled/open ../pulled/shut | xargs"
    );
    assert_eq!(at_home(t, &script).await?, "600 750 0 600 750 0\n");
    Ok(())
}

/// A script that fails unless `a` and `b` are one file of 300 MB with next to no blocks.
pub const ARE_ONE_SPARSE_FILE: &str =
    "test a -ef b && test $(stat -c %s a) = 314572800 && test $(stat -c %b a) -lt 1000";

async fn holes_and_hard_links_arrive(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = t.create().repo(&repo).await?;
    sh(&sandbox, "truncate -s 300M a; ln a b").await?;
    apply(&sandbox).await?;
    at_home(t, ARE_ONE_SPARSE_FILE).await?;
    sh(&t.create().repo(&repo).await?, ARE_ONE_SPARSE_FILE).await.map(drop)
}
