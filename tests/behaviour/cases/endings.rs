//! The ends of a command: its last output, its cap, its timeout, and the sandbox's own end.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use sandboxer_core::profile::Limit;
use sandboxer_core::{ExecResult, Progress, SnapKind};
use tokio::io::AsyncReadExt;
use tokio::sync::{Notify, SetOnce};

use crate::harness::*;

cases! {
    output_that_a_filter_still_holds_at_the_exit_arrives,
    a_slow_reader_gets_all_that_a_filter_holds,
    a_command_that_leaves_a_server_behind_returns,
    output_is_whole_by_default_and_an_unasked_cut_fails_check,
    two_floods_at_once_keep_within_the_window,
    a_timeout_lets_git_remove_its_lock,
    every_way_of_ending_a_command_asks_first,
    paused_time_is_not_charged_and_a_live_pause_is_kept,
    a_stalled_pause_is_ended_and_its_snapshot_fails,
    the_expiry_is_an_outcome_with_the_output_so_far,
    a_variable_is_as_it_was_meant,
}

async fn output_that_a_filter_still_holds_at_the_exit_arrives(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let argv =
        ["bash", "-c", "exec > >(tee log) 2> >(sort >&2); echo hello; echo b >&2; echo a >&2"];
    for _ in 0..10 {
        let waited = sandbox.spawn(argv).await?.wait().await?;
        for result in [sandbox.exec(argv).await?, waited] {
            assert_eq!([result.stdout_text(), result.stderr_text()], ["hello\n", "a\nb\n"]);
        }
    }
    let late = sandbox.exec(["bash", "-c", "exec > >(sleep 0.5; cat); echo late"]).await?;
    assert_eq!(late.stdout, b"late\n");
    let streamed = t.cli("exec", &[sandbox.id().as_str(), "--"]).args(argv).succeed().await?;
    assert_eq!(streamed, "hello\n");
    let failing = json!({"setup": [["bash", "-c", "exec > >(cat); echo why; exit 1"]]});
    let error = fails(t.create().overrides(failing).await, ErrorCode::SetupFailed);
    assert!(error.message().ends_with("\n  why"), "{error}");
    Ok(())
}

async fn a_slow_reader_gets_all_that_a_filter_holds(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let (writer, mut reader) = tokio::io::duplex(4096);
    // `tac` writes nothing until the command has exited, and then more than the window takes.
    let argv = ["bash", "-c", "exec > >(tac); seq 400000; touch done"];
    let read = async {
        appears(&sandbox, "done").await?;
        tokio::time::sleep(secs(3.0)).await;
        anyhow::Ok(reader.read_to_end(&mut Vec::new()).await?)
    };
    let (result, length) = tokio::join!(sandbox.exec(argv).stdout_to(writer).into_future(), read);
    assert!(result?.check()?.stdout.ends_with(b"\n2\n1\n"));
    assert_eq!(length?, 2_688_895);
    Ok(())
}

async fn a_command_that_leaves_a_server_behind_returns(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for server in ["sleep 600", "while echo log; do sleep 0.05; done", "timeout 60 yes >&2"] {
        let script = format!("echo started; ({server}) & echo $! >pid");
        let result = sandbox.exec(["sh", "-c", &script]).max_output(1000).await?.check()?;
        assert!(result.stdout.starts_with(b"started\n"));
        assert!(is_alive(&sandbox, "pid").await?);
    }
    Ok(())
}

async fn output_is_whole_by_default_and_an_unasked_cut_fails_check(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let all: String = (1..=500_000).map(|n| format!("{n}\n")).collect();
    assert!(sandbox.exec(["seq", "500000"]).await?.check()?.stdout == all.as_bytes());
    assert!(
        sandbox.spawn(["seq", "500000"]).await?.wait().await?.check()?.stdout == all.as_bytes()
    );

    let flood = ["head", "-c", "16777226", "/dev/zero"];
    let half = vec![0; 8 << 20];
    let marked = [&half[..], b"\n[... 10 bytes truncated ...]\n", &half].concat();
    let waited = sandbox.spawn(flood).await?.wait().await?;
    for result in [sandbox.exec(flood).await?, waited] {
        assert!(result.ok() && result.truncated && result.stdout == marked);
        assert_eq!(result.limits_reached, [Limit::MaxOutput]);
        let error = fails(result.check().map(drop), ErrorCode::CommandFailed);
        assert!(error.message().contains("set max_output"));
    }
    assert!(sandbox.exec(flood).max_output(16 << 20).await?.check()?.truncated);
    Ok(())
}

async fn two_floods_at_once_keep_within_the_window(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_concurrent", "3").await?;
    let script = "head -c 30000000 /dev/zero >&2 & head -c 30000000 /dev/zero; wait";
    let flood = || sandbox.exec(["sh", "-c", script]).max_output(0).into_future();
    let results: [ExecResult; 3] = tokio::try_join!(flood(), flood(), flood())?.into();
    for result in results {
        assert_eq!([result.stdout_total, result.stderr_total], [30_000_000; 2]);
    }
    Ok(())
}

async fn a_timeout_lets_git_remove_its_lock(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let prepare = "git init -q; git config user.name t; echo a >f; git add f; git commit -qm first; echo b >f; \
        mkdir -p .git/hooks; printf '#!/bin/sh\\nls .git/index.lock; sleep 600' >.git/hooks/pre-commit; \
        chmod +x .git/hooks/pre-commit";
    sh(&sandbox, prepare).await?;
    let result = sandbox.exec(["git", "commit", "-am", "second"]).timeout(secs(3.0)).await?;
    assert_eq!((result.outcome, &*result.stderr_text()), (Outcome::TimedOut, ".git/index.lock\n"));
    sh(&sandbox, "git commit -qam second --no-verify").await.map(drop)
}

async fn every_way_of_ending_a_command_asks_first(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    // It has stopped itself, so it has to be woken for its handler to run.
    let argv = ["sh", "-c", "trap 'echo tidied; exit 0' TERM; touch up; kill -STOP $$; sleep 600"];
    let up = async {
        while sandbox.stat("up").await.is_err() {
            tokio::time::sleep(secs(0.02)).await;
        }
    };
    let cancelled = sandbox.exec(argv).cancel_on(up).await?;
    let timed_out = sandbox.spawn(argv).timeout(secs(2.0)).await?.wait().await?;
    for (result, outcome) in [(cancelled, Outcome::Cancelled), (timed_out, Outcome::TimedOut)] {
        assert_eq!((result.outcome, &*result.stdout_text()), (outcome, "tidied\n"));
    }
    Ok(())
}

/// The pause is longer than the guest's lease on it, and than the host's grace after a timeout.
async fn paused_time_is_not_charged_and_a_live_pause_is_kept(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let background = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done"];
    let process = sandbox.spawn(background).timeout(secs(5.0)).await?;
    let script = format!("touch up; {}", background[2]);
    let exec = sandbox.exec(["sh", "-c", &script]).timeout(secs(5.0));
    let snapshot = async {
        appears(&sandbox, "up").await?;
        let held = std::sync::Once::new();
        let hold = move |_: Progress| held.call_once(|| std::thread::sleep(secs(22.0)));
        sandbox.snapshot().kind(SnapKind::Workspace).on_progress(hold).await?;
        anyhow::Ok(sandbox.write_file("go", "").await?)
    };
    let (result, ()) = tokio::try_join!(async { Ok(exec.await?) }, snapshot)?;
    assert_eq!([result.outcome, process.wait().await?.outcome], [Outcome::Exited; 2]);
    Ok(())
}

async fn a_stalled_pause_is_ended_and_its_snapshot_fails(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("file", "old").await?;
    let is_paused = std::sync::Arc::new(SetOnce::new());
    let (release, released) = channel::<()>();
    let released = Mutex::new(released);
    let report = {
        let is_paused = is_paused.clone();
        move |_: Progress| {
            let _ = is_paused.set(());
            let _ = released.lock().unwrap().recv();
        }
    };
    // A caller of its own, whose one thread then stands still as all do after Ctrl-Z.
    let caller = t.broker.attach(sandbox.id(), Default::default())?;
    let go_on = std::sync::Arc::new(Notify::new());
    let stalled = {
        let is_paused = is_paused.clone();
        let go_on = go_on.clone();
        let outer = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let snapshot = runtime.spawn(async move {
                caller.snapshot().kind(SnapKind::Workspace).on_progress(report).await
            });
            runtime.block_on(is_paused.wait());
            outer.block_on(go_on.notified());
            drop(release);
            anyhow::Ok(runtime.block_on(snapshot)?)
        })
    };
    is_paused.wait().await;
    let written = sh(&sandbox, "echo new >file").await;
    go_on.notify_one();
    written?;
    let error = fails(stalled.await??, ErrorCode::Conflict);
    assert!(error.message().contains("stalled"), "{error}");
    assert_eq!(t.broker.snapshots().await?, []);
    Ok(())
}

async fn the_expiry_is_an_outcome_with_the_output_so_far(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.when_busy", "wait").await?;
    let process = sandbox.spawn(["sleep", "600"]).await?;
    let running = sandbox.exec(["sh", "-c", "echo so far; touch up; sleep 600"]);
    let behind = async {
        appears(&sandbox, "up").await?;
        sandbox.set_ttl(secs(2.0)).await?;
        anyhow::Ok(sandbox.exec(["true"]).await)
    };
    let (result, behind, waited) =
        tokio::join!(running.into_future(), behind, process.wait().into_future());
    let result = result?;
    assert_eq!((result.outcome, &*result.stdout_text()), (Outcome::Expired, "so far\n"));
    assert!(fails(result.check(), ErrorCode::CommandFailed).message().contains("expiry"));
    fails(behind?, ErrorCode::Expired);
    fails(waited, ErrorCode::Expired);

    let mut run = t.cli("run", &["--ttl", "2", "--", "sleep", "600"]);
    let (code, _, stderr) = run.finish().await?;
    assert!(code == 124 && stderr.contains("expired"), "{code} {stderr}");
    Ok(())
}

async fn a_variable_is_as_it_was_meant(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("env.PATH", r#""/x:$PATH""#).set("env", "{V = 3.10}").await?;
    let said = sh(&sandbox, "echo $V $PATH").await?;
    assert!(said.starts_with("3.10 /x:/") && !said.contains('"'), "{said}");
    Ok(())
}
