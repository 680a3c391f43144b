//! A repo's Compose project, on the rig's SSH host.

use sandboxer_core::Create;

use super::changes::summary;
use super::ssh::is_there;
use crate::harness::*;

cases! {
    services_reach_each_other_and_nothing_else,
    the_network_closes_after_setup,
    an_override_profiles_links_and_labels_are_honoured,
    a_dotenv_that_is_withheld_from_compose_is_named,
    every_service_has_a_cap_on_processes,
    a_service_is_built_and_teardown_leaves_nothing,
    a_build_has_the_network_of_setup,
    the_engines_proxies_reach_no_service_and_no_build,
    no_server_of_the_host_answers_on_a_closed_network,
    an_ended_sandbox_still_has_all_its_files,
    a_resume_starts_the_services_unless_a_mount_has_become_a_link,
    a_file_that_reaches_for_the_host_is_refused_unless_allowed,
    each_failure_has_its_own_message_and_leaves_nothing,
    fifteen_sandboxes_share_one_host,
    the_smoke_script_reports_runs_and_destroys,
}

const IMAGE: &str = "localhost/sandboxer-test/debian";

/// It is healthy only after a while, and only then has a page.
fn web() -> Value {
    json!({
        "image": IMAGE, "volumes": ["data:/data"], "working_dir": "/data", "ports": ["8000:8000"],
        "command": ["sh", "-c", "sleep 2; echo $${WORD}$$ >page; exec python3 -m http.server"],
        "environment": {"WORD": "${GREETING}"},
        "healthcheck": {"test": ["CMD", "curl", "-fs", "localhost:8000/page"], "interval": "1s", "retries": 60},
    })
}

async fn project(t: &Fixture, name: &str, services: Value) -> Result<Create<'static>> {
    let repo = t
        .folder(
            name,
            "echo GREETING=hello >.env; echo 'FROM scratch\nRUN nothing' >Broken; ln -s / root",
        )
        .await?;
    let file = json!({"services": services, "volumes": {"data": {}}});
    std::fs::write(repo.join("compose.yaml"), file.to_string())?;
    std::fs::write(repo.join("Dockerfile"), format!("FROM {IMAGE}\nCOPY .env /built\n"))?;
    Ok(t.create().repo(repo).overrides(json!({"workspace": {"include": [".env"]}})))
}

/// What the engine has of a project, of each kind that a teardown has to remove.
async fn remains(t: &Fixture, id: &str) -> Result<Vec<usize>> {
    let script = format!(
        "for list in 'ps -a' 'volume ls' 'network ls'; do {0} $list -q --filter label=com.docker.compose.project={id} | wc -l; done
         {0} images | grep -c {id} || true",
        rig("ENGINE")
    );
    Ok(t.shell(&script).succeed().await?.lines().map(str::parse).collect::<Result<_, _>>()?)
}

fn outside() -> [String; 5] {
    ["curl", "-fs", "--max-time", "3", &rig("SERVER")].map(Into::into)
}

async fn services_reach_each_other_and_nothing_else(t: &Fixture) -> Result<()> {
    for (mode, is_open) in [("none", false), ("open", true)] {
        let services = json!({"app": {"image": IMAGE, "depends_on": ["web"]}, "web": web()});
        let create = project(t, mode, services).await?.set("compose-ssh.service", "app");
        let sandbox = create.set("network.mode", mode).await?;
        assert_eq!(
            sh(&sandbox, "curl -fsS web:8000/page; cat .env").await?,
            "hello$\nGREETING=hello\n"
        );
        assert_eq!(sandbox.exec(outside()).await?.ok(), is_open);

        let status = sandbox.status().await?;
        assert!(status.warnings.iter().any(|it| it.contains("not published")), "{status:?}");
        sandbox.write_file("made", "").await?;
        assert!(status.reachability.remote_dir.unwrap().join("made").exists());
        let beside = format!(
            "{0} exec $({0} ps -q --filter label=com.docker.compose.project={1} --filter label=com.docker.compose.service=web) {2}",
            rig("ENGINE"),
            sandbox.id(),
            outside().join(" ")
        );
        assert_eq!(t.shell(&beside).finish().await?.0 == 0, is_open);
        let raw = "python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'";
        let refused = t.shell(&beside.replace(&outside().join(" "), raw)).finish().await?.2;
        assert!(is_open || refused.contains("PermissionError"), "{refused}");

        sandbox.set_ttl(secs(0.1)).await?;
        let running = format!(
            "{} ps -q --filter label=com.docker.compose.project={}",
            rig("ENGINE"),
            sandbox.id()
        );
        eventually("every service stopped", async || {
            Ok(t.shell(&running).succeed().await?.is_empty())
        })
        .await?;
    }
    Ok(())
}

async fn a_resume_starts_the_services_unless_a_mount_has_become_a_link(t: &Fixture) -> Result<()> {
    let mut web = web();
    web["volumes"] = json!(["data:/data", "./conf/web:/conf:ro"]);
    let create = project(t, "repo", json!({"app": {"image": IMAGE}, "web": web})).await?;
    t.shell("mkdir -p repo/conf/web; touch repo/conf/web/file").succeed().await?;
    let create = create.set("compose-ssh.service", "app").set("network.setup_mode", "open");
    let sandbox = create.overrides(json!({"setup": [["true"]]})).await?;
    sandbox.stop().await?;
    sandbox.resume().await?;
    assert_eq!(sh(&sandbox, "curl -fsS web:8000/page").await?, "hello$\n");
    assert!(!sandbox.exec(outside()).await?.ok());

    sh(&sandbox, "mv conf moved; ln -s moved conf").await?;
    sandbox.stop().await?;
    let refused = sandbox.resume().await.unwrap_err();
    assert!(refused.message().contains(r#""conf", which has become a link"#), "{refused}");
    assert_eq!(sandbox.status().await?.state, sandboxer_core::State::Stopped);
    assert_eq!(summary(&sandbox.diff().await?).len(), 3);
    Ok(())
}

async fn a_dotenv_that_is_withheld_from_compose_is_named(t: &Fixture) -> Result<()> {
    let is_advice = |text: &str| text.contains("compose file has none of its variables");
    let services = json!({"app": {"image": IMAGE, "environment": {"WORD": "${GREETING}"}}});
    let included = project(t, "repo", services).await?;
    for (create, word) in [(included, "hello\n"), (t.create().repo(t.path("repo")), "\n")] {
        let sandbox = create.await?;
        assert_eq!(sh(&sandbox, "echo $WORD").await?, word);
        let warnings = sandbox.status().await?.warnings;
        assert_eq!(warnings.iter().any(|it| is_advice(it)), word == "\n", "{warnings:?}");
    }

    let services = json!({"app": {"image": IMAGE, "environment": {"WORD": "${GREETING:?unset}"}}});
    drop(project(t, "required", services).await?);
    let error = fails(t.create().repo(t.path("required")).await, ErrorCode::InvalidRequest);
    assert!(error.hint().is_some_and(is_advice), "{error:?}");
    Ok(())
}

async fn every_service_has_a_cap_on_processes(t: &Fixture) -> Result<()> {
    let service = |mut keys: Value| {
        (keys["image"], keys["command"]) = (IMAGE.into(), json!(["sleep", "600"]));
        keys
    };
    let sized = json!({"deploy": {"resources": {"limits": {"memory": "256M"}}}});
    let services = json!({
        "sandbox": service(sized.clone()), "sized": service(sized), "plain": service(json!({})),
        "lower": service(json!({"pids_limit": 50})), "unlimited": service(json!({"pids_limit": -1})),
    });
    let sandbox = project(t, "repo", services).await?.await?;
    assert_eq!(sandbox.status().await?.enforced.limits.pids, Some(8192));
    let caps = format!(
        "for name in sized plain lower unlimited; do {0} inspect --format '{{{{.HostConfig.PidsLimit}}}}' \
         $({0} ps -q --filter label=com.docker.compose.project={1} --filter label=com.docker.compose.service=$name); done",
        rig("ENGINE"),
        sandbox.id()
    );
    assert_eq!(t.shell(&caps).succeed().await?, "8192\n8192\n50\n8192\n");
    Ok(())
}

async fn an_override_profiles_links_and_labels_are_honoured(t: &Fixture) -> Result<()> {
    let asks = "until curl -fs alias:8000/.env >/repo/answer; do sleep 0.2; done; sleep 600";
    let services = json!({
        "app": {"image": IMAGE, "profiles": ["dev"], "environment": {"KEPT": "1", "WORD": "base"}},
        "client": {"image": IMAGE, "profiles": ["dev"], "links": ["app:alias"], "volumes": [".:/repo:z"], "command": ["sh", "-c", asks]},
        "debug": {"image": IMAGE, "profiles": ["debug"], "command": ["false"]},
    });
    let create = project(t, "repo", services).await?.set("compose-ssh.service", "app");
    let changes = "services: {app: {environment: {WORD: changed}}}";
    std::fs::write(t.path("repo/compose.override.yaml"), changes)?;
    let sandbox = create.await?;
    assert_eq!(sh(&sandbox, "echo $KEPT $WORD").await?, "1 changed\n");
    let _server = sandbox.spawn(["python3", "-m", "http.server"]).await?;
    let has_answer =
        async || Ok(sandbox.read_text("answer").await.is_ok_and(|it| it == "GREETING=hello\n"));
    eventually("the client reached the alias", has_answer).await?;

    assert_eq!(remains(t, sandbox.id().as_str()).await?[0], 2);
    let warnings = sandbox.status().await?.warnings;
    assert!(warnings.iter().any(|it| it.ends_with("none of theirs: debug")), "{warnings:?}");
    let brought_up =
        std::fs::read_to_string(format!("{}/{}/compose.json", rig("REMOTE_DIRS"), sandbox.id()))?;
    assert_eq!(brought_up.matches(",z\"").count(), 3, "{brought_up}");
    Ok(())
}

async fn the_network_closes_after_setup(t: &Fixture) -> Result<()> {
    let create = project(t, "repo", json!({"sandbox": {"image": IMAGE}, "web": web()})).await?;
    let setup = json!([outside(), ["touch", "/installed"]]);
    let sandbox =
        create.overrides(json!({"setup": setup, "network": {"setup_mode": "open"}})).await?;
    assert_eq!(
        sh(&sandbox, "ls /installed; curl -fsS web:8000/page").await?,
        "/installed\nhello$\n"
    );
    assert!(!sandbox.exec(outside()).await?.ok());
    Ok(())
}

async fn a_service_is_built_and_teardown_leaves_nothing(t: &Fixture) -> Result<()> {
    let helper = json!({"build": ".", "command": ["sh", "-c", "cp /built /shared/; sleep 600"], "volumes": ["data:/shared"]});
    let services =
        json!({"sandbox": {"image": IMAGE, "volumes": ["data:/shared"]}, "helper": helper});
    let sandbox = project(t, "repo", services).await?.await?;
    appears(&sandbox, "/shared/built").await?;
    let id = sandbox.id().as_str();
    assert_eq!(remains(t, id).await?, [2, 1, 1, 1]);
    // By now the compose file is the workload's.
    sh(&sandbox, "echo nonsense >compose.yaml; mkdir -p a/b; chmod 0 a").await?;
    sandbox.destroy().await?;
    assert_eq!((remains(t, id).await?, is_there(id)), (vec![0; 4], false));
    Ok(())
}

/// A project whose one service is built by these steps.
async fn built_by(t: &Fixture, name: &str, steps: &str) -> Result<Create<'static>> {
    let create = project(t, name, json!({"app": {"build": "."}})).await?;
    // A builder must not find it in its cache.
    let unique = format!("LABEL case={}-{name}", t.unique_label());
    std::fs::write(t.path(name).join("Dockerfile"), format!("FROM {IMAGE}\n{unique}\n{steps}\n"))?;
    // The profile's image would take the place of the build.
    Ok(create.overrides(json!({"image": null})))
}

async fn a_build_has_the_network_of_setup(t: &Fixture) -> Result<()> {
    let fetch = format!("RUN {} >/fetched", outside().join(" "));
    let closed = built_by(t, "closed", &fetch).await?.await;
    assert!(fails(closed, ErrorCode::BackendFailed).hint().unwrap().contains("setup_mode"));
    let add = format!("ADD http://{}/ /fetched", rig("SERVER"));
    let refused = fails(built_by(t, "added", &add).await?.await, ErrorCode::Unsupported);
    assert!(refused.message().contains(&add), "{refused}");

    let sandbox = built_by(t, "open", &fetch).await?.set("network.setup_mode", "open").await?;
    assert!(sandbox.stat("/fetched").await?.size > 0);
    assert!(!sandbox.exec(outside()).await?.ok());
    Ok(())
}

async fn the_engines_proxies_reach_no_service_and_no_build(t: &Fixture) -> Result<()> {
    let plain = format!("{} run --rm --network=none {IMAGE} env", rig("ENGINE"));
    assert!(t.shell(&plain).succeed().await?.contains("hunter2"));
    let sandbox = built_by(t, "repo", "RUN env >/built").await?.await?;
    let seen = sh(&sandbox, "cat /built && env").await?;
    assert!(!seen.contains("hunter2"), "{seen}");
    Ok(())
}

async fn no_server_of_the_host_answers_on_a_closed_network(t: &Fixture) -> Result<()> {
    // It listens on every address of the rig's network, which has no other way in.
    let server = tokio::net::TcpListener::bind("0.0.0.0:0").await?;
    let knock = format!(
        "import socket\nsubnet = socket.gethostbyname('store').rsplit('.', 1)[0]\n\
         socket.create_connection((subnet + '.1', {}), 5)",
        server.local_addr()?.port()
    );
    for (mode, is_open) in [("open", true), ("none", false)] {
        let mut web = web();
        web["networks"] = json!({"default": {"aliases": ["store"]}});
        let create = project(t, mode, json!({"sandbox": {"image": IMAGE}, "web": web})).await?;
        let sandbox = create.set("network.mode", mode).await?;
        sh(&sandbox, "curl -fsS store:8000/page").await?;
        assert_eq!(sandbox.exec(["python3", "-c", &knock]).await?.ok(), is_open);
    }
    Ok(())
}

async fn an_ended_sandbox_still_has_all_its_files(t: &Fixture) -> Result<()> {
    let services = json!({"app": {"build": ".", "volumes": ["data:/data"]}});
    let sandbox = project(t, "repo", services).await?.overrides(json!({"image": null})).await?;
    let id = sandbox.id().as_str();
    sh(&sandbox, "echo home >/root/file; echo volume >/data/file").await?;
    sandbox.set_ttl(secs(0.1)).await?;
    reaches(t, id, State::Expired).await?;
    sandbox.download("/root/file", t.path("1")).await?;
    sandbox.download("/data/file", t.path("2")).await?;
    assert_eq!(t.shell("cat 1 2").succeed().await?, "home\nvolume\n");
    sandbox.destroy().await?;
    assert_eq!(remains(t, id).await?, [0; 4]);
    Ok(())
}

async fn a_file_that_reaches_for_the_host_is_refused_unless_allowed(t: &Fixture) -> Result<()> {
    let shown =
        format!("{}:/shown:ro", t.folder("shown", "touch file; chmod 755 ..").await?.display());
    for (index, (key, value, setting)) in [
        ("privileged", json!(true), "allow_privileged"),
        ("network_mode", json!("host"), "allow_privileged"),
        ("volumes", json!([shown]), "allow_host_paths"),
        ("volumes", json!(["./root/etc:/shown"]), "allow_host_paths"),
        ("volumes", json!(["${UNSET:-/etc}:/shown"]), "allow_host_paths"),
        ("env_file", json!("root/etc/passwd"), "allow_host_paths"),
    ]
    .into_iter()
    .enumerate()
    {
        let create =
            project(t, &index.to_string(), json!({"app": {"image": IMAGE, key: value}})).await?;
        let error = fails(create.await, ErrorCode::Unsupported);
        assert!(error.hint().unwrap().contains(setting), "{error:?}");
    }
    assert_eq!(t.leftovers(), [""; 0]);
    let create =
        project(t, "allowed", json!({"app": {"image": IMAGE, "volumes": [shown]}})).await?;
    assert_eq!(
        sh(&create.set("compose-ssh.allow_host_paths", "true").await?, "ls /shown").await?,
        "file\n"
    );
    Ok(())
}

async fn each_failure_has_its_own_message_and_leaves_nothing(t: &Fixture) -> Result<()> {
    let check =
        json!({"test": ["CMD-SHELL", "echo no database; exit 1"], "interval": "1s", "retries": 1});
    for (index, (other, expected)) in [
        (
            json!({"build": {"context": ".", "dockerfile": "Broken"}}),
            "could not be pulled, built or created",
        ),
        (
            json!({"image": format!("{}/missing", rig("REGISTRY"))}),
            "could not be pulled, built or created",
        ),
        (
            json!({"image": IMAGE, "command": ["sleep", "600"], "healthcheck": check}),
            "\"other\" is unhealthy: no database",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let id = std::sync::Arc::new(std::sync::OnceLock::new());
        let (seen, folder) = (id.clone(), t.broker.state_dir().join("sandboxes"));
        let note = move |_: sandboxer_core::Progress| {
            _ = seen.get_or_init(|| folder.read_dir().unwrap().next().unwrap().unwrap().file_name())
        };
        let create =
            project(t, &index.to_string(), json!({"sandbox": {"image": IMAGE}, "other": other}))
                .await?;
        let error = fails(create.on_progress(note).await, ErrorCode::BackendFailed);
        assert!(error.message().contains(expected), "{error}");
        let id = id.get().unwrap().to_str().unwrap();
        assert_eq!(
            (remains(t, id).await?, is_there(id), t.leftovers()),
            (vec![0; 4], false, vec![])
        );
    }

    let absent = if rig("ENGINE") == "docker" { "podman-compose" } else { "docker compose" };
    let error =
        fails(t.create().set("compose-ssh.command", absent).await, ErrorCode::BackendUnavailable);
    assert!(
        error.message().contains("has no Compose") || error.message().contains("does not work"),
        "{error}"
    );
    let two = project(t, "two", json!({"a": {"image": IMAGE}, "b": {"image": IMAGE}})).await?;
    assert!(fails(two.await, ErrorCode::InvalidRequest).message().contains("a, b"));
    Ok(())
}

async fn fifteen_sandboxes_share_one_host(t: &Fixture) -> Result<()> {
    let mut creates = tokio::task::JoinSet::new();
    for _ in 0..15 {
        creates.spawn(t.create().into_future());
    }
    let mut destroys = tokio::task::JoinSet::new();
    for sandbox in creates.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()? {
        sh(&sandbox, "true").await?;
        destroys.spawn(async move { sandbox.destroy().await });
    }
    Ok(destroys.join_all().await.into_iter().collect::<Result<_, _>>()?)
}

async fn the_smoke_script_reports_runs_and_destroys(t: &Fixture) -> Result<()> {
    std::fs::write(t.path("smoke"), include_str!("../../../scripts/smoke-agent-dev.sh"))?;
    let config =
        t.broker.profile(t.profile())?.settings::<Value>("ssh")?["config_file"].to_string();
    let script = format!(
        "printf '#!/bin/sh\\nexec \"$SELF\" @sandboxer \"$@\"' >cli; chmod +x cli
         SANDBOXER=./cli SANDBOXER_HOST=rig bash smoke --image {IMAGE} --set ssh.config_file={config} --set ssh.tunnel.provider=example"
    );
    let said = t.shell(&script).succeed().await?;
    for expected in [
        "\"provider\": \"example\"",
        "\"ssh_command\": \"ssh -t",
        "\"mode\": \"ssh\"",
        "/workspace\n",
    ] {
        assert!(said.contains(expected), "{said}");
    }
    let status = t.broker.list().await?.remove(0);
    assert_eq!(
        (&*status.profile, &*status.backend, status.state),
        ("profile.agent-dev", "compose-ssh", State::Destroyed)
    );
    assert_eq!(t.shell("bash smoke").finish().await?.0, 2);
    Ok(())
}
