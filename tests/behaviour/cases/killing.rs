//! A timeout or a cancel kills one command's whole family, and no other.

use std::io;

use crate::harness::*;

cases! {
    timeout_kills_a_child_that_left_the_session_and_spares_earlier_work,
    timeout_kills_an_orphan_with_no_environment,
    timeout_spares_a_concurrent_command,
    dropping_the_future_kills_the_family,
    a_cancel_gives_the_output_so_far,
    a_failing_callback_cancels_the_command,
    orphans_leave_no_zombies: Isolation,
    killing_everything_inside_harms_nothing: Isolation,
    a_storm_of_signals_does_not_end_the_guest: Isolation,
    a_workload_that_stops_every_process_cannot_hold_up_the_guest: Isolation,
    a_process_that_keeps_forking_is_caught: Isolation,
    a_process_that_sheds_its_mark_is_caught,
    a_splice_into_stdout_cannot_hold_up_the_guest: Confinement,
}

const FAMILY: &str = "trap '' TERM; echo before; setsid sleep 7001 & echo $! >left; sleep 7002 & echo $! >child; touch up; wait";

async fn family_is_gone(sandbox: &Sandbox) -> Result<()> {
    assert!(!is_alive(sandbox, "left").await? && !is_alive(sandbox, "child").await?);
    Ok(())
}

async fn timeout_kills_a_child_that_left_the_session_and_spares_earlier_work(
    t: &Fixture,
) -> Result<()> {
    let sandbox = t.create().set("exec.timeout", "1").await?;
    sh(&sandbox, "sleep 7000 & echo $! >earlier").await?;
    let result = sandbox.exec(["sh", "-c", FAMILY]).await?;
    assert_eq!(
        (result.outcome, result.exit_code, &result.stdout[..]),
        (Outcome::TimedOut, None, &b"before\n"[..])
    );
    assert!(result.duration >= secs(1.0));
    assert!(is_alive(&sandbox, "earlier").await?);
    family_is_gone(&sandbox).await
}

async fn timeout_kills_an_orphan_with_no_environment(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let script =
        "env -i setsid sh -c 'sleep 7001 </dev/null >/dev/null 2>&1 & echo $! >orphan'; sleep 7002";
    assert_eq!(
        sandbox.exec(["sh", "-c", script]).timeout(secs(1.0)).await?.outcome,
        Outcome::TimedOut
    );
    assert!(!is_alive(&sandbox, "orphan").await?);
    Ok(())
}

async fn timeout_spares_a_concurrent_command(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_concurrent", "2").await?;
    let patient = sandbox.exec(["sh", "-c", "until [ -e go ]; do sleep 0.05; done"]);
    let hasty = async {
        assert_eq!(
            sandbox.exec(["sleep", "7000"]).timeout(secs(0.2)).await?.outcome,
            Outcome::TimedOut
        );
        sandbox.write_file("go", "").await
    };
    assert!(tokio::try_join!(patient.into_future(), hasty)?.0.ok());
    Ok(())
}

async fn dropping_the_future_kills_the_family(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    tokio::select! {
        result = sandbox.exec(["sh", "-c", FAMILY]) => panic!("{result:?}"),
        up = appears(&sandbox, "up") => up?,
    }
    // At once, and with one slot: the next command must not find the sandbox busy.
    assert!(sandbox.exec(["true"]).await?.ok());
    family_is_gone(&sandbox).await
}

async fn a_cancel_gives_the_output_so_far(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let up = async {
        while sandbox.stat("up").await.is_err() {
            tokio::time::sleep(secs(0.02)).await;
        }
    };
    let result = sandbox.exec(["sh", "-c", FAMILY]).cancel_on(up).await?;
    assert_eq!((result.outcome, &result.stdout[..]), (Outcome::Cancelled, &b"before\n"[..]));
    family_is_gone(&sandbox).await
}

async fn a_failing_callback_cancels_the_command(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let exec = sandbox
        .exec(["sh", "-c", "echo $$ >pid; exec yes"])
        .on_stdout(|_| Err(io::Error::other("enough")));
    assert!(fails(exec.await, ErrorCode::Io).message().contains("enough"));
    assert!(!is_alive(&sandbox, "pid").await?);
    Ok(())
}

async fn orphans_leave_no_zombies(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    // Looked for while the command still runs, and from a program that does not reap.
    let count = "import time, pathlib; time.sleep(0.5)\n\
        print(sum(') Z ' in stat.read_text() for stat in pathlib.Path('/proc').glob('[0-9]*/stat')))";
    let script = "for i in $(seq 200); do (true &); done; exec python3 -c \"$0\"";
    assert_eq!(sandbox.exec(["sh", "-c", script, count]).await?.check()?.stdout_text(), "0\n");
    Ok(())
}

/// A sandbox in which a script may kill or fork freely.
async fn bounded(t: &Fixture) -> Result<Sandbox> {
    let limits = if !t.target.has(needs::FineLimits) {
        json!({"memory": "512MiB"})
    } else if t.can(Capability::Limits) {
        json!({"pids": 512, "memory": "512MiB"})
    } else {
        json!({})
    };
    Ok(t.create().overrides(json!({ "limits": limits })).await?)
}

/// Such a script, with limits that also hold where the sandbox can have none.
fn limited<'a>(sandbox: &'a Sandbox, script: &str) -> sandboxer_core::Exec<'a> {
    sandbox.exec(["prlimit", "--nproc=1024", "--cpu=60", "sh", "-c", script])
}

async fn killing_everything_inside_harms_nothing(t: &Fixture) -> Result<()> {
    let sandbox = bounded(t).await?;
    let script = "sleep 7000 & echo $! >victim; kill -9 -1; for n in $(seq 64); do kill -$n 1 $PPID; done; wait; exit 7";
    assert_eq!(limited(&sandbox, script).await?.exit_code, Some(7));
    assert!(!is_alive(&sandbox, "victim").await?);
    // Its family is still known afterwards.
    let result = limited(&sandbox, &format!("kill -9 -1; {FAMILY}")).timeout(secs(1.0)).await?;
    assert_eq!(result.outcome, Outcome::TimedOut);
    family_is_gone(&sandbox).await
}

/// Libc unblocks 32 or 33 in the threads that file calls start, and all three are of the kind that queues.
async fn a_storm_of_signals_does_not_end_the_guest(t: &Fixture) -> Result<()> {
    let sandbox = bounded(t).await?;
    limited(
        &sandbox,
        "(: >up; while :; do kill -9 1; kill -32 1; kill -33 1; kill -34 1; done) 2>/dev/null &",
    )
    .await?;
    appears(&sandbox, "up").await?;
    let mut calls = tokio::task::JoinSet::new();
    for sandbox in vec![sandbox.clone(); 32] {
        calls.spawn(async move { sandbox.write_file("file", pattern(300_000)).await });
    }
    calls.join_all().await.into_iter().collect::<Result<(), _>>()?;
    assert_ne!(sh(&sandbox, "bash -c 'ulimit -i'").await?, "0\n");
    Ok(())
}

async fn a_workload_that_stops_every_process_cannot_hold_up_the_guest(t: &Fixture) -> Result<()> {
    let sandbox = bounded(t).await?;
    limited(&sandbox, "(sleep 0.2; : >up; while :; do kill -STOP -1; done) 2>/dev/null &").await?;
    appears(&sandbox, "up").await?;
    for _ in 0..10 {
        // Each is stopped before or after its `exec`, or is lucky. All that matters is an answer.
        sandbox.exec(["true"]).timeout(secs(0.1)).await?;
    }
    Ok(())
}

async fn a_process_that_keeps_forking_is_caught(t: &Fixture) -> Result<()> {
    let sandbox = bounded(t).await?;
    // One process at a time, and for a bounded while, but never the same one for long.
    for leave_session in ["", "POSIX::setsid();"] {
        let hopper = format!(
            "use POSIX; open F, '>>hops'; $end = time + 20; \
             while (time < $end) {{ POSIX::_exit(0) if fork; {leave_session} syswrite F, '.' }}"
        );
        let result = limited(&sandbox, "perl -e \"$HOPPER\"; sleep 7000")
            .env("HOPPER", hopper)
            .timeout(secs(if t.target.is_slow() { 5.0 } else { 0.5 }))
            .await?;
        assert_eq!(result.outcome, Outcome::TimedOut);
        let hops = sandbox.stat("hops").await?.size;
        tokio::time::sleep(secs(0.3)).await;
        assert_eq!(sandbox.stat("hops").await?.size, hops);
    }
    Ok(())
}

async fn a_process_that_sheds_its_mark_is_caught(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let script = "ulimit -x 100; (setsid sleep 7001 & echo $! >orphan); sleep 7002";
    assert_eq!(
        sandbox.exec(["bash", "-c", script]).timeout(secs(1.0)).await?.outcome,
        Outcome::TimedOut
    );
    assert!(!is_alive(&sandbox, "orphan").await?);
    Ok(())
}

async fn a_splice_into_stdout_cannot_hold_up_the_guest(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for call in ["os.splice(a.fileno(), 1, 9)", "os.sendfile(1, a.fileno(), None, 9)"] {
        let script = format!(
            "import os, signal, socket, time\nsignal.alarm(40)\na, b = socket.socketpair(); b.send(b'x')\n\
             try:\n  while True: {call}\nexcept OSError: time.sleep(7000)"
        );
        assert_eq!(
            sandbox.exec(["python3", "-c", &script]).timeout(secs(0.5)).await?.outcome,
            Outcome::TimedOut
        );
    }
    Ok(())
}
