//! A state directory that is copied, moved, or shared with another host.

use std::path::Path;

use sandboxer_core::{Broker, Identity};

use crate::harness::*;

cases! {
    nothing_done_in_a_copy_of_the_state_touches_the_original,
    a_copy_is_told_from_an_original_that_has_since_moved: Isolation,
    a_moved_state_directory_keeps_working: Isolation,
    a_sandbox_of_another_host_is_shown_and_left_alone,
}

fn broker_at(path: &Path) -> Result<Broker> {
    Ok(Broker::builder().state_dir(path).build()?)
}

async fn with_work(t: &Fixture) -> Result<(Sandbox, Sleeper)> {
    let sandbox = t.create().detach(true).await?;
    sandbox.write_file("work", "kept").await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    Ok((sandbox, sleeper))
}

async fn is_untouched(broker: &Broker, sandbox: &Sandbox, sleeper: &Sleeper) -> Result<()> {
    let afresh = broker.attach(sandbox.id(), Identity::default())?;
    assert_eq!(afresh.status().await?.state, State::Ready);
    assert_eq!(sh(&afresh, "cat work").await?, "kept");
    assert!(sleeper.is_running());
    Ok(())
}

/// An image's files have ids from the caller's range, and the kernel makes an overlay's `work` with mode 0. An
/// ordinary user can read either only in a user namespace.
async fn as_every_owner(t: &Fixture, script: &str) -> Result<()> {
    let mut shell = if rustix::process::geteuid().is_root() || !t.target.has_layers {
        t.shell(script)
    } else if t.target.has(needs::RangeOfIds) {
        t.shell_under(&["unshare", "--map-auto", "--map-root-user"], script)
    } else {
        t.shell_under(&["unshare", "--map-root-user"], script)
    };
    shell.succeed().await.map(drop)
}

async fn nothing_done_in_a_copy_of_the_state_touches_the_original(t: &Fixture) -> Result<()> {
    let (sandbox, sleeper) = with_work(t).await?;
    as_every_owner(t, "for copy in one two; do cp -a \"$SANDBOXER_STATE_DIR\" $copy; done").await?;

    let copy = broker_at(&t.path("one"))?;
    assert_eq!(copy.get(sandbox.id()).await?.reason.as_deref(), Some("copied"));
    let copied = copy.attach(sandbox.id(), Identity::default())?;
    fails(copied.exec(["true"]).await, ErrorCode::NotReady);
    let pulled = copied.download("work", t.path("work")).await;
    let is_on_this_host = sandbox.status().await?.reachability.workspace_dir.is_some();
    assert_eq!(pulled.is_ok(), is_on_this_host || t.target.has_layers);
    copied.destroy().await?;
    assert_eq!(copied.status().await?.state, State::Destroyed);

    for name in ["one", "two"] {
        broker_at(&t.path(name))?.gc().older_than(secs(0.0)).await?;
    }
    is_untouched(&t.broker, &sandbox, &sleeper).await
}

async fn a_copy_is_told_from_an_original_that_has_since_moved(t: &Fixture) -> Result<()> {
    let (sandbox, sleeper) = with_work(t).await?;
    let swap = "mv \"$SANDBOXER_STATE_DIR\" moved; cp -a moved \"$SANDBOXER_STATE_DIR\"";
    as_every_owner(t, swap).await?;
    let original = broker_at(&t.path("moved"))?;
    t.broker.destroy(sandbox.id()).await?;
    t.broker.gc().older_than(secs(0.0)).await?;
    let untouched = is_untouched(&original, &sandbox, &sleeper).await;
    original.destroy(sandbox.id()).await?;
    untouched
}

async fn a_moved_state_directory_keeps_working(t: &Fixture) -> Result<()> {
    let (sandbox, sleeper) = with_work(t).await?;
    t.shell("mv \"$SANDBOXER_STATE_DIR\" moved").succeed().await?;
    let moved = broker_at(&t.path("moved"))?;
    t.broker.gc().older_than(secs(0.0)).await?;
    is_untouched(&moved, &sandbox, &sleeper).await?;
    let workspace = moved.get(sandbox.id()).await?.reachability.workspace_dir;
    assert!(workspace.is_none_or(|folder| folder.join("work").exists()));

    // As `mv` does it between filesystems.
    let back = r#"rm -rf "$SANDBOXER_STATE_DIR"; cp -a moved "$SANDBOXER_STATE_DIR"; rm -rf moved"#;
    as_every_owner(t, back).await?;
    t.broker.destroy(sandbox.id()).await?;
    sleeper.ends().await
}

async fn a_sandbox_of_another_host_is_shown_and_left_alone(t: &Fixture) -> Result<()> {
    let (sandbox, sleeper) = with_work(t).await?;
    let record = t.folder_of(&sandbox).join("record.json");
    let before = std::fs::read(&record)?;
    let elsewhere = |script: &str| {
        let flags = if rustix::process::geteuid().is_root() { "-mu" } else { "-Urmu" };
        let become_another = "echo another >boot; mount --bind boot /proc/sys/kernel/random/boot_id
            python3 -c 'import socket; socket.sethostname(\"another\")'";
        let mut shell = t.shell_under(&["unshare", flags], &format!("{become_another}\n{script}"));
        shell.arg(sandbox.id().as_str());
        shell
    };
    let our_name = std::fs::read_to_string("/proc/sys/kernel/hostname")?;

    let listed = elsewhere("sandboxer list").json().await?;
    assert_eq!(listed[0]["state"], "ready");
    assert_eq!(listed[0]["host"], our_name.trim());
    assert_eq!(elsewhere("sandboxer gc --older-than 0").json().await?["removed"], json!([]));
    let refusal = elsewhere("sandboxer destroy $0 || true").json().await?;
    assert_eq!(refusal["error"]["code"], "unsupported");
    assert_eq!(std::fs::read(&record)?, before);
    assert_eq!(sandbox.status().await?.host, None);
    is_untouched(&t.broker, &sandbox, &sleeper).await?;

    let mut renamed = elsewhere("sandboxer get $0");
    let status = renamed.env("SANDBOXER_FORMER_HOST", our_name.trim()).json().await?;
    assert_eq!(status["host"], Value::Null);
    Ok(std::fs::write(record, before)?)
}
