//! Background processes and terminals.

use sandboxer_core::{OutputStream, Process};

use crate::harness::*;

cases! {
    a_process_takes_input_and_ends_with_a_result,
    it_outlasts_its_caller_and_takes_no_slot,
    the_ring_never_blocks_and_tells_of_loss,
    a_wait_that_runs_out_kills_nothing,
    signals_and_timeouts_reach_the_right_processes,
    only_so_many_run_at_once,
    a_terminal_has_a_size_and_job_control,
    the_last_line_always_arrives,
    an_attached_process_loses_nothing_and_ends_with_its_handle,
    a_flood_holds_up_no_exec,
    the_shell_verb_feels_like_ssh,
}

/// Reads until `text` has come, and gives all that has.
pub async fn sees(process: &Process, text: &str) -> Result<String> {
    let mut seen = String::new();
    while !seen.contains(text) {
        let chunk = process
            .read()
            .timeout(secs(30.0))
            .await
            .with_context(|| format!("{text:?} is not in {seen:?}"))?;
        anyhow::ensure!(!chunk.data.is_empty(), "it ended, and {text:?} is not in {seen:?}");
        seen += &String::from_utf8_lossy(&chunk.data);
    }
    Ok(seen)
}

async fn read_all(process: &Process) -> Result<(Vec<u8>, u64)> {
    let (mut all, mut lost) = (Vec::new(), 0);
    loop {
        let chunk = process.read().await?;
        lost += chunk.lost;
        if chunk.data.is_empty() {
            return Ok((all, lost));
        }
        all.extend(chunk.data);
    }
}

async fn a_process_takes_input_and_ends_with_a_result(t: &Fixture) -> Result<()> {
    let (sandbox, input) = (t.create().await?, pattern(700_000));
    fails(sandbox.spawn(["missing"]).await, ErrorCode::ProgramNotFound);
    fails(sandbox.spawn(["true"]).env("A_TOKEN", "").await, ErrorCode::CredentialRefused);
    let process =
        sandbox.spawn(["sh", "-c", "cat; echo $A $PWD >&2; exit 3"]).env("A", "b").cwd("/").await?;
    process.write(input.clone()).await?;
    assert_eq!(process.poll().await?, None);
    process.close_stdin().await?;
    fails(process.write("more").await, ErrorCode::Io);
    fails(process.resize(1, 1).await, ErrorCode::InvalidRequest);
    assert!(read_all(&process).await? == (input.clone(), 0));
    assert_eq!(process.read().stream(OutputStream::Stderr).await?.data, b"b /\n");
    let result = process.wait().await?;
    assert!(result.exit_code == Some(3) && result.stdout == input && !result.truncated);
    assert_eq!(process.poll().await?, Some(result));
    Ok(())
}

async fn it_outlasts_its_caller_and_takes_no_slot(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let id = sandbox.id().as_str();
    let started = t
        .cli("spawn", &[id, "--", "sh", "-c", "echo early; read line; echo $line; exit 4"])
        .json()
        .await?;
    sh(&sandbox, "true").await?;
    let [process] = &sandbox.processes().await?[..] else { panic!() };
    assert_eq!((json!(process.info()), &*process.info().argv[0]), (started, "sh"));
    sees(process, "early\n").await?;
    let attached =
        t.shell(&format!("echo late | sandboxer attach {id} {}", process.id())).finish().await?;
    assert_eq!(attached, (4, "early\nlate\n".into(), String::new()));
    assert_eq!(read_all(process).await?.0, b"late\n");
    for unknown in ["proc-9", "proc-01", "", "../x"] {
        fails(sandbox.process(unknown).await, ErrorCode::ProcessNotFound);
    }
    Ok(())
}

async fn the_ring_never_blocks_and_tells_of_loss(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_output", "10000").await?;
    let process = sandbox.spawn(["seq", "2000000"]).await?;
    let (result, plain) = (process.wait().await?, sandbox.exec(["seq", "2000000"]).await?);
    assert_eq!((result.stdout_total, result.stdout_text()), (14_888_896, plain.stdout_text()));
    for reader in [sandbox.process(process.id()).await?, process] {
        let (kept, lost) = read_all(&reader).await?;
        assert!((kept.len(), lost) == (10_000, 14_878_896) && kept.ends_with(b"\n2000000\n"));
    }
    Ok(())
}

async fn a_wait_that_runs_out_kills_nothing(t: &Fixture) -> Result<()> {
    let process = t.create().await?.spawn(["cat"]).await?;
    fails(process.wait().timeout(secs(0.05)).await, ErrorCode::WaitTimeout);
    fails(process.read().timeout(secs(0.0)).await, ErrorCode::WaitTimeout);
    assert!(tokio::time::timeout(secs(0.05), process.read()).await.is_err());
    process.write("still here").await?;
    assert_eq!(process.read().await?.data, b"still here");
    Ok(())
}

async fn signals_and_timeouts_reach_the_right_processes(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.timeout", "1s").await?;
    let (bystander, sleeper) = (sandbox.spawn(["sleep", "600"]).await?, Sleeper::new());
    let script = format!(
        "trap 'echo caught' TERM; setsid {} & echo ready; while :; do sleep 1; done",
        sleeper.command()
    );
    let process = sandbox.spawn(["sh", "-c", &script]).await?;
    sleeper.starts().await?;
    process.kill(15).await?;
    sees(&process, "caught").await?;
    fails(process.kill(99).await, ErrorCode::InvalidRequest);
    assert!(sleeper.is_running());
    process.kill(9).await?;
    assert!(!sleeper.is_running());
    assert_eq!(process.poll().await?.context("it runs")?.signal, Some(9));
    process.kill(9).await?;

    let timed = sandbox.spawn(["sh", "-c", &script]).timeout(secs(1.2)).await?;
    assert_eq!((timed.wait().await?.outcome, sleeper.is_running()), (Outcome::TimedOut, false));
    assert_eq!(bystander.poll().await?, None);
    Ok(())
}

async fn only_so_many_run_at_once(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_background", "1").await?;
    let first = sandbox.spawn(["cat"]).await?;
    assert!(
        fails(sandbox.spawn(["cat"]).await, ErrorCode::Busy)
            .hint()
            .unwrap()
            .contains("max_background")
    );
    first.kill(9).await?;
    let second = sandbox.spawn(["cat"]).await?;
    sandbox.destroy().await?;
    fails(second.wait().await, ErrorCode::NotReady);
    Ok(())
}

async fn a_terminal_has_a_size_and_job_control(t: &Fixture) -> Result<()> {
    let (sandbox, sleeper) = (t.create().await?, Sleeper::new());
    fails(sandbox.spawn(["sh"]).pty(0, 80).await, ErrorCode::InvalidRequest);
    let shell = sandbox.spawn(["bash", "--norc"]).pty(24, 80).await?;
    shell.resize(40, 120).await?;
    shell.write("echo [$(stty size) $TERM] >$(tty)\n").await?;
    sees(&shell, "[40 120 xterm-256color]").await?;

    shell.write(sleeper.command() + "\n").await?;
    sleeper.starts().await?;
    // Standing still for a snapshot must not look like a Ctrl-Z.
    sandbox.snapshot().kind(sandboxer_core::SnapKind::Workspace).await?;
    shell.write("\x03").await?;
    sleeper.ends().await?;
    shell.write(sleeper.command() + "\n").await?;
    sleeper.starts().await?;
    shell.write("\x1a").await?;
    sees(&shell, "Stopped").await?;
    shell.write("kill -9 %1; wait %1; echo $((6 * 7))\n").await?;
    sees(&shell, "42\r\n").await?;
    shell.write("jobs; exit 5\n").await?;
    assert_eq!(shell.wait().await?.exit_code, Some(5));
    Ok(())
}

async fn the_last_line_always_arrives(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for _ in 0..20 {
        let (all, lost) =
            read_all(&sandbox.spawn(["seq", "1", "20000"]).pty(24, 80).await?).await?;
        assert!((all.len(), lost) == (128_894, 0) && all.ends_with(b"\n20000\r\n"));
    }
    Ok(())
}

async fn an_attached_process_loses_nothing_and_ends_with_its_handle(t: &Fixture) -> Result<()> {
    let (sandbox, sleeper) = (t.create().set("exec.max_output", "10000").await?, Sleeper::new());
    let process = sandbox.spawn(["seq", "2000000"]).attached(true).await?;
    fails(process.wait().timeout(secs(0.3)).await, ErrorCode::WaitTimeout);
    assert_eq!(read_all(&process).await.map(|(all, lost)| (all.len(), lost))?, (14_888_896, 0));
    let other = sandbox.spawn(["sh", "-c", &sleeper.command()]).attached(true).await?;
    sleeper.starts().await?;
    drop((process, other));
    sleeper.ends().await?;
    eventually("both were forgotten", async || Ok(sandbox.processes().await?.is_empty())).await
}

async fn a_flood_holds_up_no_exec(t: &Fixture) -> Result<()> {
    // The terminal of an emulated machine is too slow to fill a ring of the default size.
    let sandbox = t.create().set("exec.max_output", "256KiB").await?;
    let (flood, deaf) =
        (sandbox.spawn(["yes"]).pty(24, 80).await?, sandbox.spawn(["sleep", "600"]).await?);
    let work = async {
        for _ in 0..20 {
            sh(&sandbox, "true").await?;
        }
        eventually("the ring overflowed", async || {
            Ok(sandbox.process(flood.id()).await?.read().await?.lost > 0)
        })
        .await
    };
    tokio::select! {
        done = work => done?,
        written = deaf.write(pattern(50 << 20)) => panic!("nothing should have taken that: {written:?}"),
    }
    flood.write("\x03").await?;
    assert_eq!(flood.wait().await?.signal, Some(2));
    Ok(())
}

async fn the_shell_verb_feels_like_ssh(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    std::fs::write(t.path("drive.py"), include_str!("../scripts/drive_terminal.py"))?;
    t.shell(&format!("python3 drive.py {} \"$SELF\" {}", sandbox.id(), role::CLI))
        .succeed()
        .await?;
    let piped = t
        .shell(&format!(
            "echo typed | sandboxer exec -t {} -- sh -c 'tty -s && cat >file; exit 7'",
            sandbox.id()
        ))
        .finish()
        .await?;
    assert_eq!((piped.0, sandbox.read_text("file").await?), (7, "typed\n".into()));
    let mut script = t.shell(&format!("echo 'cat file' | sandboxer shell {}", sandbox.id()));
    assert_eq!(script.succeed().await?, "typed\n");
    Ok(())
}
