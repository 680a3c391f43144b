//! A folder that is pulled over another.

use std::path::Path;

use super::applying::{AUTHOR, REPO, at_home};
use crate::harness::*;

cases! {
    the_hosts_edits_are_a_conflict_unless_they_are_to_be_overwritten,
    an_existing_git_folder_is_never_written,
    the_empty_folder_of_a_submodule_gets_no_git_folder,
    a_pull_can_be_repeated,
    a_single_file_is_replaced_and_can_be_put_back,
}

async fn the_hosts_edits_are_a_conflict_unless_they_are_to_be_overwritten(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = t.create().repo(&repo).await?;
    sandbox.write_file("new", "inside\n").await?;
    at_home(t, "echo mine >file").await?;
    let error = fails(sandbox.download(".", &repo).await, ErrorCode::Conflict);
    assert!(error.message().contains("\"file\""), "{error}");
    assert_eq!(at_home(t, "test ! -e new; cat file").await?, "mine\n");

    sandbox.download(".", &repo).overwrite(true).await?;
    assert_eq!(at_home(t, "cat file new").await?, "old\ninside\n");
    t.broker.undo(&repo).await?;
    assert_eq!(at_home(t, "test ! -e new; cat file").await?, "mine\n");
    Ok(())
}

async fn an_existing_git_folder_is_never_written(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = t.create().repo(&repo).await?;
    let script =
        "echo new >file; git commit -qam inside; mkdir -p .git/hooks; echo x >.git/hooks/x";
    sh(&sandbox, &format!("{AUTHOR}; {script}")).await?;
    let survey = "find .git -printf '%p %s %T@\\n' | sort";
    let before = at_home(t, &format!("git commit -qm mine --allow-empty; {survey}")).await?;
    let report = sandbox.download(".", &repo).overwrite(true).await?;
    assert_eq!(report.omitted, [Path::new(".git")]);
    for to in [".git", ".git/hooks", ".git/modules/new"] {
        fails(sandbox.download(".git/hooks", repo.join(to)).await, ErrorCode::InvalidRequest);
    }
    assert_eq!(at_home(t, &format!("grep -q new file; {survey}")).await?, before);
    Ok(())
}

async fn the_empty_folder_of_a_submodule_gets_no_git_folder(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; mkdir sub")).await?;
    let sandbox = t.create().repo(&repo).await?;
    sh(&sandbox, "git init -q sub; echo x >sub/file").await?;
    assert_eq!(sandbox.download("sub", repo.join("sub")).await?.omitted, [Path::new(".git")]);
    assert_eq!(at_home(t, "ls -A sub").await?, "file\n");
    Ok(())
}

async fn a_pull_can_be_repeated(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for round in ["one", "two"] {
        sh(&sandbox, &format!("mkdir -p out; echo {round} >out/result")).await?;
        sandbox.download("out", t.path("out")).await?;
        assert_eq!(std::fs::read_to_string(t.path("out/result"))?.trim(), round);
    }
    std::fs::write(t.path("out/result"), "mine")?;
    fails(sandbox.download("out", t.path("out")).await, ErrorCode::Conflict);
    Ok(())
}

async fn a_single_file_is_replaced_and_can_be_put_back(t: &Fixture) -> Result<()> {
    let (sandbox, host) = (t.create().await?, t.folder("host", "echo mine >file").await?);
    sandbox.write_file("file", "inside\n").await?;
    sandbox.download("file", host.join("file")).await?;
    assert_eq!(std::fs::read_to_string(host.join("file"))?, "inside\n");
    t.broker.undo(&host).await?;
    assert_eq!(std::fs::read_to_string(host.join("file"))?, "mine\n");
    Ok(())
}
