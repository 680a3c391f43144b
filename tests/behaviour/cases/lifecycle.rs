//! From create to gc.

use sandboxer_core::{Identity, build_reachability_report};

use crate::harness::*;

cases! {
    the_status_has_the_documented_shape,
    a_sandbox_stops_at_its_expiry_with_no_caller,
    expiry_cuts_a_running_command_short,
    set_ttl_moves_the_expiry_within_max_ttl,
    work_can_be_downloaded_after_the_expiry: Reopen,
    a_sandbox_that_was_killed_never_answers,
    destroy_removes_everything_and_can_be_repeated,
    a_call_that_races_a_destroy_is_told_of_the_destroy,
    gc_spares_what_runs_and_what_ended_lately,
    setup_runs_once_before_ready,
    a_failing_setup_leaves_only_its_record,
    a_cancelled_create_leaves_nothing,
    a_sandbox_outlives_the_thread_and_the_runtime_that_made_it,
}

async fn the_status_has_the_documented_shape(t: &Fixture) -> Result<()> {
    let status = t.create().ttl(secs(3600.0)).await?.status().await?;
    let keys =
        |value: Value| value.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    assert_eq!(
        keys(json!(status)),
        "sandbox_id state profile backend identity created_at expires_at workdir reachability execution enforced warnings withheld"
    );
    assert_eq!(
        keys(json!(build_reachability_report(&status))),
        "sandbox_id state reachability execution"
    );
    let more = match (t.target.has_layers, t.can(Capability::Accounts)) {
        (true, _) => " ids image",
        (false, true) => " ids",
        (false, false) => "",
    };
    assert_eq!(
        keys(json!(status.enforced)),
        format!("isolation network seccomp guest_protected limits{more}")
    );
    assert_eq!(
        json!(status.identity),
        json!({"actor": "user", "project": "default", "session_id": null, "run_id": null})
    );
    assert_eq!((status.state, &status.backend), (State::Ready, &t.target.backend));
    assert!(
        (3600..3700)
            .contains(&status.expires_at.unwrap().duration_since(status.created_at).as_secs())
    );
    assert_eq!(status.created_at.to_string().len(), "2026-01-02T03:04:05Z".len());
    let (mode, place) = match &*status.backend {
        "compose-ssh" | "vm-packer" => ("ssh", "ssh remote_dir ssh_command"),
        "namespace" if t.target.has_layers => ("owner-mediated", "pid"),
        "namespace" | "bwrap" | "local" => ("owner-mediated", "pid workspace_dir"),
        _ => ("owner-mediated", "engine name"),
    };
    assert_eq!(json!(status.execution), json!({"mode": mode, "owner_exec": true}));
    assert_eq!(keys(json!(status.reachability)), place);
    if t.can(Capability::Isolation) {
        assert_eq!(
            (json!(status.workdir), json!(status.enforced.network)),
            (
                json!("/workspace"),
                json!(if t.can(Capability::NoNetwork) { "none" } else { "open" })
            )
        );
        assert_eq!(status.warnings, [""; 0]);
    } else {
        assert_eq!(
            json!(status.enforced),
            json!({"isolation": "none", "network": "open", "seccomp": false, "guest_protected": false, "limits": {}})
        );
        assert!(status.warnings[0].contains("no isolation"));
    }
    Ok(())
}

async fn a_sandbox_stops_at_its_expiry_with_no_caller(t: &Fixture) -> Result<()> {
    // It must last until the sleeper has been seen, and a look into a machine is a login.
    let sandbox = t.create().ttl(secs(if t.target.is_slow() { 15.0 } else { 2.0 })).await?;
    let (id, sleeper) = (sandbox.id().clone(), Sleeper::start_in(&sandbox).await?);
    drop(sandbox);
    sleeper.ends().await?;
    assert_eq!(t.broker.get(&id).await?.state, State::Expired);
    let late = t.broker.attach(&id, Identity::default())?;
    fails(late.exec(["true"]).await, ErrorCode::Expired);
    fails(late.write_file("x", "").await, ErrorCode::Expired);
    fails(late.set_ttl(secs(60.0)).await, ErrorCode::Expired);
    Ok(())
}

async fn expiry_cuts_a_running_command_short(t: &Fixture) -> Result<()> {
    let sandbox = t.create().ttl(secs(1.0)).await?;
    // It did run, so this cannot be a refusal.
    assert_eq!(sandbox.exec(["sleep", "600"]).await?.outcome, Outcome::Expired);
    fails(sandbox.exec(["true"]).await, ErrorCode::Expired);
    Ok(())
}

async fn set_ttl_moves_the_expiry_within_max_ttl(t: &Fixture) -> Result<()> {
    let sandbox = t.create().ttl(secs(2.0)).set("max_ttl", "100").await?;
    let other = t.broker.attach(sandbox.id(), Identity::default())?;
    let before = sandbox.status().await?.expires_at;
    assert!(other.set_ttl(secs(60.0)).await?.expires_at > before);
    let sleeper = Sleeper::start_in(&sandbox).await?;
    sh(&sandbox, "sleep 2.5").await?;
    fails(sandbox.set_ttl(secs(99.0)).await, ErrorCode::InvalidRequest);
    other.set_ttl(secs(0.1)).await?;
    sleeper.ends().await?;
    fails(sandbox.exec(["true"]).await, ErrorCode::Expired);
    Ok(())
}

async fn work_can_be_downloaded_after_the_expiry(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("out/result", "precious").await?;
    sandbox.set_ttl(secs(0.1)).await?;
    reaches(t, sandbox.id().as_str(), State::Expired).await?;
    sandbox.download("out", t.path("saved")).await?;
    assert_eq!(std::fs::read(t.path("saved/result"))?, b"precious");
    fails(sandbox.exec(["true"]).await, ErrorCode::Expired);
    sandbox.destroy().await?;
    fails(sandbox.download("out", t.path("again")).await, ErrorCode::NotReady);
    Ok(())
}

async fn a_sandbox_that_was_killed_never_answers(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    kill_the_guest(t, &sandbox).await?;
    let error = sandbox.exec(["true"]).await.unwrap_err();
    assert!(matches!(error.code(), ErrorCode::ConnectionLost | ErrorCode::NotReady), "{error}");
    reaches(t, sandbox.id().as_str(), State::Stopped).await?;
    fails(sandbox.exec(["true"]).await, ErrorCode::NotReady);
    assert_eq!(sandbox.status().await?.reachability.pid, None);
    Ok(())
}

async fn destroy_removes_everything_and_can_be_repeated(t: &Fixture) -> Result<()> {
    let (sandbox, outside) = (t.create().await?, t.folder("outside", "touch keep").await?);
    let sleeper = Sleeper::start_in(&sandbox).await?;
    sh(&sandbox, "mkdir -p a/b ~/c && touch a/b/f ~/c/f && chmod 000 a/b ~/c && chmod 555 a")
        .await?;
    sandbox
        .exec(["ln".as_ref(), "-s".as_ref(), outside.as_os_str(), "link".as_ref()])
        .await?
        .check()?;
    sh(&sandbox, "python3 -c 'import os\nfor _ in range(5000): os.mkdir(\"deep\"); os.chdir(\"deep\")'; chmod 000 .").await?;

    tokio::try_join!(sandbox.destroy(), t.broker.destroy(sandbox.id()))?;
    assert!(!sleeper.is_running() && outside.join("keep").exists());
    sandbox.destroy().await?;
    assert_eq!(sandbox.status().await?.state, State::Destroyed);
    fails(sandbox.exec(["true"]).await, ErrorCode::NotReady);
    assert_eq!(
        t.shell("ls -A").current_dir(t.folder_of(&sandbox)).succeed().await?,
        "audit.jsonl\nrecord.json\n"
    );
    Ok(())
}

async fn a_call_that_races_a_destroy_is_told_of_the_destroy(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    // Removing these keeps the destroy busy after the guest has gone.
    sh(&sandbox, "seq 2000 | xargs touch").await?;
    let first_failure = async {
        loop {
            if let Err(error) = sandbox.stat(".").await {
                return error;
            }
        }
    };
    let (error, destroyed) = tokio::join!(first_failure, t.broker.destroy(sandbox.id()));
    destroyed?;
    assert!(error.message().ends_with("was destroyed"), "{error}");
    Ok(())
}

async fn gc_spares_what_runs_and_what_ended_lately(t: &Fixture) -> Result<()> {
    let (running, destroyed, expired) =
        (t.create().await?, t.create().await?, t.create().ttl(secs(0.1)).await?);
    destroyed.destroy().await?;
    reaches(t, expired.id().as_str(), State::Expired).await?;
    let mut ended = vec![destroyed.id().clone(), expired.id().clone()];
    ended.sort();

    assert_eq!(t.broker.gc().await?.removed, []);
    assert_eq!(t.broker.gc().older_than(secs(0.0)).dry_run(true).await?.removed, ended);
    assert_eq!(t.leftovers().len(), 3);
    assert_eq!(t.broker.gc().older_than(secs(0.0)).await?.removed, ended);
    assert_eq!(t.leftovers(), [running.id().as_str()]);
    assert!(running.exec(["true"]).await?.ok());
    fails(expired.exec(["true"]).await, ErrorCode::SandboxNotFound);
    Ok(())
}

async fn setup_runs_once_before_ready(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "echo copied >log").await?;
    let setup =
        json!([["sh", "-c", "echo $STEP >>log"], ["sh", "-c", "sleep 2.5; echo second >>log"]]);
    // The time to live starts only afterwards.
    let sandbox = t
        .create()
        .repo(repo)
        .ttl(secs(2.0))
        .overrides(json!({ "setup": setup, "env": {"STEP": "first"} }))
        .await?;
    assert_eq!(sandbox.read_text("log").await?, "copied\nfirst\nsecond\n");
    Ok(())
}

async fn a_failing_setup_leaves_only_its_record(t: &Fixture) -> Result<()> {
    let sleeper = Sleeper::new();
    let script =
        format!("setsid {} & sleep 0.2; echo no such package >&2; exit 3", sleeper.command());
    let error = fails(
        t.create().overrides(json!({ "setup": [["sh", "-c", script]] })).await,
        ErrorCode::SetupFailed,
    );
    assert!(error.message().ends_with("exited with 3\n  no such package"), "{error}");
    assert!(!sleeper.is_running());
    let status = t.broker.list().await?.remove(0);
    assert_eq!((status.state, status.reason.as_deref()), (State::Failed, Some("setup_failed")));
    fails(
        t.create().overrides(json!({ "setup": [["no-such-program"]] })).await,
        ErrorCode::SetupFailed,
    );
    t.broker.gc().older_than(secs(0.0)).await?;
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn a_cancelled_create_leaves_nothing(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "for i in $(seq 300); do echo $i >$i; done").await?;
    let sleeper = Sleeper::new();
    let create = || {
        t.create()
            .repo(&repo)
            .detach(true)
            .overrides(json!({ "setup": [["sh", "-c", sleeper.command()]] }))
    };
    for millis in [0, 1, 2, 3, 5, 8, 20, 100] {
        let delay = std::time::Duration::from_millis(millis);
        assert!(tokio::time::timeout(delay, create()).await.is_err());
        fails(create().cancel_on(tokio::time::sleep(delay)).await, ErrorCode::Cancelled);
    }
    let collected = async || {
        Ok(t.broker.gc().older_than(secs(0.0)).await?.failed.is_empty() && t.leftovers().is_empty())
    };
    eventually("gc left nothing", collected).await?;
    assert!(!sleeper.is_running());
    Ok(())
}

async fn a_sandbox_outlives_the_thread_and_the_runtime_that_made_it(t: &Fixture) -> Result<()> {
    let create = t.create();
    let thread = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(create.into_future())
    });
    let sandbox = thread.join().unwrap()?;
    assert_eq!(sh(&sandbox, "sleep 0.2; echo alive").await?, "alive\n");
    Ok(())
}

pub async fn kill_the_guest(t: &Fixture, sandbox: &Sandbox) -> Result<()> {
    let place = sandbox.status().await?.reachability;
    let kill = std::env::var("SANDBOXER_TEST_KILL").unwrap_or_else(|_| match place.pid {
        Some(guest) => format!("kill -KILL {guest}"),
        None => format!("{} kill {}", place.engine.unwrap(), place.name.unwrap()),
    });
    t.shell(&kill).arg(sandbox.id().as_str()).succeed().await?;
    Ok(())
}
