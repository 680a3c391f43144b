//! Work that must not be lost: damaged files, kills, a full disk, and the command line for it all.

use std::fs;

use super::changes::summary;
use crate::harness::*;

cases! {
    a_cut_damaged_or_newer_file_changes_nothing,
    an_imported_profile_opens_no_way_to_the_host,
    a_killed_caller_loses_nothing,
    a_full_disk_loses_nothing,
    work_can_be_taken_out_of_a_disk_that_the_workload_has_filled,
    the_command_line_takes_work_out_and_back,
}

async fn a_cut_damaged_or_newer_file_changes_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("file", pattern(100_000)).await?;
    let snapshot = sandbox.snapshot().await?;
    fails(t.broker.export_snapshot(&snapshot, t.path("no/folder")).await, ErrorCode::FileNotFound);
    fails(
        t.broker.export_snapshot(&snapshot, t.folder("folder", "").await?).await,
        ErrorCode::IsADirectory,
    );
    t.broker.export_snapshot(&snapshot, t.path("sound")).await?;
    t.broker.delete_snapshot(snapshot).await?;

    let sound = fs::read(t.path("sound"))?;
    let with = |at: usize, flip: u8| [&sound[..at], &[sound[at] ^ flip], &sound[at + 1..]].concat();
    let mut files = vec![
        (with(11, 4), ErrorCode::StateTooNew),
        ([&sound[..], b"x"].concat(), ErrorCode::StateCorrupt),
    ];
    for at in [0, 3, 14, 30, sound.len() / 2, sound.len() - 40, sound.len() - 1] {
        files.extend(
            [sound[..at].to_vec(), with(at, 1)].map(|bytes| (bytes, ErrorCode::StateCorrupt)),
        );
    }
    for (bytes, code) in files {
        fs::write(t.path("unsound"), bytes)?;
        let error = fails(t.broker.import_snapshot(t.path("unsound")).await, code);
        assert!(error.message().contains("unsound"), "{error}");
    }
    fails(t.broker.import_snapshot(t.path("sound")).max_bytes(99_999).await, ErrorCode::TooLarge);
    assert_eq!(t.slots(), [""; 0]);
    t.broker.import_snapshot(t.path("sound")).max_bytes(100_000).await?;
    Ok(())
}

async fn an_imported_profile_opens_no_way_to_the_host(t: &Fixture) -> Result<()> {
    let shown = t.folder("shown", "chmod 755 .").await?;
    let sandbox = t
        .create()
        .overrides(
            json!({"read_only": [shown], "network": {"mode": "open"}, "env": {"A": "secret"}}),
        )
        .await?;
    t.broker.export_snapshot(sandbox.snapshot().label("l").await?, t.path("file")).await?;
    let look = format!("echo $A; ls -d {} 2>/dev/null | wc -l", shown.display());
    assert_eq!(sh(&t.broker.create().snapshot("l").await?, &look).await?, "secret\n1\n");
    t.broker.delete_snapshot("l").await?;
    t.broker.import_snapshot(t.path("file")).await?;
    let restored = t.broker.create().snapshot("l").await?;
    assert_eq!(sh(&restored, &look).await?, "\n0\n");
    assert_eq!(restored.status().await?.enforced.network.as_str(), "none");
    Ok(())
}

async fn a_killed_caller_loses_nothing(t: &Fixture) -> Result<()> {
    const FILES: usize = 300;
    let fill = |text: &str| format!("for i in $(seq {FILES}); do echo {text} >$i; done");
    let tally = "cat * | uniq -c | xargs";
    let [old, new] = ["old", "new"].map(|text| format!("{FILES} {text}\n"));
    let repo = t.folder("repo", &fill("old")).await?;
    let sandbox = t.create().repo(&repo).await?;
    let id = sandbox.id().as_str();
    sandbox.snapshot().label("old").await?;
    let kill = async |verb: &str, args: &[&str], after: u32| -> Result<()> {
        let mut child = t.cli(verb, args).stdout(std::process::Stdio::null()).spawn()?;
        tokio::time::sleep(secs(0.004 * 1.5f64.powi(after as i32))).await;
        Ok(child.kill().await?)
    };
    for after in 0..10 {
        sh(&sandbox, &fill("new")).await?;
        t.shell(&fill("old")).current_dir(&repo).succeed().await?;
        kill("snapshot", &[id], after).await?;
        kill("apply", &[id, repo.to_str().unwrap()], after).await?;
        // The lock is that of the process which finishes the apply.
        let applied =
            t.shell(&format!("flock . sh -c '{tally}'")).current_dir(&repo).succeed().await?;
        assert!([&old, &new].contains(&&applied), "{applied}");
        kill("rollback", &[id, "old"], after).await?;
        let inside =
            async || -> Result<_> { Ok(sandbox.exec(["sh", "-c", tally]).await?.stdout_text()) };
        eventually("the workspace was old or new", async || {
            Ok([&old, &new].contains(&&inside().await?))
        })
        .await?;
    }
    t.broker.gc().await?;
    let snapshots = t.broker.snapshots().await?;
    assert_eq!(t.slots().len(), snapshots.len());
    for snapshot in snapshots[1..].iter().filter(|snapshot| !snapshot.automatic) {
        assert_eq!(sh(&t.create().snapshot(snapshot).await?, tally).await?, new);
    }
    sandbox.rollback("old").await?;
    assert_eq!(summary(&sandbox.diff().await?), [""; 0]);
    Ok(())
}

async fn a_full_disk_loses_nothing(t: &Fixture) -> Result<()> {
    let script = r#"
        mkdir disk small; mount -t tmpfs -o size=12M,mode=700 tmpfs disk; mount -t tmpfs -o size=1M tmpfs small
        export SANDBOXER_STATE_DIR="$PWD/disk"
        field() { sed -n "s/.*\"$1\": \"\(.*\)\".*/\1/p"; }
        echo old >small/a; id=$(sandboxer create --repo small | field sandbox_id)
        sandboxer exec "$id" -- sh -c 'echo new >a; head -c 2M /dev/urandom >z'
        sandboxer apply "$id" small | field code; cat small/a; ls -A small
        sandboxer snapshot "$id" first | field label
        sandboxer snapshots export first small/file | field code; ls -A small
        sandboxer exec "$id" -- sh -c 'echo newer >a'
        cat /dev/zero >disk/filler 2>/dev/null || truncate -s -1M disk/filler
        sandboxer snapshot "$id" first --replace | field code
        sandboxer rollback "$id" first | field code
        sandboxer exec "$id" -- sh -c 'cat a; ls -A'
        sandboxer snapshots | field label
        cat /dev/zero >>disk/filler 2>/dev/null || true
        sandboxer snapshots delete first | field deleted
        sandboxer destroy "$id" | field state
    "#;
    let said = t.shell_with_own_mounts(script).succeed().await?.replace('\n', " ");
    assert_eq!(
        said,
        "no_space old a first no_space a no_space no_space newer a z first first destroyed "
    );
    Ok(())
}

async fn work_can_be_taken_out_of_a_disk_that_the_workload_has_filled(t: &Fixture) -> Result<()> {
    let script = r#"
        mkdir disk repo; mount -t tmpfs -o size=32M,mode=700 tmpfs disk
        export SANDBOXER_STATE_DIR="$PWD/disk"
        field() { sed -n "s/.*\"$1\": \"\(.*\)\".*/\1/p"; }
        seq 100000 >repo/file
        id=$(sandboxer create --repo repo --set limits.min_free_disk=0 | field sandbox_id)
        fill() { sandboxer exec "$id" -- sh -c "$1; cat /dev/zero >>/tmp/filler" 2>/dev/null || true; }
        fill 'echo one >>file'; sandboxer diff "$id" | tail -1
        fill 'echo two >>file'; sandboxer pull "$id" . pulled >/dev/null; tail -1 pulled/file
        fill 'echo three >>file'; sandboxer apply "$id" >/dev/null; tail -1 repo/file
        fill true; sandboxer exec "$id" -- rm /tmp/filler
        sandboxer undo repo >/dev/null; tail -1 repo/file
        sandboxer destroy "$id" | field state
    "#;
    let said = t.shell_with_own_mounts(script).succeed().await?.replace('\n', " ");
    assert_eq!(said, "+one two three 100000 destroyed ");
    Ok(())
}

async fn the_command_line_takes_work_out_and_back(t: &Fixture) -> Result<()> {
    let script = r#"
        field() { sed -n "s/.*\"$1\": \"\(.*\)\".*/\1/p"; }
        mkdir repo; seq 3 >repo/file; id=$(sandboxer create --repo repo | field sandbox_id)
        sandboxer snapshot "$id" start | field kind
        sandboxer exec "$id" -- sed -i s/2/two/ file
        sandboxer diff "$id"; sandboxer diff "$id" --stat; sandboxer diff "$id" --json | field kind
        fork=$(sandboxer fork "$id" --new-actor other | field sandbox_id)
        sandboxer apply "$id" repo | field path; sandboxer apply "$id" | field path
        sandboxer rollback "$id" start >/dev/null; sandboxer diff "$id"
        sandboxer diff "$fork" 2>&1 | grep -o identity_mismatch
        sandboxer diff "$fork" --actor other --since start --stat | tail -1
        sandboxer snapshots export start file >/dev/null; sandboxer snapshots delete start >/dev/null
        sandboxer snapshots import file --label again | field label
        sandboxer run --snapshot again -- cat file | xargs; xargs <repo/file
    "#;
    let expected = "filesystem\n\
        diff --git a/file b/file\nindex 01e79c32a8c9..d8eb09865eea 100644\n--- a/file\n+++ b/file\n@@ -1,3 +1,3 @@\n 1\n-2\n+two\n 3\n\
        modified  file  2  +-\n1 file changed, +1 -1\nmodified\n\
        file\nidentity_mismatch\n1 file changed, +1 -1\nagain\n1 2 3\n1 two 3\n";
    assert_eq!(t.shell(script).succeed().await?, expected);
    Ok(())
}
