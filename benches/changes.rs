//! Creating on a repo, layers, diffs, rollbacks, and the memory that a large file takes.

mod race;

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use race::{peak_kib, peer, race, race_after, wanted};
use sandboxer_core::{Broker, Sandbox};

const SIZES: [usize; 2] = [2_000, 20_000];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let broker = Broker::builder().state_dir(scratch.path().join("state")).build()?;
    // First, since the peak of a process never falls.
    if wanted("memory") {
        memory(&broker, scratch.path()).await?;
    }
    let repos = [10, SIZES[0], SIZES[1]].map(|files| repo(scratch.path(), files));
    let repos = repos.into_iter().collect::<Result<Vec<_>>>()?;
    for (repo, files) in repos[1..].iter().zip(SIZES) {
        if wanted("create") {
            create(&broker, repo, files).await?;
        }
        if wanted("diff") {
            diff(&broker, repo, files).await?;
        }
        if wanted("resume") {
            resume(&broker, repo, files).await?;
        }
        if wanted("sync") {
            sync(&broker, repo, files).await?;
        }
        if wanted("rollback") {
            rollback(&broker, repo, files).await?;
        }
    }
    if wanted("layered") {
        layered(&broker, &repos).await?;
    }
    Ok(())
}

fn run(folder: &Path, argv: &[&str]) -> Result<Vec<u8>> {
    let output = peer(argv[0]).args(&argv[1..]).current_dir(folder).output()?;
    ensure!(output.status.success(), "{argv:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

/// Text files of 0.2 to 8 KB, twenty to a folder, in one packed commit.
fn repo(scratch: &Path, files: usize) -> Result<PathBuf> {
    let repo = scratch.join(format!("repo-{files}"));
    for index in 0..files {
        let folder = repo.join(format!("src/{}/{}", index / 400, index / 20));
        fs::create_dir_all(&folder)?;
        let line = |line| format!("let value_{line} = compute({index}, {line});\n");
        fs::write(
            folder.join(format!("{index}.rs")),
            (0..6 + index * 37 % 230).map(line).collect::<String>(),
        )?;
    }
    fs::write(repo.join(".gitignore"), "target/\n*.log\n__pycache__/\n.env*\n")?;
    let commit = "git init -q && git add . && git -c user.name=b -c user.email=b@b -c gc.auto=0 commit -qm b && git gc -q";
    run(&repo, &["sh", "-c", commit]).map(|_| repo)
}

async fn create(broker: &Broker, repo: &Path, files: usize) -> Result<()> {
    // Nothing is removed between rounds: ext4 is slow to reuse the inodes of files that have just gone.
    let (copies, sandboxes) = (tempfile::tempdir()?, RefCell::new(Vec::new()));
    let title = format!("Create on a repo of {files} files");
    race(&title, &["cp -a", "create"], (10, 1), async |contestant| {
        if contestant == 0 {
            let to = tempfile::tempdir_in(&copies)?.keep();
            return run(repo, &["cp", "-a", ".", &to.to_string_lossy()]).map(drop);
        }
        let sandbox = broker.create().repo(repo).await?;
        sandboxes.borrow_mut().push(sandbox);
        Ok(())
    })
    .await?;
    for sandbox in sandboxes.take() {
        sandbox.destroy().await?;
    }
    Ok(())
}

async fn diff(broker: &Broker, repo: &Path, files: usize) -> Result<()> {
    let edit = ["sh", "-c", "echo more >>src/0/0/0.rs; echo new >src/new.rs"];
    let sandbox = broker.create().repo(repo).await?;
    sandbox.exec(edit).await?.check()?;
    run(repo, &edit)?;
    race(
        &format!("Diff after a small edit, {files} files"),
        &["git status", "diff, with its patch"],
        (60, 1),
        async |contestant| {
            let found = match contestant {
                0 => run(repo, &["git", "status", "--porcelain"])?,
                _ => sandbox.diff().await?.patch()?,
            };
            ensure!(!found.is_empty());
            Ok(())
        },
    )
    .await?;
    Ok(sandbox.destroy().await?)
}

async fn resume(broker: &Broker, repo: &Path, files: usize) -> Result<()> {
    let sandbox = broker.create().repo(repo).await?;
    let blank = RefCell::new(None::<Sandbox>);
    let prepare = async |_| {
        if let Some(blank) = blank.take() {
            blank.destroy().await?;
        }
        Ok(sandbox.stop().await.map(drop)?)
    };
    let title = format!("Resume, {files} files");
    race_after(&title, &["create with no repo", "resume"], (60, 1), prepare, async |contestant| {
        match contestant {
            0 => drop(blank.replace(Some(broker.create().await?))),
            _ => drop(sandbox.resume().await?),
        }
        Ok(())
    })
    .await?;
    prepare(0).await?;
    Ok(sandbox.destroy().await?)
}

async fn sync(broker: &Broker, repo: &Path, files: usize) -> Result<()> {
    let sandbox = broker.create().repo(repo).await?;
    let edit = async |_| run(repo, &["sh", "-c", "echo more >>src/0/0/1.rs"]).map(drop);
    let title = format!("Sync of one changed file, {files} files");
    race_after(&title, &["git status", "sync"], (60, 1), edit, async |contestant| {
        match contestant {
            0 => drop(run(repo, &["git", "status", "--porcelain"])?),
            _ => ensure!(sandbox.sync().await?.changes.len() == 1),
        }
        Ok(())
    })
    .await?;
    Ok(sandbox.destroy().await?)
}

/// The snapshot is empty, so all the time goes into keeping the tree that is replaced.
async fn rollback(broker: &Broker, repo: &Path, files: usize) -> Result<()> {
    const TURNS: usize = 9;
    let blank = broker.create().await?;
    let empty = blank.snapshot().await?;
    let mut sandboxes = vec![blank];
    // One more, for the turn that warms up.
    for _ in 0..=TURNS {
        sandboxes.push(broker.create().repo(repo).await?);
    }
    let (copies, waiting) = (tempfile::tempdir()?, RefCell::new(sandboxes[1..].to_vec()));
    let title = format!("Keep the {files} files that a rollback replaces");
    race(&title, &["cp -a", "rollback"], (TURNS, 1), async |contestant| {
        if contestant == 0 {
            let to = tempfile::tempdir_in(&copies)?.keep();
            return run(repo, &["cp", "-a", ".", &to.to_string_lossy()]).map(drop);
        }
        let sandbox = waiting.borrow_mut().pop().context("too few sandboxes")?;
        Ok(sandbox.rollback(&empty).await.map(drop)?)
    })
    .await?;
    for sandbox in sandboxes {
        sandbox.destroy().await?;
    }
    Ok(())
}

async fn layered(broker: &Broker, repos: &[PathBuf]) -> Result<()> {
    let mut snapshots = Vec::new();
    for repo in repos {
        let sandbox = broker.create().repo(repo).await?;
        snapshots.push(sandbox.snapshot().await?);
        sandbox.destroy().await?;
    }
    race(
        "Layered create from a snapshot, and destroy",
        &["10 files", "2,000 files", "20,000 files"],
        (100, 1),
        async |contestant| {
            Ok(broker
                .create()
                .snapshot(&snapshots[contestant])
                .set("workspace.mode", "layered")
                .await?
                .destroy()
                .await?)
        },
    )
    .await
}

async fn memory(broker: &Broker, scratch: &Path) -> Result<()> {
    println!(
        "\nOne file through create, diff, patch, apply, snapshot, rollback, export and import"
    );
    println!("{:>8} {:>16} {:>15}", "MB", "caller peak KiB", "guest peak KiB");
    for megabytes in [10, 1000] {
        let (repo, file) = (tempfile::tempdir_in(scratch)?, scratch.join("exported"));
        run(repo.path(), &["sh", "-c", &format!("yes | head -c {megabytes}MB >large")])?;
        let sandbox = broker.create().repo(&repo).await?;
        sandbox.exec(["sh", "-c", "echo more >>large"]).await?.check()?;
        let diff = sandbox.diff().await?;
        diff.write_patch(std::io::sink())?;
        diff.apply(&repo).await?;
        let snapshot = sandbox.snapshot().await?;
        sandbox.rollback(&snapshot).await?;
        broker.export_snapshot(&snapshot, &file).await?;
        broker.delete_snapshot(snapshot).await?;
        broker.delete_snapshot(broker.import_snapshot(&file).await?).await?;
        let guest = sandbox.status().await?.reachability.pid.unwrap_or_default();
        println!("{megabytes:8} {:16} {:15}", peak_kib(std::process::id())?, peak_kib(guest)?);
        sandbox.destroy().await?;
    }
    Ok(())
}
