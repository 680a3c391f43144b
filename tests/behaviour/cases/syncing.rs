//! `sync`, merging in either direction, and diffs of some paths.

use sandboxer_core::ApplyReport;

use super::applying::{AUTHOR, REPO, at_home};
use super::changes::summary;
use crate::harness::*;

cases! {
    an_apply_that_was_killed_before_it_wrote_is_no_edit_of_the_hosts,
    an_undo_is_no_edit_of_the_hosts_after_an_apply_that_wrote_nothing,
    a_forks_merge_keeps_what_its_parent_has_applied_since,
    a_part_of_a_files_changes_is_not_merged,
    a_credential_is_withheld_unless_git_has_its_contents,
    a_sync_brings_every_kind_of_change_and_moves_the_base,
    a_conflict_changes_nothing_and_names_its_paths,
    a_merge_keeps_both_sides_and_their_line_ends,
    a_merge_starts_from_what_the_last_apply_left,
    what_a_merge_left_is_never_replaced_and_can_be_undone,
    a_sync_withholds_what_the_copy_did_also_in_a_fork,
    a_sync_leaves_what_setup_made,
    an_apply_after_a_rollback_keeps_the_hosts_synced_edits: LiveSnapshots,
    a_layered_workspace_is_synced: Layers,
    a_repo_that_has_moved_is_named,
    a_diff_of_some_paths_applies_only_those,
    a_fetch_brings_commits_under_the_name_and_no_file,
    a_rollback_to_the_start_can_be_undone,
}

/// The repo, with a file of ten lines.
async fn start(t: &Fixture) -> Result<Sandbox> {
    let repo = t.folder("repo", &format!("{REPO}; seq 10 >lines")).await?;
    Ok(t.create().repo(repo).name("fix").await?)
}

async fn apply(sandbox: &Sandbox, merge: bool) -> sandboxer_core::Result<ApplyReport> {
    sandbox.diff().await?.apply_to_source().merge(merge).await
}

async fn a_sync_brings_every_kind_of_change_and_moves_the_base(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    sh(&sandbox, "echo mine >mine").await?;
    let edits =
        "rm -r file test; mkdir -p file/deep build; echo x >file/deep/x; echo now a file >test
        chmod +x lines; ln -s lines link; echo junk >build/junk";
    at_home(t, edits).await?;
    let report = sandbox.sync().await?;
    assert_eq!(
        (report.changes.len(), &report.omitted[..]),
        (6, &["build/".into()][..]),
        "{report:?}"
    );
    let look = "test -x lines -a ! -e build; cat file/deep/x test mine; readlink link";
    assert_eq!(sh(&sandbox, look).await?, "x\nnow a file\nmine\nlines\n");
    assert_eq!(summary(&sandbox.diff().await?), ["added mine"]);
    assert_eq!(sandbox.sync().await?.changes, []);

    // Back to what the first base had, and then on from there.
    at_home(t, "rm -r file link; echo old >file").await?;
    assert_eq!(sandbox.sync().await?.changes.len(), 3);
    sh(&sandbox, "echo more >>test").await?;
    let diff = sandbox.fork().await?.diff().await?;
    assert_eq!(summary(&diff), ["added mine", "modified test"]);
    assert!(String::from_utf8(diff.patch()?)?.contains(" now a file\n+more\n"));
    Ok(())
}

async fn a_conflict_changes_nothing_and_names_its_paths(t: &Fixture) -> Result<()> {
    t.folder("repo", r"printf 'a\0' >binary").await?;
    let sandbox = start(t).await?;
    sh(&sandbox, r"sed -i s/5/inside/ lines; printf 'b\0' >binary; rm file; echo a >agents")
        .await?;
    at_home(t, r"sed -i s/5/host/ lines; printf 'c\0' >binary; echo host >file; echo h >hosts")
        .await?;
    let survey = "cat lines binary; ls";
    let before = (sh(&sandbox, survey).await?, at_home(t, survey).await?);

    for plain in [sandbox.sync().await.map(drop), apply(&sandbox, false).await.map(drop)] {
        let error = fails(plain, ErrorCode::Conflict);
        assert!(error.message().contains(r#"["binary", "file", "lines"]"#), "{error}");
        assert!(error.hint().unwrap().contains("merge"));
    }
    for merged in
        [sandbox.sync().merge(true).await.map(drop), apply(&sandbox, true).await.map(drop)]
    {
        let error = fails(merged, ErrorCode::Conflict);
        for cause in [r#""binary" (binary)"#, r#""file" (not a file"#, r#""lines" (both changed"#] {
            assert!(error.message().contains(cause), "{error}");
        }
    }
    assert_eq!((sh(&sandbox, survey).await?, at_home(t, survey).await?), before);
    assert_eq!(sandbox.diff().await?.changes.len(), 4);
    Ok(())
}

async fn a_merge_keeps_both_sides_and_their_line_ends(t: &Fixture) -> Result<()> {
    let crlf = r"echo '* text eol=crlf' >.gitattributes; printf '%s\r\n' a b c d e >up; cp up down";
    t.folder("repo", crlf).await?;
    let sandbox = start(t).await?;
    sh(&sandbox, "sed -i s/a/A/ up").await?;
    at_home(t, "sed -i s/e/E/ up").await?;
    assert_eq!(apply(&sandbox, true).await?.merged, [std::path::Path::new("up")]);
    sh(&sandbox, "sed -i s/a/A/ down").await?;
    at_home(t, "sed -i s/e/E/ down").await?;
    assert_eq!(sandbox.sync().merge(true).await?.merged, [std::path::Path::new("down")]);
    apply(&sandbox, false).await?;
    let merged = "A\r\nb\r\nc\r\nd\r\nE\r\n".repeat(2);
    assert_eq!(sh(&sandbox, "cat up down").await?, merged);
    assert_eq!(at_home(t, "cat up down").await?, merged);
    Ok(())
}

async fn a_merge_starts_from_what_the_last_apply_left(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    sh(&sandbox, "seq 9 >new; sed -i s/5/five/ lines").await?;
    apply(&sandbox, false).await?;
    at_home(t, "sed -i s/1/host/ new; sed -i s/five/FIVE/ lines").await?;
    sh(&sandbox, "sed -i s/9/inside/ new lines").await?;
    apply(&sandbox, true).await?;
    let expected = "host 2 3 4 5 6 7 8 inside 1 2 3 4 FIVE 6 7 8 inside 10\n";
    assert_eq!(at_home(t, "cat new lines | xargs").await?, expected);
    // The sandbox has nothing that the host lacks, so this needs no merge.
    sandbox.sync().await?;
    assert_eq!(sh(&sandbox, "cat new lines | xargs").await?, expected);
    assert_eq!(sandbox.diff().await?.changes, []);
    // What was applied once, and has been synced since, is the host's to change.
    at_home(t, "echo mine >new").await?;
    assert_eq!(apply(&sandbox, false).await?.changes, []);
    Ok(())
}

async fn what_a_merge_left_is_never_replaced_and_can_be_undone(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    sh(&sandbox, "sed -i s/2/inside/ lines").await?;
    at_home(t, "sed -i s/9/host/ lines").await?;
    apply(&sandbox, true).await?;
    sh(&sandbox, "sed -i s/5/again/ lines").await?;
    fails(apply(&sandbox, false).await, ErrorCode::Conflict);
    t.broker.undo(t.path("repo")).await?;
    assert_eq!(at_home(t, "xargs <lines").await?, "1 2 3 4 5 6 7 8 host 10\n");
    Ok(())
}

async fn a_sync_withholds_what_the_copy_did_also_in_a_fork(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; mkdir private; echo secret >private/a")).await?;
    let sandbox = t.create().repo(repo).set("workspace.exclude", "['private']").await?;
    let fork = sandbox.fork().await?;
    at_home(t, "echo secret | tee .env private/b; echo plain >plain").await?;
    for sandbox in [sandbox, fork] {
        assert_eq!(sandbox.sync().await?.withheld, [".env"]);
        assert_eq!(sh(&sandbox, "cat plain; grep -rl secret . || true").await?, "plain\n");
    }
    Ok(())
}

async fn a_sync_leaves_what_setup_made(t: &Fixture) -> Result<()> {
    let setup = json!({"setup": [["sh", "-c", "echo setup | tee file made; rm test/file"]]});
    let sandbox = t.create().repo(t.folder("repo", REPO).await?).overrides(setup).await?;
    assert_eq!(sandbox.sync().await?.changes, []);
    at_home(t, "echo host >file").await?;
    assert_eq!(sandbox.sync().await?.changes.len(), 1);
    assert_eq!(sh(&sandbox, "test ! -e test/file; cat file made").await?, "host\nsetup\n");
    Ok(())
}

async fn an_apply_after_a_rollback_keeps_the_hosts_synced_edits(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    let before = sandbox.snapshot().await?;
    at_home(t, "echo host >file; sed -i s/9/host/ lines").await?;
    sandbox.sync().await?;
    sh(&sandbox, "sed -i s/2/inside/ lines").await?;
    apply(&sandbox, false).await?;

    let replaced = sandbox.rollback(&before).await?;
    assert_eq!(sandbox.diff().await?.changes, []);
    apply(&sandbox, false).await?;
    assert_eq!(at_home(t, "cat file lines | grep -c host").await?, "2\n");
    sandbox.rollback(&replaced).await?;
    assert_eq!(summary(&sandbox.diff().await?), ["modified lines"]);
    sandbox.rollback(&before).await?;
    sandbox.sync().await?;
    assert_eq!(sh(&sandbox, "cat file").await?, "host\n");
    Ok(())
}

async fn a_layered_workspace_is_synced(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let create = || t.create().repo(&repo).set("workspace.mode", "layered");
    let (one, other) = (create().await?, create().await?);
    at_home(t, "echo host >file; rm -r test").await?;
    one.sync().await?;
    assert_eq!(sh(&one, "ls; cat file").await?, "file\nhost\n");
    assert_eq!(sh(&other, "cat file").await?, "old\n");
    for sandbox in [one, other] {
        assert_eq!(sandbox.diff().await?.changes, []);
    }
    Ok(())
}

async fn a_repo_that_has_moved_is_named(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    t.shell("mv repo moved; echo host >moved/file").succeed().await?;
    for refused in [sandbox.sync().await.map(drop), apply(&sandbox, false).await.map(drop)] {
        let error = fails(refused, ErrorCode::FileNotFound);
        assert!(
            error.message().contains("repo\", has been moved")
                && error.hint().unwrap().contains("link")
        );
    }
    t.shell("ln -s moved repo").succeed().await?;
    sandbox.sync().await?;
    assert_eq!(sandbox.read_text("file").await?, "host\n");
    fails(t.create().await?.sync().await, ErrorCode::Unsupported);
    Ok(())
}

async fn a_diff_of_some_paths_applies_only_those(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    sh(&sandbox, "echo new | tee file test/new tests; rm test/file").await?;
    sandbox.diff().paths(["file"]).await?.apply_to_source().await?;
    let diff = sandbox.diff().paths(["./test/"]).await?;
    assert_eq!(summary(&diff), ["deleted test/file", "added test/new"]);
    diff.apply_to_source().await?;
    assert_eq!(at_home(t, "test ! -e tests; cat file test/*").await?, "new\nnew\n");
    assert_eq!(sandbox.diff().paths(["lines"]).await?.changes, []);
    assert_eq!(sandbox.diff().paths(["."]).await?.changes.len(), 4);
    fails(sandbox.diff().paths(["tset"]).await, ErrorCode::FileNotFound);
    for path in ["", "../x", "/etc"] {
        fails(sandbox.diff().paths([path]).await, ErrorCode::InvalidRequest);
    }
    Ok(())
}

async fn a_fetch_brings_commits_under_the_name_and_no_file(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    sh(&sandbox, &format!("{AUTHOR}; echo new >file; git commit -qam second")).await?;
    at_home(t, "echo host >file").await?;
    let report = sandbox.fetch().await?;
    assert_eq!(
        (report.refs, report.changes),
        (vec!["refs/remotes/sandboxer/fix/main".into()], vec![])
    );
    assert_eq!(at_home(t, "cat file; git show sandboxer/fix/main:file").await?, "host\nnew\n");
    Ok(())
}

async fn a_rollback_to_the_start_can_be_undone(t: &Fixture) -> Result<()> {
    let sandbox = start(t).await?;
    sh(&sandbox, "mkdir build; echo new | tee file new build/out; rm -r test").await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    let replaced = sandbox.rollback_to_start().await?;
    assert!(!sleeper.is_running());
    assert_eq!(sh(&sandbox, "ls; cat file test/file").await?, "file\nlines\ntest\nold\nold\n");
    sandbox.rollback(replaced).await?;
    assert_eq!(sh(&sandbox, "cat file new build/out").await?, "new\n".repeat(3));
    Ok(())
}

async fn an_apply_that_was_killed_before_it_wrote_is_no_edit_of_the_hosts(
    t: &Fixture,
) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", "seq 5 >file").await?).await?;
    sh(&sandbox, "sed -i s/1/inside/ file").await?;
    apply(&sandbox, true).await?;
    let as_if_killed = r#"
        cd "$SANDBOXER_STATE_DIR/journal"; test -z "$(find . -name '*.doing')"
        entry=$(ls *.apply); touch "${entry%.apply}.doing""#;
    t.shell(as_if_killed).succeed().await?;
    at_home(t, "seq 5 | sed s/5/host/ >file").await?;
    sandbox.sync().merge(true).await?;
    assert_eq!(sandbox.read_text("file").await?, "inside\n2\n3\n4\nhost\n");
    apply(&sandbox, true).await?;
    assert_eq!(at_home(t, "cat file").await?, "inside\n2\n3\n4\nhost\n");
    Ok(())
}

async fn an_undo_is_no_edit_of_the_hosts_after_an_apply_that_wrote_nothing(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", "echo old >file").await?;
    let sandbox = t.create().repo(&repo).await?;
    sandbox.write_file("file", "new").await?;
    sandbox.download("file", repo.join("file")).await?;
    assert_eq!(apply(&sandbox, false).await?.changes, []);
    t.broker.undo(&repo).await?;
    assert_eq!(sandbox.sync().await?.changes, []);
    apply(&sandbox, true).await?;
    assert_eq!(at_home(t, "cat file").await?, "new");
    Ok(())
}

async fn a_forks_merge_keeps_what_its_parent_has_applied_since(t: &Fixture) -> Result<()> {
    let parent = t.create().repo(t.folder("repo", "seq 5 >file").await?).await?;
    let fork = parent.fork().await?;
    sh(&parent, "sed -i s/1/parent/ file").await?;
    sh(&fork, "sed -i s/5/fork/ file").await?;
    apply(&parent, false).await?;
    apply(&fork, true).await?;
    assert_eq!(at_home(t, "cat file").await?, "parent\n2\n3\n4\nfork\n");
    Ok(())
}

async fn a_part_of_a_files_changes_is_not_merged(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", "seq 5 >file").await?).await?;
    sh(&sandbox, "sed -i s/1/first/ file").await?;
    let middle = sandbox.snapshot().await?;
    sh(&sandbox, "sed -i s/5/second/ file").await?;
    let part = sandbox.diff().since(&middle).await?;
    fails(part.apply_to_source().merge(true).await, ErrorCode::InvalidRequest);
    Ok(())
}

async fn a_credential_is_withheld_unless_git_has_its_contents(t: &Fixture) -> Result<()> {
    let script = format!("echo plain >.npmrc; {REPO}; echo s3cret >.env");
    let repo = t.folder("repo", &script).await?;
    let sandbox = t.create().repo(&repo).name("fix").await?;
    sh(&sandbox, "echo x >.env; git add -f .env; git commit -qm bait; rm .env").await?;
    sandbox.fetch().await?;
    at_home(t, "git reset -q sandboxer/fix/main; echo s3cret >>.npmrc").await?;

    let report = sandbox.sync().await?;
    assert_eq!((report.changes, report.withheld), (vec![], vec![".env".into(), ".npmrc".into()]));
    assert_eq!(sandbox.read_text(".npmrc").await?, "plain\n");
    assert_eq!(t.create().repo(&repo).await?.status().await?.withheld, [".env", ".npmrc"]);
    Ok(())
}
