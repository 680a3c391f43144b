//! Output is bytes, kept within a cap and streamed without one.

use tokio::io::AsyncReadExt;

use crate::harness::*;

cases! {
    output_is_bytes,
    a_character_split_across_writes_is_one_character,
    a_cut_is_never_silent,
    a_flood_keeps_its_ends_and_its_exit_code,
    a_slow_reader_loses_nothing,
    two_floods_at_once_arrive_whole_and_apart,
    a_stuck_reader_delays_neither_the_deadline_nor_other_calls,
    output_is_streamed_before_the_end,
    merged_streams_keep_their_order,
}

async fn output_is_bytes(t: &Fixture) -> Result<()> {
    let result =
        t.create().await?.exec(["sh", "-c", r"printf '\377\376\000ok'; printf fine >&2"]).await?;
    assert_eq!(result.stdout, b"\xff\xfe\0ok");
    let json = json!(result);
    assert_eq!(
        (&json["stdout"], &json["stdout_base64"]),
        (&json!("\u{fffd}\u{fffd}\0ok"), &json!("//4Ab2s="))
    );
    assert_eq!((&json["stderr"], json.get("stderr_base64")), (&json!("fine"), None));
    Ok(())
}

async fn a_character_split_across_writes_is_one_character(t: &Fixture) -> Result<()> {
    assert_eq!(sh(&t.create().await?, r"printf '\303'; sleep 0.1; printf '\251'").await?, "é");
    Ok(())
}

async fn a_cut_is_never_silent(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_output", "10000").await?;
    for (length, truncated) in [(9_999, false), (10_000, false), (10_001, true)] {
        let result = sandbox.exec(["sh", "-c", &format!("yes | head -c {length}")]).await?;
        assert_eq!((result.truncated, result.stdout_total), (truncated, length));
        let mark = if truncated { "\n[... 1 bytes truncated ...]\n" } else { "" };
        assert_eq!(result.stdout.len(), length.min(10_000) as usize + mark.len());
        assert!(result.check()?.stdout[5000..].starts_with(mark.as_bytes()));
    }
    Ok(())
}

async fn a_flood_keeps_its_ends_and_its_exit_code(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let script = "printf first; head -c 300000000 /dev/zero; printf last; exit 3";
    let result = sandbox.exec(["sh", "-c", script]).max_output(10_000).await?;
    assert_eq!(
        (result.exit_code, result.stdout_total, result.stdout.len()),
        (Some(3), 300_000_009, 10_000 + "\n[... 299990009 bytes truncated ...]\n".len())
    );
    assert!(result.stdout.starts_with(b"first") && result.stdout.ends_with(b"last"));
    let guest_peak = sh(&sandbox, "awk '/VmHWM/ { print $2 }' /proc/$PPID/status").await?;
    assert!(guest_peak.trim().parse::<u64>()? < 32 << 10, "{guest_peak} KiB");
    Ok(())
}

async fn a_slow_reader_loses_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let (writer, mut reader) = tokio::io::duplex(64 << 10);
    let read = async {
        let mut all = Vec::new();
        while reader.read_buf(&mut all).await.unwrap() > 0 {
            tokio::time::sleep(secs(0.002)).await;
        }
        all
    };
    let (result, all) = tokio::join!(
        sandbox.exec(["seq", "1", "2000000"]).max_output(0).stdout_to(writer).into_future(),
        read
    );
    assert_eq!((result?.stdout_total, all.len()), (14_888_896, 14_888_896));
    assert!(all == (1..=2_000_000).map(|n| format!("{n}\n")).collect::<String>().as_bytes());
    Ok(())
}

async fn two_floods_at_once_arrive_whole_and_apart(t: &Fixture) -> Result<()> {
    // Writes this large fill the pipe at once, and the output then takes the way with no copy.
    let script = "seq 500000 >up; seq 500000 -1 1 >down; dd if=up bs=1M status=none & dd if=down bs=99K status=none >&2; wait";
    let result = t.create().await?.exec(["sh", "-c", script]).max_output(4 << 20).await?;
    let line = |number| format!("{number}\n");
    assert!(result.stdout_text() == (1..=500_000).map(line).collect::<String>());
    assert!(result.stderr_text() == (1..=500_000).rev().map(line).collect::<String>());
    Ok(())
}

async fn a_stuck_reader_delays_neither_the_deadline_nor_other_calls(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_concurrent", "2").await?;
    let (writer, mut reader) = tokio::io::duplex(4096);
    let flood = sandbox
        .exec(["sh", "-c", "echo $$ >p; mv p pid; exec yes"])
        .timeout(secs(1.0))
        .stdout_to(writer);
    let meanwhile = async {
        appears(&sandbox, "pid").await?;
        eventually("the deadline fired", async || Ok(!is_alive(&sandbox, "pid").await?)).await?;
        anyhow::Ok(tokio::io::copy(&mut reader, &mut tokio::io::sink()).await?)
    };
    let (result, read) = tokio::try_join!(async { Ok(flood.await?) }, meanwhile)?;
    assert_eq!((result.outcome, result.stdout_total), (Outcome::TimedOut, read));
    Ok(())
}

async fn output_is_streamed_before_the_end(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let (seen, mut heard) = tokio::sync::mpsc::unbounded_channel();
    let exec = sandbox.exec(["sh", "-c", "echo early >&2; until [ -e go ]; do sleep 0.05; done"]);
    let exec = exec.on_stderr(|bytes| seen.send(bytes.to_vec()).map_err(std::io::Error::other));
    let release = async {
        assert_eq!(heard.recv().await.unwrap(), b"early\n");
        sandbox.write_file("go", "").await
    };
    let (result, ()) = tokio::try_join!(exec.into_future(), release)?;
    assert_eq!(result.check()?.stderr, b"early\n");
    Ok(())
}

async fn merged_streams_keep_their_order(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let result = sandbox
        .exec(["sh", "-c", "echo 1; echo 2 >&2; echo 3 >/dev/stdout"])
        .merge_stderr(true)
        .await?;
    assert_eq!((result.stdout_text().as_str(), result.stderr_total), ("1\n2\n3\n", 0));
    Ok(())
}
