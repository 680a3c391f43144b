//! Snapshots, forks, rollbacks and commits of a whole filesystem, on `namespace` with an image.

use std::fs;

use super::settings::TASK;
use crate::harness::*;

cases! {
    every_way_to_keep_files_keeps_all_about_them: ImageLayers,
    a_long_chain_is_flattened: ImageLayers,
    the_start_is_the_whole_filesystem_after_setup: ImageLayers,
    the_start_has_the_repo_as_it_was_synced: ImageLayers,
    folders_of_the_workspace_can_be_renamed_in_a_fork: ImageLayers,
    an_image_stays_for_what_rests_on_it: ImageLayers,
    credentials_stay_out_of_an_export: ImageLayers,
    a_rollback_that_is_cut_short_loses_nothing: ImageLayers,
}

const CHANGE: &str = r#"set -e
    rm /etc/debian_version; rm -r /usr/share/git-core; mkdir /usr/share/git-core; touch /usr/share/git-core/own
    mkdir /x; cd /x; echo one >a; ln a b; ln a /c; ln -s 'a//./b/' link; mkfifo pipe
    truncate -s 8M sparse; echo end >>sparse; mkdir -m 0 shut; touch shut/in
    chown 12:34 a; chmod 6750 a; chown -h 56:78 link; touch -d @1234567890.5 a
    python3 -c "import os; os.setxattr('a', 'user.key', b'\0value')""#;
const LOOK: &str = r#"cd /x; test -e /etc/debian_version || echo gone; ls /usr/share/git-core shut
    stat -c '%n %u:%g %a %h %.1Y' a; stat -c '%N %u:%g' link; stat -c '%n %F %a' pipe shut
    test a -ef /c && test $(stat -c %b sparse) -lt 1024 && tail -c 4 sparse
    python3 -c "import os; print(os.getxattr('a', 'user.key'))""#;

fn saved_layers(t: &Fixture) -> usize {
    t.broker.state_dir().join("images/saved").read_dir().map_or(0, Iterator::count)
}

async fn every_way_to_keep_files_keeps_all_about_them(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let empty = sandbox.snapshot().await?;
    sh(&sandbox, CHANGE).await?;
    let expected = sh(&sandbox, LOOK).await?;
    assert!(
        expected.contains("a 12:34 6750 3 1234567890.5") && expected.contains("end"),
        "{expected}"
    );

    assert_eq!(sh(&sandbox.fork().await?.fork().await?, LOOK).await?, expected);
    let image = sandbox.commit("localhost/mine:1").await?;
    let committed = t.create().image("localhost/mine:1").await?;
    assert_eq!(committed.status().await?.enforced.image, Some(image.digest));
    assert_eq!(sh(&committed, LOOK).await?, expected);

    let replaced = sandbox.rollback(&empty).await?;
    sh(&sandbox, "test ! -e /x && test -e /etc/debian_version").await?;
    sandbox.rollback(&replaced).await?;
    assert_eq!(sh(&sandbox, LOOK).await?, expected);

    t.broker.export_snapshot(&replaced, t.path("file")).await?;
    t.broker.delete_snapshot(&replaced).await?;
    let imported = t.broker.import_snapshot(t.path("file")).await?;
    assert_eq!(sh(&t.broker.create().snapshot(&imported).await?, LOOK).await?, expected);
    t.broker.delete_snapshot(&imported).await?;
    t.broker.delete_snapshot(&empty).await?;
    for id in t.leftovers() {
        t.broker.destroy(id).await?;
    }
    assert_eq!(saved_layers(t), 0);
    for image in t.broker.images().await? {
        t.broker.delete_image(image.digest).await?;
    }
    assert_eq!(t.broker.state_dir().join("images/layers").read_dir()?.count(), 0);
    Ok(())
}

async fn a_long_chain_is_flattened(t: &Fixture) -> Result<()> {
    let mut sandbox = t.create().image(TASK).await?;
    sh(&sandbox, "rm task; rm -r sub; mkdir sub /made").await?;
    for round in 0..40 {
        sh(
            &sandbox,
            &format!("rm -f /made/{}; touch /made/{round}; echo {round} >>sub/log", round - 1),
        )
        .await?;
        let fork = sandbox.fork().await?;
        let parent = std::mem::replace(&mut sandbox, fork);
        parent.destroy().await?;
        assert!(saved_layers(t) <= 17, "{} layers after {round} forks", saved_layers(t));
    }
    assert_eq!(
        sh(&sandbox, "ls . sub /made | xargs; wc -l <sub/log").await?,
        ".: sub /made: 39 sub: log\n40\n"
    );
    for _ in 0..20 {
        let replaced = sandbox.rollback_to_start().await?;
        sandbox.rollback(replaced).await?;
    }
    assert_eq!(
        sh(
            &sandbox,
            "ls . /made | xargs; grep -o lowerdir.* /proc/mounts | tr -cd : | wc -c | awk '$1 > 17'"
        )
        .await?,
        ".: sub /made: 39\n"
    );
    Ok(())
}

async fn the_start_is_the_whole_filesystem_after_setup(t: &Fixture) -> Result<()> {
    let setup = json!({ "setup": [["sh", "-c", "echo set up | tee /installed >built"]] });
    let sandbox = t.create().image(TASK).overrides(setup).await?;
    sh(&sandbox, "rm /installed built; touch /junk junk").await?;
    for sandbox in [&sandbox.fork().await?, &sandbox] {
        let replaced = sandbox.rollback_to_start().await?;
        assert_eq!(
            sh(sandbox, "cat /installed built; ls junk /junk 2>/dev/null; true").await?,
            "set up\n".repeat(2)
        );
        assert_eq!(sandbox.diff().since(&replaced).await?.changes.len(), 2);
    }
    Ok(())
}

async fn the_start_has_the_repo_as_it_was_synced(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "echo first >file").await?;
    let sandbox = t.create().repo(&repo).await?;
    fs::write(repo.join("file"), "second\n")?;
    sandbox.sync().await?;
    sh(&sandbox, "echo mine | tee file new >/junk").await?;
    let replaced = sandbox.rollback_to_start().await?;
    assert_eq!(sh(&sandbox, "cat *; test ! -e /junk").await?, "second\n");
    sandbox.rollback(replaced).await?;
    assert_eq!(sh(&sandbox, "cat * /junk").await?, "mine\n".repeat(3));
    Ok(())
}

async fn folders_of_the_workspace_can_be_renamed_in_a_fork(t: &Fixture) -> Result<()> {
    let rename = ["python3", "-c", "import os; os.rename('src', 'lib'); os.rename('lib', 'src')"];
    let on_a_repo = t.create().repo(t.folder("repo", "mkdir src; touch src/file").await?).await?;
    let on_nothing = t.create().await?;
    sh(&on_nothing, "mkdir src; touch src/file").await?;
    for sandbox in [on_a_repo, on_nothing] {
        sandbox.fork().await?.exec(rename).await?.check()?;
        sandbox.rollback(sandbox.snapshot().await?).await?;
        sandbox.exec(rename).await?.check()?;
    }
    Ok(())
}

async fn an_image_stays_for_what_rests_on_it(t: &Fixture) -> Result<()> {
    let first = t.create().image(TASK).await?;
    sh(&first, "echo work >/work").await?;
    let image = first.commit("localhost/mine").await?;
    let sandbox = t.create().image("localhost/mine").await?;
    t.broker.delete_image("localhost/mine").await?;
    fails(t.create().image("localhost/mine").await, ErrorCode::ImageNotFound);
    let snapshot = sandbox.snapshot().await?;
    sandbox.destroy().await?;
    t.broker.gc().older_than(secs(0.0)).await?;
    assert_eq!(t.broker.prune_images().await?, []);

    let restored = t.broker.create().snapshot(&snapshot).await?;
    t.broker.delete_snapshot(snapshot).await?;
    assert_eq!(t.broker.prune_images().await?, []);
    assert_eq!(restored.read_text("/work").await?, "work\n");
    restored.destroy().await?;
    for dry_run in [true, false] {
        assert_eq!(t.broker.prune_images().dry_run(dry_run).await?[0].digest, image.digest);
    }
    fails(t.broker.delete_image(&image.digest).await, ErrorCode::ImageNotFound);
    Ok(())
}

async fn credentials_stay_out_of_an_export(t: &Fixture) -> Result<()> {
    let sandbox = t.create().image(TASK).set("env.TOKEN", "hunter1").await?;
    sh(&sandbox, "echo hunter2 | tee .env >~/.netrc; echo work >kept").await?;
    sandbox.commit("localhost/mine").await?;
    let file = t.path("file");
    let has = |secret: &str| {
        fs::read(&file).map(|bytes| String::from_utf8_lossy(&bytes).contains(secret))
    };
    t.broker.export_image("localhost/mine", &file).with_secrets(true).await?;
    assert!(has("hunter2")? && !has("hunter1")?);
    assert_eq!(
        t.broker.export_image("localhost/mine", &file).await?.withheld,
        [".env", "/root/.netrc"]
    );
    assert!(!has("hunter")?);
    t.broker.delete_image("localhost/mine").await?;
    assert_eq!(t.broker.import_image(&file).await?.names, ["localhost/mine:latest"]);
    assert_eq!(sh(&t.create().image("localhost/mine").await?, "ls -A").await?, "kept\nsub\ntask\n");

    let exported = t.broker.export_snapshot(sandbox.snapshot().await?, &file).await?;
    assert_eq!(exported.withheld, [".env", "/root/.netrc", "env.TOKEN"]);
    Ok(())
}

/// The new guest cannot start, after the old files have been moved aside.
async fn a_rollback_that_is_cut_short_loses_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().image(TASK).await?;
    let broken = sandbox.snapshot().await?;
    let layer = t.broker.state_dir().join("images/saved").read_dir()?.next().unwrap()?.path();
    fs::rename(layer.join("tree"), layer.join("lost"))?;
    for round in 1..=2 {
        sh(&sandbox, "echo work >>/log").await?;
        let error = sandbox.rollback(&broken).await.expect_err("its layer is missing");
        assert!(error.message().contains("changed no file"), "{error}");
        assert_eq!(sandbox.read_text("/log").await?, "work\n".repeat(round));
    }
    Ok(())
}
