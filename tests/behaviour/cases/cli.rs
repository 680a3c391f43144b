//! The command line.

use crate::harness::*;

cases! {
    run_tests_a_python_project_and_destroys_the_sandbox,
    the_exit_code_tells_the_commands_end_from_ours,
    json_gives_the_result_or_the_error,
    stdin_is_passed_only_when_asked,
    a_reader_that_leaves_ends_the_command,
    an_interrupted_run_destroys_its_sandbox,
    a_signal_ends_an_exec_whose_output_nobody_reads,
    verbs_print_json_to_a_pipe,
    verbs_print_tables_to_a_terminal,
    errors_and_wrong_usage_have_their_own_codes,
    profiles_are_found_by_name_or_path_and_never_in_the_repo,
}

async fn run_tests_a_python_project_and_destroys_the_sandbox(t: &Fixture) -> Result<()> {
    let test = "import unittest\nclass T(unittest.TestCase):\n  def test(self): open('written', 'w').close()";
    let repo = t.folder("repo", &format!("echo \"{test}\" >test_it.py")).await?;
    let (code, _, stderr) = t
        .shell("sandboxer run --repo . -- python3 -m unittest")
        .current_dir(&repo)
        .finish()
        .await?;
    assert!(code == 0 && stderr.contains("Ran 1 test"), "{stderr}");
    assert_eq!(repo.read_dir()?.count(), 1);
    assert_eq!(t.broker.list().await?[0].state, State::Destroyed);
    Ok(())
}

async fn the_exit_code_tells_the_commands_end_from_ours(t: &Fixture) -> Result<()> {
    for (args, expected) in [
        (&["sh", "-c", "exit 3"][..], 3),
        (&["sh", "-c", "kill -TERM $$"], 143),
        (&["--timeout", "0.1", "sleep", "600"], 124),
        (&["/etc/passwd"], 126),
        (&["--cwd", "missing", "true"], 126),
        (&["no-such-program"], 127),
        (&["--repo", "missing", "true"], 125),
        (&["--env", "A_TOKEN=x", "true"], 125),
        (&["--credential-route", "unknown", "true"], 125),
        (&["--no-such-flag", "true"], 125),
        (&[], 125),
        (&["--help"], 0),
    ] {
        assert_eq!(t.cli("run", args).finish().await?.0, expected, "{args:?}");
    }
    Ok(())
}

async fn json_gives_the_result_or_the_error(t: &Fixture) -> Result<()> {
    let script = r#"printf '\377%s' "$A$B"; echo e >&2; exit 3"#;
    let mut run = t.cli("run", &["--json", "--env", "A=a=1", "-e", "B", "--", "sh", "-c", script]);
    let (code, stdout, stderr) = run.env("B", "b").finish().await?;
    let mut result: Value = serde_json::from_str(&stdout)?;
    assert!(result["duration"].take().is_f64());
    let expected = json!({
        "outcome": "exited", "exit_code": 3, "signal": null, "stdout": "\u{fffd}a=1b", "stdout_base64": "/2E9MWI=",
        "stderr": "e\n", "stdout_total": 5, "stderr_total": 2, "truncated": false, "duration": null,
    });
    assert_eq!((code, result, stderr.as_str()), (3, expected, ""));
    let (code, stdout, _) = t.cli("run", &["--json", "nothing"]).finish().await?;
    assert_eq!(
        (code, &serde_json::from_str::<Value>(&stdout)?["error"]["code"]),
        (127, &json!("program_not_found"))
    );
    Ok(())
}

async fn stdin_is_passed_only_when_asked(t: &Fixture) -> Result<()> {
    assert_eq!(
        t.shell("echo in | sandboxer run cat; echo again | sandboxer run -i cat").succeed().await?,
        "again\n"
    );
    // A stdin that never ends holds up neither form.
    for args in [&["echo", "hi"][..], &["-i", "echo", "hi"]] {
        let mut run = t
            .cli("run", args)
            .stdin(std::process::Stdio::piped())
            .stdout(std::process::Stdio::piped())
            .spawn()?;
        let _open = run.stdin.take();
        assert_eq!(run.wait_with_output().await?.stdout, b"hi\n");
    }
    Ok(())
}

async fn a_reader_that_leaves_ends_the_command(t: &Fixture) -> Result<()> {
    let (_, stdout, stderr) =
        t.shell("(sandboxer run yes || echo $? >&2) | head -1").finish().await?;
    assert_eq!((stdout.as_str(), stderr.as_str()), ("y\n", "141\n"));
    Ok(())
}

async fn an_interrupted_run_destroys_its_sandbox(t: &Fixture) -> Result<()> {
    let sleeper = Sleeper::new();
    let mut run = t.cli("run", &["sh", "-c", &sleeper.command()]).spawn()?;
    sleeper.starts().await?;
    let pid = rustix::process::Pid::from_raw(run.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
    assert_eq!(run.wait().await?.code(), Some(143));
    assert_eq!(t.broker.list().await?[0].state, State::Destroyed);
    Ok(())
}

async fn a_signal_ends_an_exec_whose_output_nobody_reads(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for flag in ["--merge-stderr", "--json"] {
        let sleeper = Sleeper::new();
        // This is more than a pipe holds, and less than the guest takes on without a reader.
        let script = format!("head -c 100000 /dev/zero; {}", sleeper.command());
        let mut exec = t
            .cli("exec", &[sandbox.id().as_str(), flag, "sh", "-c", &script])
            .stdout(std::process::Stdio::piped())
            .spawn()?;
        sleeper.starts().await?;
        let pid = rustix::process::Pid::from_raw(exec.id().unwrap() as i32).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
        let status = tokio::time::timeout(secs(30.0), exec.wait()).await??;
        assert_eq!(status.code(), Some(143), "{flag}");
        sleeper.ends().await?;
    }
    Ok(())
}

async fn verbs_print_json_to_a_pipe(t: &Fixture) -> Result<()> {
    let created = t
        .cli("create", &["--profile", "profile.agent-dev", "--ttl", "1h", "--project", "p"])
        .json()
        .await?;
    let id = created["sandbox_id"].as_str().unwrap();
    assert_eq!(created["profile"], "profile.agent-dev");
    assert_eq!(t.cli("get", &[id]).json().await?, created);
    assert_eq!(
        t.cli("list", &["--state", "ready", "--project", "p"]).json().await?,
        json!([created])
    );
    assert_eq!(t.cli("reachability", &[id]).json().await?["reachability"], created["reachability"]);
    assert_ne!(
        t.cli("set-ttl", &[id, "2h", "--project", "p"]).json().await?["expires_at"],
        created["expires_at"]
    );

    t.folder("in", "printf abc >file").await?;
    assert_eq!(
        t.cli("push", &[id, "in", "there", "--project", "p"]).json().await?,
        json!({"files": 1, "bytes": 3, "omitted": []})
    );
    t.cli("pull", &[id, "there/file", "back", "--project", "p"]).succeed().await?;
    assert_eq!(std::fs::read(t.path("back"))?, b"abc");

    assert_eq!(t.cli("destroy", &[id, "--project", "p"]).json().await?["state"], "destroyed");
    assert_eq!(t.cli("audit", &[id]).json().await?[1]["op"], "set_ttl");
    assert_eq!(t.cli("gc", &["--older-than", "0"]).json().await?["removed"], json!([id]));
    Ok(())
}

async fn verbs_print_tables_to_a_terminal(t: &Fixture) -> Result<()> {
    let sandbox = t.create().identity(sandboxer_core::Identity::new("\x1b[2J", "default")).await?;
    sandbox.exec(["echo", "a b"]).await?;
    let id = sandbox.id().as_str();
    let on_terminal =
        "exec python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' \"$SELF\" @sandboxer \"$@\"";
    for (args, expected) in [
        (&["list"][..], format!("{id}  ready  namespace  \\u{{1b}}[2J")),
        (&["get", id], "enforced.isolation".into()),
        (&["audit", id], "exited 0".into()),
        (&["doctor"], "namespace    yes".into()),
        (&["list", "--json"], "\"state\": \"ready\"".into()),
    ] {
        let shown =
            t.shell(on_terminal).arg("sh").args(args).env("NO_COLOR", "1").succeed().await?;
        assert!(shown.contains(&expected) && !shown.contains('\x1b'), "{shown}");
    }
    Ok(())
}

async fn errors_and_wrong_usage_have_their_own_codes(t: &Fixture) -> Result<()> {
    let (code, stdout, _) = t.cli("get", &["sbx-0000000000000000"]).finish().await?;
    let error = &serde_json::from_str::<Value>(&stdout)?["error"];
    assert!(
        code == 1 && error["code"] == "sandbox_not_found" && error["hint"].is_string(),
        "{stdout}"
    );
    for (verb, args) in [
        ("get", &[][..]),
        ("create", &["--input", "other=x"]),
        ("create", &["--ttl", "soon"]),
        ("nope", &[]),
    ] {
        assert_eq!(t.cli(verb, args).finish().await?.0, 2, "{verb} {args:?}");
    }
    Ok(())
}

async fn profiles_are_found_by_name_or_path_and_never_in_the_repo(t: &Fixture) -> Result<()> {
    t.folder("config/sandboxer/profiles", "printf '[env]\nFROM = \"config\"' >mine.toml").await?;
    t.folder(".", "printf '[env]\nFROM = \"here\"' | tee mine mine.toml agent-dev.toml sandboxer.toml >planted.toml").await?;
    let from = async |args: &[&str]| {
        t.cli("run", args).args(["sh", "-c", "printf %s \"${FROM-}\""]).succeed().await
    };
    assert_eq!(from(&["--profile", "mine"]).await?, "config");
    assert_eq!(from(&["--profile", "profile.mine", "--set", "env.FROM=flag"]).await?, "flag");
    assert_eq!(from(&["--profile", "./mine.toml"]).await?, "here");
    assert_eq!(from(&["--repo", "."]).await?, "");
    assert!(
        from(&["--profile", "planted"])
            .await
            .unwrap_err()
            .to_string()
            .contains("no profile \"planted\"")
    );

    let listed = t.cli("profiles", &[]).json().await?;
    assert_eq!(
        json!([listed[0]["name"], listed[1]["name"]]),
        json!(["profile.agent-dev", "profile.mine"])
    );
    assert_eq!(t.cli("profiles", &["mine"]).json().await?["exec"]["timeout"], "10m");
    Ok(())
}
