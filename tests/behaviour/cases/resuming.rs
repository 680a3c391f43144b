//! Names, `stop` and `resume`.

use std::fs;

use sandboxer_core::Identity;

use super::applying::REPO;
use super::changes::summary;
use super::collecting::expire;
use super::lifecycle::kill_the_guest;
use crate::harness::*;

cases! {
    a_name_belongs_to_one_sandbox_of_a_project,
    a_resumed_sandbox_has_its_files_base_and_members_and_no_new_setup: Resume,
    a_stop_lets_the_workload_clean_up: Resume,
    an_expired_sandbox_is_resumed_with_a_new_max_ttl: Resume,
    a_resume_says_when_the_stop_was_not_clean: Resume,
    a_reboot_is_a_clean_stop_only_after_a_stop: Resume & HostPaths,
    a_layered_workspace_is_resumed: Resume & Layers,
    the_network_and_the_limits_hold_after_a_resume: Resume & NoNetwork,
    a_resume_waits_for_readers_and_happens_once: Resume,
    only_the_owner_stops_and_resumes: Resume,
    a_backend_that_cannot_resume_refuses_to_stop,
}

async fn a_name_belongs_to_one_sandbox_of_a_project(t: &Fixture) -> Result<()> {
    let first = t.create().name("fix").await?;
    assert_eq!(t.broker.attach("fix", Identity::default())?.id(), first.id());
    assert_eq!(t.broker.get("fix").await?.name.as_deref(), Some("fix"));
    assert_eq!(&t.broker.resolve(&first.id().as_str()[4..12], None)?, first.id());
    fails(t.broker.resolve(&first.id().as_str()[4..7], None), ErrorCode::SandboxNotFound);
    assert!(fails(t.broker.get("").await, ErrorCode::SandboxNotFound).message().contains("empty"));
    fails(t.create().name("../x").await, ErrorCode::InvalidRequest);
    let taken = fails(t.create().name("fix").await, ErrorCode::AlreadyExists);
    assert!(taken.message().contains(first.id().as_str()), "{taken}");
    assert_eq!(t.leftovers().len(), 1);

    let elsewhere = Identity::new("user", "other");
    let second = t.create().name("fix").identity(elsewhere.clone()).await?;
    assert_eq!(t.broker.attach("fix", elsewhere)?.id(), second.id());
    let ambiguous = fails(t.broker.destroy("fix").await, ErrorCode::InvalidRequest);
    assert!(ambiguous.message().contains(second.id().as_str()), "{ambiguous}");

    first.destroy().await?;
    assert_eq!(&t.broker.get("fix").await?.sandbox_id, second.id());
    let (one, other) = tokio::join!(t.create().name("fix"), t.create().name("fix"));
    assert!(one.is_ok() != other.is_ok(), "{one:?} {other:?}");
    Ok(())
}

async fn a_resumed_sandbox_has_its_files_base_and_members_and_no_new_setup(
    t: &Fixture,
) -> Result<()> {
    let repo = t.folder("repo", REPO).await?;
    let setup =
        json!({"setup": [["sh", "-c", "echo once >>setup.log"]], "env": {"GREETING": "hello"}});
    let sandbox = t.create().repo(&repo).overrides(setup).await?;
    sandbox.grant("ada").await?;
    sh(&sandbox, "echo new >file; echo note >~/note").await?;
    let process = sandbox.spawn(["sleep", "600"]).await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;

    for _ in 0..2 {
        let status = sandbox.stop().await?;
        assert_eq!((status.state, status.reason.as_deref()), (State::Stopped, Some("stopped")));
    }
    assert!(!sleeper.is_running());
    assert!(
        fails(sandbox.exec(["true"]).await, ErrorCode::NotReady).hint().unwrap().contains("resume")
    );
    assert_eq!(summary(&sandbox.diff().await?), ["modified file"]);

    let status = sandbox.resume().await?;
    assert_eq!((status.state, status.unclean_stop, status.repo), (State::Ready, None, Some(repo)));
    let look = "cat file ~/note setup.log; echo $GREETING";
    assert_eq!(sh(&sandbox, look).await?, "new\nnote\nonce\nhello\n");
    assert_eq!(summary(&sandbox.diff().await?), ["modified file"]);
    assert_eq!(sh(&sandbox.as_member("ada")?, "cat file").await?, "new\n");
    // A handle from before must not reach a process that has been started since.
    sandbox.spawn(["sleep", "600"]).await?;
    fails(sandbox.process(process.id()).await, ErrorCode::ProcessNotFound);
    assert_eq!(sandbox.fork().await?.status().await?.parent.as_ref(), Some(sandbox.id()));

    sandbox.destroy().await?;
    fails(sandbox.resume().await, ErrorCode::NotReady);
    Ok(())
}

async fn a_stop_lets_the_workload_clean_up(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox
        .spawn(["sh", "-c", "trap 'rm lock; exit' TERM; touch lock; while :; do sleep 1; done"])
        .await?;
    appears(&sandbox, "lock").await?;
    sandbox.stop().await?;
    sandbox.resume().await?;
    fails(sandbox.stat("lock").await, ErrorCode::FileNotFound);
    Ok(())
}

async fn an_expired_sandbox_is_resumed_with_a_new_max_ttl(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("ttl", "10m").set("max_ttl", "10m").await?;
    sandbox.write_file("work", "kept").await?;
    expire(t, &sandbox).await?;
    for ttl in [secs(0.0), secs(601.0)] {
        fails(sandbox.resume().ttl(ttl).await, ErrorCode::InvalidRequest);
    }
    fails(sandbox.resume().ttl(secs(600.0)).keep_max_ttl(true).await, ErrorCode::InvalidRequest);
    assert_eq!(sandbox.resume().ttl(secs(600.0)).await?.unclean_stop, None);
    assert_eq!(sandbox.read_text("work").await?, "kept");
    sandbox.stop().await?;
    // The new guest holds the new expiry.
    let _ = sandbox.resume().ttl(secs(0.3)).await;
    reaches(t, sandbox.id().as_str(), State::Expired).await
}

async fn a_resume_says_when_the_stop_was_not_clean(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "echo kept >work; sync work; mkdir -p .sandboxer-apply sub/.sandboxer-0123456789abcdef/half")
        .await?;
    kill_the_guest(t, &sandbox).await?;
    reaches(t, sandbox.id().as_str(), State::Stopped).await?;
    assert_eq!(sandbox.resume().await?.unclean_stop.as_deref(), Some("guest_killed"));
    assert_eq!(sh(&sandbox, "cat work; find . -name '.sandboxer-*'").await?, "kept\n");
    sandbox.stop().await?;
    assert_eq!(sandbox.resume().await?.unclean_stop, None);
    Ok(())
}

/// No test can reboot its host, so this gives the record the stamps of another boot.
async fn a_reboot_is_a_clean_stop_only_after_a_stop(t: &Fixture) -> Result<()> {
    let sandbox = t.create().detach(true).await?;
    sandbox.write_file("work", "kept").await?;
    let reboot = || -> Result<()> {
        let record = t.folder_of(&sandbox).join("record.json");
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(fs::write(&record, fs::read_to_string(&record)?.replace(boot.trim(), "earlier"))?)
    };
    kill_the_guest(t, &sandbox).await?;
    reboot()?;
    assert_eq!(sandbox.resume().await?.unclean_stop.as_deref(), Some("host_restarted"));
    sandbox.stop().await?;
    reboot()?;
    assert_eq!(sandbox.resume().await?.unclean_stop, None);
    assert_eq!(sandbox.read_text("work").await?, "kept");
    Ok(())
}

async fn a_layered_workspace_is_resumed(t: &Fixture) -> Result<()> {
    let sandbox =
        t.create().repo(t.folder("repo", REPO).await?).set("workspace.mode", "layered").await?;
    sh(&sandbox, "echo new >file; rm test/file").await?;
    sandbox.stop().await?;
    sandbox.resume().await?;
    assert_eq!(sh(&sandbox, "git status --porcelain").await?, " M file\n D test/file\n");
    Ok(())
}

async fn the_network_and_the_limits_hold_after_a_resume(t: &Fixture) -> Result<()> {
    let mut create = t
        .create()
        .overrides(json!({"setup": [["true"]], "network": {"mode": "none", "setup_mode": "open"}}));
    if t.can(Capability::Limits) {
        create = create.set("limits.memory", "1GiB");
    }
    let sandbox = create.await?;
    let before = sandbox.status().await?.enforced;
    let routes = sh(&sandbox, "wc -l </proc/net/route").await?;
    sandbox.stop().await?;
    assert_eq!(sandbox.resume().await?.enforced, before);
    assert_eq!(sh(&sandbox, "wc -l </proc/net/route").await?, routes);
    Ok(())
}

async fn a_resume_waits_for_readers_and_happens_once(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("work", "kept").await?;
    sandbox.stop().await?;
    let other = t.broker.attach(sandbox.id(), Identity::default())?;
    let (diff, one, two) = tokio::join!(other.diff(), sandbox.resume(), other.resume());
    assert_eq!(summary(&diff?), ["added work"]);
    assert_eq!(one?, two?);
    assert_eq!(sh(&sandbox, "cat work").await?, "kept");
    Ok(())
}

async fn only_the_owner_stops_and_resumes(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.grant("ada").await?;
    let stranger = t.broker.attach(sandbox.id(), Identity::new("eve", "default"))?;
    fails(stranger.stop().await, ErrorCode::IdentityMismatch);
    fails(sandbox.as_member("ada")?.stop().await, ErrorCode::NotGranted);
    assert_eq!(t.broker.stop(sandbox.id()).await?.state, State::Stopped);
    fails(stranger.resume().await, ErrorCode::IdentityMismatch);
    fails(sandbox.as_member("ada")?.resume().await, ErrorCode::NotGranted);
    Ok(())
}

async fn a_backend_that_cannot_resume_refuses_to_stop(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let refusal = sandbox.stop().await.err();
    assert_eq!(refusal.is_none(), t.can(Capability::Resume), "{refusal:?}");
    if let Some(refusal) = refusal {
        assert!(
            refusal.code() == ErrorCode::Unsupported
                && refusal.message().contains(&t.target.backend)
        );
        assert_eq!(sh(&sandbox, "echo runs").await?, "runs\n");
    }
    Ok(())
}
