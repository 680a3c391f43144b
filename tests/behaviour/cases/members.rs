//! Members, grants and frames. Only a container's guest adds accounts.

use sandboxer_core::{Identity, SnapKind, frames};

use super::background::sees;
use crate::harness::*;

cases! {
    whoever_is_no_driver_touches_nothing,
    a_driver_works_and_cannot_rule,
    a_revoke_ends_what_they_started_and_no_more,
    any_driver_types_into_a_shared_terminal,
    each_has_an_account_and_all_share_the_workspace: MembersAccounts,
    sudo_decides_who_may_name_a_user,
    frames_say_what_holds,
}

async fn whoever_is_no_driver_touches_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let (eve, process) = (sandbox.as_member("eve")?, sandbox.spawn(["cat"]).await?);
    let refused = [
        eve.exec(["touch", "file"]).await.map(drop),
        eve.spawn(["touch", "file"]).await.map(drop),
        eve.write_file("file", "").await,
        eve.upload(".", "file").await.map(drop),
        eve.download(".", t.path("out")).await.map(drop),
        eve.list_dir(".").await.map(drop),
        eve.process(process.id()).await.map(drop),
        eve.processes().await.map(drop),
        eve.forward(80).await.map(drop),
        eve.diff().await.map(drop),
        eve.snapshot().await.map(drop),
        eve.fork().await.map(drop),
        eve.members().await.map(drop),
        eve.grant("eve").await.map(drop),
        eve.destroy().await,
    ];
    let count = refused.map(|result| fails(result, ErrorCode::NotGranted)).len();
    let audit = t.broker.audit(sandbox.id()).await?;
    assert_eq!(
        audit
            .iter()
            .filter(|it| it.member.as_deref() == Some("eve") && it.outcome == "not_granted")
            .count(),
        count
    );
    assert_eq!(sh(&sandbox, "ls").await?, "");
    fails(sandbox.as_member(""), ErrorCode::InvalidRequest);
    fails(sandbox.grant("x".repeat(257)).await, ErrorCode::InvalidRequest);
    Ok(())
}

async fn a_driver_works_and_cannot_rule(t: &Fixture) -> Result<()> {
    let sandbox = t.create().identity(Identity::new("alice", "default")).await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let id = sandbox.id().as_str();
    t.cli("grant", &[id, "bob", "--actor", "alice"]).succeed().await?;
    t.cli("exec", &[id, "--actor", "alice", "--member", "bob", "touch", "file"]).succeed().await?;
    let bob = sandbox.as_member("bob")?;
    assert_eq!(bob.diff().await?.changes.len(), 1);
    fails(bob.grant("eve").await, ErrorCode::NotGranted);
    fails(bob.revoke("bob").await, ErrorCode::NotGranted);
    fails(bob.set_ttl(secs(1.0)).await, ErrorCode::NotGranted);
    fails(bob.rollback(snapshot).await, ErrorCode::NotGranted);
    fails(bob.destroy().await, ErrorCode::NotGranted);
    fails(bob.as_member("alice"), ErrorCode::NotGranted);
    fails(sandbox.revoke("alice").await, ErrorCode::InvalidRequest);
    sandbox.as_member("alice")?.revoke("bob").await?;
    fails(bob.stat("file").await, ErrorCode::NotGranted);
    let audit = t.broker.audit(id).await?.into_iter().filter(|entry| entry.outcome == "ok");
    assert_eq!(
        audit.filter_map(|it| Some(format!("{} {}", it.op, it.grantee?))).collect::<Vec<_>>(),
        ["grant bob", "revoke bob"]
    );
    Ok(())
}

async fn a_revoke_ends_what_they_started_and_no_more(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.grant("bob").await?;
    sandbox.grant("carol").await?;
    let (bob, carol) = (sandbox.as_member("bob")?, sandbox.as_member("carol")?);
    let (left, others) = (
        Sleeper::start_in(&bob).await?,
        [Sleeper::start_in(&carol).await?, Sleeper::start_in(&sandbox).await?],
    );
    let (terminal, shared) = (
        bob.spawn(["bash", "-c", "ulimit -x 9; echo lowered; exec cat"]).pty(24, 80).await?,
        sandbox.spawn(["cat"]).pty(24, 80).await?,
    );
    sees(&terminal, "lowered").await?;
    let (watching, running) = (bob.process(shared.id()).await?, Sleeper::new());
    let revoke = async { running.starts().await.and(Ok(sandbox.revoke("bob").await?)) };
    let (read, exec, revoked) =
        tokio::join!(watching.read(), bob.exec(["sh", "-c", &running.command()]), revoke);
    revoked?;
    fails(read, ErrorCode::NotGranted);
    assert_eq!(exec?.signal, Some(9));
    assert!(!left.is_running() && others.iter().all(Sleeper::is_running));
    assert_eq!(sandbox.process(terminal.id()).await?.wait().await?.signal, Some(9));
    fails(watching.write("x").await, ErrorCode::NotGranted);
    sandbox.revoke("bob").await?;
    assert_eq!(
        sandbox.members().await?.into_iter().map(|member| member.name).collect::<Vec<_>>(),
        ["carol"]
    );
    Ok(())
}

async fn any_driver_types_into_a_shared_terminal(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.grant("bob").await?;
    let bob = sandbox.as_member("bob")?;
    let shared = sandbox.spawn(["cat"]).pty(24, 80).await?;
    let theirs = bob.process(shared.id()).await?;
    for key in ["h", "i"] {
        theirs.write(key).await?;
    }
    sees(&shared, "hi").await?;
    fails(theirs.kill(9).await, ErrorCode::NotGranted);
    let (piped, private) =
        (sandbox.spawn(["cat"]).await?, sandbox.spawn(["cat"]).pty(24, 80).attached(true).await?);
    fails(bob.process(piped.id()).await?.write("x").await, ErrorCode::NotGranted);
    fails(bob.process(private.id()).await?.write("x").await, ErrorCode::NotGranted);
    fails(bob.process(private.id()).await?.read().await, ErrorCode::NotGranted);
    let audit = t.broker.audit(sandbox.id()).await?;
    let typed: Vec<_> = audit
        .iter()
        .filter(|it| it.op == "write" && it.outcome == "ok")
        .map(|it| (it.member.as_deref(), it.process_id.as_deref()))
        .collect();
    assert_eq!(typed, [(Some("bob"), Some(shared.id()))]);
    Ok(())
}

async fn each_has_an_account_and_all_share_the_workspace(t: &Fixture) -> Result<()> {
    let repo = t
        .folder("repo", "git init -q; mkdir src; echo 0 >src/file; git add .; git commit -qm first")
        .await?;
    let sandbox = t.create().repo(repo).set("user", "worker").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    let mut uids = std::collections::HashSet::from(["0\n".into(), sh(&sandbox, "id -u").await?]);
    for name in [
        "bob",
        "Bob",
        "b:o\nb",
        "b/o b",
        "root",
        "worker",
        "0",
        "é",
        &"x".repeat(256),
        &"x".repeat(255),
    ] {
        let (member, handle) = (sandbox.grant(name).await?, sandbox.as_member(name)?);
        assert_eq!(sh(&handle, "touch ~/mine; whoami").await?.trim(), member.user.unwrap());
        assert!(uids.insert(sh(&handle, "id -u").await?), "{name}");
    }
    assert_eq!(sandbox.diff().await?.changes, []);

    let (bob, other) = (sandbox.as_member("bob")?, sandbox.as_member("Bob")?);
    sh(&bob, "echo 1 >>src/file; mkdir new; echo 1 >new/made").await?;
    bob.write_file("new/written", "").await?;
    bob.upload(t.folder("tree", "touch uploaded").await?, "tree").await?;
    for handle in [&other, &sandbox] {
        sh(handle, "for file in src/file new/* tree/*; do echo 2 >>$file || exit; done; git add .; git commit -qm more").await?;
    }
    sh(&bob, "ln -s /usr/local out").await?;
    sandbox.exec(["chmod", "777", "/usr/local"]).user("root").await?.check()?;
    sandbox.upload(t.path("tree"), "out/tree").await?;
    fails(bob.write_file("out/tree/uploaded", "").await, ErrorCode::PermissionDenied);
    fails(other.read_file("/home/bob/mine").await, ErrorCode::PermissionDenied);
    fails(bob.write_file("/etc/passwd", "").await, ErrorCode::PermissionDenied);
    sandbox.rollback(snapshot).await?;
    sandbox.revoke("bob").await?;
    assert_eq!(sandbox.grant("bob").await?.user.as_deref(), Some("bob"));
    sh(&bob, "test -e ~/mine && echo 3 >>src/file").await.map(drop)
}

async fn sudo_decides_who_may_name_a_user(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.grant("bob").await?;
    let bob = sandbox.as_member("bob")?;
    if !t.can(Capability::Accounts) {
        fails(sandbox.grant("bob").sudo(true).await, ErrorCode::Unsupported);
        fails(bob.exec(["true"]).user("root").await, ErrorCode::Unsupported);
        return Ok(());
    }
    fails(bob.exec(["true"]).user("root").await, ErrorCode::NotGranted);
    fails(bob.spawn(["true"]).user("bob:0").await, ErrorCode::NotGranted);
    fails(bob.read_file("/etc/shadow").user("0").await, ErrorCode::NotGranted);
    fails(bob.fork().await, ErrorCode::NotGranted);
    fails(bob.snapshot().await, ErrorCode::NotGranted);
    sandbox.grant("bob").sudo(true).await?;
    let as_root = bob.spawn(["sh", "-c", "id -u; exec cat"]).user("root").await?;
    sees(&as_root, "0\n").await?;
    sandbox.grant("bob").sudo(false).await?;
    assert_eq!(sandbox.process(as_root.id()).await?.wait().await?.signal, Some(9));
    Ok(())
}

async fn frames_say_what_holds(t: &Fixture) -> Result<()> {
    let sandbox = t.create().identity(Identity::new("alice", "default")).await?;
    sandbox.grant("bot").await?;
    let (backend, id) = (&t.target.backend, sandbox.id().as_str());
    let (engine, name) = match &**backend {
        "local" => ("local", ""),
        "podman" | "docker" | "multipass" => (&**backend, id),
        _ => ("sandboxer", id),
    };
    let status = format!(
        r#"{{"_sbx":"status","state":"ready","backend":"{backend}","engine":"{engine}","name":"{name}","rows":40,"cols":120}}"#
    );
    assert_eq!(frames::status(&sandbox, 40, 120).await?, status);
    let sudoers = if t.can(Capability::Accounts) { r#""alice""# } else { "" };
    let acl = format!(
        r#"{{"_perm":"acl","owner":"alice","drivers":["alice","bot"],"sudoers":[{sudoers}]}}"#
    );
    assert_eq!(frames::acl(&sandbox).await?, acl);

    let process = sandbox.spawn(["printf", "abcde"]).await?;
    let (started, mut pieces) = (std::time::Instant::now(), Vec::new());
    while let Some(frame) = frames::next_data(&process, 2, 20.0).await? {
        pieces.push(frames::parse(&frame)?.context("no frame")?.into_data());
    }
    assert!(pieces == [&b"ab"[..], b"cd", b"e"] && started.elapsed() >= secs(0.15));
    sandbox.destroy().await?;
    assert_eq!(frames::status(&sandbox, 40, 120).await?, r#"{"_sbx":"status","state":"stopped"}"#);
    Ok(())
}
