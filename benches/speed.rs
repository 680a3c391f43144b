//! Speed and memory, as ratios to a peer that is measured in the same run: `cargo bench`.
//!
//! Contestants take turns, so that a change in the machine's load hits them alike.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandboxer_core::{Broker, Sandbox};

const BACKENDS: [&str; 2] = ["namespace", "bwrap"];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let state = tempfile::tempdir()?;
    let broker = Broker::builder().state_dir(&state).build()?;
    let only: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted = |name: &str| only.is_empty() || only.iter().any(|arg| arg == name);
    if wanted("exec") {
        warm_exec(&broker).await?;
    }
    if wanted("create") {
        life_cycle(&broker).await?;
    }
    if wanted("output") {
        output(&broker).await?;
    }
    Ok(())
}

/// Cargo sets a library path that would slow every peer's start, and no sandbox has.
fn peer(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
    command
}

async fn warm_exec(broker: &Broker) -> Result<()> {
    let mut sandboxes = Vec::new();
    for backend in BACKENDS {
        sandboxes.push(broker.create().backend(backend).await?);
    }
    race("Warm exec of /bin/true", "std::process, output captured", 3000, async |contestant| {
        match contestant {
            None => ensure!(peer("/bin/true").output()?.status.success()),
            Some(index) => ensure!(sandboxes[index].exec(["/bin/true"]).await?.ok()),
        }
        Ok(())
    })
    .await?;
    for sandbox in sandboxes {
        sandbox.destroy().await?;
    }
    Ok(())
}

async fn life_cycle(broker: &Broker) -> Result<()> {
    let bare =
        ["--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "/bin/true"];
    race("Create, exec, destroy", "bare bwrap --unshare-all", 200, async |contestant| {
        let Some(index) = contestant else {
            let output =
                peer("bwrap").args(bare).output().context("bwrap is needed as the peer")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            return Ok(());
        };
        let sandbox = broker.create().backend(BACKENDS[index]).await?;
        ensure!(sandbox.exec(["/bin/true"]).await?.ok());
        Ok(sandbox.destroy().await?)
    })
    .await
}

/// Runs the peer (`None`) and each of `BACKENDS` in turn, and prints their times.
async fn race(
    title: &str,
    peer: &str,
    rounds: usize,
    run: impl AsyncFn(Option<usize>) -> Result<()>,
) -> Result<()> {
    let mut times = vec![Vec::new(); 1 + BACKENDS.len()];
    let warm_up = rounds / 10;
    for round in 0..warm_up + rounds {
        // The order rotates: the kernel finishes some of one contestant's work during the next's.
        for turn in 0..times.len() {
            let contestant = (round + turn) % times.len();
            let started = Instant::now();
            run(contestant.checked_sub(1)).await?;
            times[contestant].extend((round >= warm_up).then(|| started.elapsed()));
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    let ms = |times: &[Duration], percent: usize| times[rounds * percent / 100].as_secs_f64() * 1e3;
    println!(
        "\n{title}, {rounds} rounds\n{:32} {:>8} {:>8} {:>7}",
        "", "p50 ms", "p99 ms", "ratio"
    );
    for (name, own) in [peer].iter().chain(&BACKENDS).zip(&times) {
        println!(
            "{name:32} {:8.2} {:8.2} {:7.2}",
            ms(own, 50),
            ms(own, 99),
            ms(own, 50) / ms(&times[0], 50)
        );
    }
    Ok(())
}

async fn output(broker: &Broker) -> Result<()> {
    let sandbox = broker.create().await?;
    println!("\nStreamed output of `head -c N /dev/zero`");
    println!(
        "{:>8} {:>8} {:>10} {:>7} {:>16} {:>15}",
        "MB", "pipe s", "sandbox s", "ratio", "caller peak KiB", "guest peak KiB"
    );
    for bytes in [100_000_000, 10_000_000_000u64] {
        let argv = ["head", "-c", &bytes.to_string(), "/dev/zero"];
        let pipe = through_a_pipe(&argv)?.as_secs_f64();
        let (started, mut seen) = (Instant::now(), 0);
        let count = |chunk: &[u8]| {
            seen += chunk.len() as u64;
            Ok(())
        };
        let result = sandbox.exec(argv).on_stdout(count).await?;
        let ours = started.elapsed().as_secs_f64();
        ensure!(seen == bytes && result.stdout_total == bytes);
        let (caller, guest) =
            (peak_kib(std::process::id())?, peak_kib(guest_pid(&sandbox).await?)?);
        println!(
            "{:8} {pipe:8.2} {ours:10.2} {:7.2} {caller:16} {guest:15}",
            bytes / 1_000_000,
            ours / pipe
        );
    }
    Ok(sandbox.destroy().await?)
}

fn through_a_pipe(argv: &[&str]) -> Result<Duration> {
    let (started, mut buffer) = (Instant::now(), vec![0; 256 << 10]);
    let mut child = peer(argv[0]).args(&argv[1..]).stdout(Stdio::piped()).spawn()?;
    let mut pipe = child.stdout.take().context("no stdout")?;
    while pipe.read(&mut buffer)? > 0 {}
    ensure!(child.wait()?.success());
    Ok(started.elapsed())
}

async fn guest_pid(sandbox: &Sandbox) -> Result<u32> {
    sandbox.status().await?.reachability.pid.context("the guest has no pid")
}

fn peak_kib(pid: u32) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}
