//! Timing contestants side by side. They take turns, so that a change in load hits them alike.

// Each benchmark uses a part of this.
#![allow(dead_code)]

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Whether the command line names this part, or none.
pub fn wanted(part: &str) -> bool {
    let only: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    only.is_empty() || only.iter().any(|arg| arg == part)
}

/// Cargo sets a library path that would slow every peer's start, and no sandbox has.
pub fn peer(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_remove("LD_LIBRARY_PATH");
    command
}

/// The stdout of a command that must succeed.
pub fn stdout(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub fn run(command: &mut Command) -> Result<()> {
    stdout(command).map(drop)
}

/// Runs each contestant, given its index in `names`, and prints its times and its ratio to the first.
/// A turn is `streak` runs in a row.
pub async fn race(
    title: &str,
    names: &[&str],
    turns: (usize, usize),
    run: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    race_after(title, names, turns, async |_| Ok(()), run).await
}

/// A [`race`] in which `prepare` comes before each run, and is not timed.
pub async fn race_after(
    title: &str,
    names: &[&str],
    (turns, streak): (usize, usize),
    prepare: impl AsyncFn(usize) -> Result<()>,
    run: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    let mut times = vec![Vec::new(); names.len()];
    let (warm_up, rounds) = (turns.div_ceil(10), turns * streak);
    for round in 0..warm_up + turns {
        // The order rotates: the kernel finishes some of one contestant's work during the next's.
        for turn in 0..times.len() * streak {
            let contestant = (round + turn / streak) % times.len();
            prepare(contestant).await?;
            let started = Instant::now();
            run(contestant).await?;
            times[contestant].extend((round >= warm_up).then(|| started.elapsed()));
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    let ms = |times: &[Duration], percent: usize| times[rounds * percent / 100].as_secs_f64() * 1e3;
    println!(
        "\n{title}, {rounds} rounds\n{:32} {:>8} {:>8} {:>7}",
        "", "p50 ms", "p99 ms", "ratio"
    );
    for (name, own) in names.iter().zip(&times) {
        println!(
            "{name:32} {:8.2} {:8.2} {:7.2}",
            ms(own, 50),
            ms(own, 99),
            ms(own, 50) / ms(&times[0], 50)
        );
    }
    Ok(())
}

/// The most memory that a process has had so far.
pub fn peak_kib(pid: u32) -> Result<u64> {
    kib(&format!("/proc/{pid}/status"), "VmHWM:")
}

/// A size from one of the kernel's files.
pub fn kib(path: &str, name: &str) -> Result<u64> {
    let text = std::fs::read_to_string(path)?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)).context("no such size")?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}
