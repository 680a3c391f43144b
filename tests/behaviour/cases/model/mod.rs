//! Seeded random rounds of work, held against a model.
//!
//! Every write has contents of its own, so any file can be traced to whoever wrote it. Nothing that anyone
//! wrote may be lost unless they asked for that, and an apply that succeeds leaves the host matching the
//! sandbox. `SANDBOXER_TEST_SEEDS` is the number of seeds of a longer run.

mod host;
mod lines;
mod world;

use std::collections::BTreeSet;

use lines::Lines;
use world::World;

use crate::harness::*;

cases! {
    nothing_that_anyone_wrote_is_lost,
    no_line_is_lost_in_syncs_merges_and_resumes,
}

/// The endings of steps that a run on the host must have met, or it has proved little.
const MUST_BE_MET: &str = "edit-inside edit-on-host commit snapshot fork rollback apply apply-conflict \
    take-back pull pull-conflict undo cancelled expire gc-spared gc-removed";

async fn nothing_that_anyone_wrote_is_lost(t: &Fixture) -> Result<()> {
    let has_engine = t.can(Capability::Images) && !t.target.has_layers;
    let (default_seeds, steps) = if has_engine { (1, 30) } else { (6, 60) };
    let mut met = BTreeSet::new();
    for seed in 0..seeds().unwrap_or(default_seeds) {
        let mut world = World::new(t, seed).await?;
        let mut trace = Vec::new();
        for _ in 0..steps {
            let ending = world.step(&mut trace).await;
            met.insert(ending.with_context(|| format!("seed {seed}:\n{}", trace.join("\n")))?);
        }
        world.finish().await.with_context(|| format!("seed {seed}:\n{}", trace.join("\n")))?;
    }
    let missed: Vec<_> = MUST_BE_MET.split(' ').filter(|ending| !met.contains(ending)).collect();
    assert!(has_engine || missed.is_empty(), "no step ended in {missed:?}");
    Ok(())
}

async fn no_line_is_lost_in_syncs_merges_and_resumes(t: &Fixture) -> Result<()> {
    let has_engine = t.can(Capability::Images) && !t.target.has_layers;
    let (default_seeds, steps) = if has_engine { (1, 25) } else { (6, 70) };
    let mut met = BTreeSet::new();
    for seed in 0..seeds().unwrap_or(default_seeds) {
        let mut lines = Lines::new(t, seed).await?;
        let mut trace = Vec::new();
        for _ in 0..steps {
            let ending = lines.step().await;
            let ending = ending.with_context(|| {
                format!("seed {seed}:\n{}\n{}", trace.join("\n"), lines.describe())
            })?;
            trace.push(format!("{ending}: {}", lines.describe()));
            met.insert(ending);
        }
    }
    let endings = "sync sync-merged apply apply-merged conflict rollback stop expire kill";
    let missed: Vec<_> = endings.split(' ').filter(|ending| !met.contains(ending)).collect();
    assert!(has_engine || missed.is_empty(), "no step ended in {missed:?}");
    Ok(())
}
