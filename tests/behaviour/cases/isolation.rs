//! What the workload cannot reach. Each check has a control that shows it could fail.

use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use crate::harness::*;

cases! {
    the_probe_finds_every_barrier: HostPaths,
    the_hosts_files_are_out_of_sight: Isolation,
    a_root_callers_workload_is_not_root: HostPaths,
    read_only_paths_are_shown_and_cannot_be_written: HostPaths,
    a_link_in_the_repo_does_not_choose_what_is_shown: HostPaths,
    the_state_directory_is_never_shown: HostPaths,
    the_guests_own_file_cannot_be_changed: HostPaths,
    the_hosts_loopback_is_reached_only_with_an_open_network: NoNetwork & HostPaths,
    an_open_network_does_not_open_the_hosts_abstract_sockets: HostPaths,
    the_network_closes_after_setup: SetupNetwork & HostPaths,
    a_link_left_by_setup_cannot_redirect_a_mount: SetupNetwork & HostPaths,
    sandboxes_do_not_see_each_other: Isolation,
}

const PROBE: &str = include_str!("../scripts/probe.py");

async fn the_probe_finds_every_barrier(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let inside: Value =
        serde_json::from_slice(&sandbox.exec(["python3", "-c", PROBE]).await?.check()?.stdout)?;
    let outside = t.shell("/usr/bin/python3 -c \"$0\"; true").arg(PROBE).json().await?;

    for (name, namespace) in inside["namespaces"].as_object().unwrap() {
        assert_ne!(*namespace, outside["namespaces"][name]);
    }
    for (name, answer) in inside["calls"].as_object().unwrap() {
        assert!(
            ["EPERM", "ENOSYS", "EAFNOSUPPORT"].contains(&answer.as_str().unwrap()),
            "{name}: {answer}"
        );
    }
    // Other calls may be refused outside too, by a sysctl or for want of a capability.
    for name in [
        "unshare_user",
        "clone_user",
        "clone3",
        "setns",
        "mount",
        "inject_with_high_bits",
        "limit_another_process",
        "vsock",
        "take_a_descriptor",
        "schedule_the_guest",
        "prioritise_the_guest",
        "prioritise_a_whole_user",
    ] {
        assert_ne!(inside["calls"][name], outside["calls"][name], "{name}");
    }
    assert_eq!(outside["parent_is_open"]["environ"], true);
    let shut = json!({"mem": false, "environ": false, "fd": false, "root": false, "exe": false});
    for (name, expected) in [
        ("uid", json!(1000)),
        ("capabilities", json!(["0000000000000000"])),
        ("no_new_privs", json!("1")),
        ("seccomp", json!("2")),
        ("parent", json!(1)),
        ("parent_is_open", shut),
        ("processes", json!(2)),
        ("routes", json!(0)),
        ("sysctl_is_writable", json!(false)),
    ] {
        assert_eq!(inside[name], expected, "{name}");
    }
    let writable: Vec<_> =
        inside["writable"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    assert_eq!(writable, ["/dev/shm", "/home/sandbox", "/tmp", "/var/tmp", "/workspace"]);

    let status = sandbox.status().await?;
    let limits = &status.enforced.limits;
    let enforced = json!({"isolation": "namespace", "network": "none", "seccomp": true, "guest_protected": true, "limits": limits});
    assert_eq!(json!(status.enforced), enforced);
    let guest =
        std::fs::read_to_string(format!("/proc/{}/status", status.reachability.pid.unwrap()))?;
    assert!(
        !guest.contains("Uid:\t0")
            && !guest.contains("Gid:\t0")
            && guest.contains("CapEff:\t0000000000000000"),
        "{guest}"
    );
    Ok(())
}

async fn the_hosts_files_are_out_of_sight(t: &Fixture) -> Result<()> {
    let (sibling, repo) = (t.folder("sibling", "").await?, t.folder("repo", "").await?);
    let sandbox = t.create().repo(repo).await?;
    for path in [&sibling, t.broker.state_dir(), &std::env::current_exe()?] {
        assert!(path.exists());
        fails(sandbox.stat(path).await, ErrorCode::FileNotFound);
    }
    Ok(())
}

async fn a_root_callers_workload_is_not_root(t: &Fixture) -> Result<()> {
    let shown = t
        .folder(
            "shown",
            "echo x >private; chmod 640 private; echo x >public; chmod 644 public; chmod 755 .",
        )
        .await?;
    let sandbox = t.create().overrides(json!({ "read_only": [shown] })).await?;
    let reads = async |name| anyhow::Ok(sandbox.exec(["cat", name]).cwd(&shown).await?.ok());
    assert!(reads("public").await?);
    assert_eq!(reads("private").await?, !rustix::process::geteuid().is_root());
    fails(sandbox.stat("/etc/shadow").await, ErrorCode::FileNotFound);
    Ok(())
}

async fn read_only_paths_are_shown_and_cannot_be_written(t: &Fixture) -> Result<()> {
    let tools =
        t.folder("tools", "echo x >file; chmod 666 file; chmod 777 .; ln -s tools ../link").await?;
    let paths = json!([tools, t.path("link/file"), "/usr/bin", "/bin/sh"]);
    let sandbox = t.create().overrides(json!({ "read_only": paths })).await?;
    assert_eq!(sandbox.read_text(t.path("link/file")).await?, "x\n");
    let result =
        sandbox.exec(["sh", "-c", "cat file; echo y >file; touch new"]).cwd(&tools).await?;
    assert_eq!(
        (result.stdout_text().as_str(), result.stderr_text().matches("Read-only").count()),
        ("x\n", 2)
    );
    for path in [t.path("missing"), "/".into(), "/proc/1".into(), "/tmp".into()] {
        fails(
            t.create().overrides(json!({ "read_only": [path] })).await,
            ErrorCode::InvalidProfile,
        );
    }
    Ok(())
}

async fn the_state_directory_is_never_shown(t: &Fixture) -> Result<()> {
    t.folder(".", "chmod 755 .; touch visible").await?;
    let sandbox = t.create().overrides(json!({ "read_only": [t.path("")] })).await?;
    sandbox.stat(t.path("visible")).await?;
    assert_eq!(sandbox.list_dir(t.broker.state_dir()).await?, []);
    fails(
        t.create().overrides(json!({ "read_only": [t.folder_of(&sandbox)] })).await,
        ErrorCode::InvalidProfile,
    );
    fails(t.create().repo(t.path("")).set("workspace.mode", "bind").await, ErrorCode::Unsupported);
    let repo = t.folder("repo", "ln -s \"$SANDBOXER_STATE_DIR\" state").await?;
    let through_a_link =
        t.create().state_dir(repo.join("state")).repo(&repo).set("workspace.mode", "bind");
    fails(through_a_link.await, ErrorCode::Unsupported);
    Ok(())
}

async fn the_guests_own_file_cannot_be_changed(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let result = sandbox.exec(["chmod", "777", "/run/sandboxer/guest"]).await?;
    assert!(result.stderr_text().contains("Read-only"), "{result:?}");
    // A file call runs in the guest, where `/proc/self` is the guest.
    for name in ["exe", "mem", "fd/3", "fd/4", "fd/5", "fd/6"] {
        let _ = sandbox.write_file(format!("/proc/self/{name}"), "expired").await;
    }
    assert_eq!(std::fs::read(t.folder_of(&sandbox).join("epitaph"))?, b"");
    assert!(t.create().await?.exec(["true"]).await?.ok() && sandbox.exec(["true"]).await?.ok());
    Ok(())
}

/// A server on the host's loopback, and a command that succeeds if it can connect to it.
fn host_server() -> Result<(TcpListener, [String; 3])> {
    let server = TcpListener::bind("127.0.0.1:0")?;
    let connect = format!(
        "import socket; socket.create_connection(('127.0.0.1', {}), 5)",
        server.local_addr()?.port()
    );
    Ok((server, ["python3".into(), "-c".into(), connect]))
}

async fn the_hosts_loopback_is_reached_only_with_an_open_network(t: &Fixture) -> Result<()> {
    let (_server, connect) = host_server()?;
    for (mode, reached) in [("none", false), ("open", true)] {
        let sandbox = t.create().set("network.mode", mode).await?;
        assert_eq!(sandbox.exec(&connect).await?.ok(), reached);
        assert_eq!(sandbox.status().await?.enforced.network.as_str(), mode);
    }
    Ok(())
}

async fn an_open_network_does_not_open_the_hosts_abstract_sockets(t: &Fixture) -> Result<()> {
    use std::os::linux::net::SocketAddrExt;
    let sandbox = t.create().set("network.mode", "open").await?;
    let name = sandbox.id().as_str();
    let _server =
        UnixListener::bind_addr(&std::os::unix::net::SocketAddr::from_abstract_name(name)?)?;
    let connect = format!("import socket; socket.socket(socket.AF_UNIX).connect('\\0{name}')");
    t.shell("python3 -c \"$0\"").arg(&connect).succeed().await?;
    // On a kernel that cannot stop it, the status has to say so.
    let warned =
        sandbox.status().await?.warnings.iter().any(|warning| warning.contains("abstract"));
    assert_eq!(sandbox.exec(["python3", "-c", &connect]).await?.ok(), warned);
    Ok(())
}

async fn the_network_closes_after_setup(t: &Fixture) -> Result<()> {
    let ((_server, connect), sleeper) = (host_server()?, Sleeper::new());
    let setup = json!([
        connect,
        ["sh", "-c", format!("touch made ~/made; setsid {} &", sleeper.command())]
    ]);
    let create = t.create().repo(t.folder("repo", "").await?).set("network.setup_mode", "open");
    let sandbox = create.overrides(json!({ "setup": setup })).await?;
    sh(&sandbox, "ls made ~/made").await?;
    assert!(!sandbox.exec(&connect).await?.ok());
    assert!(!sleeper.is_running(), "it would keep the open network");
    assert_eq!(sandbox.status().await?.enforced.network.as_str(), "none");
    Ok(())
}

async fn a_link_left_by_setup_cannot_redirect_a_mount(t: &Fixture) -> Result<()> {
    // The repo's own path lies in the sandbox's /tmp, where setup can swap the folder above it.
    let (repo, victim) = (tempfile::tempdir_in("/tmp")?, t.folder("victim", "chmod 777 .").await?);
    std::fs::create_dir(repo.path().join("repo"))?;
    let swap = format!(
        "mv {0} {0}.moved && ln -s /oldroot{1} {0}",
        repo.path().display(),
        victim.display()
    );
    let create = t.create().repo(repo.path().join("repo")).set("network.setup_mode", "open");
    fails(
        create.overrides(json!({ "setup": [["sh", "-c", swap]] })).await,
        ErrorCode::BackendFailed,
    );
    assert!(victim.read_dir()?.next().is_none());
    Ok(())
}

async fn sandboxes_do_not_see_each_other(t: &Fixture) -> Result<()> {
    let (first, second) = (t.create().await?, t.create().await?);
    sh(&first, "touch mine ~/mine /tmp/mine /var/tmp/mine /dev/shm/mine; sleep 7000 &").await?;
    let look = "ls mine ~/mine /tmp/mine /var/tmp/mine /dev/shm/mine 2>/dev/null | wc -l; pgrep -c sleep; true";
    eventually("the first saw its own", async || Ok(sh(&first, look).await? == "5\n1\n")).await?;
    assert_eq!(sh(&second, look).await?, "0\n0\n");
    Ok(())
}

async fn a_link_in_the_repo_does_not_choose_what_is_shown(t: &Fixture) -> Result<()> {
    let repo =
        t.folder("repo", "mkdir ../keys; ln -s ../keys data; ln -s repo/data ../alias").await?;
    for path in [repo.join("data"), t.path("alias")] {
        let profile = json!({"read_only": [path], "workspace": {"exclude": ["data"]}});
        let error =
            fails(t.create().repo(&repo).overrides(profile).await, ErrorCode::InvalidProfile);
        assert!(error.message().contains("a link that the repo chooses"), "{error}");
    }
    Ok(())
}
