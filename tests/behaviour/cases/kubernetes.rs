//! Pods, in the rig's cluster. `admin` is `kubectl` with every right.

use sandboxer_core::{Broker, Identity};

use crate::harness::*;

cases! {
    the_pod_has_the_settings_and_nothing_of_the_cluster,
    an_image_with_no_shell_works_and_its_user_holds,
    a_restricted_pod_is_admitted_where_no_other_is,
    the_network_is_closed_though_no_policy_is_enforced,
    limits_become_requests_and_hold,
    each_failure_has_its_own_message_and_leaves_no_pod,
    it_backs_off_when_the_server_says_so,
    a_create_outlasts_a_lost_answer_and_a_failed_watch,
    gc_names_a_namespace_that_it_may_not_list,
    a_pod_that_was_deleted_evicted_or_replaced_is_reported,
    a_cut_stream_loses_one_call,
    it_expires_with_no_client_and_gc_finds_it_by_label,
    the_files_outlast_the_workload_for_the_retention,
    a_snapshot_from_this_machine_restores_in_the_cluster,
    last_a_lost_node_is_reported,
}

async fn admin(t: &Fixture, line: &str) -> Result<String> {
    t.shell(&format!("admin {line}")).succeed().await
}

async fn pod(t: &Fixture, sandbox: &Sandbox) -> Result<Value> {
    Ok(serde_json::from_str(&admin(t, &format!("get pod {} -o json", sandbox.id())).await?)?)
}

async fn the_pod_has_the_settings_and_nothing_of_the_cluster(t: &Fixture) -> Result<()> {
    let toleration = json!({"key": "spot", "operator": "Exists"});
    let table = json!({"context": "rig", "labels": {"team": "evals"}, "tolerations": [toleration], "pull_secrets": ["registry"],
        "node_selector": {"kubernetes.io/hostname": "one"}, "runtime_class": "plain"});
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"});
    admin(t, &format!("create -f - <<'END'\n{class}\nEND")).await?;
    let identity = Identity::new("a: \"b\"\n- c", "é/$(x)".repeat(30));
    let sandbox = t.create().identity(identity).overrides(json!({ "kubernetes": table })).await?;
    let pod = pod(t, &sandbox).await?;
    let spec = &pod["spec"];
    assert_eq!(
        json!([
            pod["metadata"]["labels"]["team"],
            spec["nodeName"],
            spec["tolerations"][0],
            spec["imagePullSecrets"][0]["name"],
            spec["runtimeClassName"]
        ]),
        json!(["evals", "one", toleration, "registry", "plain"])
    );
    let limits = sandbox.status().await?.enforced.limits;
    assert_eq!(json!(limits), json!({"shm": 64 << 20}));
    let floor =
        t.create().overrides(json!({ "kubernetes": table })).set("limits.min_free_disk", "1GiB");
    assert!(fails(floor.await, ErrorCode::Unsupported).message().contains("limits.min_free_disk"));
    assert!(
        spec["volumes"].as_array().unwrap().iter().all(|volume| volume.get("emptyDir").is_some()),
        "{spec}"
    );
    let look =
        "ls -A /var/run/secrets /.sandboxer-keeper /.sandboxer-link 2>/dev/null; ps -e -o comm=";
    assert_eq!(
        sh(&sandbox, &format!("{look} | sort")).await?,
        "/.sandboxer-link:\nps\nsandboxer-guest\nsh\nsort\n"
    );
    Ok(())
}

async fn an_image_with_no_shell_works_and_its_user_holds(t: &Fixture) -> Result<()> {
    let sandbox = t
        .create()
        .image("localhost/sandboxer-test/awkward:1")
        .repo(t.folder("repo", "echo hi >file").await?)
        .await?;
    let result = sandbox
        .exec(["/busybox", "sh", "-c", ": >>file; echo $(/busybox id -u) $FROM_IMAGE"])
        .await?;
    assert_eq!(
        (result.check()?.stdout_text(), sandbox.read_text("file").await?),
        ("4321 yes\n".into(), "hi\n".into())
    );
    Ok(())
}

async fn a_restricted_pod_is_admitted_where_no_other_is(t: &Fixture) -> Result<()> {
    let create =
        |mode: &str| t.create().set("kubernetes.namespace", "restricted").set("network.mode", mode);
    assert!(
        fails(create("open").await, ErrorCode::Unsupported)
            .hint()
            .unwrap()
            .contains("kubernetes.restricted")
    );
    for restricted in ["true", "false"] {
        let error = fails(
            create("none").set("kubernetes.restricted", restricted).await,
            ErrorCode::Unsupported,
        );
        assert!(error.hint().unwrap().contains("NetworkPolicy"), "{error:?}");
    }
    let repo = t.folder("repo", "git init -q; touch file").await?;
    let sandbox = create("open").set("kubernetes.restricted", "true").repo(repo).await?;
    let script = "whoami; touch ~/f /tmp/f; echo x >file; git add .; git commit -qm x; kill -9 -1 1; grep CapBnd /proc/self/status";
    assert_eq!(sh(&sandbox, script).await?, "sandbox\nCapBnd:\t0000000000000000\n");
    assert_eq!(super::changes::summary(&sandbox.diff().await?), ["modified file"]);
    assert!(sandbox.status().await?.enforced.guest_protected);
    fails(sandbox.exec(["true"]).user("root").await, ErrorCode::Unsupported);
    Ok(())
}

async fn the_network_is_closed_though_no_policy_is_enforced(t: &Fixture) -> Result<()> {
    let (fetch, sleeper) =
        (["curl", "-fs", "--max-time", "5", &rig("SERVER")].map(String::from), Sleeper::new());
    let setup =
        json!([fetch, ["sh", "-c", format!("touch /installed; setsid {} &", sleeper.command())]]);
    let switched =
        t.create().overrides(json!({"setup": setup, "network": {"setup_mode": "open"}})).await?;
    switched.stat("/installed").await?;
    assert!(!sleeper.is_running());
    let plug_in = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'eth0', 1))";
    for sandbox in [switched, t.create().await?] {
        assert!(
            sandbox
                .exec(["python3", "-c", plug_in])
                .user("root")
                .await?
                .stderr_text()
                .contains("PermissionError")
        );
        assert!(!sandbox.exec(&fetch).await?.ok());
    }
    Ok(())
}

async fn limits_become_requests_and_hold(t: &Fixture) -> Result<()> {
    let limits = json!({"memory": 64 << 20, "cpus": 0.5, "disk": 1 << 30, "shm": 8 << 20});
    let sandbox = t.create().overrides(json!({ "limits": limits })).await?;
    assert_eq!(json!(sandbox.status().await?.enforced.limits), limits);
    let amounts = json!({"cpu": "500m", "ephemeral-storage": "1073741824", "memory": "67108864"});
    assert_eq!(
        pod(t, &sandbox).await?["spec"]["containers"][1]["resources"],
        json!({"limits": amounts, "requests": amounts})
    );
    assert_eq!(
        sandbox.exec(["python3", "-c", "b'x' * (256 << 20)"]).await?.outcome,
        Outcome::OutOfMemory
    );
    assert!(
        fails(t.create().set("limits.pids", "50").await, ErrorCode::Unsupported)
            .hint()
            .unwrap()
            .contains("podPidsLimit")
    );
    Ok(())
}

/// The rig's configuration, for a server at another address.
async fn create_at(t: &Fixture, server: &str) -> Result<String> {
    let script = format!("sed 's|https://[0-9.:]*|{server}|' $KUBECONFIG >config");
    t.shell(&script).succeed().await?;
    Ok(t.cli("create", &[]).env("KUBECONFIG", "config").finish().await?.1)
}

async fn each_failure_has_its_own_message_and_leaves_no_pod(t: &Fixture) -> Result<()> {
    use ErrorCode::*;
    for (profile, code, expected) in [
        (
            json!({"kubernetes": {"node_selector": {"no": "such"}, "timeout": 3}}),
            ResourceExhausted,
            "no node took the pod within 3s: Unschedulable",
        ),
        (
            json!({"image": "127.0.0.1:1/missing", "kubernetes": {"timeout": 30}}),
            BackendFailed,
            "cannot pull",
        ),
        (
            json!({"kubernetes": {"namespace": "forbidden"}}),
            BackendUnavailable,
            "permission in the cluster is missing",
        ),
        (json!({"kubernetes": {"namespace": "full"}}), ResourceExhausted, "quota"),
        (
            json!({"kubernetes": {"context": "other"}}),
            BackendUnavailable,
            "no cluster is configured",
        ),
        (json!({"kubernetes": {"labels": {"a": "b c"}}}), InvalidProfile, "metadata.labels"),
    ] {
        let error = fails(
            t.create().set("kubernetes.labels.case", "failures").overrides(profile).await,
            code,
        );
        assert!(error.message().contains(expected), "{error}");
    }
    let said = create_at(t, "https://127.0.0.1:1").await?;
    assert!(said.contains("the API server cannot be reached"), "{said}");
    assert_eq!(
        (admin(t, "get pods -A -l case=failures -o name").await?, t.leftovers()),
        (String::new(), vec![])
    );
    Ok(())
}

/// The server is a stand-in, which turns away more requests than `kubectl` would repeat by itself.
async fn it_backs_off_when_the_server_says_so(t: &Fixture) -> Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let answer = async {
        for status in
            ["429 Too Many Requests", "503 Restarting", "500 No leader", "400 Bad Request"]
        {
            let mut client = server.accept().await?.0;
            let said = format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{status}",
                status.len()
            );
            client.read_u8().await?;
            client.write_all(said.as_bytes()).await?;
            let _ = client.read_to_end(&mut Vec::new()).await;
        }
        anyhow::Ok(())
    };
    let (address, started) =
        (format!("http://{}", server.local_addr()?), std::time::Instant::now());
    let (said, ()) = tokio::try_join!(create_at(t, &address), answer)?;
    assert!(said.contains("(BadRequest)") && started.elapsed() > secs(0.75), "{said}");
    Ok(())
}

/// `kubectl` is wrapped, so that the first of each request fails: the create after it has taken effect.
async fn a_create_outlasts_a_lost_answer_and_a_failed_watch(t: &Fixture) -> Result<()> {
    let wrapper = r#"cat >kubectl <<END
#!/bin/sh
fail() { echo "Error from server (InternalError): no leader" >&2; exit 1; }
case "\$*" in
  *" create "*) mkdir $PWD/created 2>/dev/null && $(command -v kubectl) "\$@" >/dev/null && fail ;;
  *watch=1*) mkdir $PWD/watched 2>/dev/null && fail ;;
esac
exec $(command -v kubectl) "\$@"
END
chmod +x kubectl"#;
    let bin = t.folder("bin", wrapper).await?;
    let path = format!("{}:{}", bin.display(), std::env::var("PATH")?);
    assert_eq!(t.cli("run", &["echo", "up"]).env("PATH", path).succeed().await?, "up\n");
    assert!(bin.join("created").exists() && bin.join("watched").exists());
    Ok(())
}

async fn gc_names_a_namespace_that_it_may_not_list(t: &Fixture) -> Result<()> {
    fails(t.create().set("kubernetes.namespace", "forbidden").await, ErrorCode::BackendUnavailable);
    let unchecked = t.broker.gc().await?.unchecked;
    assert!(unchecked.len() == 1 && unchecked[0].contains(r#""forbidden""#), "{unchecked:?}");
    Ok(())
}

async fn stops(t: &Fixture, sandbox: &Sandbox, reason: &str) -> Result<()> {
    let has_reason = async || Ok(sandbox.status().await?.reason.is_some());
    for _ in 0..4 {
        let _ = eventually("it stopped", has_reason).await;
    }
    let status = t.broker.get(sandbox.id()).await?;
    assert_eq!((status.state, status.reason.as_deref()), (State::Stopped, Some(reason)));
    fails(sandbox.exec(["true"]).await, ErrorCode::NotReady);
    Ok(sandbox.destroy().await?)
}

async fn a_pod_that_was_deleted_evicted_or_replaced_is_reported(t: &Fixture) -> Result<()> {
    let deleted = t.create().await?;
    admin(t, &format!("delete pod {}", deleted.id())).await?;
    stops(t, &deleted, "pod_deleted").await?;

    let replaced = t.create().await?;
    admin(t, &format!("get pod {} -o json | admin replace --force -f -", replaced.id())).await?;
    stops(t, &replaced, "pod_replaced").await?;

    let evicted = t.create().set("limits.disk", "20MiB").await?;
    evicted.write_file("large", pattern(40 << 20)).await?;
    // The node ends the containers first, and says why afterwards.
    let said = "--for=jsonpath={.status.reason}=Evicted --timeout=150s";
    admin(t, &format!("wait {said} pod/{}", evicted.id())).await?;
    stops(t, &evicted, "evicted").await
}

/// Kills the sandbox's `kubectl`, and also its shim on this side if `and_shim`.
async fn cut(t: &Fixture, id: &str, and_shim: bool) -> Result<()> {
    let shim = if and_shim { "$(ps -o ppid= $client)" } else { "" };
    t.shell(&format!(
        "client=$(pgrep -f '^[^ ]*/kubectl .* {id} .* relay'); kill -KILL {shim} $client"
    ))
    .succeed()
    .await
    .map(drop)
}

async fn a_cut_stream_loses_one_call(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    let cutting =
        async { appears(&sandbox, "up").await.and(cut(t, sandbox.id().as_str(), false).await) };
    let (lost, was_cut) =
        tokio::join!(sandbox.exec(["sh", "-c", ">up; sleep 600"]).into_future(), cutting);
    was_cut?;
    fails(lost, ErrorCode::ConnectionLost);
    sandbox.stat("up").await?;
    eventually("the slot was free", async || Ok(sandbox.exec(["true"]).await.is_ok())).await?;
    assert!(sleeper.is_running());
    Ok(())
}

async fn it_expires_with_no_client_and_gc_finds_it_by_label(t: &Fixture) -> Result<()> {
    let sandbox = t.create().detach(true).set("kubernetes.retention", "1s").await?;
    let kept = t.create().await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    sandbox.set_ttl(secs(4.0)).await?;
    cut(t, sandbox.id().as_str(), true).await?;
    std::fs::remove_dir_all(t.folder_of(&sandbox))?;
    sleeper.ends().await?;
    eventually("the pod ended", async || {
        Ok(pod(t, &sandbox).await?["status"]["phase"] == "Succeeded")
    })
    .await?;
    assert_eq!(t.broker.gc().await?.removed, [sandbox.id().clone()]);
    assert!(pod(t, &sandbox).await.is_err() && kept.exec(["true"]).await?.ok());
    Ok(())
}

async fn the_files_outlast_the_workload_for_the_retention(t: &Fixture) -> Result<()> {
    let restricted = json!({"kubernetes": {"namespace": "restricted", "restricted": true}, "network": {"mode": "open"}});
    let with_setup = json!({"setup": [["true"]], "network": {"setup_mode": "open"}});
    for (profile, loses_its_shim) in [(restricted, false), (with_setup, true)] {
        let sandbox = t.create().overrides(profile).await?;
        let id = sandbox.id().as_str();
        let sleeper = Sleeper::start_in(&sandbox).await?;
        sandbox.write_file("work", "precious").await?;
        if loses_its_shim {
            cut(t, id, true).await?;
            reaches(t, id, State::Stopped).await?;
        } else {
            sandbox.set_ttl(secs(0.1)).await?;
            sleeper.ends().await?;
        }
        assert_eq!(super::changes::summary(&sandbox.diff().await?), ["added work"]);
        assert!(!sleeper.is_running() && sandbox.exec(["true"]).await.is_err());
        sandbox.download("work", t.path(id)).await?;
        assert_eq!(std::fs::read(t.path(id))?, b"precious");
        let restored = t.create().snapshot(sandbox.snapshot().await?).await?;
        assert_eq!(restored.read_text("work").await?, "precious");
    }

    let brief = t.create().set("kubernetes.retention", "1s").await?;
    brief.set_ttl(secs(0.1)).await?;
    eventually("the pod ended", async || {
        Ok(pod(t, &brief).await?["status"]["phase"] == "Succeeded")
    })
    .await?;
    let error = fails(brief.diff().await, ErrorCode::NotReady);
    assert!(error.hint().unwrap().contains("kubernetes.retention"), "{error:?}");
    Ok(())
}

async fn a_snapshot_from_this_machine_restores_in_the_cluster(t: &Fixture) -> Result<()> {
    let laptop = Broker::builder().state_dir(t.path("laptop")).build()?;
    let sandbox = laptop.create().backend("namespace").await?;
    sandbox.write_file("work", "begun").await?;
    laptop.export_snapshot(sandbox.snapshot().label("work").await?, t.path("file")).await?;
    sandbox.destroy().await?;
    t.broker.import_snapshot(t.path("file")).await?;
    assert_eq!(t.create().snapshot("work").await?.read_text("work").await?, "begun");
    Ok(())
}

/// It breaks the cluster for every other case, so it is run by name, after them.
async fn last_a_lost_node_is_reported(t: &Fixture) -> Result<()> {
    let on = |node: &str| {
        t.create()
            .overrides(json!({"kubernetes": {"node_selector": {"kubernetes.io/hostname": node}}}))
    };
    let (lost, spared) = (on("two").await?, on("one").await?);
    t.shell(&format!("ip link set two down; kill -KILL {}", rig("NODE_TWO"))).succeed().await?;
    fails(lost.exec(["true"]).timeout(secs(1.0)).await, ErrorCode::ConnectionLost);
    stops(t, &lost, "pod_deleted").await?;
    assert!(spared.exec(["true"]).await?.ok() && t.create().await?.exec(["true"]).await?.ok());
    Ok(())
}
