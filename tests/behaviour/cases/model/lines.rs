//! The model of one sandbox and its repo, in which both sides edit lines of the same files.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::ensure;
use sandboxer_core::Snapshot;

use crate::cases::collecting::expire;
use crate::cases::lifecycle::kill_the_guest;
use crate::harness::*;

const FILES: [&str; 2] = ["a", "b"];
/// How many lines of a file are edited. Others lie between them, so edits overlap only on the same line.
const LINES: usize = 3;

/// The edited lines of all files.
type Tree = Vec<String>;

pub struct Lines<'a> {
    t: &'a Fixture,
    random: fastrand::Rng,
    repo: PathBuf,
    sandbox: Sandbox,
    inside: Tree,
    host: Tree,
    /// What both sides last had in common. It is not modelled beyond a rollback.
    common: Option<Tree>,
    /// What either side wrote, and nobody has asked to replace.
    live: BTreeSet<String>,
    snapshots: Vec<(Snapshot, Tree)>,
    may_roll_back: bool,
    count: usize,
}

fn render(tree: &Tree, file: usize) -> String {
    let lines = tree[file * LINES..][..LINES].iter().enumerate();
    lines.map(|(number, line)| format!("{line}\n#{number}\n#{number}.\n")).collect()
}

fn parse(text: &str) -> Tree {
    text.lines().filter(|line| !line.starts_with('#')).map(Into::into).collect()
}

impl<'a> Lines<'a> {
    pub async fn new(t: &'a Fixture, seed: u64) -> Result<Self> {
        let repo = t.folder(&format!("lines-{seed}"), "").await?;
        let tree: Tree = (0..FILES.len() * LINES).map(|line| format!("base-{line}")).collect();
        for (file, name) in FILES.iter().enumerate() {
            fs::write(repo.join(name), render(&tree, file))?;
        }
        Ok(Self {
            t,
            random: fastrand::Rng::with_seed(seed),
            sandbox: t.create().repo(&repo).await?,
            repo,
            inside: tree.clone(),
            host: tree.clone(),
            common: Some(tree),
            live: BTreeSet::new(),
            snapshots: Vec::new(),
            may_roll_back: seed % 2 == 1,
            count: 0,
        })
    }

    /// Takes a random step, and says how it ended.
    pub async fn step(&mut self) -> Result<&'static str> {
        let merge = self.random.u8(..4) > 0;
        let ending = match self.random.u8(..100) {
            0..22 => self.edit(true).await?,
            22..44 => self.edit(false).await?,
            44..62 => self.exchange(true, merge).await?,
            62..80 => self.exchange(false, merge).await?,
            80..92 if self.may_roll_back => self.snapshot_or_roll_back().await?,
            _ => self.end_and_resume().await?,
        };
        ensure!(
            self.read().await? == (self.inside.clone(), self.host.clone()),
            "{ending} changed files"
        );
        for text in &self.live {
            let side = if text.starts_with("host") { &self.host } else { &self.inside };
            ensure!(side.contains(text), "{text} is lost");
        }
        Ok(ending)
    }

    pub fn describe(&self) -> String {
        format!("inside {:?}, host {:?}", self.inside, self.host)
    }

    async fn read(&self) -> Result<(Tree, Tree)> {
        let host = FILES.iter().map(|name| fs::read_to_string(self.repo.join(name)));
        Ok((
            parse(&sh(&self.sandbox, "cat a b").await?),
            parse(&host.collect::<Result<String, _>>()?),
        ))
    }

    async fn edit(&mut self, is_inside: bool) -> Result<&'static str> {
        let line = self.random.usize(..self.host.len());
        self.count += 1;
        let text = format!("{}-{}", if is_inside { "inside" } else { "host" }, self.count);
        self.live.insert(text.clone());
        self.set(is_inside, line, text).await.map(|()| "edit")
    }

    /// Whoever replaces a line has seen it, and so asks for its loss.
    async fn set(&mut self, is_inside: bool, line: usize, text: String) -> Result<()> {
        let tree = if is_inside { &mut self.inside } else { &mut self.host };
        if tree[line] != text {
            self.live.remove(&std::mem::replace(&mut tree[line], text));
        }
        let file = line / LINES;
        match is_inside {
            true => self.sandbox.write_file(FILES[file], render(tree, file)).await?,
            false => fs::write(self.repo.join(FILES[file]), render(tree, file))?,
        }
        Ok(())
    }

    /// A sync, or else an apply.
    async fn exchange(&mut self, is_sync: bool, merge: bool) -> Result<&'static str> {
        let merged = match is_sync {
            true => self.sandbox.sync().merge(merge).await.map(|report| report.merged),
            false => {
                self.sandbox.diff().await?.apply_to_source().merge(merge).await.map(|it| it.merged)
            }
        };
        let (from, to) =
            if is_sync { (&self.host, &self.inside) } else { (&self.inside, &self.host) };
        let expected = self.common.as_ref().map(|common| three_way(common, from, to));
        let merged = match merged {
            Err(error) if error.code() == ErrorCode::Conflict => {
                ensure!(
                    !merge || !matches!(expected, Some(Some(_))),
                    "a conflict for no reason: {error}"
                );
                ensure!(
                    self.read().await? == (self.inside.clone(), self.host.clone()),
                    "a conflict wrote"
                );
                // The user settles it by copying the host's files.
                for line in (0..self.host.len()).filter(|_| merge) {
                    self.set(true, line, self.host[line].clone()).await?;
                }
                if merge {
                    self.sandbox.sync().await?;
                    self.common = self.common.as_ref().and(Some(self.host.clone()));
                }
                return Ok("conflict");
            }
            merged => merged?,
        };
        let sent = from.clone();
        let (inside, host) = self.read().await?;
        let (received, unchanged) = if is_sync { (&inside, &host) } else { (&host, &inside) };
        ensure!(*unchanged == sent, "the side that sent has changed");
        // An apply with no merge may also overwrite a line that the host has put back by hand.
        if let Some(expected) = expected.filter(|_| is_sync || merge) {
            ensure!(expected.as_ref() == Some(received), "it gave {received:?}, not {expected:?}");
        }
        self.common = self.common.as_ref().and(Some(sent));
        (self.inside, self.host) = (inside, host);
        Ok(match (is_sync, merged.is_empty()) {
            (true, true) => "sync",
            (true, false) => "sync-merged",
            (false, true) => "apply",
            (false, false) => "apply-merged",
        })
    }

    async fn snapshot_or_roll_back(&mut self) -> Result<&'static str> {
        let Some((snapshot, tree)) =
            self.random.choice(&self.snapshots).filter(|_| self.random.bool()).cloned()
        else {
            self.snapshots.push((self.sandbox.snapshot().await?, self.inside.clone()));
            return Ok("snapshot");
        };
        self.sandbox.rollback(snapshot).await?;
        // That gives up the sandbox's later work, and none of the host's.
        self.live.retain(|text| text.starts_with("host") || tree.contains(text));
        self.inside = tree;
        self.common = None;
        Ok("rollback")
    }

    async fn end_and_resume(&mut self) -> Result<&'static str> {
        let ending = ["stop", "expire", "kill"][self.random.usize(..3)];
        match ending {
            "stop" => drop(self.sandbox.stop().await?),
            "expire" => expire(self.t, &self.sandbox).await?,
            _ => {
                kill_the_guest(self.t, &self.sandbox).await?;
                reaches(self.t, self.sandbox.id().as_str(), State::Stopped).await?;
            }
        }
        let status = self.sandbox.resume().await?;
        ensure!(status.unclean_stop.is_some() == (ending == "kill"), "after {ending}: {status:?}");
        Ok(ending)
    }
}

/// `None` if both sides have changed one line, each in its own way.
fn three_way(common: &Tree, one: &Tree, other: &Tree) -> Option<Tree> {
    let merge = |((common, one), other): ((&String, &String), &String)| match () {
        () if one == common || one == other => Some(other.clone()),
        () if other == common => Some(one.clone()),
        () => None,
    };
    common.iter().zip(one).zip(other).map(merge).collect()
}
