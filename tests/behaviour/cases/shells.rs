//! A kept shell gives exact results, and outlives what a command does to it.

use crate::harness::*;

cases! {
    a_shell_keeps_its_state_and_each_run_is_audited,
    no_command_can_confuse_its_result_or_the_next,
    a_timeout_ends_the_command_and_leaves_the_shell,
    a_shell_can_empty_the_shm_that_it_has_filled: HostPaths,
    a_shell_that_has_ended_says_so_and_leaves_nothing,
}

const SHELLS: [&str; 2] = ["bash", "sh"];

async fn a_shell_keeps_its_state_and_each_run_is_audited(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for program in SHELLS {
        let shell = sandbox.shell([program]).cwd("/").env("A", "1").await?;
        shell.run("cd usr && B=2; both() { echo $A$B $PWD; }").await?.check()?;
        let (first, second) = tokio::try_join!(
            shell.run("sleep 0.1; both").into_future(),
            shell.run("both").into_future()
        )?;
        assert_eq!(
            (first.stdout_text(), second.stdout_text()),
            ("12 /usr\n".into(), "12 /usr\n".into())
        );
        assert!(sandbox.exec(["true"]).await?.ok());
    }
    fails(sandbox.shell(["sh"]).env("A_TOKEN", "1").await, ErrorCode::CredentialRefused);
    let log = t.broker.audit(sandbox.id()).await?;
    let runs: Vec<_> = log.iter().filter(|entry| entry.op == "run").collect();
    assert_eq!(
        (runs.len(), &runs[5].argv[..], runs[5].exit_code),
        (6, &["both".to_owned()][..], Some(0))
    );
    Ok(())
}

async fn no_command_can_confuse_its_result_or_the_next(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let long = format!("wc -c <<END\n{}\nEND", "\t!x".repeat(100_000));
    let commands: [(&str, i32, &[u8], &[u8]); 11] = [
        ("", 0, b"", b""),
        (r"printf 'a\0\377'; printf b >&2; (exit 7)", 7, b"a\0\xff", b"b"),
        ("for n in 1 2 3 4 5 6 7 8 9; do echo @$n=5; done | tail -1", 0, b"@9=5\n", b""),
        ("cat; read line", 1, b"", b""),
        ("exec >/dev/null 2>&1 </etc/passwd; echo lost", 0, b"", b""),
        ("exec <&- >&- 9>/dev/null", 0, b"", b""),
        ("echo a >/dev/stderr; PS1='@3=9'; echo() { false; }", 0, b"", b"a\n"),
        ("unset -f echo; (sleep 0.5; while echo late; do sleep 0.01; done) &", 0, b"", b""),
        ("sleep 0.6; cat <<END\nnever closed\n", 0, b"never closed\n", b"*"),
        ("if", 2, b"", b"*"),
        (&long, 0, b"300001\n", b""),
    ];
    for program in SHELLS {
        let shell = sandbox.shell([program]).await?;
        for (command, code, stdout, stderr) in commands {
            let result = shell.run(command).timeout(secs(20.0)).await?;
            let said = format!("{program}: {command:.60}: {result:?}");
            // On a busy machine the loop's first lines may still be part of its own run.
            assert!(result.stdout == stdout || command.ends_with('&'), "{said}");
            assert!(
                result.exit_code == Some(code) && (stderr == b"*" || result.stderr == stderr),
                "{said}"
            );
        }
        fails(shell.run("a\0b").await, ErrorCode::InvalidRequest);
        let merged =
            shell.run("echo a; echo b >&2; seq 300000 | tail -1").merge_stderr(true).await?;
        assert_eq!(merged.stdout, b"a\nb\n300000\n");
        shell.close().await;
    }
    Ok(())
}

async fn a_timeout_ends_the_command_and_leaves_the_shell(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for program in SHELLS {
        let shell = sandbox.shell([program]).await?;
        shell.run("sleep 7001 >/dev/null 2>&1 & earlier=$!").await?;
        for stuck in [
            "sleep 7002.$$",
            "while :; do :; done",
            "(setsid sleep 7002.$$ &); f() { sleep 7002.$$ | cat; touch on; }; f",
        ] {
            let result =
                shell.run(format!("echo begun; {stuck}; touch on")).timeout(secs(0.5)).await?;
            assert_eq!(
                (result.outcome, &result.stdout[..]),
                (Outcome::TimedOut, &b"begun\n"[..]),
                "{stuck}"
            );
            let check =
                "kill -0 $earlier && [ ! -e on ] && ! grep -qs 700[2].$$ /proc/[0-9]*/cmdline";
            assert!(shell.run(check).await?.ok(), "{program}: {stuck}");
        }
        let cancelled = shell.run("sleep 7002.$$; touch on").cancel_on(async {}).await?;
        assert_eq!(cancelled.outcome, Outcome::Cancelled);
        assert!(shell.run("[ ! -e on ]").await?.ok());
    }
    Ok(())
}

async fn a_shell_can_empty_the_shm_that_it_has_filled(t: &Fixture) -> Result<()> {
    let shell = t.create().set("limits.shm", "1MiB").await?.shell(["bash"]).await?;
    assert!(
        !shell
            .run("head -c 2M /dev/zero >/dev/shm/a; head -c 2M /dev/zero >>/dev/shm/a")
            .await?
            .ok()
    );
    shell.run(format!("rm /dev/shm/a # {}", "x".repeat(10_000))).await?.check()?;
    Ok(())
}

async fn a_shell_that_has_ended_says_so_and_leaves_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let shell = sandbox.shell(["bash"]).await?;
    let last = shell.run("echo bye; exit 3").await?;
    assert_eq!((last.exit_code, last.stdout_text()), (Some(3), "bye\n".into()));
    fails(shell.run("true").await, ErrorCode::ProcessNotFound);

    let shell = sandbox.shell(["bash"]).await?;
    let child = shell.run("sleep 7003 >/dev/null 2>&1 & echo $!").await?.stdout_text();
    shell.close().await;
    shell.close().await;
    fails(shell.run("true").await, ErrorCode::ProcessNotFound);
    let is_gone = async || Ok(!sandbox.exec(["sh", "-c", &format!("kill -0 {child}")]).await?.ok());
    eventually("its child was gone", is_gone).await?;
    assert!(
        fails(sandbox.shell(["false"]).await, ErrorCode::InvalidRequest)
            .message()
            .contains("POSIX shell")
    );
    fails(sandbox.shell(["no-such-shell"]).await, ErrorCode::ProgramNotFound);
    Ok(())
}
