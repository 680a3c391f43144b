//! What is particular to Podman and Docker. These need `tests/rig`, for its images and its servers.

use std::sync::{Arc, Mutex};

use sandboxer_core::Progress;

use crate::harness::*;

cases! {
    the_container_has_no_mount_or_gateway_of_the_host,
    the_engines_configuration_lends_no_proxy_and_no_network,
    the_default_cap_gives_way_where_it_would_fail_the_start,
    a_container_that_exits_as_it_is_removed_is_destroyed,
    an_image_of_one_program_is_enough,
    the_images_entrypoint_gives_way_and_its_env_and_user_hold,
    packages_install_with_the_capabilities_that_are_left,
    the_network_is_open_for_setup_and_then_closed,
    a_missing_image_is_pulled_or_named,
    every_byte_passes_through_the_engine,
    the_expiry_and_a_dead_creator_stop_the_container,
    the_expiry_holds_against_a_guest_that_is_stuck,
    a_container_that_was_restarted_or_removed_never_answers,
    a_killed_shim_takes_its_container_along,
    a_replaced_guest_does_not_run_when_files_are_salvaged,
    destroy_finds_the_engine_that_the_creator_used,
    gc_finds_our_containers_and_no_others,
    containers_of_the_first_release_are_read_destroyed_and_collected,
}

const ONE_PROGRAM: &str = "localhost/sandboxer-test/one-program";
pub const AWKWARD: &str = "localhost/sandboxer-test/awkward";

/// The stdout of the engine's own command line.
pub async fn engine(t: &Fixture, args: &str) -> Result<String> {
    let line = format!("{} {args}", t.target.backend);
    // Podman's list fails if another case removes an image meanwhile.
    let tries = if args.starts_with("images") { 3 } else { 1 };
    Ok(t.shell(&vec![line; tries].join(" || ")).succeed().await?.trim().into())
}

async fn stops(t: &Fixture, id: &str) -> Result<()> {
    let ask = format!("inspect --format '{{{{.State.Running}}}}' {id}");
    eventually("the container stopped", async || Ok(engine(t, &ask).await? == "false")).await
}

fn from_rig(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is set by tests/rig"))
}

async fn the_container_has_no_mount_or_gateway_of_the_host(t: &Fixture) -> Result<()> {
    let repo = t.folder("repo", "").await?;
    let mut create =
        t.cli("create", &["--repo", repo.to_str().unwrap(), "--set", "network.mode=open"]);
    let status = create
        .env("https_proxy", "http://user:hunter2@127.0.0.1:9")
        .env("NOTIFY_SOCKET", t.path("hunter2"))
        .json()
        .await?;
    let id = status["sandbox_id"].as_str().unwrap();
    assert_eq!(status["reachability"], json!({"engine": t.target.backend, "name": id}));
    assert_eq!(engine(t, &format!("inspect --format '{{{{json .Mounts}}}}' {id}")).await?, "[]");
    let seen = t.cli("exec", &[id, "sh", "-c", "env; cat /etc/hosts"]).succeed().await?;
    assert!(
        !seen.contains("hunter2") && !seen.contains("NOTIFY") && !seen.contains(".internal"),
        "{seen}"
    );

    if t.target.backend == "podman" {
        let config = std::fs::read_to_string(from_rig("CONTAINERS_CONF")?)?;
        let mounting = format!("[containers]\nvolumes = [\"{}:/mnt\"]", repo.display());
        std::fs::write(t.path("mounting.conf"), config.replace("[containers]", &mounting))?;
        let (_, refusal, _) =
            t.cli("create", &[]).env("CONTAINERS_CONF", t.path("mounting.conf")).finish().await?;
        assert!(
            refusal.contains("unsupported") && refusal.contains("containers.conf"),
            "{refusal}"
        );
        assert_eq!(t.leftovers(), [id]);
    }
    Ok(())
}

async fn the_engines_configuration_lends_no_proxy_and_no_network(t: &Fixture) -> Result<()> {
    let proxy = "http://user:hunter2@127.0.0.1:9";
    let variable = if t.target.backend == "docker" {
        let config = json!({"proxies": {"default": {"httpsProxy": proxy}}});
        ("DOCKER_CONFIG", t.folder("docker", &format!("echo '{config}' >config.json")).await?)
    } else {
        let config = std::fs::read_to_string(from_rig("CONTAINERS_CONF")?)?;
        let lending = format!("[containers]\nenv = [\"https_proxy={proxy}\"]\nnetns = \"host\"");
        std::fs::write(t.path("lending.conf"), config.replace("[containers]", &lending))?;
        ("CONTAINERS_CONF", t.path("lending.conf"))
    };
    let plain = format!("{} run --rm localhost/sandboxer-test/debian env", t.target.backend);
    assert!(t.shell(&plain).envs([variable.clone()]).succeed().await?.contains("hunter2"));

    let setup = r#"setup=[["sh", "-c", "env >/seen"]]"#;
    let options =
        ["--set", setup, "--set", "network.mode=open", "--set", "network.setup_mode=none"];
    let status = t.cli("create", &options).envs([variable]).json().await?;
    let id = status["sandbox_id"].as_str().unwrap();
    let snapshot = t.cli("snapshot", &[id]).json().await?;
    let snapshot = snapshot["snapshot_id"].as_str().unwrap();
    t.cli("rollback", &[id, snapshot]).succeed().await?;
    let seen = t.cli("exec", &[id, "sh", "-c", "env; cat /seen"]).succeed().await?;
    let image = engine(t, &format!("image inspect hh-snap:{snapshot}")).await?;
    assert!(!seen.contains("hunter2") && !image.contains("hunter2"), "{seen}{image}");

    let fetch = async |address: &str| t.cli("exec", &[id, "curl", "-fs", address]).finish().await;
    assert_eq!(fetch(&rig("SERVER")).await?.0, 0);
    assert_ne!(fetch(&rig("REGISTRY")).await?.0, 0, "the registry is on the host's loopback");
    Ok(())
}

/// A wrapper acts as rootless Podman does on cgroup v2 with no systemd: it keeps the limit, and cannot
/// start the container.
async fn the_default_cap_gives_way_where_it_would_fail_the_start(t: &Fixture) -> Result<()> {
    if rustix::process::geteuid().is_root() || t.can(Capability::Limits) {
        return Ok(());
    }
    let write = r#"cat >podman <<E
#!/bin/sh
case "\$*" in
create*--pids-limit*) touch $PWD/limited $PWD/tried;;
create*) rm -f $PWD/limited;;
start*) [ ! -e $PWD/limited ] || exit 125;;
inspect*) [ ! -e $PWD/limited ] || { $(command -v podman) "\$@" | sed 's/"PidsLimit": 0/"PidsLimit": 1024/'; exit; };;
esac
exec $(command -v podman) "\$@"
E
        chmod +x podman"#;
    let folder = t.folder("bin", write).await?;
    let sandbox = t.create().set("podman.program", folder.join("podman").to_str().unwrap()).await?;
    assert!(folder.join("tried").exists());
    assert!(sandbox.status().await?.enforced.limits.pids.is_some());
    Ok(())
}

/// A wrapper fails the first `rm`, as Podman does if the container ends just before it is killed.
async fn a_container_that_exits_as_it_is_removed_is_destroyed(t: &Fixture) -> Result<()> {
    let write = r#"for engine in podman docker; do cat >$engine <<E
#!/bin/sh
case " \$* " in
*" rm "*) ! rm $PWD/racing 2>/dev/null || { echo 'Error: container state improper: stopped' >&2; exit 2; };;
esac
exec $(command -v $engine) "\$@"
E
        chmod +x $engine; done"#;
    let (folder, name) = (t.folder("bin", write).await?, &t.target.backend);
    let program = folder.join(name);
    let sandbox = t.create().set(format!("{name}.program"), program.to_str().unwrap()).await?;
    std::fs::write(folder.join("racing"), "")?;
    sandbox.destroy().await?;
    assert!(!folder.join("racing").exists());
    assert!(!engine(t, "ps --all").await?.contains(sandbox.id().as_str()));
    Ok(())
}

async fn an_image_of_one_program_is_enough(t: &Fixture) -> Result<()> {
    let sandbox =
        t.create().image(ONE_PROGRAM).repo(t.folder("repo", "echo hi >file").await?).await?;
    let script =
        "read word <file; echo $word $(/busybox whoami) $HOME >~/f; /busybox cp ~/f /tmp/f";
    sandbox.exec(["/busybox", "sh", "-c", script]).await?.check()?;
    assert_eq!(sandbox.read_text("/tmp/f").await?, "hi root /root\n");
    fails(sandbox.exec(["sh"]).await, ErrorCode::ProgramNotFound);
    Ok(())
}

async fn the_images_entrypoint_gives_way_and_its_env_and_user_hold(t: &Fixture) -> Result<()> {
    let setup = json!([["/busybox", "sh", "-c", "echo kept >/data/file"]]);
    let create =
        t.create().image(AWKWARD).set("env.PATH", "$PATH:/more").set("network.setup_mode", "open");
    let sandbox = create.overrides(json!({ "setup": setup })).await?;
    let script =
        ": >~/f; : >f; echo $(/busybox id -u) $PATH $FROM_IMAGE $PWD; /busybox cat /data/file";
    let result = sandbox.exec(["/busybox", "sh", "-c", script]).await?.check()?;
    assert_eq!(result.stdout_text(), "4321 /opt/tools:/more yes /elsewhere\nkept\n");

    let id = sandbox.id();
    sandbox.destroy().await?;
    let left = [engine(t, "ps --all").await?, engine(t, "images").await?].concat();
    assert!(!left.contains(id.as_str()), "{left}");
    Ok(())
}

async fn packages_install_with_the_capabilities_that_are_left(t: &Fixture) -> Result<()> {
    let script = r#"set -e; mkdir -p p/DEBIAN p/usr/bin; cp /bin/true p/usr/bin/tool; chown root:shadow p/usr/bin/tool; chmod 2755 p/usr/bin/tool
        printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: t\nDescription: t\n' >p/DEBIAN/control
        printf '#!/bin/sh\nadduser --system --quiet tool\n' >p/DEBIAN/postinst; chmod 755 p/DEBIAN/postinst
        dpkg-deb -b p /tmp/tool.deb >&2; apt-get install -y /tmp/tool.deb >&2
        stat -c '%a %G' /usr/bin/tool; id -nu tool; grep -E 'CapBnd|NoNewPrivs' /proc/self/status | cut -f2"#;
    assert_eq!(sh(&t.create().await?, script).await?, "2755 shadow\ntool\n00000000800400fb\n1\n");
    Ok(())
}

async fn the_network_is_open_for_setup_and_then_closed(t: &Fixture) -> Result<()> {
    let server = from_rig("SANDBOXER_TEST_SERVER")?;
    // Under an old netavark, the bridge's MAC address changes as other containers come and go. Packets are then lost
    // until the ARP entry expires. Curl tries again after a timeout, and not when there is no route.
    let fetch = ["curl", "--fail", "--silent", "--max-time", "20", "--retry", "4", &server];
    let sleeper = Sleeper::new();
    let setup = json!([
        fetch,
        ["sh", "-c", format!("touch made /usr/made; setsid {} &", sleeper.command())]
    ]);
    for (during, after) in [("open", "none"), ("none", "open")] {
        let setup = if during == "open" { setup.clone() } else { json!([setup[1]]) };
        let profile = json!({"setup": setup, "network": {"setup_mode": during, "mode": after}});
        let sandbox = t.create().overrides(profile).await?;
        sh(&sandbox, "ls made /usr/made").await?;
        assert_eq!(sandbox.exec(fetch).await?.ok(), after == "open");
        assert_eq!(sandbox.status().await?.enforced.network.as_str(), after);
        assert!(!sleeper.is_running(), "it would keep the network of the setup");
    }
    fails(t.create().overrides(json!({ "setup": [fetch] })).await, ErrorCode::SetupFailed);
    Ok(())
}

async fn a_missing_image_is_pulled_or_named(t: &Fixture) -> Result<()> {
    let registry = from_rig("SANDBOXER_TEST_REGISTRY")?;
    let (image, missing) = (format!("{registry}/pulled:1"), format!("{registry}/missing:1"));
    t.folder("image", "cp /bin/busybox .; date >unique; tar -cf ../image.tar .").await?;
    for step in ["import - IMAGE <image.tar", "push IMAGE", "rmi IMAGE"] {
        engine(t, &step.replace("IMAGE", &image)).await?;
    }
    let heard = Arc::new(Mutex::new(Vec::new()));
    let lines = Arc::clone(&heard);
    let listen = move |progress: Progress| {
        if let Progress::Pulling { status, .. } = progress {
            lines.lock().unwrap().push(status.to_owned());
        }
    };
    let sandbox = t.create().image(&image).on_progress(listen).await?;
    assert!(sandbox.exec(["/busybox", "true"]).await?.ok());
    assert!(heard.lock().unwrap().iter().any(|line| !line.is_empty()));
    sandbox.destroy().await?;
    engine(t, &format!("rmi {image}")).await?;

    let (code, _, stderr) = t.cli("run", &["--image", &missing, "true"]).finish().await?;
    assert!(stderr.starts_with(&format!("sandboxer: pulling {missing}\n")), "{stderr}");
    assert!(
        code == 125 && stderr.contains(&format!("does not have the image {missing:?}")),
        "{stderr}"
    );
    fails(t.create().image("--privileged").await, ErrorCode::InvalidProfile);
    assert_eq!(t.leftovers(), [sandbox.id().as_str()]);
    Ok(())
}

async fn every_byte_passes_through_the_engine(t: &Fixture) -> Result<()> {
    // Each request is small, so that the keys which would detach an engine's client arrive alone.
    let sandbox = t.create().await?;
    for bytes in
        [&b"\x10\x11"[..], b"\x10", b"\x11", b"\x03\x04\r\n", &(0..=255).collect::<Vec<u8>>()]
    {
        assert_eq!(sandbox.exec(["cat"]).stdin(bytes).await?.stdout, bytes);
    }
    let logs = t.shell(&format!("{} logs {}", t.target.backend, sandbox.id())).finish().await?;
    assert_eq!(logs.1, "", "the engine must keep no copy");
    Ok(())
}

async fn the_expiry_and_a_dead_creator_stop_the_container(t: &Fixture) -> Result<()> {
    let status = t.cli("create", &["--ttl", "1"]).json().await?;
    stops(t, status["sandbox_id"].as_str().unwrap()).await?;
    let sleeper = Sleeper::new();
    let mut creator = t.cli("run", &["sh", "-c", &sleeper.command()]).spawn()?;
    sleeper.starts().await?;
    creator.kill().await?;
    stops(t, t.broker.list().await?[1].sandbox_id.as_str()).await
}

async fn the_expiry_holds_against_a_guest_that_is_stuck(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    let guest =
        engine(t, &format!("inspect --format '{{{{.State.Pid}}}}' {}", sandbox.id())).await?;
    sandbox.set_ttl(secs(2.0)).await?;
    t.shell(&format!("kill -STOP {guest}")).succeed().await?;
    sleeper.ends().await
}

async fn a_container_that_was_restarted_or_removed_never_answers(t: &Fixture) -> Result<()> {
    for verb in ["restart", "rm --force"] {
        let sandbox = t.create().await?;
        engine(t, &format!("{verb} {}", sandbox.id())).await?;
        let error = sandbox.exec(["true"]).await.unwrap_err();
        assert!(matches!(error.code(), ErrorCode::ConnectionLost | ErrorCode::NotReady), "{error}");
        reaches(t, sandbox.id().as_str(), State::Stopped).await?;
        sandbox.destroy().await?;
    }
    Ok(())
}

async fn a_killed_shim_takes_its_container_along(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.write_file("work", "kept").await?;
    let record: Value =
        serde_json::from_slice(&std::fs::read(t.folder_of(&sandbox).join("record.json"))?)?;
    t.shell(&format!("kill -KILL {}", record["handle"]["pid"])).succeed().await?;
    stops(t, sandbox.id().as_str()).await?;
    assert_eq!(sandbox.status().await?.state, State::Stopped);
    let (first, second) =
        (sandbox.download("work", t.path("1")), sandbox.download("work", t.path("2")));
    tokio::try_join!(first.into_future(), second.into_future())?;
    assert_eq!(t.shell("cat 1 2").succeed().await?, "keptkept");
    stops(t, sandbox.id().as_str()).await
}

async fn a_replaced_guest_does_not_run_when_files_are_salvaged(t: &Fixture) -> Result<()> {
    for replace in
        ["mv /other /.sandboxer-guest", "ln -sf /proc/self/root/../other /.sandboxer-guest"]
    {
        let sandbox = t.create().await?;
        sandbox.write_file("/other", "#!/bin/sh\ntouch /workspace/ran").mode(0o755).await?;
        sh(&sandbox, replace).await?;
        sandbox.set_ttl(secs(0.1)).await?;
        reaches(t, sandbox.id().as_str(), State::Expired).await?;
        assert_eq!(sandbox.download(".", t.path("out")).await?.files, 0);
    }
    Ok(())
}

async fn destroy_finds_the_engine_that_the_creator_used(t: &Fixture) -> Result<()> {
    let id = t.create().await?.id().to_string();
    let mut destroy = t.cli("destroy", &[&id]);
    destroy.envs(
        ["DOCKER_HOST", "CONTAINER_HOST"]
            .map(|name| (name, format!("unix://{}", t.path("none").display()))),
    );
    destroy.succeed().await?;
    assert!(!engine(t, "ps --all").await?.contains(&id));
    Ok(())
}

async fn gc_finds_our_containers_and_no_others(t: &Fixture) -> Result<()> {
    let (lost, known) = (t.create().await?, t.create().await?);
    let neighbour = t.create().state_dir(t.path("other-state")).await?;
    // One has our labels, as it would if it were made from a snapshot. One has only a name like ours.
    let label = engine(
        t,
        &format!(
            "inspect --format '{{{{index .Config.Labels \"sandboxer.estate\"}}}}' {}",
            lost.id()
        ),
    )
    .await?;
    let strangers = [format!("copy-of-{}", lost.id()), format!("sbx-{}", &label[..16])];
    engine(
        t,
        &format!(
            "create --name {} --label sandboxer.estate={label} {ONE_PROGRAM} /busybox",
            strangers[0]
        ),
    )
    .await?;
    engine(t, &format!("create --name {} {ONE_PROGRAM} /busybox", strangers[1])).await?;
    std::fs::remove_dir_all(t.folder_of(&lost))?;

    assert_eq!(t.broker.gc().dry_run(true).await?.removed, [lost.id().clone()]);
    assert_eq!(t.broker.gc().await?.removed, [lost.id().clone()]);
    let listed = engine(t, "ps --all --format '{{.Names}}'").await?;
    let is_listed = |name: &str| listed.lines().any(|line| line == name);
    assert!(
        !is_listed(lost.id().as_str()) && strangers.iter().all(|name| is_listed(name)),
        "{listed}"
    );
    assert!(known.exec(["true"]).await?.ok() && neighbour.exec(["true"]).await?.ok());
    engine(t, &format!("rm {}", strangers.join(" "))).await?;
    Ok(neighbour.destroy().await?)
}

/// A record as the first release wrote it, less the keys that have defaults.
const RECORD_OF_V1: &str = r#"{
    "version": 1, "id": "$ID", "state": "ready", "backend": "$ENGINE", "owner_exec": true,
    "identity": {"actor": "user", "project": "default"}, "profile_name": "profile.agent-dev", "profile": {},
    "base": "empty", "created_at": "2026-01-01T00:00:00Z", "expires_at": "2026-01-01T04:00:00Z",
    "workdir": "/workspace", "image_user": "root", "warnings": [],
    "handle": {"pid": 2, "start_time": 1, "boot_id": "an-earlier-one", "pid_namespace": 1, "guest": null},
    "reachability": {"engine": "$ENGINE", "name": "$ID"},
    "enforced": {"isolation": "container", "network": "none", "seccomp": true, "guest_protected": true, "limits": {}}
}"#;

/// The names, labels and arguments here are that release's, and so must never change.
async fn containers_of_the_first_release_are_read_destroyed_and_collected(
    t: &Fixture,
) -> Result<()> {
    let current = t.create().await?;
    let label = r#"--format '{{index .Config.Labels "sandboxer.estate"}}'"#;
    let label = engine(t, &format!("inspect {label} {}", current.id())).await?;
    let [known, stray] = ["a", "b"].map(|first| format!("sbx-{first}{}", &label[..15]));
    let script = r#"
        mkdir -p root/workspace; echo work >root/workspace/file; printf 'another protocol' >root/.sandboxer-guest
        scope=$(cat /proc/sys/kernel/random/boot_id)-$(stat -Lc %i /proc/self/ns/pid)
        for id in $ID $STRAY; do
            $ENGINE create --interactive --pull=never --user=0:0 --workdir=/ --stop-timeout=0 --log-driver=none \
                --cap-drop=ALL $(printf -- '--cap-add=%s ' CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETFCAP SETGID SETUID) \
                --security-opt=no-new-privileges --network=none --name=$id --label=sandboxer.id=$id \
                --label=sandboxer.estate=$LABEL --label=sandboxer.vantage=$scope --entrypoint=/.sandboxer-guest \
                localhost/sandboxer-test/debian serve --stdio --expected --confine
        done
        $ENGINE cp root/. $ID:/
        mkdir -m 700 "$SANDBOXER_STATE_DIR/sandboxes/$ID"; cd "$SANDBOXER_STATE_DIR/sandboxes/$ID"
        echo "$RECORD" >record.json; printf expired >epitaph; touch audit.jsonl
        printf '{"program": "%s", "variables": {}}' "$(command -v $ENGINE)" >engine.json
    "#;
    let record = RECORD_OF_V1.replace("$ID", &known).replace("$ENGINE", &t.target.backend);
    let mut make = t.shell(script);
    make.envs([("ID", &known), ("STRAY", &stray), ("LABEL", &label), ("RECORD", &record)]);
    make.env("ENGINE", &t.target.backend).succeed().await?;

    let listed = t.broker.list().await?;
    assert!(
        listed.iter().any(|it| it.sandbox_id.as_str() == known && it.state == State::Expired),
        "{listed:?}"
    );
    assert!(t.cli("diff", &[&known]).succeed().await?.ends_with("+work\n"));
    t.cli("destroy", &[&known]).succeed().await?;
    assert!(!engine(t, "ps --all").await?.contains(&known));
    assert!(t.broker.gc().await?.removed.iter().any(|id| id.as_str() == stray));
    assert!(!engine(t, "ps --all").await?.contains(&stray));
    Ok(())
}
