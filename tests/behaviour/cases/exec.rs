//! What a command is given, and what is said of its end.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::*;

cases! {
    arguments_arrive_verbatim,
    any_exit_code_is_the_commands_own,
    a_signal_is_not_an_exit_code,
    a_command_that_cannot_start_is_an_error_that_says_why,
    a_malformed_request_is_refused,
    cwd_and_env_apply_to_one_command,
    the_profile_sets_variables_and_extends_path,
    stdin_is_empty_unless_given,
    full_pipes_never_deadlock,
    output_from_a_file_is_what_the_file_held: Confinement,
    stdin_can_be_streamed_and_need_not_end,
    files_and_processes_outlast_a_command,
}

async fn arguments_arrive_verbatim(t: &Fixture) -> Result<()> {
    let args: [&[u8]; 9] =
        [b"", b"a b", b"it's", b"$HOME", b"*", b"\n", "é".as_bytes(), b"\xff", b"--help"];
    let argv = [b"printf".as_slice(), b"[%s]"].into_iter().chain(args).map(OsStr::from_bytes);
    let result = t.create().await?.exec(argv).await?;
    assert_eq!(result.stdout, args.map(|arg| [b"[", arg, b"]"].concat()).concat());
    Ok(())
}

/// A plain pipe may still hold the last 64 KiB of a `sendfile`, and so the command spares those.
async fn output_from_a_file_is_what_the_file_held(t: &Fixture) -> Result<()> {
    let script = "import os, sys
size = 8 << 20
file = os.open('file', os.O_RDWR | os.O_CREAT)
os.write(file, b'a' * size)
sent = 0
try:
    while sent < size: sent += os.sendfile(1, file, sent, size)
except OSError:
    sys.stdout.buffer.write(os.pread(file, size, sent))
for end in range(size - (64 << 10), 0, -4096): os.pwrite(file, b'b' * 4096, end - 4096)";
    let (sandbox, mut output) = (t.create().await?, Vec::new());
    let slow = |chunk: &[u8]| {
        std::thread::sleep(secs(0.005));
        output.extend_from_slice(chunk);
        Ok(())
    };
    sandbox.exec(["python3", "-c", script]).on_stdout(slow).await?.check()?;
    assert_eq!((output.len(), output.iter().position(|byte| *byte != b'a')), (8 << 20, None));
    Ok(())
}

async fn any_exit_code_is_the_commands_own(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for code in [0, 1, 124, 125, 126, 127, 137, 255] {
        let result = sandbox.exec(["sh", "-c", &format!("exit {code}")]).await?;
        assert_eq!(
            (result.outcome, result.exit_code, result.signal),
            (Outcome::Exited, Some(code), None)
        );
        assert_eq!(result.ok(), code == 0);
    }
    let error = fails(
        sandbox.exec(["sh", "-c", "echo why >&2; exit 3"]).await?.check(),
        ErrorCode::CommandFailed,
    );
    assert_eq!(error.message(), "the command exited with 3\n  why");
    Ok(())
}

async fn a_signal_is_not_an_exit_code(t: &Fixture) -> Result<()> {
    let result = t.create().await?.exec(["sh", "-c", "kill -9 $$"]).await?;
    assert_eq!(
        (result.outcome, result.exit_code, result.signal),
        (Outcome::Signaled, None, Some(9))
    );
    Ok(())
}

async fn a_command_that_cannot_start_is_an_error_that_says_why(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("orphan", "#!/no/such/interpreter\n").mode(0o755).await?;
    sandbox.write_file("bare", "touch ran\n").mode(0o755).await?;
    for (program, code, words) in [
        ("no-such-program", ErrorCode::ProgramNotFound, "no-such-program"),
        ("touch ran", ErrorCode::ProgramNotFound, "touch ran"),
        ("./orphan", ErrorCode::ProgramNotFound, "interpreter"),
        ("./bare", ErrorCode::PermissionDenied, "#!"),
        ("/etc/passwd", ErrorCode::PermissionDenied, "/etc/passwd"),
    ] {
        let error = fails(sandbox.exec([program]).await, code);
        assert!(error.message().contains(words), "{error}");
    }
    let error = fails(sandbox.exec(["true"]).cwd("nowhere").await, ErrorCode::FileNotFound);
    assert!(error.message().contains("nowhere"), "{error}");
    fails(sandbox.stat("ran").await, ErrorCode::FileNotFound);
    Ok(())
}

async fn a_malformed_request_is_refused(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for exec in [
        sandbox.exec([""; 0]),
        sandbox.exec([""]),
        sandbox.exec(["echo", "a\0b"]),
        sandbox.exec(["true"]).cwd("a\0b"),
        sandbox.exec(["true"]).env("A=B", "c"),
        sandbox.exec(["true"]).env("A", "\0"),
        sandbox.exec(["true"]).timeout(secs(0.0)),
    ] {
        fails(exec.await, ErrorCode::InvalidRequest);
    }
    for exec in [
        sandbox.exec(["true".into(), "x".repeat(200_000)]),
        sandbox.exec(["true".into(), "x".repeat(5 << 20)]),
        sandbox.exec(["x".repeat(1 << 20)]),
        sandbox.exec(["true"]).cwd("x".repeat(1 << 20)),
        sandbox.exec(["true"]).max_output(u64::MAX),
    ] {
        fails(exec.await, ErrorCode::TooLarge);
    }
    let many = ["true".into()].into_iter().chain(vec!["x".repeat(100_000); 10]);
    assert!(sandbox.exec(many).timeout(std::time::Duration::MAX).await?.ok());
    Ok(())
}

async fn cwd_and_env_apply_to_one_command(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let workdir = sandbox.status().await?.workdir.display().to_string();
    sandbox.write_file("sub/file", "").await?;
    let show = || sandbox.exec(["sh", "-c", "echo \"$(pwd) ${A-unset}\""]);
    assert_eq!(
        show().cwd("sub").env("A", "$PATH b").await?.stdout_text(),
        format!("{workdir}/sub $PATH b\n")
    );
    assert_eq!(show().cwd("/").await?.stdout_text(), "/ unset\n");
    assert_eq!(show().await?.stdout_text(), format!("{workdir} unset\n"));
    Ok(())
}

async fn the_profile_sets_variables_and_extends_path(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("env.PATH", "tools:$PATH").set("env.MY_TOKEN", "$HOME").await?;
    sandbox.write_file("tools/hello", "#!/bin/sh\necho \"$MY_TOKEN\" | cat").mode(0o755).await?;
    assert_eq!(sandbox.exec(["hello"]).await?.stdout_text(), "$HOME\n");
    Ok(())
}

async fn stdin_is_empty_unless_given(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    assert_eq!(sh(&sandbox, "cat; readlink /proc/self/fd/0").await?, "/dev/null\n");
    assert!(sandbox.exec(["cat"]).stdin("").await?.ok());
    Ok(())
}

async fn full_pipes_never_deadlock(t: &Fixture) -> Result<()> {
    let (sandbox, input) = (t.create().await?, pattern(8 << 20));
    assert!(sandbox.exec(["cat"]).stdin(input.clone()).max_output(8 << 20).await?.stdout == input);
    assert!(sandbox.exec(["true"]).stdin(input).await?.ok());
    let both = sandbox
        .exec(["sh", "-c", "head -c 300000 /dev/zero >&2; head -c 300000 /dev/zero"])
        .await?;
    assert_eq!((both.stdout.len(), both.stderr.len()), (300_000, 300_000));
    Ok(())
}

async fn stdin_can_be_streamed_and_need_not_end(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let endless = sandbox.exec(["head", "-c", "3"]).stdin_from(tokio::io::repeat(b'y')).await?;
    assert_eq!(endless.stdout, b"yyy");
    let (_open, silent) = tokio::io::duplex(1);
    assert_eq!(sandbox.exec(["echo", "hi"]).stdin_from(silent).await?.stdout, b"hi\n");
    assert_eq!(
        sandbox.exec(["wc", "-c"]).stdin_from(&pattern(3_000_000)[..]).await?.stdout,
        b"3000000\n"
    );
    Ok(())
}

async fn files_and_processes_outlast_a_command(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let started =
        sh(&sandbox, "(while :; do echo t; echo t >>beat; sleep 0.1; done) & echo started").await?;
    assert!(started.contains("started"));
    appears(&sandbox, "beat").await?;
    let size = sandbox.stat("beat").await?.size;
    eventually("the child beat on", async || Ok(sandbox.stat("beat").await?.size >= size + 6))
        .await?;
    // More than a pipe holds, written after the exec has ended.
    sh(&sandbox, "(sleep 0.2; head -c 5000000 /dev/zero && touch drained) &").await?;
    appears(&sandbox, "drained").await
}
