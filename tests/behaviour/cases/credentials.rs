//! Credentials do not travel with a repo or a profile, unless they are asked for.

use std::path::{Path, PathBuf};

use sandboxer_core::Create;

use crate::harness::*;

cases! {
    untracked_credentials_are_withheld_and_named,
    a_subfolder_goes_by_its_repos_index,
    include_brings_what_it_lists,
    the_secrets_of_git_and_its_submodules_are_stripped,
    a_layered_workspace_has_no_secrets_and_names_them_each_time: Layers,
    a_bound_workspace_hides_its_secrets_and_keeps_them: BindWorkspace & HostPaths,
    a_home_folder_gives_none_of_its_hidden_entries: BindWorkspace,
    another_state_directory_is_withheld,
    an_uploaded_folder_loses_its_credentials_but_a_named_one_goes,
    an_exclude_may_be_written_as_a_path,
    an_excluded_file_in_the_history_is_named,
    the_record_of_an_ended_sandbox_has_no_values_of_env,
}

/// Every secret in these repos has this in it.
const FIND_SECRETS: &str = "grep -rl s3cret . | sort";

const FILES: &str =
    "git init -q; mkdir app .aws .ssh; echo public | tee .npmrc .aws/config app/.env.test
    git add .; git commit -qm one
    echo s3cret | tee .env app/.env.local .aws/credentials .ssh/id_rsa .netrc
    echo public | tee .env.example .ssh/known_hosts notes";

const GIT_SECRETS: &str = r#"git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib
    git init -q; git -c protocol.file.allow=always submodule -q add ../lib libs/lib; git commit -qm one
    git remote add origin https://me:s3cret@git.test/a.git
    git config http.https://git.test/.extraheader 'AUTHORIZATION: basic s3cret'
    git config credential.helper '!f() { echo password=s3cret; }; f'
    git config url.https://s3cret@git.test/.insteadOf gt:
    git config include.path more; git config -f .git/more github.token s3cret
    git -C libs/lib remote set-url origin https://s3cret@git.test/lib.git
    GIT_REFLOG_ACTION='pull https://me:s3cret@git.test/a.git' git commit -q --allow-empty -m two
    printf '%s\t\thttps://s3cret@git.test/a\n' "$(git rev-parse HEAD)" >.git/FETCH_HEAD
    git branch -M main; echo s3cret >.env; echo .env >.git/info/exclude"#;

const IN_GIT_SECRETS: [&str; 7] = [
    ".env",
    ".git/FETCH_HEAD",
    ".git/config",
    ".git/logs/HEAD",
    ".git/logs/refs/heads/main",
    ".git/modules/libs/lib/config",
    ".git/more",
];

async fn untracked_credentials_are_withheld_and_named(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", FILES).await?).await?;
    assert_eq!(sh(&sandbox, FIND_SECRETS).await?, "");
    assert_eq!(sh(&sandbox, "git status --short").await?, "?? .env.example\n?? notes\n");
    let withheld = [".aws/credentials", ".env", ".netrc", ".ssh", "app/.env.local"];
    assert_eq!(sandbox.status().await?.withheld, withheld);
    assert!(sandbox.diff().await?.changes.is_empty());
    Ok(())
}

async fn a_subfolder_goes_by_its_repos_index(t: &Fixture) -> Result<()> {
    let sandbox = t.create().repo(t.folder("repo", FILES).await?.join("app")).await?;
    assert_eq!(sh(&sandbox, "ls -A").await?, ".env.test\n.git\n");
    assert_eq!(sandbox.status().await?.withheld, [".env.local"]);
    Ok(())
}

async fn include_brings_what_it_lists(t: &Fixture) -> Result<()> {
    let script = format!("{FILES}; git remote add origin https://s3cret@git.test/a");
    let include = json!(["./.env", ".ssh/known_hosts", ".aws/", ".git/config"]);
    let create = t.create().repo(t.folder("repo", &script).await?);
    let sandbox = create.overrides(json!({"workspace": {"include": include}})).await?;
    assert_eq!(sh(&sandbox, FIND_SECRETS).await?, "./.aws/credentials\n./.env\n./.git/config\n");
    assert_eq!(sh(&sandbox, "ls .ssh").await?, "known_hosts\n");
    assert_eq!(sandbox.status().await?.withheld, [".netrc", ".ssh/id_rsa", "app/.env.local"]);
    Ok(())
}

/// Checks a sandbox on a repo of `GIT_SECRETS`.
async fn has_git_and_no_secrets(create: Create<'_>) -> Result<Sandbox> {
    let sandbox = create.await?;
    assert_eq!(sh(&sandbox, FIND_SECRETS).await?, "");
    assert_eq!(sandbox.status().await?.withheld, IN_GIT_SECRETS);
    let script =
        "git status --short; git remote get-url origin; git -C libs/lib remote get-url origin
        git -c user.name=t commit -q --allow-empty -m three; git reflog | tail -1 | cut -d: -f3";
    let expected = "https://git.test/a.git\nhttps://git.test/lib.git\n one\n";
    assert_eq!(sh(&sandbox, script).await?, expected);
    Ok(sandbox)
}

async fn secrets_on_the_host(t: &Fixture, repo: &Path) -> Result<usize> {
    Ok(t.shell(FIND_SECRETS).current_dir(repo).succeed().await?.lines().count())
}

async fn the_secrets_of_git_and_its_submodules_are_stripped(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", GIT_SECRETS).await?;
    has_git_and_no_secrets(t.create().repo(&repo)).await?;
    assert_eq!(secrets_on_the_host(t, &repo).await?, IN_GIT_SECRETS.len());
    Ok(())
}

async fn a_layered_workspace_has_no_secrets_and_names_them_each_time(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", GIT_SECRETS).await?;
    let layered = || t.create().repo(&repo).set("workspace.mode", "layered");
    eventually("a sandbox shared the base of an earlier one", async || {
        let before = t.slots().len();
        has_git_and_no_secrets(layered()).await?;
        Ok(t.slots().len() == before)
    })
    .await?;
    let asked = layered().set("workspace.include", r#"[".git/config"]"#).await?;
    assert_eq!(sh(&asked, FIND_SECRETS).await?, "./.git/config\n");
    has_git_and_no_secrets(layered()).await.map(drop)
}

async fn a_bound_workspace_hides_its_secrets_and_keeps_them(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", GIT_SECRETS).await?;
    let bound = || t.create().repo(&repo).set("workspace.mode", "bind");
    let sandbox = has_git_and_no_secrets(bound()).await?;
    assert_eq!(sh(&sandbox, &format!("cd {repo:?}; {FIND_SECRETS}")).await?, "");
    assert!(!sandbox.exec(["sh", "-c", "echo x >.env || rm .env"]).await?.ok());
    assert_eq!(sh(&sandbox.fork().await?, FIND_SECRETS).await?, "");
    sandbox.destroy().await?;
    assert_eq!(secrets_on_the_host(t, &repo).await?, IN_GIT_SECRETS.len());

    let asked = bound().set("workspace.include", r#"[".env"]"#).await?;
    assert_eq!(sh(&asked, FIND_SECRETS).await?, "./.env\n");
    Ok(())
}

async fn a_home_folder_gives_none_of_its_hidden_entries(t: &Fixture) -> Result<()> {
    let script = "mkdir -p .config/tool code/.github; echo s3cret | tee .config/tool/login .bashrc";
    let home = t.folder("home", script).await?;
    let mut run = t.cli("run", &["--repo", "home", "sh", "-c", "find . | sort"]);
    let (code, found, said) = run.env("HOME", home).finish().await?;
    assert_eq!((code, found.as_str()), (0, ".\n./code\n./code/.github\n"), "{said}");
    assert!(said.contains(r#"[".bashrc", ".config"]"#), "{said}");
    Ok(())
}

async fn another_state_directory_is_withheld(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "mkdir -p docs/sandboxes; touch docs/sandboxes/page").await?;
    store::seed(&repo.join("state"))?;
    let other = t.create().state_dir(repo.join("state")).set("env.KEY", "s3cret").await?;
    let sandbox = t.create().repo(&repo).await;
    other.destroy().await?;
    let sandbox = sandbox?;
    assert_eq!(sh(&sandbox, "find . ! -type d").await?, "./docs/sandboxes/page\n");
    assert_eq!(sandbox.status().await?.withheld, ["state"]);
    Ok(())
}

async fn an_uploaded_folder_loses_its_credentials_but_a_named_one_goes(t: &Fixture) -> Result<()> {
    let script = format!("{FILES}; git remote add origin https://s3cret@git.test/a");
    let folder = t.folder("folder", &script).await?;
    let sandbox = t.create().set("workspace.include", r#"[".netrc"]"#).await?;
    let report = sandbox.upload(&folder, "all").await?;
    let withheld = [".aws/credentials", ".env", ".git/config", ".ssh", "app/.env.local"];
    assert_eq!(report.withheld, withheld.map(PathBuf::from));
    for name in [".env", ".ssh"] {
        assert!(sandbox.upload(folder.join(name), name).await?.withheld.is_empty());
    }
    assert_eq!(sh(&sandbox, FIND_SECRETS).await?, "./.env\n./.ssh/id_rsa\n./all/.netrc\n");
    Ok(())
}

async fn an_exclude_may_be_written_as_a_path(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "mkdir d; touch a b c d/a d/b").await?.canonicalize()?;
    let excluding =
        |patterns| t.create().repo(&repo).overrides(json!({"workspace": {"exclude": patterns}}));
    let sandbox = excluding(json!(["./a", "./d/b", repo.join("c")])).await?;
    assert_eq!(sh(&sandbox, "find . -type f | sort").await?, "./b\n./d/a\n");
    fails(excluding(json!(["../repo/a"])).await, ErrorCode::InvalidProfile);
    Ok(())
}

async fn an_excluded_file_in_the_history_is_named(t: &Fixture) -> Result<()> {
    let script = "git init -q; echo x >keys.txt; git add .; git commit -qm one; touch new.txt";
    let repo = t.folder("repo", script).await?;
    for (exclude, is_readable) in [(r#"["*.txt"]"#, true), (r#"["*.txt", ".git"]"#, false)] {
        let sandbox = t.create().repo(&repo).set("workspace.exclude", exclude).await?;
        assert_eq!(sandbox.exec(["git", "show", "HEAD:keys.txt"]).await?.ok(), is_readable);
        let warnings = sandbox.status().await?.warnings.concat();
        assert_eq!(warnings.contains(r#"git tracks ["keys.txt"]"#), is_readable, "{warnings}");
        assert_eq!(warnings.contains(r#"add ".git" to workspace.exclude"#), is_readable);
    }
    Ok(())
}

async fn the_record_of_an_ended_sandbox_has_no_values_of_env(t: &Fixture) -> Result<()> {
    let create = || t.create().set("env.DB_PASSWORD", "s3cret");
    let in_records = async || {
        let search = "cd \"$SANDBOXER_STATE_DIR/sandboxes\"; grep -rls s3cret . | wc -l";
        t.shell(search).succeed().await
    };
    let sandbox = create().await?;
    assert_eq!(in_records().await?, "1\n");
    sandbox.destroy().await?;
    fails(create().set("setup", r#"[["false"]]"#).await, ErrorCode::SetupFailed);
    assert_eq!(t.leftovers().len(), 2);
    assert_eq!(in_records().await?, "0\n");

    let sleeper = Sleeper::new();
    let setup = format!("setup=[[\"sh\", \"-c\", \"{}\"]]", sleeper.command());
    let mut crashing =
        t.cli("create", &["--set", "env.DB_PASSWORD=s3cret", "--set", &setup]).spawn()?;
    sleeper.starts().await?;
    crashing.kill().await?;
    assert_eq!(t.broker.list().state(State::Failed).await?.len(), 2);
    assert_eq!(in_records().await?, "0\n");
    Ok(())
}
