//! Real checkouts, copied or bound.

use super::transfer::{FINGERPRINT, ODD_TREE, fingerprint};
use crate::harness::*;

cases! {
    the_workspace_is_a_faithful_and_private_copy,
    git_works_on_a_repo_with_an_odd_name_reached_through_a_link,
    a_git_directory_that_does_not_name_the_repo_is_not_copied,
    excluded_and_special_files_are_not_copied,
    the_state_directory_is_never_copied_into_itself,
    a_missing_repo_creates_nothing,
    a_bound_workspace_is_the_real_folder: BindWorkspace,
    a_virtualenv_works_at_the_sources_own_path: HostPaths,
    a_virtualenv_with_its_interpreter_out_of_sight_gets_the_fix: HostPaths,
}

const GIT_REPO: &str = "git init -q; echo one >file; git add .; git commit -qm one";

async fn the_workspace_is_a_faithful_and_private_copy(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", ODD_TREE).await?;
    let before = fingerprint(t, &repo).await?;
    let sandbox = t.create().repo(&repo).await?;
    assert_eq!(sh(&sandbox, FINGERPRINT).await?, before);
    sh(&sandbox, "echo more >>private; chmod 700 shut; rm -r folder shut; touch new").await?;
    sandbox.destroy().await?;
    assert_eq!(fingerprint(t, &repo).await?, before);
    Ok(())
}

async fn git_works_on_a_repo_with_an_odd_name_reached_through_a_link(t: &Fixture) -> Result<()> {
    let repo = t.folder("w: a,b\"c é", GIT_REPO).await?;
    std::os::unix::fs::symlink(&repo, t.path("link"))?;
    let before = fingerprint(t, &repo).await?;
    let sandbox = t.create().repo(t.path("link")).await?;
    let script = "git status --short; echo two >file; git -c user.name=t commit -qam two; git log --format=%s";
    assert_eq!(sh(&sandbox, script).await?, "two\none\n");
    assert_eq!(fingerprint(t, &repo).await?, before);
    Ok(())
}

async fn a_git_directory_that_does_not_name_the_repo_is_not_copied(t: &Fixture) -> Result<()> {
    let script = "git worktree add -q ../first; mv ../first ../linked";
    let main = t.folder("main", &format!("{GIT_REPO}; {script}")).await?;
    let before = fingerprint(t, &main).await?;
    let sandbox = t.create().repo(t.path("linked")).await?;
    let warning = sandbox.status().await?.warnings.pop().unwrap();
    assert!(warning.contains("git worktree repair"), "{warning}");
    assert!(
        !sandbox
            .exec(["git", "-c", "user.name=t", "commit", "--allow-empty", "-m", "two"])
            .await?
            .ok()
    );
    assert_eq!(fingerprint(t, &main).await?, before);
    Ok(())
}

async fn excluded_and_special_files_are_not_copied(t: &Fixture) -> Result<()> {
    let repo = t
        .folder(
            "repo",
            "mkdir -p target src/target; touch target/x src/target/y a.log keep.log; mkfifo p",
        )
        .await?;
    let sandbox = t
        .create()
        .repo(repo)
        .set("workspace.exclude", r#"["/target/", "*.log", "!keep.log"]"#)
        .await?;
    assert_eq!(sh(&sandbox, "find . ! -type d | sort").await?, "./keep.log\n./src/target/y\n");
    assert!(sandbox.status().await?.warnings.pop().unwrap().ends_with(r#"not copied: ["p"]"#));
    Ok(())
}

async fn the_state_directory_is_never_copied_into_itself(t: &Fixture) -> Result<()> {
    t.folder("code", "").await?;
    assert_eq!(sh(&t.create().repo(t.path("")).await?, "ls -A").await?, "code\n");
    Ok(())
}

async fn a_missing_repo_creates_nothing(t: &Fixture) -> Result<()> {
    let error = fails(t.create().repo(t.path("missing")).await, ErrorCode::FileNotFound);
    assert!(error.message().contains("missing"), "{error}");
    fails(t.create().repo("/etc/passwd").await, ErrorCode::NotADirectory);
    // It has nothing but any images that the case was given.
    assert_eq!(
        t.broker.state_dir().read_dir().map_or(0, Iterator::count),
        usize::from(t.target.has_layers)
    );
    Ok(())
}

async fn a_bound_workspace_is_the_real_folder(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{GIT_REPO}; chmod 700 .")).await?;
    let sandbox = t.create().repo(&repo).set("workspace.mode", "bind").await?;
    std::fs::write(repo.join("file"), "from the host\n")?;
    sh(&sandbox, "cp file copy; git add .; git -c user.name=t commit -qm two").await?;
    // As root, this would be a way to become root on the host.
    let set_id = sandbox.exec(["chmod", "u+s", "copy"]).await?;
    assert_eq!(
        set_id.ok(),
        !(t.can(Capability::Isolation) && rustix::process::geteuid().is_root())
    );
    sandbox.destroy().await?;
    t.broker.gc().older_than(secs(0.0)).await?;
    let check = "test -O copy; cat copy; git log --format=%s";
    assert_eq!(t.shell(check).current_dir(repo).succeed().await?, "from the host\ntwo\none\n");
    fails(t.create().set("workspace.mode", "bind").await, ErrorCode::InvalidRequest);
    Ok(())
}

async fn a_virtualenv_works_at_the_sources_own_path(t: &Fixture) -> Result<()> {
    let script = r#"/usr/bin/python3 -m venv --without-pip .venv
        mkdir src; echo 'WHERE = "source"' >src/app.py; echo "$PWD/src" >"$(echo .venv/lib/*/site-packages)/app.pth"
        printf '#!%s\nimport app; print(app.WHERE)\n' "$PWD/.venv/bin/python" >.venv/bin/tool; chmod +x .venv/bin/tool"#;
    let sandbox = t.create().repo(t.folder("repo", script).await?).await?;
    sandbox.write_file("src/app.py", "WHERE = 'copy'").await?;
    assert_eq!(sh(&sandbox, ".venv/bin/tool").await?, "copy\n");
    assert_eq!(sandbox.status().await?.warnings, [""; 0]);
    Ok(())
}

async fn a_virtualenv_with_its_interpreter_out_of_sight_gets_the_fix(t: &Fixture) -> Result<()> {
    let python = t.folder("pyenv", "mkdir bin; cp /usr/bin/python3 bin/").await?;
    let repo = t.folder("repo", "../pyenv/bin/python3 -m venv --without-pip .venv").await?;
    let blind = t.create().repo(&repo).await?;
    let warning = blind.status().await?.warnings.pop().unwrap();
    assert!(warning.ends_with(&format!("add {python:?} to read_only")), "{warning}");
    fails(blind.exec([".venv/bin/python"]).await, ErrorCode::ProgramNotFound);

    let fixed = t.create().repo(&repo).overrides(json!({ "read_only": [python] })).await?;
    assert_eq!(sh(&fixed, ".venv/bin/python -c 'print(1)'").await?, "1\n");
    assert_eq!(fixed.status().await?.warnings, [""; 0]);
    Ok(())
}
