//! Limits hold, are reported as the kernel has them, and never cost the sandbox its guest.

use crate::harness::*;

cases! {
    limits_are_reported_as_they_hold_or_refused: FineLimits,
    running_out_of_memory_is_said_and_survived: Confinement & SomeLimits,
    the_guest_outlasts_many_small_processes_and_a_full_shm: FineLimits & Limits,
    a_workload_that_takes_every_process_leaves_the_guest_working: FineLimits & Limits,
    programs_can_read_the_limits: Confinement & SomeLimits,
    processor_time_is_capped: Confinement & SomeLimits,
    memory_that_processes_share_counts_once: Confinement & SomeLimits,
    limits_outlast_the_switch_of_network: Confinement & SomeLimits & SetupNetwork,
    a_limit_on_disk_holds_or_is_refused: FineLimits,
}

const HOG: &str = "import time; x = b'x' * (256 << 20); time.sleep(0.3)";

async fn programs_can_read_the_limits(t: &Fixture) -> Result<()> {
    let sandbox =
        t.create().overrides(json!({"limits": {"memory": "256MiB", "cpus": 0.5}})).await?;
    let script = "cd /sys/fs/cgroup; grep -q ' - cgroup' /proc/self/mountinfo &&
        cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us 2>/dev/null | xargs";
    assert_eq!(sh(&sandbox, script).await?, "268435456 50000 100000\n");
    Ok(())
}

async fn limits_are_reported_as_they_hold_or_refused(t: &Fixture) -> Result<()> {
    let limits = json!({"memory": 64 << 20, "cpus": 0.5, "pids": 50});
    let created = t.create().overrides(json!({ "limits": limits })).await;
    if !t.target.has(needs::SomeLimits) {
        let error = fails(created, ErrorCode::Unsupported);
        assert!(error.hint().unwrap().contains("cgroup v2"), "{error:?}");
        assert_eq!(t.leftovers(), [""; 0]);
        return Ok(());
    }
    let sandbox = created?;
    let enforced = sandbox.status().await?.enforced;
    let held = enforced.limits;
    assert_eq!(json!({"memory": held.memory, "cpus": held.cpus, "pids": held.pids}), limits);
    if !t.can(Capability::Limits) {
        assert_eq!(enforced.polled, ["memory", "cpus"]);
        return Ok(());
    }
    assert_eq!(enforced.polled, [""; 0]);
    let cgroups =
        format!("find /sys/fs/cgroup -type d -name '*{}*' 2>/dev/null || true", sandbox.id());
    if t.can(Capability::HostPaths) {
        assert_ne!(t.shell(&cgroups).succeed().await?, "");
    }
    sandbox.destroy().await?;
    eventually("its cgroups were gone", async || Ok(t.shell(&cgroups).succeed().await?.is_empty()))
        .await
}

async fn running_out_of_memory_is_said_and_survived(t: &Fixture) -> Result<()> {
    assert!(t.create().await?.exec(["python3", "-c", HOG]).await?.ok());
    let sandbox = t.create().set("limits.memory", "64MiB").await?;
    let killed = sandbox.exec(["python3", "-c", HOG]).await?;
    assert_eq!(
        (killed.outcome, killed.exit_code, killed.signal),
        (Outcome::OutOfMemory, None, Some(9))
    );
    for (script, outcome, exit_code) in [
        ("kill -9 $$", Outcome::Signaled, None),
        ("exit 137", Outcome::Exited, Some(137)),
        ("python3 -c \"$0\"; exit $?", Outcome::OutOfMemory, Some(137)),
        ("python3 -c \"$0\" || true", Outcome::Exited, Some(0)),
    ] {
        let result = sandbox.exec(["sh", "-c", script, HOG]).await?;
        assert_eq!((result.outcome, result.exit_code), (outcome, exit_code), "{script}");
    }
    let (code, _, stderr) =
        t.cli("exec", &[sandbox.id().as_str(), "python3", "-c", HOG]).finish().await?;
    assert!(code == 137 && stderr.contains("out_of_memory"), "{stderr}");
    // Files pass through the guest, and the cache of them is charged to the sandbox.
    sandbox.write_file("large", pattern(100 << 20)).await?;
    assert_eq!(sandbox.stat("large").await?.size, 100 << 20);
    Ok(())
}

async fn the_guest_outlasts_many_small_processes_and_a_full_shm(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("limits.memory", "32MiB").set("limits.pids", "400").await?;
    // Each is smaller than the guest, which the kernel would otherwise choose.
    let crowd = "for i in $(seq 350); do sleep 7000 & done; wait";
    sandbox.exec(["sh", "-c", crowd]).timeout(secs(4.0)).await?;
    assert_eq!(sh(&sandbox, "cat /proc/self/oom_score_adj").await?, "1000\n");
    assert_ne!(sandbox.read_text("/proc/1/oom_score_adj").await?, "1000\n");
    sandbox.exec(["sh", "-c", "head -c 100M /dev/zero >/dev/shm/fill"]).await?;
    assert_eq!(sh(&sandbox, "echo alive").await?, "alive\n");
    Ok(())
}

async fn a_workload_that_takes_every_process_leaves_the_guest_working(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("limits.pids", "30").set("exec.max_concurrent", "2").await?;
    let greedy = "import os, time\ntry:\n  for count in range(200):\n    if os.fork() == 0: time.sleep(600)\n\
        except OSError: open('count.new', 'w').write(str(count)); os.rename('count.new', 'count')\n\
        while True:\n  try: os.fork() or time.sleep(600)\n  except OSError: time.sleep(0.01)";
    let meanwhile = async {
        appears(&sandbox, "count").await?;
        assert!((15..30).contains(&sandbox.read_text("count").await?.parse::<u32>()?));
        let is_refused = async || {
            Ok(sandbox
                .exec(["true"])
                .await
                .is_err_and(|it| it.code() == ErrorCode::ResourceExhausted))
        };
        eventually("a command found no room", is_refused).await?;
        let (first, second) =
            (sandbox.write_file("a", pattern(1 << 20)), sandbox.write_file("b", pattern(1 << 20)));
        anyhow::Ok(tokio::try_join!(first.into_future(), second.into_future())?)
    };
    tokio::select! {
        result = sandbox.exec(["python3", "-c", greedy]) => panic!("{result:?}"),
        checked = meanwhile => checked?,
    };
    let works =
        async || Ok(sandbox.exec(["sh", "-c", "true | true"]).await.is_ok_and(|it| it.ok()));
    eventually("there was room again", works).await
}

async fn processor_time_is_capped(t: &Fixture) -> Result<()> {
    // A busy machine could only make the share smaller.
    let spin = "import time\nwall, used = time.monotonic(), time.process_time()\n\
        while time.process_time() - used < 0.3: pass\nprint(0.3 / (time.monotonic() - wall))";
    let result =
        t.create().set("limits.cpus", "0.1").await?.exec(["python3", "-c", spin]).await?.check()?;
    assert!(result.stdout_text().trim().parse::<f64>()? < 0.15, "{result:?}");
    Ok(())
}

async fn memory_that_processes_share_counts_once(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("limits.memory", "96MiB").await?;
    let share = "import os, time\nx = b'x' * (40 << 20)\nos.fork(); os.fork(); time.sleep(0.5)";
    sandbox.exec(["python3", "-c", share]).await?.check()?;
    let each = "python3 -c \"import time; x = b'x' * (40 << 20); time.sleep(2)\" || echo killed";
    let result =
        sandbox.exec(["sh", "-c", &format!("for n in 1 2 3; do {each} & done; wait")]).await?;
    assert!(result.stdout_text().contains("killed"), "{result:?}");
    Ok(())
}

async fn limits_outlast_the_switch_of_network(t: &Fixture) -> Result<()> {
    let profile = json!({"setup": [["true"]], "network": {"setup_mode": "open"}, "limits": {"memory": "64MiB"}});
    let sandbox = t.create().overrides(profile).await?;
    assert_eq!(sandbox.exec(["python3", "-c", HOG]).await?.outcome, Outcome::OutOfMemory);
    Ok(())
}

async fn a_limit_on_disk_holds_or_is_refused(t: &Fixture) -> Result<()> {
    let created = t.create().set("limits.disk", "32MiB").await;
    if std::env::var_os("SANDBOXER_TEST_DISK_LIMIT").is_none() {
        assert!(fails(created, ErrorCode::Unsupported).hint().unwrap().contains("XFS"));
        assert_eq!(t.leftovers(), [""; 0]);
        return Ok(());
    }
    let sandbox = created?;
    assert_eq!(sandbox.status().await?.enforced.limits.disk, Some(32 << 20));
    sandbox.write_file("small", pattern(1 << 20)).await?;
    fails(sandbox.write_file("large", pattern(40 << 20)).await, ErrorCode::NoSpace);
    assert!(!sandbox.exec(["sh", "-c", "yes | head -c 40M >/tmp/large"]).await?.ok());
    Ok(())
}
