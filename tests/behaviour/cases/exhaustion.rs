//! A caller that has run out of descriptors or of disk, and one that never stops.

use std::ffi::OsString;
use std::fs::{self, File};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandboxer_core::Broker;

use crate::harness::*;

cases! {
    with_no_descriptors_left_the_error_says_so_and_nothing_is_harmed,
    destroy_and_gc_need_no_free_space,
}

pub const STARVED: (&str, role::Role) = ("@starved", starve);

fn open_descriptors() -> Result<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}

/// Tries each call with no spare descriptor, then with one, and so on until it works.
#[tokio::main(flavor = "current_thread")]
async fn starve(args: &[OsString]) -> Result<()> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) })?;
    let broker = Broker::new()?;
    let create = || broker.create().backend(args[0].to_str().unwrap()).repo("repo");
    let sandbox = create().await?;
    sandbox.snapshot().label("start").await?;
    let calls = ["exec", "write", "diff", "snapshot", "rollback", "list", "create", "destroy"];
    for name in calls {
        let call = async || {
            let handle = broker.attach(sandbox.id(), Default::default())?;
            match name {
                "exec" => handle.exec(["true"]).await.map(drop),
                "write" => handle.write_file("file", "new").await,
                "diff" => handle.diff().await.map(|diff| assert_eq!(diff.changes.len(), 1)),
                "snapshot" => handle.snapshot().await.map(drop),
                "rollback" => handle.rollback("start").await.map(drop),
                "list" => broker.list().await.map(|all| assert_eq!(all[0].state, State::Ready)),
                "create" => create().await.map(drop),
                _ => handle.destroy().await,
            }
        };
        for spare in 0.. {
            // Connections that were dropped get the time to close.
            tokio::time::sleep(Duration::from_millis(5)).await;
            let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            hoard.truncate(hoard.len() - spare);
            match call().await {
                Ok(()) if spare > 0 => break,
                Err(error) if error.code() == ErrorCode::ResourceExhausted && spare < 64 => {}
                other => anyhow::bail!("{name}, with {spare} spare: {other:?}"),
            }
        }
    }

    let sandbox = create().await?;
    let count = async || {
        let inside = sandbox.exec(["sh", "-c", "echo /proc/[0-9]*"]).await?.stdout_text();
        anyhow::Ok((open_descriptors()?, inside.split(' ').count()))
    };
    let before = count().await?;
    for _ in 0..500 {
        sandbox.exec(["true"]).await?;
    }
    assert_eq!(count().await?, before);
    Ok(())
}

async fn with_no_descriptors_left_the_error_says_so_and_nothing_is_harmed(
    t: &Fixture,
) -> Result<()> {
    t.folder("repo", "mkdir a; echo old >file").await?;
    t.play(&[STARVED.0, &t.target.backend]).succeed().await?;
    eventually("gc left nothing", async || {
        t.broker.gc().older_than(Duration::ZERO).await?;
        Ok(t.leftovers().is_empty())
    })
    .await?;
    assert_eq!((t.broker.snapshots().await?.len(), t.slots().len()), (2, 2));
    Ok(())
}

async fn destroy_and_gc_need_no_free_space(t: &Fixture) -> Result<()> {
    let script = r#"
        mkdir disk; mount -t tmpfs -o size=8M,nr_inodes=200,mode=700 tmpfs disk
        export SANDBOXER_STATE_DIR="$PWD/disk"
        field() { sed -n "s/.*\"$1\": \"\(.*\)\".*/\1/p"; }
        fill() { cat /dev/zero >>disk/bytes || true; for i in $(seq 200); do true >disk/$i || break; done; }
        first=$(sandboxer create --backend "$BACKEND" | field sandbox_id)
        sandboxer create --backend "$BACKEND" --ttl 0.1 >/dev/null; sleep 0.3
        fill; sandboxer create --backend "$BACKEND" | field code
        fill; sandboxer destroy "$first" | field state
        fill; sandboxer gc --older-than 0 >/dev/null; ls disk/sandboxes
    "#;
    let said = t.shell_with_own_mounts(script).env("BACKEND", &t.target.backend).succeed().await?;
    assert_eq!(said, "no_space\ndestroyed\n");
    Ok(())
}
