//! `workspace.dir`, `command`, `capabilities` and `setuid`, which mean the same on every backend.

use std::fs;

use sandboxer_core::SnapKind;

use crate::harness::*;

cases! {
    the_workspace_can_be_in_another_folder: WorkspaceDir,
    the_command_runs_from_each_start_on: Resume,
    a_command_that_cannot_start_fails_the_create,
    the_images_workdir_is_the_workspace_and_the_base: Images & Confinement,
    a_repo_is_copied_over_the_images_files: Images & Confinement,
    a_restore_brings_back_no_file_of_the_image: Images & Confinement,
    the_images_command_runs_in_forks_too: Images & Confinement & Resume,
    setuid_and_capabilities_are_given_when_asked_for: Images & Confinement,
    an_image_that_may_not_be_pulled_is_named: Images & Confinement & Resume,
}

pub const TASK: &str = "localhost/sandboxer-test/task";

/// A cluster pulls an image whose tag is `latest` each time.
fn task(t: &Fixture) -> String {
    format!("{TASK}:{}", if t.target.backend == "kubernetes" { "1" } else { "latest" })
}

async fn changed(sandbox: &Sandbox) -> Result<Vec<String>> {
    let changes = sandbox.diff().await?.changes;
    Ok(changes.iter().map(|it| format!("{} {}", it.kind, it.path.display())).collect())
}

async fn the_workspace_can_be_in_another_folder(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "echo first >file").await?;
    let sandbox = t.create().repo(&repo).set("workspace.dir", "/srv/my app/").await?;
    assert_eq!(sandbox.status().await?.workdir.to_str(), Some("/srv/my app"));
    assert_eq!(sh(&sandbox, "pwd; echo second >>/workspace/file").await?, "/srv/my app\n");
    let fork = sandbox.fork().await?;
    assert_eq!(sh(&fork, "pwd; cat /workspace/file").await?, "/srv/my app\nfirst\nsecond\n");
    assert_eq!(changed(&fork).await?, ["modified file"]);
    fails(t.create().set("workspace.dir", "/proc/x").await, ErrorCode::InvalidProfile);
    Ok(())
}

async fn the_command_runs_from_each_start_on(t: &Fixture) -> Result<()> {
    let sleeper = Sleeper::new();
    let command = json!({ "command": ["sh", "-c", format!("exec {}", sleeper.command())] });
    let sandbox = t.create().overrides(command).await?;
    let runs_once = async || {
        sleeper.starts().await?;
        let processes = sandbox.processes().await?;
        assert_eq!(processes.iter().filter(|process| process.info().running).count(), 1);
        anyhow::Ok(())
    };
    runs_once().await?;
    let snapshot = sandbox.snapshot().await?;
    sandbox.stop().await?;
    sleeper.ends().await?;
    sandbox.resume().await?;
    runs_once().await?;
    if t.target.has(needs::LiveSnapshots) {
        sandbox.rollback(&snapshot).await?;
        eventually("one ran", async || {
            Ok(sandbox.processes().await?.iter().filter(|it| it.info().running).count() == 1)
        })
        .await?;
        sleeper.starts().await?;
    }
    sandbox.rollback_to_start().await?;
    sleeper.starts().await
}

async fn a_command_that_cannot_start_fails_the_create(t: &Fixture) -> Result<()> {
    let error =
        fails(t.create().set("command", r#"["no-such-server"]"#).await, ErrorCode::ProgramNotFound);
    assert!(error.message().contains("no-such-server"), "{error}");
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn the_images_workdir_is_the_workspace_and_the_base(t: &Fixture) -> Result<()> {
    // The second may share the base of the first.
    for _ in 0..2 {
        let sandbox = t.create().image(task(t)).await?;
        assert_eq!(sh(&sandbox, "pwd; cat /workspace/task").await?, "/app\nof the image\n");
        assert_eq!(changed(&sandbox).await?, [""; 0]);
        sh(&sandbox, "echo solved >task; rm sub/data").await?;
        assert_eq!(changed(&sandbox).await?, ["deleted sub/data", "modified task"]);
        assert_eq!(changed(&sandbox.fork().await?).await?, ["deleted sub/data", "modified task"]);
        sandbox.rollback_to_start().await?;
        assert_eq!(sh(&sandbox, "cat task sub/data").await?, "of the image\n".repeat(2));
    }
    Ok(())
}

async fn a_repo_is_copied_over_the_images_files(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "echo of the repo | tee task >own").await?;
    let elsewhere = t.create().image(task(t)).repo(&repo).await?;
    assert_eq!(sh(&elsewhere, "pwd; cat /app/task").await?, "/workspace\nof the image\n");

    let sandbox = t.create().image(task(t)).repo(&repo).set("workspace.dir", "/app").await?;
    assert_eq!(sh(&sandbox, "cat task sub/data").await?, "of the repo\nof the image\n");
    fs::remove_file(repo.join("own"))?;
    sandbox.sync().await?;
    assert_eq!(
        sh(&sandbox, "find . -type f | sort; echo new >task").await?,
        "./sub/data\n./task\n"
    );
    sandbox.diff().await?.apply(&repo).await?;
    assert_eq!(fs::read_to_string(repo.join("task"))?, "new\n");
    assert!(!repo.join("sub").exists());
    Ok(())
}

async fn a_restore_brings_back_no_file_of_the_image(t: &Fixture) -> Result<()> {
    let sandbox = t.create().image(task(t)).await?;
    sh(&sandbox, "rm -r sub").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let restored = t.broker.create().snapshot(&snapshot).await?;
    assert_eq!(sh(&restored, "pwd; ls").await?, "/app\ntask\n");
    Ok(())
}

async fn the_images_command_runs_in_forks_too(t: &Fixture) -> Result<()> {
    let sandbox =
        t.create().image(task(t)).set("command", "image").set("workspace.dir", "/work").await?;
    let has_started = async |sandbox: &Sandbox, lines: &str| {
        eventually("it started", async || {
            Ok(sandbox.read_text("/started").await.is_ok_and(|it| it == lines))
        })
        .await
    };
    has_started(&sandbox, "/app\n").await?;
    sandbox.remove("/started").await?;
    has_started(&sandbox.fork().await?, "/app\n").await
}

async fn setuid_and_capabilities_are_given_when_asked_for(t: &Fixture) -> Result<()> {
    let powers = async |sandbox: &Sandbox| {
        sh(sandbox, "cp /usr/bin/id /id; chmod u+s /id").await?;
        let user = sandbox.exec(["/id", "-un"]).user("nobody").await?.stdout_text();
        let raw = "import socket; socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP)";
        anyhow::Ok((user, sandbox.exec(["python3", "-c", raw]).await?.ok()))
    };
    let sandbox =
        t.create().set("setuid", "true").set("capabilities", r#"["cap_net_raw"]"#).await?;
    assert_eq!(powers(&sandbox).await?, ("root\n".into(), true));
    let status = sandbox.status().await?;
    assert_eq!(status.enforced.guest_protected, t.target.has_layers, "{:?}", status.warnings);
    if t.target.has_layers {
        fails(t.create().set("capabilities", r#"["SYS_ADMIN"]"#).await, ErrorCode::Unsupported);
    } else {
        assert_eq!(powers(&t.create().await?).await?, ("nobody\n".into(), false));
    }
    Ok(())
}

async fn an_image_that_may_not_be_pulled_is_named(t: &Fixture) -> Result<()> {
    let create = t.create().image("localhost/sandboxer-test/missing").set("pull", "never");
    assert!(fails(create.await, ErrorCode::ImageNotFound).message().contains("missing"));
    Ok(())
}
