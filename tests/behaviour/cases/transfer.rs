//! Trees, in and out.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sandboxer_core::Progress;

use crate::harness::*;

cases! {
    a_tree_is_identical_after_a_round_trip,
    a_file_goes_to_exactly_the_path_named,
    a_tree_is_merged_into_a_folder_that_exists,
    two_uploads_to_one_new_folder_are_merged,
    special_files_are_left_out_by_name,
    a_link_from_inside_never_redirects_a_later_download,
    a_transfer_that_fails_leaves_nothing,
    a_sparse_file_stays_sparse,
}

pub const ODD_TREE: &str = r#"
    mkdir -p folder/deep empty shut; echo x >folder/deep/file; touch shut/f; chmod 555 shut
    echo '#!/bin/sh' >run; chmod 755 run; echo x >private; chmod 600 private; : >nothing
    ln -s folder link; ln -s /no/where dangling; head -c 3000000 /dev/urandom >large
    echo x >"$(printf 'new\nline')"; echo x >"$(printf 'byte\377')"; echo x >'w: a,b"c é'
    touch -d '2001-02-03 04:05:06.789' run folder
"#;

/// A script that prints all that a transfer must keep of the tree that it runs in. The time of a link
/// is no part of that: it marks the link as a sandbox's.
pub const FINGERPRINT: &str = r"
    find . -mindepth 1 -type l -printf '%p %l\n' -o -printf '%p %y %m %T@\n' | LC_ALL=C sort | od -c
    find . -type f -exec cksum {} + | LC_ALL=C sort | od -c
";

pub async fn fingerprint(t: &Fixture, tree: &Path) -> Result<String> {
    t.shell(FINGERPRINT).current_dir(tree).succeed().await
}

async fn a_tree_is_identical_after_a_round_trip(t: &Fixture) -> Result<()> {
    let (sandbox, tree) = (t.create().await?, t.folder("tree", ODD_TREE).await?);
    let reported = Arc::new(AtomicU64::new(0));
    let latest = Arc::clone(&reported);
    let listen = move |progress: Progress| {
        if let Progress::Copying { bytes, .. } = progress {
            latest.store(bytes, Ordering::Relaxed);
        }
    };
    let up = sandbox.upload(&tree, "in/side").on_progress(listen).await?;
    assert_eq!((up.files, up.bytes, reported.load(Ordering::Relaxed)), (11, 3_000_020, 3_000_020));
    assert_eq!(sandbox.download("in/side", t.path("back/again")).await?, up);
    assert_eq!(fingerprint(t, &t.path("back/again")).await?, fingerprint(t, &tree).await?);
    Ok(())
}

async fn a_file_goes_to_exactly_the_path_named(t: &Fixture) -> Result<()> {
    let (sandbox, host) =
        (t.create().await?, t.folder("host", "echo new >file; echo old >target").await?);
    sandbox.upload(host.join("file"), "a/renamed").await?;
    sandbox.download("a/renamed", host.join("target")).await?;
    assert_eq!(std::fs::read(host.join("target"))?, b"new\n");
    fails(sandbox.upload(host.join("file"), "a").await, ErrorCode::IsADirectory);
    fails(sandbox.download("a/renamed", &host).await, ErrorCode::IsADirectory);
    fails(sandbox.download("a", host.join("file")).await, ErrorCode::NotADirectory);
    fails(sandbox.upload(host.join("missing"), "b").await, ErrorCode::FileNotFound);
    fails(sandbox.download("missing", host.join("b")).await, ErrorCode::FileNotFound);
    Ok(())
}

async fn a_tree_is_merged_into_a_folder_that_exists(t: &Fixture) -> Result<()> {
    let (sandbox, tree) =
        (t.create().await?, t.folder("tree", "mkdir d; echo new >d/both; echo new >added").await?);
    sh(&sandbox, "mkdir d; echo old >d/both; echo old >d/kept").await?;
    sandbox.upload(tree, ".").await?;
    assert_eq!(sh(&sandbox, "grep -r . | sort").await?, "added:new\nd/both:new\nd/kept:old\n");
    Ok(())
}

async fn two_uploads_to_one_new_folder_are_merged(t: &Fixture) -> Result<()> {
    let one = t.folder("one", "mkdir both; head -c 3000000 /dev/urandom >both/one").await?;
    let two = t.folder("two", "mkdir both; head -c 3000000 /dev/urandom >both/two").await?;
    let sandbox = t.create().await?;
    for _ in 0..10 {
        let upload = async |tree: &Path| sandbox.upload(tree, "new").await;
        tokio::try_join!(upload(&one), upload(&two))?;
        let listed = sh(&sandbox, "ls -A . new new/both; rm -r new").await?;
        assert_eq!(listed, ".:\nnew\n\nnew:\nboth\n\nnew/both:\none\ntwo\n");
    }
    Ok(())
}

async fn special_files_are_left_out_by_name(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "mkdir d; mkfifo d/p; touch d/z").await?;
    assert_eq!(sandbox.download(".", t.path("out")).await?.omitted, [Path::new("d/p")]);
    assert_eq!(t.shell("ls out/d").succeed().await?, "z\n");
    Ok(())
}

async fn a_link_from_inside_never_redirects_a_later_download(t: &Fixture) -> Result<()> {
    let (sandbox, victim) = (t.create().await?, t.folder("victim", "echo safe >file").await?);
    sh(&sandbox, &format!("ln -s {0} d; ln -s {0}/file f", victim.display())).await?;
    sandbox.download(".", t.path("out")).await?;
    sh(&sandbox, "rm f; echo harm >f").await?;
    fails(sandbox.download("f", t.path("out/f")).await, ErrorCode::NotAFile);
    sandbox.download(".", t.path("out")).await?;
    let error =
        fails(sandbox.download("f", t.path("out/d/file")).await, ErrorCode::PermissionDenied);
    assert!(error.message().contains("a link that a sandbox made"), "{error}");
    fails(sandbox.upload(t.path("out/d/file"), "stolen").await, ErrorCode::PermissionDenied);
    sh(&sandbox, "rm d; mkdir d; echo harm >d/file").await?;
    sandbox.download(".", t.path("out")).await?;
    assert_eq!(t.shell("cat victim/* out/f out/d/file").succeed().await?, "safe\nharm\nharm\n");
    Ok(())
}

async fn a_transfer_that_fails_leaves_nothing(t: &Fixture) -> Result<()> {
    let (sandbox, host) = (t.create().await?, t.folder("host", "").await?);
    sh(&sandbox, "touch a; mkdir -p $(printf 'd/%.0s' $(seq 300))").await?;
    fails(sandbox.download(".", host.join("out")).await, ErrorCode::TooLarge);
    sh(&sandbox, "truncate -s 7G endless").await?;
    fails(
        sandbox.download("endless", host.join("out")).max_bytes(1 << 20).await,
        ErrorCode::TooLarge,
    );
    assert!(
        tokio::time::timeout(secs(0.05), sandbox.download("endless", host.join("out")))
            .await
            .is_err()
    );
    eventually("the host's folder was empty", async || Ok(host.read_dir()?.next().is_none())).await
}

async fn a_sparse_file_stays_sparse(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let sum =
        sh(&sandbox, "truncate -s 20M f; echo middle >>f; truncate -s 40M f; cksum f").await?;
    sandbox.download("f", t.path("f")).await?;
    assert_eq!(t.shell("cksum f; test \"$(du -k f | cut -f1)\" -lt 1000").succeed().await?, sum);
    Ok(())
}
