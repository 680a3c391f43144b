//! What both SSH backends promise, against the rig's server. Its configuration names the hosts.

use sandboxer_core::Identity;

use crate::harness::*;

cases! {
    each_failure_to_log_in_has_its_own_message,
    a_login_that_a_busy_server_drops_is_tried_again,
    a_machine_of_another_architecture_is_refused,
    the_users_jump_host_applies_and_the_tunnel_is_only_reported,
    the_users_configuration_lends_nothing,
    the_ssh_command_lands_inside,
    a_dropped_connection_loses_one_call_and_no_process,
    it_expires_though_the_callers_machine_never_returns,
}

/// Whether the SSH host has a folder for the sandbox.
pub fn is_there(id: impl AsRef<std::path::Path>) -> bool {
    std::path::Path::new(&rig("REMOTE_DIRS")).join(id).exists()
}

async fn each_failure_to_log_in_has_its_own_message(t: &Fixture) -> Result<()> {
    for (host, expected) in [
        ("closed", "cannot be reached"),
        ("wrong-key", "refused the key"),
        ("changed", "key has changed"),
        ("unknown", "key is not known"),
    ] {
        let error = fails(t.create().set("ssh.host", host).await, ErrorCode::BackendUnavailable);
        assert!(error.message().contains(expected) && error.hint().is_some(), "{error}");
    }
    for host in ["-oProxyCommand=x", "a;b", "$(x)"] {
        fails(t.create().set("ssh.host", host).await, ErrorCode::InvalidProfile);
    }
    let (_, said, _) = t.cli("create", &[]).env("SANDBOXER_HOST", "closed").finish().await?;
    assert!(said.contains("cannot be reached"), "{said}");
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

/// The server is a stand-in, which does twice what sshd does beyond `MaxStartups`.
async fn a_login_that_a_busy_server_drops_is_tried_again(t: &Fixture) -> Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let create = t.create().set("ssh.port", server.local_addr()?.port().to_string());
    let turn_away = async move {
        for _ in 0..2 {
            let mut client = server.accept().await?.0;
            // With nothing left unread, the client sees a close and not a reset.
            let _ = client.read(&mut [0; 256]).await?;
            client.write_all(b"Not allowed at this time\r\n").await?;
        }
        anyhow::Ok(())
    };
    let turned_away = tokio::spawn(turn_away);
    let error = fails(create.await, ErrorCode::BackendUnavailable);
    assert!(error.message().contains("Connection refused"), "{error}");
    turned_away.await?
}

async fn a_machine_of_another_architecture_is_refused(t: &Fixture) -> Result<()> {
    let mut header = *b"\x7fELF________________";
    header[18..].copy_from_slice(if cfg!(target_arch = "x86_64") { &[183, 0] } else { &[62, 0] });
    std::fs::write(t.path("guest"), header)?;
    let (_, said, _) = t.cli("create", &[]).env("SANDBOXER_GUEST", "guest").finish().await?;
    assert!(
        said.contains("the remote machine is Linux") && said.contains("SANDBOXER_GUEST"),
        "{said}"
    );
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn the_users_jump_host_applies_and_the_tunnel_is_only_reported(t: &Fixture) -> Result<()> {
    let tunnel = json!({"provider": "example", "port": 7});
    let sandbox = t.create().overrides(json!({"ssh": {"host": "jump", "tunnel": tunnel}})).await?;
    assert_eq!(sh(&sandbox, "pwd").await?, "/workspace\n");
    assert_eq!(sandbox.status().await?.reachability.tunnel, Some(tunnel));
    assert!(is_there(sandbox.id().as_str()));
    sandbox.destroy().await?;
    assert!(!is_there(sandbox.id().as_str()));
    Ok(())
}

async fn the_users_configuration_lends_nothing(t: &Fixture) -> Result<()> {
    let config = t.broker.profile(t.profile())?.settings::<Value>("ssh")?["config_file"].clone();
    let (backend, profile) = (&t.target.backend, t.profile());
    let lent_to = async |command: String| {
        let script = format!(
            "lent={}/lent; rm -f $lent
             LENT_TOKEN=hunter2 ssh-agent {command} >/dev/null; cat $lent",
            rig("SSH_HOME")
        );
        t.shell(&script).succeed().await
    };
    let signs = ["LENT_TOKEN=hunter2", "SET=hunter2", "SSH_AUTH_SOCK=", "LISTEN"];
    let plain = lent_to(format!("ssh -F {config} lending true")).await?;
    assert!(signs.iter().all(|sign| plain.contains(sign)), "{plain}");
    let run = format!("run --backend {backend} --profile {profile:?} --set ssh.host=lending true");
    let ours = lent_to(format!("\"$SELF\" @sandboxer {run}")).await?;
    assert!(signs.iter().all(|sign| !ours.contains(sign)), "{ours}");
    Ok(())
}

async fn the_ssh_command_lands_inside(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("user", "agent").await?;
    let line = sandbox.status().await?.reachability.ssh_command.unwrap();
    let paste = "import os, pty, subprocess, sys\nours, its = pty.openpty()\nos.write(ours, b'whoami >who; exit\\n')\n\
        subprocess.run(sys.argv[1], shell=True, stdin=its, check=True)";
    t.shell("python3 -c \"$0\" \"$1\"").args([paste, &line]).succeed().await?;
    assert_eq!(sandbox.read_text("who").await?, "agent\n");
    Ok(())
}

/// Kills the sandbox's `ssh`, and also its shim on this side if `and_shim`.
async fn cut(t: &Fixture, id: &str, and_shim: bool) -> Result<()> {
    let shim = if and_shim { "$(ps -o ppid= $ssh)" } else { "" };
    // Without its shim, it may have left by the time that its own turn comes.
    let script = format!(
        "ssh=$(pgrep -f '^[^ ]*/ssh .* relay .*{id}') && {{ kill -KILL {shim} $ssh || ! kill -0 $ssh; }}"
    );
    t.shell(&script).succeed().await.map(drop)
}

async fn a_dropped_connection_loses_one_call_and_no_process(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let cat = sandbox.spawn(["cat"]).await?;
    sandbox.write_file("old", "intact").await?;
    let waiting = sandbox.exec(["sh", "-c", "echo $$ >pid.new; mv pid.new pid; exec sleep 600"]);
    let dropping =
        async { appears(&sandbox, "pid").await.and(cut(t, sandbox.id().as_str(), false).await) };
    let (lost, dropped) = tokio::join!(waiting.into_future(), dropping);
    dropped?;
    fails(lost, ErrorCode::ConnectionLost);

    assert_eq!(sandbox.read_text("old").await?, "intact");
    eventually("the command was killed", async || {
        Ok(!is_alive(&sandbox, "pid").await.unwrap_or(true))
    })
    .await?;
    let cat = sandbox.process(cat.id()).await?;
    cat.write("still here").await?;
    cat.close_stdin().await?;
    assert_eq!(cat.wait().await?.stdout_text(), "still here");
    Ok(())
}

async fn it_expires_though_the_callers_machine_never_returns(t: &Fixture) -> Result<()> {
    let sandbox = t.create().detach(true).await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    sandbox.write_file("work", "precious").await?;
    sandbox.set_ttl(secs(6.0)).await?;
    cut(t, sandbox.id().as_str(), true).await?;
    assert!(sleeper.is_running());
    sleeper.ends().await?;
    t.broker.attach(sandbox.id(), Identity::default())?.download("work", t.path("work")).await?;
    assert_eq!(std::fs::read(t.path("work"))?, b"precious");
    Ok(())
}
