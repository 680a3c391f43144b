//! It is a normal Linux in there.

use crate::harness::*;

cases! {
    everyday_tools_work: Isolation,
    python_works,
    a_command_starts_with_a_clean_slate,
}

async fn everyday_tools_work(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for (script, expected) in [
        ("echo a b | awk '{ print $2 }'", "b\n"),
        (
            "test \"$(getent passwd \"$(whoami)\" | cut -d: -f6)\" = \"$HOME\" && echo known",
            "known\n",
        ),
        ("getent hosts localhost \"$(uname -n)\" | wc -l", "2\n"),
        ("for d in ~ /tmp /var/tmp /dev/shm; do echo x >$d/f && cat $d/f; done", "x\nx\nx\nx\n"),
        ("printf é | wc -m", "1\n"),
        ("yes 2>&1 | head -1", "y\n"),
        ("bash -c 'cat <(echo fd)'", "fd\n"),
        (
            "mkdir a; git init -q; touch a/f; git add .; git mv a b; git commit -qm x; git ls-files",
            "b/f\n",
        ),
    ] {
        assert_eq!(sh(&sandbox, script).await?, expected, "{script}");
    }
    Ok(())
}

async fn python_works(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("check.py", include_str!("../scripts/normal_linux.py")).await?;
    assert_eq!(sh(&sandbox, "python3 check.py").await?, "pool asyncio ssl server terminal\n");
    Ok(())
}

async fn a_command_starts_with_a_clean_slate(t: &Fixture) -> Result<()> {
    // The creator has an odd umask, and a descriptor that it would leak.
    let cli = t.cli(
        "run",
        &["sh", "-c", "umask; ls /proc/$$/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status"],
    );
    let mut careless = t.shell("umask 077; exec \"$@\" 7</etc/passwd");
    careless.arg("sh").arg(cli.as_std().get_program()).args(cli.as_std().get_args());
    assert_eq!(
        careless.succeed().await?,
        "0022\n0\n1\n2\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"
    );
    Ok(())
}
