//! What of the host a workload can read or change, and who else on the host can reach a sandbox.

use std::path::Path;

use sandboxer_core::Create;

use crate::harness::*;

cases! {
    the_callers_private_files_in_the_system_are_masked: HostPaths,
    the_kernels_command_line_is_empty: HostPaths,
    a_forward_serves_other_users_only_if_it_is_shared,
    a_bound_repos_hooks_and_config_cannot_be_changed: BindWorkspace & HostPaths,
    git_works_in_a_bound_repo_and_beside_it: BindWorkspace & HostPaths,
    the_guards_of_a_bound_repo_outlast_another_sandbox_and_a_restart: BindWorkspace & HostPaths,
    hooks_behind_a_link_are_read_only_and_the_link_is_named: BindWorkspace & HostPaths,
    read_only_holds_wherever_a_bound_path_shows: BindWorkspace & HostPaths,
}

const REPO: &str = "git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib
    git init -q --template=; git -c protocol.file.allow=always submodule -q add ../lib libs/lib
    mkdir -p tools/hooks; touch tools/hooks/pre-push tools/settings libs/file; git add .; git commit -qm one
    git config core.hooksPath tools/hooks; git config include.path ../tools/settings
    touch tools/hooks/.env; echo .env >>.git/ignored; git config core.excludesFile .git/ignored
    git config extensions.worktreeConfig true; git worktree add -q ../linked";

fn bound(t: &Fixture, repo: &Path) -> Create<'static> {
    t.create().repo(repo).set("workspace.mode", "bind")
}

/// Asserts that each script fails, in the workspace and at the repo's own path.
async fn all_fail(sandbox: &Sandbox, repo: &Path, scripts: &[&str]) -> Result<()> {
    for script in scripts {
        for place in [Path::new("/workspace"), repo] {
            let result = sandbox.exec(["sh", "-c", script]).cwd(place).await?;
            let said = result.stderr_text();
            let is_refused = said.contains("Read-only") || said.contains("busy");
            assert!(!result.ok() && is_refused, "{script} in {place:?}: {said}");
        }
    }
    Ok(())
}

async fn the_callers_private_files_in_the_system_are_masked(t: &Fixture) -> Result<()> {
    let script = r#"mount -t tmpfs -o mode=755 tmpfs /usr/local; cd /usr/local; umask 022
        mkdir -p etc/private share/tool/deep
        for file in etc/npmrc pip.conf etc/public etc/private/key share/tool/deep/token; do echo $file >$file; done
        chmod 600 etc/npmrc share/tool/deep/token; chmod 700 etc/private
        sandboxer run --backend "$0" --cwd /usr/local -- sh -c 'grep -rhs . .; true'"#;
    let read = t.shell_with_own_mounts(script).arg(&t.target.backend).succeed().await?;
    assert_eq!(read, "etc/public\n");
    Ok(())
}

async fn the_kernels_command_line_is_empty(t: &Fixture) -> Result<()> {
    assert_ne!(std::fs::read("/proc/cmdline")?, b"");
    assert_eq!(sh(&t.create().await?, "cat /proc/cmdline").await?, "");
    Ok(())
}

async fn a_forward_serves_other_users_only_if_it_is_shared(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let port = super::network::echo_server(&sandbox, "127.0.0.1").await?;
    let is_served = async |wrapper: &[&str], address: &str, port: u16| {
        let client = format!(
            "import socket; s = socket.create_connection(('{address}', {port})); \
             s.sendall(b'x'); s.shutdown(socket.SHUT_WR); assert s.recv(1) == b'x'"
        );
        let mut run = t.shell_under(wrapper, "/usr/bin/python3 -c \"$0\"");
        anyhow::Ok(run.arg(client).current_dir("/").finish().await?.0 == 0)
    };
    for shared in [false, true] {
        let host_port = sandbox.forward(port).shared(shared).await?.host_port();
        // Only root can be someone else.
        if rustix::process::geteuid().is_root() {
            let nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
            assert_eq!(is_served(&nobody, "127.0.0.1", host_port).await?, shared);
        }
        assert!(is_served(&[], "127.0.0.1", host_port).await?);
        // As a JVM connects.
        if Path::new("/proc/net/if_inet6").exists() {
            assert!(is_served(&[], "::ffff:127.0.0.1", host_port).await?);
        }
    }
    Ok(())
}

async fn a_bound_repos_hooks_and_config_cannot_be_changed(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let sandbox = bound(t, &repo).await?;
    let scripts = [
        "touch .git/hooks/x",
        "echo >>.git/config",
        "echo >>.git/config.worktree",
        "echo elsewhere >.git/commondir",
        "echo elsewhere >.git/worktrees/linked/commondir",
        "echo >>.git/worktrees/linked/config.worktree",
        "touch .git/modules/libs/lib/hooks/x",
        "echo >>.git/modules/libs/lib/config",
        "echo elsewhere >.git/modules/libs/lib/commondir",
        "echo 'gitdir: elsewhere' >libs/lib/.git",
        "echo >>tools/hooks/pre-push",
        "echo >>tools/settings",
        "touch new; mv new .git/config",
        "mv .git/hooks .git/old",
        "mv .git old",
        "mv .git/modules .git/old",
        "mv libs/lib libs/old",
        "mv libs old",
        "mv tools old",
    ];
    all_fail(&sandbox, &repo, &scripts).await?;
    assert_eq!(sandbox.status().await?.warnings, [""; 0]);
    assert_eq!(sh(&sandbox, "ls -A /run/sandboxer/pins").await?, "");
    Ok(())
}

async fn git_works_in_a_bound_repo_and_beside_it(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", &format!("{REPO}; mkdir .git/hooks")).await?;
    let on_the_host = async |script| t.shell(script).current_dir(&repo).succeed().await;
    let listing =
        "ls -A .git .git/modules/libs/lib .git/worktrees/linked | grep -v 'MSG\\|ORIG\\|hooks'";
    let before = on_the_host(listing).await?;
    let sandbox = bound(t, &repo).await?;
    let commit = "git -C libs/lib -c user.name=t commit -q --allow-empty -m more
        git -c user.name=t commit -qam more; git status --short; git log --oneline | wc -l";
    assert_eq!(sh(&sandbox, &format!("git mv libs/file file; {commit}")).await?, "2\n");
    assert_eq!(on_the_host(commit).await?, "3\n");
    sandbox.destroy().await?;
    assert_eq!(on_the_host(listing).await?, before);
    Ok(())
}

async fn the_guards_of_a_bound_repo_outlast_another_sandbox_and_a_restart(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", "git init -q").await?;
    let first = bound(t, &repo).await?;
    let restarted = bound(t, &repo).set("network.setup_mode", "open");
    let second = restarted.set("setup", r#"[["true"]]"#).await?;
    first.destroy().await?;
    all_fail(&second, &repo, &["echo x >.git/commondir", "touch .git/hooks/x", "mv .git old"])
        .await?;
    second.destroy().await?;
    assert!(!repo.join(".git/commondir").exists());
    Ok(())
}

async fn hooks_behind_a_link_are_read_only_and_the_link_is_named(t: &Fixture) -> Result<()> {
    let script = "git init -q --template=; mkdir hooks; ln -s ../hooks .git/hooks";
    let repo = t.folder("repo", script).await?;
    let sandbox = bound(t, &repo).await?;
    all_fail(&sandbox, &repo, &["touch .git/hooks/x", "touch hooks/x"]).await?;
    let warnings = sandbox.status().await?.warnings.concat();
    assert!(warnings.contains("can replace the link") && warnings.contains(".git/hooks"));
    Ok(())
}

async fn read_only_holds_wherever_a_bound_path_shows(t: &Fixture) -> Result<()> {
    let script =
        "git init -q; mkdir -p a/data b; touch file; chmod -R a+rwX .; ln -s repo/b ../link";
    let repo = t.folder("repo", script).await?;
    let paths = [repo.join(".git"), repo.join("a/data"), repo.join("file"), t.path("link")];
    let sandbox = bound(t, &repo).overrides(json!({ "read_only": paths })).await?;
    let scripts = [
        "touch .git/x",
        "touch .git/hooks/x",
        "touch a/data/x",
        "touch b/x",
        "rm file",
        "mv a old",
    ];
    all_fail(&sandbox, &repo, &scripts).await?;
    sh(&sandbox, "touch new a/new").await?;

    let whole = bound(t, &repo).overrides(json!({ "read_only": [repo] })).await?;
    all_fail(&whole, &repo, &["touch x", "touch .git/x"]).await
}
