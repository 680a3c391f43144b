//! The state directory, whole, damaged and full.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use sandboxer_core::{Broker, Identity};

use crate::harness::*;

cases! {
    the_state_directory_is_private,
    list_filters_by_state_and_project,
    a_damaged_record_hides_no_other_sandbox,
    destroy_names_what_it_cannot_remove_without_a_record,
    gc_removes_a_name_that_a_crash_left_half_made,
    a_record_of_a_later_release_is_left_alone,
    gc_removes_a_folder_that_a_crash_left_without_a_record,
    a_restart_of_the_host_is_noticed_and_kills_nobody,
    an_id_is_never_a_path,
    a_full_disk_leaves_nothing_half_made,
}

fn edit_record(t: &Fixture, sandbox: &Sandbox, edit: impl FnOnce(&mut Value)) -> Result<Vec<u8>> {
    let path = t.folder_of(sandbox).join("record.json");
    let original = fs::read(&path)?;
    let mut record = serde_json::from_slice(&original)?;
    edit(&mut record);
    fs::write(path, record.to_string())?;
    Ok(original)
}

async fn the_state_directory_is_private(t: &Fixture) -> Result<()> {
    t.create().await?;
    assert_eq!(fs::metadata(t.broker.state_dir())?.permissions().mode() & 0o777, 0o700);
    let shared = t.folder("shared", "mkdir -m 777 sandboxes").await?;
    fails(Broker::builder().state_dir(shared).build(), ErrorCode::PermissionDenied);
    Ok(())
}

async fn list_filters_by_state_and_project(t: &Fixture) -> Result<()> {
    let (first, second) =
        (t.create().await?, t.create().identity(Identity::new("user", "other")).await?);
    first.destroy().await?;
    let ids = |list: Vec<sandboxer_core::Status>| {
        list.into_iter().map(|status| status.sandbox_id).collect::<Vec<_>>()
    };
    assert_eq!(ids(t.broker.list().await?), [first.id().clone(), second.id().clone()]);
    assert_eq!(ids(t.broker.list().state(State::Destroyed).await?), [first.id().clone()]);
    assert_eq!(ids(t.broker.list().project("other").await?), [second.id().clone()]);
    Ok(())
}

async fn a_damaged_record_hides_no_other_sandbox(t: &Fixture) -> Result<()> {
    let (sound, damaged) = (t.create().await?, t.create().await?);
    let sleeper = Sleeper::start_in(&damaged).await?;
    fs::write(t.folder_of(&damaged).join("record.json"), "{\"version\":1,\"id")?;

    fails(t.broker.get(damaged.id()).await, ErrorCode::StateCorrupt);
    fails(damaged.exec(["true"]).await, ErrorCode::StateCorrupt);
    assert_eq!(t.broker.list().state(State::Ready).await?[0].sandbox_id, *sound.id());
    assert_eq!(
        t.broker.list().state(State::Failed).await?[0].reason.as_deref(),
        Some("state_corrupt")
    );
    // It still runs, so it is not garbage; but it can be destroyed.
    assert_eq!(t.broker.gc().older_than(secs(0.0)).await?.removed, []);
    damaged.destroy().await?;
    sleeper.ends().await?;
    assert_eq!(t.leftovers(), [sound.id().as_str()]);
    Ok(())
}

/// The folder stands for one that an earlier release made, with no spare copy of the record.
async fn destroy_names_what_it_cannot_remove_without_a_record(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.destroy().await?;
    let folder = t.folder_of(&sandbox);
    fs::write(folder.join("record.json"), "")?;
    fs::write(folder.join("remote.json"), "{}")?;

    let error = fails(sandbox.destroy().await, ErrorCode::StateCorrupt);
    assert!(error.message().contains("another machine"), "{error}");
    assert_eq!(t.broker.gc().older_than(secs(0.0)).all(true).await?.failed.len(), 1);
    fs::remove_file(folder.join("remote.json"))?;
    sandbox.destroy().await?;
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn gc_removes_a_name_that_a_crash_left_half_made(t: &Fixture) -> Result<()> {
    let snapshots = t.broker.state_dir().join("snapshots");
    fs::create_dir_all(snapshots.join("names"))?;
    fs::set_permissions(&snapshots, fs::Permissions::from_mode(0o700))?;
    std::os::unix::fs::symlink("../0123456789abcdef", snapshots.join("names.new"))?;
    t.broker.gc().await?;
    assert_eq!(t.slots(), [""; 0]);
    Ok(())
}

async fn a_record_of_a_later_release_is_left_alone(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.destroy().await?;
    edit_record(t, &sandbox, |record| *record = json!({"version": 99, "all": "new"}))?;
    fails(sandbox.status().await, ErrorCode::StateTooNew);
    fails(sandbox.destroy().await, ErrorCode::StateTooNew);
    assert_eq!(t.broker.list().await?[0].reason.as_deref(), Some("state_too_new"));
    assert_eq!(t.broker.gc().older_than(secs(0.0)).await?.removed, []);
    Ok(())
}

async fn gc_removes_a_folder_that_a_crash_left_without_a_record(t: &Fixture) -> Result<()> {
    t.create().await?.destroy().await?;
    t.shell("cd \"$SANDBOXER_STATE_DIR/sandboxes\"; rm */record.json; mkdir not-ours")
        .succeed()
        .await?;
    assert_eq!(t.broker.list().await?, []);
    assert_eq!(t.broker.gc().await?.removed.len(), 1);
    assert_eq!(t.leftovers(), ["not-ours"]);
    Ok(())
}

async fn a_restart_of_the_host_is_noticed_and_kills_nobody(t: &Fixture) -> Result<()> {
    // The guest stands for whichever process has its pid after the restart.
    let sandbox = t.create().ttl(secs(20.0)).await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    let original =
        edit_record(t, &sandbox, |record| record["handle"]["boot_id"] = json!("earlier"))?;
    let status = sandbox.status().await?;
    assert_eq!((status.state, status.reason.as_deref()), (State::Stopped, Some("host_restarted")));
    sandbox.destroy().await?;
    assert!(sleeper.is_running());
    Ok(fs::write(t.folder_of(&sandbox).join("record.json"), original)?)
}

async fn an_id_is_never_a_path(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for id in ["", "..", "sbx-../../x", "sbx-0000000000000000", &format!("./{}", sandbox.id())] {
        fails(t.broker.destroy(id).await, ErrorCode::SandboxNotFound);
        fails(t.broker.audit(id).await, ErrorCode::SandboxNotFound);
        fails(t.broker.attach(id, Identity::default()), ErrorCode::SandboxNotFound);
    }
    Ok(())
}

async fn a_full_disk_leaves_nothing_half_made(t: &Fixture) -> Result<()> {
    let script = r#"
        mkdir disk repo; yes | head -c 20M >repo/large; mount -t tmpfs -o size=8M,mode=700 tmpfs disk
        export SANDBOXER_STATE_DIR="$PWD/disk"
        field() { sed -n "s/.*\"$1\": \"\(.*\)\".*/\1/p"; }
        id=$(sandboxer create | field sandbox_id)
        sandboxer exec "$id" -- sh -c 'echo old >file'
        sandboxer create --repo repo | field code
        sandboxer push "$id" repo/large file | field code
        sandboxer exec "$id" -- sh -c 'cat file; ls -A'
        cat /dev/zero >disk/filler 2>/dev/null || true
        sandboxer create | field code
        ls disk/sandboxes | wc -l
        sandboxer list | field state
        sandboxer destroy "$id" | field state
        sandboxer gc --older-than 0 >/dev/null
        ls disk/sandboxes | wc -l
    "#;
    let private_mounts =
        if rustix::process::geteuid().is_root() { ["unshare", "-m"] } else { ["unshare", "-Urm"] };
    let said = t.shell_under(&private_mounts, script).succeed().await?;
    assert_eq!(said, "no_space\nno_space\nold\nfile\nno_space\n1\nready\ndestroyed\n0\n");
    Ok(())
}
