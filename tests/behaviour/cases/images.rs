//! Snapshots of a whole container. These need `tests/rig`.

use std::io::Read;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use sandboxer_core::{Identity, SnapKind, Snapshot};

use super::containers::{AWKWARD, engine};
use crate::harness::*;

cases! {
    an_image_holds_the_whole_filesystem_and_travels_as_a_file,
    what_is_written_in_a_volume_is_kept_everywhere,
    an_export_has_no_credentials_in_any_layer,
    an_export_with_secrets_has_them_all,
    an_image_with_no_history_can_be_saved_again_and_again,
    an_image_of_someone_elses_is_restored_and_never_deleted,
    a_rollback_keeps_the_sandbox_and_replaces_every_file,
    a_rollback_is_undone_by_one_to_its_result,
    a_rollback_whose_caller_stalls_drops_no_later_write,
    a_rollback_from_another_process_keeps_the_tie_to_the_creator,
    a_detached_sandbox_stays_so_after_a_rollback_while_its_creator_lives,
    a_rollback_that_fails_keeps_the_old_files,
    a_killed_rollback_leaves_the_old_files_or_the_new,
}

async fn has_image(t: &Fixture, name: &str) -> bool {
    engine(t, &format!("image inspect {name}")).await.is_ok()
}

async fn an_image_holds_the_whole_filesystem_and_travels_as_a_file(t: &Fixture) -> Result<()> {
    let (sandbox, label) = (t.create().await?, t.unique_label());
    let tag = format!("hh-snap:{label}");
    sandbox.write_file("/etc/installed", "yes").user("root").await?;
    let other = if t.target.backend == "docker" { SnapKind::Podman } else { SnapKind::Docker };
    fails(sandbox.snapshot().kind(other).await, ErrorCode::Unsupported);
    let snapshot = sandbox.snapshot().label(&label).await?;
    assert_eq!(snapshot.kind.as_str(), t.target.backend);
    fails(t.broker.create().backend("namespace").snapshot(&label).await, ErrorCode::Unsupported);
    sandbox.destroy().await?;
    assert_eq!(
        engine(t, &format!("run --rm --network=none {tag} cat /etc/installed")).await?,
        "yes"
    );

    // The tag is for people. A restore goes by the image's id.
    let id = engine(t, &format!("image inspect --format '{{{{.Id}}}}' {tag}")).await?;
    engine(t, &format!("tag {AWKWARD} {tag}")).await?;
    let restored = t.broker.create().snapshot(&label).await?;
    assert_eq!(restored.read_text("/etc/installed").await?, "yes");
    t.broker.export_snapshot(&label, t.path("file")).await?;
    t.broker.delete_snapshot(&label).await?;
    assert_eq!(sh(&restored, "cat /etc/installed").await?, "yes");
    restored.destroy().await?;
    assert!(!has_image(t, &id).await && has_image(t, &tag).await);

    fails(t.broker.import_snapshot(t.path("file")).await, ErrorCode::AlreadyExists);
    engine(t, &format!("rmi {tag}")).await?;
    assert_eq!(t.broker.import_snapshot(t.path("file")).await?.snapshot_id, snapshot.snapshot_id);
    let restored = t.create().snapshot(&label).await?;
    assert_eq!(restored.read_text("/etc/installed").await?, "yes");
    restored.destroy().await?;
    t.broker.delete_snapshot(&label).await?;
    assert!(!has_image(t, &id).await && !has_image(t, &tag).await && t.slots().is_empty());
    Ok(())
}

/// Loads an image of busybox that has `config`, a file in `/data`, and no history.
async fn load_image(t: &Fixture, config: Value) -> Result<String> {
    let name = format!("localhost/{}", t.unique_label().to_lowercase());
    let rootfs = json!({"type": "layers", "diff_ids": ["sha256:DIGEST"]});
    let config =
        json!({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs});
    let manifest =
        json!([{"Config": "config", "RepoTags": [format!("{name}:latest")], "Layers": ["layer"]}]);
    let script = format!(
        "mkdir bin data; cp /bin/busybox bin
         for tool in sh rm ln chown chmod id stat cat; do ln -s busybox bin/$tool; done
         echo {name} >data/from-image; tar --owner=0 --group=0 -cf layer bin data
         echo '{config}' | sed s/DIGEST/$(sha256sum <layer | cut -c-64)/ >config
         echo '{manifest}' >manifest.json; tar -cf ../image.tar layer config manifest.json"
    );
    t.folder("image", &script).await?;
    engine(t, "load --input image.tar").await.map(|_| name)
}

async fn what_is_written_in_a_volume_is_kept_everywhere(t: &Fixture) -> Result<()> {
    let config = json!({"User": "4321", "Env": ["FROM_IMAGE=yes"], "Volumes": {"/data": {}, "/workspace": {}}});
    let image = load_image(t, config).await?;
    let write =
        "rm /data/from-image; echo a >/data/file; ln /data/file /data/link; chown 12:34 /data/file
        chmod 640 /data/file; chmod 751 /data";
    let profile = json!({"setup": [["sh", "-c", write]], "network": {"setup_mode": "open"}});
    let sandbox = t.create().image(&image).overrides(profile).await?;
    sh(&sandbox, "echo b >work; chmod 600 work").await?;
    let look = "id -u; echo $FROM_IMAGE; stat -c '%n %u:%g %a' /data /data/file work; stat -c %h /data/link
        test ! -e /data/from-image && cat work";
    let expected = "4321\nyes\n/data 0:0 751\n/data/file 12:34 640\nwork 4321:4321 600\n2\nb\n";
    assert_eq!(sh(&sandbox, look).await?, expected);
    let fork = sandbox.fork().await?;
    assert_eq!(sh(&fork, look).await?, expected);

    let snapshot = fork.snapshot().await?;
    assert!(snapshot.omits.is_empty(), "{snapshot:?}");
    t.broker.export_snapshot(&snapshot, t.path("file")).await?;
    t.broker.delete_snapshot(&snapshot).await?;
    fork.destroy().await?;
    sandbox.destroy().await?;
    let id = engine(t, &format!("image inspect --format '{{{{.Id}}}}' {image}")).await?;
    engine(t, &format!("rmi {image}")).await?;
    t.broker.gc().await?;
    let left = engine(t, "images --no-trunc").await?;
    assert!(!left.contains(id.trim_start_matches("sha256:")), "{left}");

    let imported = t.broker.import_snapshot(t.path("file")).await?;
    assert_eq!(sh(&t.broker.create().snapshot(imported).await?, look).await?, expected);
    Ok(())
}

/// The words after each `s3cret-` in a snapshot's file: in its header, and in its contents decompressed.
async fn secrets_in(t: &Fixture, name: &str) -> Result<String> {
    let mut preamble = [0; 16];
    std::fs::File::open(t.path(name))?.read_exact(&mut preamble)?;
    let start = 16 + u32::from_be_bytes(preamble[12..].try_into()?);
    let search = format!(
        "{{ head -c {start} {name}; tail -c +{} {name} | head -c -40 | gzip -d || echo s3cret-unread; }} |
        LC_ALL=C grep -ao 's3cret-[a-z]*' | cut -c8- | sort -u | xargs",
        start + 1
    );
    Ok(t.shell(&search).succeed().await?.trim().into())
}

/// A name that does not fit in a tar's header.
fn long_name() -> String {
    "d".repeat(120)
}

/// A snapshot with secrets in each of three layers.
async fn snapshot_with_secrets(t: &Fixture) -> Result<Snapshot> {
    let repo = "git init -q; mkdir .aws; echo public | tee .npmrc .aws/config; git add .; git commit -qm one
        echo s3cret-included >.env.local";
    // Setup, the first sandbox and its fork each commit a layer.
    let setup =
        "echo s3cret-setup >.env; git remote add origin https://me:s3cret-old@git.test/a.git
        rm /.sandboxer-guest";
    let profile = json!({
        "setup": [["sh", "-c", setup]], "network": {"setup_mode": "open"},
        "env": {"TOKEN": "s3cret-env"}, "workspace": {"include": [".env.local"]},
    });
    let first = t.create().repo(t.folder("repo", repo).await?).overrides(profile).await?;
    let long = long_name();
    let write = format!(
        "rm .env; git remote set-url origin https://me:s3cret-url@git.test/a.git
        git config include.path more; git config -f .git/more github.token s3cret-more
        mkdir -p ~/.ssh /home/ann {long}; echo s3cret-key >~/.ssh/id; echo s3cret-netrc >/home/ann/.netrc
        echo s3cret-long >{long}/.env; echo kept >{long}/file; chown 12:34 {long}/file
        echo s3cret-aws >.aws/credentials; ln .aws/credentials link
        git config --global http.extraheader s3cret-global; git config --global user.name Ann
        echo s3cret-replaced >.env.test; echo public | tee later.env /etc/system.env
        git init -q --bare /tmp/bare; git -C /tmp/bare config a.password s3cret-bare"
    );
    sh(&first, &write).await?;
    let fork = first.fork().await?;
    sh(&fork, "rm -r /tmp/bare; echo public >.env.test; git add .env.test later.env").await?;
    Ok(fork.snapshot().await?)
}

async fn an_export_with_secrets_has_them_all(t: &Fixture) -> Result<()> {
    let snapshot = snapshot_with_secrets(t).await?;
    let exported = t.broker.export_snapshot(&snapshot, t.path("file")).with_secrets(true).await?;
    assert_eq!(exported.withheld, [""; 0]);
    let all = "aws bare env global included key long more netrc old replaced setup url";
    assert_eq!(secrets_in(t, "file").await?, all);
    Ok(())
}

async fn an_export_has_no_credentials_in_any_layer(t: &Fixture) -> Result<()> {
    let (snapshot, long) = (snapshot_with_secrets(t).await?, long_name());
    let exported = t.broker.export_snapshot(&snapshot, t.path("file")).await?;
    assert_eq!(secrets_in(t, "file").await?, "");
    let withheld = format!(
        ".aws/credentials .env .env.local .git/config .git/more /home/ann/.netrc /root/.gitconfig /root/.ssh \
         /tmp/bare/config {long}/.env env.TOKEN link"
    );
    assert_eq!(exported.withheld.join(" "), withheld);

    t.broker.delete_snapshot(&snapshot).await?;
    let imported = t.broker.import_snapshot(t.path("file")).await?;
    let restored = t.broker.create().snapshot(imported).await?;
    let look = format!(
        "cat .npmrc .aws/config .env.test later.env /etc/system.env | uniq; stat -c %u:%g {long}/file
        git remote get-url origin; git config --global user.name; echo \"[$TOKEN]\"; test ! -e /tmp/bare; git status --short"
    );
    let expected = format!(
        "public\n12:34\nhttps://git.test/a.git\nAnn\n[]\nA  .env.test\nA  later.env\n?? {long}/\n"
    );
    assert_eq!(sh(&restored, &look).await?, expected);
    assert_eq!(
        super::changes::summary(&restored.diff().await?),
        ["added .env.test", &format!("added {long}/file"), "added later.env"]
    );
    Ok(())
}

async fn an_image_with_no_history_can_be_saved_again_and_again(t: &Fixture) -> Result<()> {
    let mut sandbox = t.create().image(load_image(t, json!({})).await?).await?;
    for round in 0..3 {
        sh(&sandbox, &format!("echo {round} >>/rounds")).await?;
        sandbox = sandbox.fork().await?;
    }
    assert_eq!(sandbox.read_text("/rounds").await?, "0\n1\n2\n");
    Ok(())
}

async fn an_image_of_someone_elses_is_restored_and_never_deleted(t: &Fixture) -> Result<()> {
    let label = t.unique_label();
    let make = format!(
        "run --name {label} --network=none --user=0 {AWKWARD} || true; $ENGINE commit {label} hh-snap:{label}; $ENGINE rm -v {label}"
    );
    engine(t, &make.replace("$ENGINE", &t.target.backend)).await?;
    let id = engine(t, &format!("image inspect --format '{{{{.Id}}}}' hh-snap:{label}")).await?;

    let sandbox = t.broker.create().snapshot(&label).await?;
    assert_eq!(sandbox.status().await?.backend, t.target.backend);
    sandbox.stat("/busybox").await?;
    fails(t.broker.delete_snapshot(&label).await, ErrorCode::SnapshotNotFound);
    fails(sandbox.snapshot().label(&label).await, ErrorCode::AlreadyExists);
    sandbox.snapshot().label(&label).replace(true).await?;
    sandbox.destroy().await?;
    t.broker.delete_snapshot(&label).await?;
    assert!(has_image(t, &id).await);
    Ok(())
}

/// The names of the containers and the images that have the sandbox's id in them.
async fn remains(t: &Fixture, id: &str) -> Result<Vec<String>> {
    let containers = engine(t, "ps --all --format '{{.Names}}'").await?;
    let images = engine(t, "images --format '{{.Repository}}:{{.Tag}}'").await?;
    let names = containers.lines().chain(images.lines());
    Ok(names.filter(|name| name.contains(id)).map(Into::into).collect())
}

async fn a_rollback_keeps_the_sandbox_and_replaces_every_file(t: &Fixture) -> Result<()> {
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let port = server.local_addr()?.port();
    let network = json!({ "host_ports": [port] });
    let limits = if t.can(Capability::Limits) { json!({"pids": 64}) } else { json!({}) };
    let sandbox = t.create().overrides(json!({"network": network, "limits": limits})).await?;
    let id = sandbox.id().as_str();
    let other_handle = t.broker.attach(id, Identity::default())?;
    sandbox.grant("ann").await?;
    sh(&sandbox.as_member("ann")?, "echo mine >~/note").await?;
    sh(&other_handle, "echo old | tee work /etc/installed").await?;
    let snapshot = sandbox.snapshot().await?;
    sandbox.grant("bob").sudo(true).await?;
    sandbox.set_ttl(secs(500.0)).await?;
    let before = (sandbox.status().await?, sandbox.members().await?);

    for _ in 0..2 {
        sh(&sandbox, "echo new | tee work /etc/installed /later").await?;
        let sleeper = Sleeper::start_in(&sandbox).await?;
        let watch = async {
            loop {
                assert_eq!(other_handle.status().await.unwrap().state, State::Ready);
                tokio::time::sleep(secs(0.01)).await;
            }
        };
        tokio::select! {
            rolled_back = sandbox.rollback(&snapshot).into_future() => drop(rolled_back?),
            () = watch => {}
        }
        assert!(!sleeper.is_running());
        let look = "test ! -e /later && cat work /etc/installed";
        assert_eq!(sh(&other_handle, look).await?, "old\nold\n");
    }
    assert_eq!((sandbox.status().await?, sandbox.members().await?), before);
    assert_eq!(sh(&sandbox.as_member("ann")?, "cat ~/note; echo 1 >>work").await?, "mine\n");
    assert_eq!(sh(&sandbox.as_member("bob")?, "whoami; echo 2 >>work").await?, "bob\n");
    assert_eq!(super::changes::summary(&sandbox.diff().await?), ["added work"]);
    let greet = async {
        use tokio::io::AsyncWriteExt;
        anyhow::Ok(server.accept().await?.0.write_all(b"hello").await?)
    };
    let listen = format!("grep -c eth /proc/net/dev; bash -c 'cat </dev/tcp/127.0.0.1/{port}'");
    assert_eq!(tokio::try_join!(sh(&sandbox, &listen), greet)?.0, "0\nhello");
    assert_eq!(engine(t, &format!("exec {id} cat /etc/installed")).await?, "old");

    t.broker.delete_snapshot(&snapshot).await?;
    let later = sandbox.snapshot().await?;
    sandbox.rollback(&later).await?;
    t.broker.delete_snapshot(&later).await?;
    sandbox.set_ttl(secs(0.1)).await?;
    reaches(t, id, State::Expired).await?;
    sandbox.download("work", t.path("work")).await?;
    assert_eq!(std::fs::read_to_string(t.path("work"))?, "old\n1\n2\n");
    sandbox.destroy().await?;
    assert_eq!((remains(t, id).await?, t.slots()), (vec![], vec![]));
    Ok(())
}

async fn a_rollback_is_undone_by_one_to_its_result(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let look = "cat work ~/note /etc/installed | uniq";
    sh(&sandbox, "echo old | tee work ~/note /etc/installed").await?;
    let snapshot = sandbox.snapshot().await?;
    sh(&sandbox, "echo new | tee work ~/note /etc/installed").await?;

    let mut replaced = sandbox.rollback(&snapshot).await?;
    assert!(replaced.automatic && replaced.kind == snapshot.kind, "{replaced:?}");
    assert_eq!(sh(&sandbox, look).await?, "old\n");
    // Each undoes the one before, and the sandbox keeps the last three.
    for expected in ["new\n", "old\n", "new\n"] {
        replaced = sandbox.rollback(&replaced).await?;
        assert_eq!(sh(&sandbox, look).await?, expected);
    }
    let keys = t.slots();
    assert_eq!(keys.len(), 4);
    assert_eq!(sh(&t.create().snapshot(&replaced).await?, look).await?, "old\n");

    for status in t.broker.list().await? {
        t.broker.destroy(status.sandbox_id).await?;
    }
    assert_eq!(t.broker.snapshots().await?, std::slice::from_ref(&snapshot));
    t.broker.delete_snapshot(snapshot).await?;
    for name in keys.iter().map(String::as_str).chain([sandbox.id().as_str()]) {
        assert_eq!(remains(t, name).await?, [""; 0]);
    }
    Ok(())
}

async fn a_rollback_whose_caller_stalls_drops_no_later_write(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let snapshot = sandbox.snapshot().await?.snapshot_id;
    let mut caller = t.cli("rollback", &[sandbox.id().as_str(), &snapshot]);
    let caller = caller.stdout(Stdio::piped()).spawn()?;
    let pid = Pid::from_raw(caller.id().unwrap() as i32).unwrap();
    let slots = t.broker.state_dir().join("snapshots");
    eventually("what it replaces was being committed", async || {
        Ok(t.slots().iter().filter(|key| slots.join(key).join("engine.asked").exists()).count()
            == 2)
    })
    .await?;
    kill_process(pid, Signal::STOP)?;
    // This waits until the guest has ended the pause.
    let written = sandbox.write_file("later", "kept").await;
    kill_process(pid, Signal::CONT)?;
    written?;

    let said = String::from_utf8(caller.wait_with_output().await?.stdout)?;
    assert!(said.contains("the pause did not hold"), "{said}");
    assert_eq!(sandbox.read_text("later").await?, "kept");
    Ok(())
}

async fn a_rollback_from_another_process_keeps_the_tie_to_the_creator(t: &Fixture) -> Result<()> {
    let roll_back = async |id: &str| {
        let snapshot = t.cli("snapshot", &[id]).json().await?;
        t.cli("rollback", &[id, snapshot["snapshot_id"].as_str().unwrap()]).succeed().await?;
        t.cli("exec", &[id, "true"]).succeed().await
    };
    // It is stopped, so that it does not destroy the sandbox when its command is cut short.
    let sleeper = Sleeper::new();
    let mut creator = t.cli("run", &["sh", "-c", &sleeper.command()]).spawn()?;
    sleeper.starts().await?;
    t.shell(&format!("kill -STOP {}", creator.id().unwrap())).succeed().await?;
    let tied = t.broker.list().await?.remove(0).sandbox_id;
    roll_back(tied.as_str()).await?;
    creator.kill().await?;
    reaches(t, tied.as_str(), State::Stopped).await?;
    assert_eq!(t.broker.get(&tied).await?.reason.as_deref(), Some("creator_exited"));

    let detached = t.cli("create", &[]).json().await?;
    let detached = detached["sandbox_id"].as_str().unwrap();
    roll_back(detached).await?;
    t.cli("exec", &[detached, "true"]).succeed().await.map(drop)
}

/// Creates a detached sandbox with the profile that it is given, and then stays alive.
pub const DETACHER: (&str, role::Role) = ("@detacher", detach_and_stay);

#[tokio::main(flavor = "current_thread")]
async fn detach_and_stay(args: &[std::ffi::OsString]) -> Result<()> {
    let sandbox = sandboxer_core::Broker::new()?.create().profile(&args[0]).detach(true).await?;
    std::fs::write("created", sandbox.id().as_str())?;
    std::future::pending().await
}

async fn a_detached_sandbox_stays_so_after_a_rollback_while_its_creator_lives(
    t: &Fixture,
) -> Result<()> {
    let mut creator = t.play(&[DETACHER.0]).arg(t.profile()).spawn()?;
    eventually("it was created", async || Ok(t.path("created").exists())).await?;
    let id = t.broker.list().await?.remove(0).sandbox_id;
    let snapshot = t.cli("snapshot", &[id.as_str()]).json().await?;
    t.cli("rollback", &[id.as_str(), snapshot["snapshot_id"].as_str().unwrap()]).succeed().await?;
    assert_eq!(creator.try_wait()?, None);
    creator.kill().await?;
    t.cli("exec", &[id.as_str(), "true"]).succeed().await?;
    assert_eq!(t.broker.get(&id).await?.state, State::Ready);
    Ok(())
}

async fn a_rollback_that_fails_keeps_the_old_files(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("user", "root:staff").await?;
    let id = sandbox.id().as_str();
    // No guest can be claimed on files that lack the workload's group.
    sh(&sandbox, "cp /etc/group /; sed -i /^staff:/d /etc/group").await?;
    let broken = sandbox.snapshot().await?;
    sh(&sandbox, "cp /group /etc; echo kept >work").await?;
    let error = sandbox.rollback(&broken).await.unwrap_err();
    assert!(error.message().contains("changed no file"), "{error}");
    assert_eq!(sandbox.read_text("work").await?, "kept\n");
    assert_eq!(remains(t, id).await?, [id]);
    Ok(())
}

async fn a_killed_rollback_leaves_the_old_files_or_the_new(t: &Fixture) -> Result<()> {
    let source = t.create().await?;
    source.write_file("work", "snapshot").await?;
    let snapshot = source.snapshot().await?.snapshot_id;
    let started = std::time::Instant::now();
    t.cli("rollback", &[source.id().as_str(), &snapshot]).succeed().await?;
    let length = started.elapsed();

    for eighths in 1..8 {
        let sandbox = t.create().await?;
        let id = sandbox.id().as_str();
        sandbox.write_file("work", "own").await?;
        let mut caller = t.cli("rollback", &[id, &snapshot]).stdout(Stdio::null()).spawn()?;
        tokio::time::sleep(length * eighths / 8).await;
        caller.kill().await?;
        let copy = t.path(id);
        eventually("the files could be read", async || {
            Ok(sandbox.download("work", &copy).await.is_ok())
        })
        .await?;
        let work = std::fs::read_to_string(copy)?;
        assert!(work == "own" || work == "snapshot", "{work}");
        sandbox.destroy().await?;
        assert_eq!(remains(t, id).await?, [""; 0]);
    }
    Ok(())
}
