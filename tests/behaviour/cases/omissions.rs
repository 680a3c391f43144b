//! A `filesystem` snapshot says when the workload can write outside what it holds.

use std::path::Path;

use sandboxer_core::SnapKind;

use crate::harness::*;

cases! {
    a_snapshot_that_lacks_the_rest_of_the_root_says_so: Isolation & PrivateFolders,
}

async fn a_snapshot_that_lacks_the_rest_of_the_root_says_so(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    // A machine's login is root only through `sudo`.
    let install = "touch /etc/installed || sudo -n touch /etc/installed";
    let can_write_elsewhere = sandbox.exec(["sh", "-c", install]).await?.ok();
    let lacks_some = can_write_elsewhere && !t.target.has_layers;
    let snapshot = sandbox.snapshot().kind(SnapKind::Filesystem).await?;
    assert_eq!(snapshot.omits, Vec::from_iter(lacks_some.then_some(Path::new("/"))));
    assert_eq!(sandbox.rollback(&snapshot).await?.omits, snapshot.omits);

    let mut take = t.cli("snapshot", &[sandbox.id().as_str(), "--kind", "filesystem"]);
    let (_, _, stderr) = take.finish().await?;
    assert_eq!(stderr.contains("omits all but the workspace"), lacks_some, "{stderr}");

    // A fork takes the default kind, which on an engine is the whole container.
    let fork = sandbox.fork().await?;
    let is_lost = can_write_elsewhere && fork.stat("/etc/installed").await.is_err();
    let warnings = fork.status().await?.warnings;
    assert_eq!(warnings.iter().any(|it| it.contains("written elsewhere")), is_lost, "{warnings:?}");
    Ok(())
}
