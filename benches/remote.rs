//! A backend on another machine, beside the command that people use to reach one. It needs the rig
//! `compose-ssh` or `kubernetes`.

mod race;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use race::{kib, peer, race, run, stdout};
use sandboxer_core::{Broker, Sandbox};
use serde_json::Value;

const PODS: usize = 40;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Some(path) = std::env::var_os("SANDBOXER_TEST_PROFILE") else {
        println!("skipped: `scripts/bench` runs this one in a rig");
        return Ok(());
    };
    let state = tempfile::tempdir()?;
    let broker = Broker::builder().state_dir(&state).build()?;
    let (profile, sandbox) = (broker.profile(&path)?, broker.create().profile(&path).await?);
    let id = sandbox.id();
    if profile.backend == "kubernetes" {
        exec(&sandbox, "kubectl exec", &format!("kubectl exec {id} --")).await?;
        return many_pods(&broker, &path).await;
    }
    let ssh: Value = profile.settings("ssh")?;
    let config = ssh["config_file"].as_str().context("no SSH configuration")?;
    let workspace = sandbox.status().await?.reachability.remote_dir.context("no remote_dir")?;
    let file = workspace.with_file_name("compose.json");
    let line = format!("ssh -F {config} rig docker compose -p {id} -f {}", file.display());
    exec(&sandbox, "ssh HOST docker compose exec", &format!("{line} exec -T sandbox")).await
}

async fn exec(sandbox: &Sandbox, name: &str, line: &str) -> Result<()> {
    let words: Vec<_> = line.split(' ').chain(["/bin/true"]).collect();
    race(
        "Exec of /bin/true",
        &["Sandbox::exec", name],
        (8, 20),
        async |contestant| match contestant {
            0 => Ok(sandbox.exec(["/bin/true"]).await?.check().map(drop)?),
            _ => run(peer(words[0]).args(&words[1..])),
        },
    )
    .await?;
    Ok(sandbox.destroy().await?)
}

async fn many_pods(broker: &Broker, profile: &OsStr) -> Result<()> {
    let calls = || anyhow::Ok(fs::read_to_string(std::env::var("SANDBOXER_TEST_CALLS")?)?);
    let (started, calls_before) = (Instant::now(), calls()?.lines().count());
    let mut creates = tokio::task::JoinSet::new();
    for _ in 0..PODS {
        let (broker, profile) = (broker.clone(), profile.to_owned());
        creates.spawn(async move { broker.create().profile(&profile).await });
    }
    let sandboxes = creates.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    println!("\n{PODS} sandboxes created at once: {:.1?}", started.elapsed());
    for sandbox in &sandboxes {
        ensure!(sandbox.exec(["/bin/true"]).await?.ok());
    }
    let mut spread = BTreeMap::new();
    let nodes = ["get", "pods", "--output=jsonpath={.items[*].spec.nodeName}"];
    for node in stdout(peer("admin").args(nodes))?.split(' ') {
        *spread.entry(node.to_owned()).or_insert(0) += 1;
    }
    println!("Pods by node: {spread:?}");

    // Each `kubectl` that carries a connection, and its parent, the shim.
    let clients = stdout(peer("pgrep").args(["-f", "^[^ ]*/kubectl .* relay"]))?;
    let shims = stdout(peer("ps").args(["-o", "ppid="]).args(clients.lines()))?;
    for (name, pids) in [("kubectl", clients), ("shim", shims)] {
        let (mut memory, mut descriptors, mut threads) = (0, 0, 0);
        for pid in pids.split_whitespace() {
            memory += kib(&format!("/proc/{pid}/smaps_rollup"), "Pss_Anon:")? as usize;
            descriptors += fs::read_dir(format!("/proc/{pid}/fd"))?.count();
            threads += fs::read_dir(format!("/proc/{pid}/task"))?.count();
        }
        let [memory, descriptors, threads] = [memory, descriptors, threads].map(|sum| sum / PODS);
        println!(
            "Each {name}: {memory} KiB of its own, {descriptors} descriptors, {threads} threads"
        );
    }
    for sandbox in sandboxes {
        sandbox.destroy().await?;
    }
    let calls = calls()?.lines().count() - calls_before;
    println!("API calls in each life: {:.1}", calls as f64 / PODS as f64);
    Ok(())
}
