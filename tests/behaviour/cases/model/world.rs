//! The model of the sandboxes and their snapshots, and the steps that change both them and it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::ensure;
use sandboxer_core::{Snapshot, cancellable};

use super::host::{Files, Host, PATHS, base};
use crate::cases::applying::AUTHOR;
use crate::cases::collecting::{collect, expire};
use crate::harness::*;

/// What a sandbox or a snapshot holds.
#[derive(Clone, Debug, PartialEq)]
struct Work {
    files: Files,
    /// The contents of a file in the home folder.
    home: String,
    /// The commit that `HEAD` is at.
    head: String,
}

struct Modelled {
    sandbox: Sandbox,
    /// Its own number, and then those of its ancestors.
    lineage: Vec<usize>,
    work: Work,
    /// What its last three rollbacks replaced.
    replaced: Vec<(Snapshot, Work)>,
    /// All contents that it has had or inherited.
    has_had: BTreeSet<String>,
    has_expired: bool,
}

pub struct World<'a> {
    t: &'a Fixture,
    random: fastrand::Rng,
    host: Host,
    sandboxes: Vec<Modelled>,
    snapshots: Vec<(Snapshot, Work)>,
    /// The commit that the user's own branch is at.
    first_commit: String,
    /// The commits that an apply has brought.
    brought: Vec<String>,
    /// For numbers that are used once.
    count: usize,
}

impl<'a> World<'a> {
    pub async fn new(t: &'a Fixture, seed: u64) -> Result<Self> {
        let name = format!("repo-{seed}");
        let host = Host::new(t.path(&name))?;
        t.folder(&name, "git init -qb main; git add .; git commit -qm first").await?;
        let first_commit =
            t.shell("git rev-parse HEAD").current_dir(&host.folder).succeed().await?;
        let work = Work { files: base(), home: String::new(), head: first_commit.clone() };
        let sandbox = t.create().repo(&host.folder).await?;
        let (replaced, has_had) = Default::default();
        let first =
            Modelled { sandbox, lineage: vec![0], work, replaced, has_had, has_expired: false };
        Ok(Self {
            t,
            random: fastrand::Rng::with_seed(seed),
            host,
            sandboxes: vec![first],
            snapshots: Vec::new(),
            first_commit,
            brought: Vec::new(),
            count: 0,
        })
    }

    /// Takes a random step, and says how it ended.
    pub async fn step(&mut self, trace: &mut Vec<String>) -> Result<&'static str> {
        let any = self.random.usize(..self.sandboxes.len());
        let running: Vec<_> =
            (0..self.sandboxes.len()).filter(|at| !self.sandboxes[*at].has_expired).collect();
        let live = running[self.random.usize(..running.len())];
        let path = PATHS[self.random.usize(..PATHS.len())];
        let roll = self.random.u8(..100);
        let numbers = [live, any].map(|at| self.sandboxes[at].lineage[0]);
        trace.push(format!("roll {roll}, running and any sandbox {numbers:?}, path {path}"));
        let ending = match roll {
            0..25 => self.edit_inside(live, path).await?,
            25..29 => self.edit_on_host(path)?,
            29..35 => self.commit(live).await?,
            35..42 => self.snapshot(any).await?,
            42..48 => self.fork(any).await?,
            48..57 => self.rollback(live, None).await?,
            57..74 => self.apply(any).await?,
            74..79 => self.pull(any).await?,
            79..85 => self.undo().await?,
            85..88 => self.cancel_a_write(live, path).await?,
            88..91 => {
                let delay = Duration::from_millis(self.random.u64(..12));
                self.rollback(live, Some(delay)).await?
            }
            91..95 if running.len() > 1 => {
                self.sandboxes[live].has_expired = true;
                expire(self.t, &self.sandboxes[live].sandbox).await.map(|()| "expire")?
            }
            _ => self.gc().await?,
        };
        trace.push(format!("  {ending}"));
        for Modelled { work, has_had, .. } in &mut self.sandboxes {
            has_had.extend(work.files.values().cloned());
        }
        self.host.must_be_as_modelled().map(|()| ending)
    }

    fn new_text(&mut self) -> String {
        self.count += 1;
        format!("text-{}", self.count)
    }

    async fn edit_inside(&mut self, at: usize, path: &'static str) -> Result<&'static str> {
        let text = self.new_text();
        let Modelled { sandbox, work, .. } = &mut self.sandboxes[at];
        if self.random.u8(..4) == 0 {
            sh(sandbox, &format!("rm -f {path}")).await?;
            work.files.remove(path);
        } else {
            let script = format!("mkdir -p $(dirname {path}); printf {text} | tee {path} ~/note");
            work.home = sh(sandbox, &script).await?;
            work.files.insert(path, text);
        }
        Ok("edit-inside")
    }

    fn edit_on_host(&mut self, path: &'static str) -> Result<&'static str> {
        let text = Some(self.new_text()).filter(|_| self.random.u8(..4) > 0);
        self.host.edit(path, text).map(|()| "edit-on-host")
    }

    async fn commit(&mut self, at: usize) -> Result<&'static str> {
        let message = self.new_text();
        let Modelled { sandbox, work, .. } = &mut self.sandboxes[at];
        let script = format!("git add -A; git commit -qm {message} --allow-empty");
        work.head = sh(sandbox, &format!("{AUTHOR}; {script}; git rev-parse HEAD")).await?;
        Ok("commit")
    }

    async fn snapshot(&mut self, at: usize) -> Result<&'static str> {
        let Modelled { sandbox, work, .. } = &self.sandboxes[at];
        self.snapshots.push((sandbox.snapshot().await?, work.clone()));
        Ok("snapshot")
    }

    async fn fork(&mut self, at: usize) -> Result<&'static str> {
        self.count += 1;
        let parent = &self.sandboxes[at];
        let fork = Modelled {
            sandbox: parent.sandbox.fork().await?,
            lineage: [&[self.count], &parent.lineage[..]].concat(),
            work: parent.work.clone(),
            replaced: Vec::new(),
            has_had: parent.has_had.clone(),
            has_expired: false,
        };
        must_hold(&fork.sandbox, &fork.work).await?;
        self.sandboxes.push(fork);
        Ok("fork")
    }

    /// To any snapshot, or to what an earlier rollback replaced.
    async fn rollback(&mut self, at: usize, cancel_in: Option<Duration>) -> Result<&'static str> {
        let Modelled { sandbox, work, replaced, .. } = &mut self.sandboxes[at];
        let targets: Vec<_> = self.snapshots.iter().chain(&*replaced).collect();
        let Some((snapshot, restored)) = self.random.choice(targets).cloned() else {
            return self.snapshot(at).await;
        };
        let signal = tokio::time::sleep(cancel_in.unwrap_or(secs(600.0)));
        let ending = match cancellable(sandbox.rollback(&snapshot), signal).await {
            Ok(undo) => {
                replaced.insert(0, (undo, std::mem::replace(work, restored)));
                replaced.truncate(3);
                "rollback"
            }
            Err(error) if error.code() == ErrorCode::Cancelled => "cancelled",
            Err(error) => return Err(error.into()),
        };
        must_hold(sandbox, work).await.map(|()| ending)
    }

    async fn cancel_a_write(&mut self, at: usize, path: &'static str) -> Result<&'static str> {
        let text = self.new_text();
        let Modelled { sandbox, work, .. } = &mut self.sandboxes[at];
        let polls = self.random.usize(..4);
        let signal = async {
            for _ in 0..polls {
                tokio::task::yield_now().await;
            }
        };
        let ending = match cancellable(sandbox.write_file(path, text.clone()), signal).await {
            Ok(()) => {
                work.files.insert(path, text);
                "edit-inside"
            }
            Err(error) if error.code() == ErrorCode::Cancelled => "cancelled",
            Err(error) => return Err(error.into()),
        };
        must_hold(sandbox, work).await.map(|()| ending)
    }

    async fn apply(&mut self, at: usize) -> Result<&'static str> {
        let Modelled { sandbox, work, lineage, has_had, .. } = &self.sandboxes[at];
        match sandbox.diff().await?.apply_to_source().await {
            Ok(_) => self.brought.push(work.head.clone()),
            Err(error) if error.code() == ErrorCode::Conflict => {
                self.host.after_a_conflict(&work.files, lineage).context(error)?;
                return Ok("apply-conflict");
            }
            Err(error) => return Err(error.into()),
        }
        let took_back = self.host.after_an_apply(&work.files, lineage, has_had, self.count)?;
        self.must_have_every_commit().await?;
        Ok(if took_back { "take-back" } else { "apply" })
    }

    async fn pull(&mut self, at: usize) -> Result<&'static str> {
        let Modelled { sandbox, work, lineage, .. } = &self.sandboxes[at];
        match sandbox.download(".", &self.host.folder).await {
            Ok(_) => self.host.after_a_pull(&work.files, lineage[0]).map(|()| "pull"),
            Err(error) if error.code() == ErrorCode::Conflict => {
                self.host.after_a_conflict(&work.files, lineage).context(error)?;
                Ok("pull-conflict")
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn undo(&mut self) -> Result<&'static str> {
        let refusal = self.t.broker.undo(&self.host.folder).await.err().map(|error| error.code());
        self.host.after_an_undo(refusal)?;
        Ok(if refusal.is_none() { "undo" } else { "undo-refused" })
    }

    async fn gc(&mut self) -> Result<&'static str> {
        let report = collect(self.t).await?;
        let is_gone = |it: &mut Modelled| report.removed.contains(it.sandbox.id());
        let gone: Vec<_> = self.sandboxes.extract_if(.., is_gone).collect();
        for Modelled { work, has_expired, .. } in &gone {
            ensure!(has_expired, "a sandbox that runs was collected");
            let saved: Vec<_> = self.snapshots.iter().map(|(_, saved)| saved).collect();
            for (path, text) in &work.files {
                let is_saved = saved.iter().any(|saved| saved.files.get(path) == Some(text));
                ensure!(is_saved || self.host.has_seen.contains(text), "{path}, {text}, is lost");
            }
            let is_saved = saved.iter().any(|saved| saved.head == work.head);
            let is_at_home = self.brought.contains(&work.head) || work.head == self.first_commit;
            ensure!(is_saved || is_at_home, "the commit {} is lost", work.head);
        }
        Ok(match (gone.is_empty(), report.spared.is_empty()) {
            (false, _) => "gc-removed",
            (true, false) => "gc-spared",
            (true, true) => "gc",
        })
    }

    async fn must_have_every_commit(&self) -> Result<()> {
        let mut git = self.t.shell("git rev-parse main; git rev-list --all");
        let commits = git.current_dir(&self.host.folder).succeed().await?;
        ensure!(commits.starts_with(&self.first_commit), "the user's branch has moved");
        let lost = self.brought.iter().find(|commit| !commits.contains(*commit));
        ensure!(lost.is_none(), "the commit {lost:?} is not at home");
        Ok(())
    }

    /// Looks at all that should be left, and removes it.
    pub async fn finish(self) -> Result<()> {
        self.must_have_every_commit().await?;
        for Modelled { sandbox, work, .. } in &self.sandboxes {
            // One that has expired runs no command.
            let fork = sandbox.fork().await?;
            must_hold(&fork, work).await?;
            fork.destroy().await?;
            sandbox.destroy().await?;
        }
        for (snapshot, work) in &self.snapshots {
            let restored = self.t.create().snapshot(snapshot).await?;
            must_hold(&restored, work).await?;
            restored.destroy().await?;
            self.t.broker.delete_snapshot(snapshot).await?;
        }
        collect(self.t).await?;
        ensure!(self.t.slots().is_empty(), "{:?} stayed", self.t.slots());
        Ok(())
    }
}

async fn must_hold(sandbox: &Sandbox, work: &Work) -> Result<()> {
    let script =
        "grep -r --exclude-dir=.git . | LC_ALL=C sort; git rev-parse HEAD; cat ~/note || true";
    let found = sh(sandbox, script).await?;
    let files = work.files.iter().map(|(path, text)| format!("{path}:{text}\n"));
    let expected = String::from_iter(files) + &work.head + &work.home;
    ensure!(found == expected, "the sandbox has\n{found}\nand not\n{expected}");
    Ok(())
}
