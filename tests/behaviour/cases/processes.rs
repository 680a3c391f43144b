//! Several processes around one sandbox, and what their deaths do to it.

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;

use crate::harness::*;

cases! {
    a_detached_sandbox_outlives_its_creator,
    a_sandbox_stops_when_its_creator_is_killed,
    a_creator_that_is_killed_in_setup_leaves_only_what_gc_removes,
    a_caller_that_is_interrupted_or_killed_takes_its_command_along,
    four_processes_make_eight_sandboxes_each,
    a_caller_that_ignores_sigchld_gets_the_right_result,
}

fn signal(child: &Child, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal)?)
}

async fn a_detached_sandbox_outlives_its_creator(t: &Fixture) -> Result<()> {
    let identity = [
        "--actor",
        "agt",
        "--project",
        "harness",
        "--session-id",
        "session-123",
        "--run-id",
        "run-456",
    ];
    t.folder("repo", "echo hello >file").await?;
    let status = t.cli("create", &["--input", "repo=repo"]).args(identity).json().await?;
    let id = status["sandbox_id"].as_str().unwrap();
    assert_eq!(
        t.cli("exec", &[id]).args(identity).args(["--", "cat", "file"]).succeed().await?,
        "hello\n"
    );
    let from_env = [
        ("ACTOR", "agt"),
        ("PROJECT", "harness"),
        ("SESSION_ID", "session-123"),
        ("RUN_ID", "run-456"),
    ];
    t.cli("exec", &[id, "true"])
        .envs(from_env.map(|(name, value)| (format!("SANDBOXER_{name}"), value)))
        .succeed()
        .await?;
    let (code, _, stderr) = t.cli("exec", &[id, "true"]).finish().await?;
    assert!(code == 125 && stderr.contains("identity_mismatch"), "{stderr}");
    Ok(())
}

async fn a_sandbox_stops_when_its_creator_is_killed(t: &Fixture) -> Result<()> {
    let sleeper = Sleeper::new();
    let mut creator = t
        .cli("run", &["sh", "-c", &format!("echo work >file; setsid {} & wait", sleeper.command())])
        .spawn()?;
    sleeper.starts().await?;
    creator.kill().await?;
    sleeper.ends().await?;
    let id = t.leftovers().remove(0);
    reaches(t, &id, State::Stopped).await?;
    assert_eq!(t.broker.get(&id).await?.reason.as_deref(), Some("creator_exited"));
    if t.can(Capability::Reopen) {
        t.cli("pull", &[&id, "file", "saved"]).succeed().await?;
        assert_eq!(std::fs::read(t.path("saved"))?, b"work\n");
    }
    t.broker.gc().older_than(secs(0.0)).await?;
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn a_creator_that_is_killed_in_setup_leaves_only_what_gc_removes(t: &Fixture) -> Result<()> {
    let sleeper = Sleeper::new();
    let setup = format!("setup={}", json!([["sh", "-c", sleeper.command()]]));
    let mut creator = t.cli("create", &["--set", &setup]).spawn()?;
    sleeper.starts().await?;
    creator.kill().await?;
    sleeper.ends().await?;
    assert_eq!(t.broker.list().await?[0].state, State::Failed);
    assert_eq!(t.broker.gc().await?.removed.len(), 1);
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn a_caller_that_is_interrupted_or_killed_takes_its_command_along(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let bystander = Sleeper::start_in(&sandbox).await?;
    for (sent, code, outcome) in
        [(Signal::INT, Some(130), "cancelled"), (Signal::KILL, None, "unfinished")]
    {
        let sleeper = Sleeper::new();
        let script = format!("setsid {} & wait", sleeper.command());
        let mut caller = t.cli("exec", &[sandbox.id().as_str(), "sh", "-c", &script]).spawn()?;
        sleeper.starts().await?;
        signal(&caller, sent)?;
        assert_eq!(caller.wait().await?.code(), code);
        assert_eq!(t.broker.audit(sandbox.id()).await?.pop().unwrap().outcome, outcome);
        assert!(sandbox.exec(["true"]).await?.ok());
        assert!(!sleeper.is_running() && bystander.is_running());
    }
    Ok(())
}

async fn four_processes_make_eight_sandboxes_each(t: &Fixture) -> Result<()> {
    let eight = async || {
        for _ in 0..8 {
            let status = t.cli("create", &[]).json().await?;
            t.cli("exec", &[status["sandbox_id"].as_str().unwrap(), "true"]).succeed().await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(eight(), eight(), eight(), eight())?;
    assert_eq!(t.broker.list().state(State::Ready).await?.len(), 32);
    Ok(())
}

async fn a_caller_that_ignores_sigchld_gets_the_right_result(t: &Fixture) -> Result<()> {
    let cli = t.cli("run", &["sh", "-c", "grep SigIgn /proc/self/status; exit 7"]);
    let mut ignoring = t.shell("exec env --ignore-signal=CHLD,INT,PIPE \"$@\"");
    ignoring.arg("sh").arg(cli.as_std().get_program()).args(cli.as_std().get_args());
    let (code, stdout, stderr) = ignoring.finish().await?;
    assert_eq!((code, stdout.as_str()), (7, "SigIgn:\t0000000000000000\n"), "{stderr}");
    Ok(())
}
