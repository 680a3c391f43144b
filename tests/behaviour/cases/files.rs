//! The calls on single files.

use sandboxer_core::FileKind;

use crate::harness::*;

cases! {
    a_file_reads_back_at_any_size,
    a_write_makes_parents_keeps_the_mode_and_follows_a_link,
    a_reader_never_sees_half_a_write,
    each_wrong_path_has_its_own_error,
    a_pipe_is_refused_at_once,
    a_read_is_bounded,
    folders_are_listed_and_removed,
    file_calls_obey_the_workloads_permissions: HostPaths,
    a_link_leads_to_the_sandboxs_own_files: Isolation,
}

async fn a_file_reads_back_at_any_size(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for length in [0, 1, 256 << 10, (20 << 20) + 1] {
        sandbox.write_file("file", pattern(length)).await?;
        assert!(sandbox.read_file("file").await? == pattern(length), "{length}");
    }
    sandbox.write_file("text", "é\r\n").await?;
    assert_eq!(sandbox.read_text(sandbox.status().await?.workdir.join("text")).await?, "é\r\n");
    fails(sandbox.read_text("file").await, ErrorCode::InvalidRequest);
    assert!(sandbox.read_text("/proc/meminfo").await?.starts_with("MemTotal"));
    Ok(())
}

async fn a_write_makes_parents_keeps_the_mode_and_follows_a_link(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("a/b/plain", "1").await?;
    sandbox.write_file("script", "1").mode(0o750).await?;
    sh(&sandbox, "ln -s ../script a/link; ln -s later dangling").await?;
    sandbox.write_file("a/link", "2").await?;
    sandbox.write_file("dangling", "3").await?;
    let script = "stat -c %a a/b a/b/plain script; cat script later; test -L a/link -a -L dangling -a -O script; ls -A";
    assert_eq!(sh(&sandbox, script).await?, "755\n644\n750\n23a\ndangling\nlater\nscript\n");
    let age = sandbox
        .stat("script")
        .await?
        .modified_at
        .duration_since(sandbox.status().await?.created_at);
    assert!(age.as_secs().abs() < 100, "{age:?}");
    Ok(())
}

async fn a_reader_never_sees_half_a_write(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("file", vec![0; 3 << 20]).await?;
    for byte in 1..10 {
        let (write, read) =
            (sandbox.write_file("file", vec![byte; 3 << 20]), sandbox.read_file("file"));
        let ((), seen) = tokio::try_join!(write.into_future(), read.into_future())?;
        assert!(seen == vec![seen[0]; 3 << 20]);
    }
    // Nor does a write that is given up leave anything.
    let _ = tokio::time::timeout(secs(0.005), sandbox.write_file("file", vec![0; 200 << 20])).await;
    eventually("only the file was left", async || Ok(sandbox.list_dir(".").await?.len() == 1))
        .await?;
    assert_eq!(sandbox.stat("file").await?.size, 3 << 20);
    Ok(())
}

async fn each_wrong_path_has_its_own_error(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("folder/file", "").await?;
    for (result, code) in [
        (sandbox.read_file("missing").await.map(drop), ErrorCode::FileNotFound),
        (sandbox.stat("missing").await.map(drop), ErrorCode::FileNotFound),
        (sandbox.list_dir("missing").await.map(drop), ErrorCode::FileNotFound),
        (sandbox.remove("missing").recursive(true).await, ErrorCode::FileNotFound),
        (sandbox.read_file("folder").await.map(drop), ErrorCode::IsADirectory),
        (sandbox.write_file("folder", pattern(4 << 20)).await, ErrorCode::IsADirectory),
        (sandbox.write_file(".", "").await, ErrorCode::IsADirectory),
        (sandbox.write_file("new/", "").await, ErrorCode::IsADirectory),
        (sandbox.remove("folder").await, ErrorCode::IsADirectory),
        (sandbox.list_dir("folder/file").await.map(drop), ErrorCode::NotADirectory),
        (sandbox.write_file("folder/file/below", "").await, ErrorCode::NotADirectory),
        (sandbox.read_file("").await.map(drop), ErrorCode::InvalidRequest),
        (sandbox.write_file("a\0b", "").await, ErrorCode::InvalidRequest),
        (sandbox.write_file("x".repeat(300), "").await, ErrorCode::InvalidRequest),
        (sandbox.write_file("file", "").mode(755).await, ErrorCode::InvalidRequest),
        (sandbox.remove("folder/.").recursive(true).await, ErrorCode::InvalidRequest),
    ] {
        fails(result, code);
    }
    assert_eq!(sh(&sandbox, "find .").await?, ".\n./folder\n./folder/file\n");
    Ok(())
}

async fn a_pipe_is_refused_at_once(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "mkfifo p; ln -s /dev/zero endless").await?;
    for path in ["p", "endless"] {
        fails(sandbox.read_file(path).await, ErrorCode::NotAFile);
        fails(sandbox.download(path, t.path("out")).await, ErrorCode::NotAFile);
    }
    fails(sandbox.write_file("p", "x").await, ErrorCode::NotAFile);
    assert_eq!(sandbox.stat("p").await?.kind, FileKind::Other);
    Ok(())
}

async fn a_read_is_bounded(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "printf 12345 >small; truncate -s 1T huge").await?;
    assert_eq!(sandbox.read_file("small").max_bytes(5).await?, b"12345");
    fails(sandbox.read_file("small").max_bytes(4).await, ErrorCode::TooLarge);
    fails(sandbox.read_file("/proc/meminfo").max_bytes(4).await, ErrorCode::TooLarge);
    fails(sandbox.read_file("huge").await, ErrorCode::TooLarge);
    Ok(())
}

async fn folders_are_listed_and_removed(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "mkdir -p d/e empty keep; printf abc >f; chmod 640 f; touch -d @86400 f keep/x; ln -s keep l; ln -s ../keep d/l").await?;
    let entries = sandbox.list_dir(".").await?;
    let kinds: Vec<_> =
        entries.iter().map(|entry| format!("{} {}", entry.name.display(), entry.kind)).collect();
    assert_eq!(kinds, ["d directory", "empty directory", "f file", "keep directory", "l symlink"]);
    assert_eq!(
        json!(entries[2]),
        json!({"name": "f", "kind": "file", "size": 3, "mode": 0o640, "modified_at": "1970-01-02T00:00:00Z"})
    );
    assert_eq!(sandbox.stat("f").await?, entries[2]);

    for (path, recursive) in [("f", false), ("empty", false), ("l", true), ("d/", true)] {
        sandbox.remove(path).recursive(recursive).await?;
    }
    assert_eq!(sh(&sandbox, "find .").await?, ".\n./keep\n./keep/x\n");
    Ok(())
}

async fn file_calls_obey_the_workloads_permissions(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "echo x >secret; chmod 000 secret; echo x >fixed; chmod 444 fixed; mkdir shut; touch shut/f; chmod 555 shut").await?;
    for result in [
        sandbox.read_file("secret").await.map(drop),
        sandbox.write_file("fixed", "y").await,
        sandbox.write_file("shut/new", "y").await,
        sandbox.remove("shut").recursive(true).await,
        sandbox.write_file("/usr/new", "y").await,
        sandbox.write_file("/etc/passwd", "y").await,
    ] {
        fails(result, ErrorCode::PermissionDenied);
    }
    fails(sandbox.read_file("fixed").user("root").await, ErrorCode::Unsupported);
    fails(sandbox.exec(["true"]).user("root").await, ErrorCode::Unsupported);
    Ok(())
}

async fn a_link_leads_to_the_sandboxs_own_files(t: &Fixture) -> Result<()> {
    let (sandbox, host) = (t.create().await?, t.folder("host", "echo private >secret").await?);
    sandbox
        .exec(["ln".as_ref(), "-s".as_ref(), host.join("secret").as_os_str(), "link".as_ref()])
        .await?
        .check()?;
    fails(sandbox.read_file("link").await, ErrorCode::FileNotFound);
    fails(
        sandbox.read_file(format!("../../../..{}/secret", host.display())).await,
        ErrorCode::FileNotFound,
    );
    sandbox.write_file("link", "overwritten").await?;
    assert_eq!(std::fs::read(host.join("secret"))?, b"private\n");
    Ok(())
}
