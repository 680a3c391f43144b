//! What keeps the host alive when a profile names no limits.
//!
//! Each disk that is filled here is a small one of the case's own, and each run of forks has an end.

use std::os::unix::fs::PermissionsExt;

use sandboxer_core::profile::Limit;

use crate::harness::*;

cases! {
    the_status_has_the_caps_that_the_workload_finds: HostPaths,
    the_kernel_ends_commands_before_the_guest_or_the_host: Confinement,
    a_command_that_runs_out_of_processes_is_told_so: HostPaths,
    a_container_has_the_caps_that_its_status_names: Images & FineLimits,
    a_command_that_fills_shm_is_told_so: Confinement,
    a_writer_is_ended_at_the_floor_and_nobody_else_is: HostPaths,
    below_the_floor_small_work_goes_on_and_room_can_be_made: HostPaths,
    a_full_disk_can_be_freed_and_the_log_says_what_it_missed: HostPaths,
    an_idle_guest_never_wakes: HostPaths,
    another_bubblewrap_is_reported_as_the_guest_finds_it: HostPaths,
}

async fn the_status_has_the_caps_that_the_workload_finds(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let limits = sandbox.status().await?.enforced.limits;
    let pids = limits.pids.context("no cap on processes")?;
    assert!((1024..=32_768).contains(&pids) && limits.min_free_disk > Some(0), "{limits:?}");
    let found = sh(&sandbox, "prlimit --nproc --noheadings --raw -o SOFT,HARD").await?;
    assert_eq!(found, format!("{pids} {pids}\n"));
    if let Some(shm) = limits.shm {
        let size = sh(&sandbox, "echo $(($(stat -f -c '%b * %S' /dev/shm)))").await?;
        assert_eq!(size.trim().parse::<u64>()?, shm);
        let memory = sh(&sandbox, "awk '/MemTotal/ { print $2 }' /proc/meminfo").await?;
        assert!(shm < memory.trim().parse::<u64>()? * 1024 / 4);
    } else {
        assert_eq!(sh(&sandbox, "stat -c %d /dev/shm /tmp | uniq | wc -l").await?, "1\n");
    }
    Ok(())
}

async fn a_container_has_the_caps_that_its_status_names(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let limits = sandbox.status().await?.enforced.limits;
    let pids = limits.pids.context("no cap on processes")?;
    assert!((1024..=32_768).contains(&pids) && limits.min_free_disk > Some(0), "{limits:?}");
    let size = sh(&sandbox, "echo $(($(stat -f -c '%b * %S' /dev/shm)))").await?;
    assert_eq!(Some(size.trim().parse()?), limits.shm);
    let in_cgroup = "cd /sys/fs/cgroup; cat pids.max 2>/dev/null || cat pids/pids.max";
    // It has a cgroup only for a limit that is asked for.
    if t.target.has_layers {
        let limited = t.create().set("limits.pids", "77").await?;
        let look = format!(
            "{in_cgroup}; echo 99 | tee pids.max pids/pids.max >/dev/null 2>&1; {in_cgroup}"
        );
        assert_eq!(sh(&limited, &look).await?, "77\n77\n");
    } else if t.can(Capability::Limits) {
        assert_eq!(sh(&sandbox, in_cgroup).await?, format!("{pids}\n"));
        return Ok(());
    }

    // With no cgroup it is a resource limit, which follows the caller's own, and must hold for root.
    let mut create =
        t.shell_under(&["prlimit", "--nproc=4096"], "sandboxer create --profile $PROFILE");
    let status = create.env("PROFILE", t.profile()).json().await?;
    assert_eq!(status["enforced"]["limits"]["pids"], 1024);
    let sandbox = t.broker.attach(status["sandbox_id"].as_str().unwrap(), Default::default())?;
    let limit = "prlimit --nproc=1 sh -c 'true | true' 2>/dev/null || prlimit --nproc --noheadings --raw -o HARD";
    assert_eq!(sh(&sandbox, limit).await?, "1024\n");
    // An account's count is shared with the other cases' containers, so this is one that they do not use.
    let crowd = "for i in $(seq 1100); do sleep 600 >/dev/null 2>&1 & done";
    let result = sandbox.exec(["dash", "-c", crowd]).user("4567").await?;
    assert_eq!(
        (result.ok(), &result.limits_reached[..]),
        (false, &[Limit::Pids][..]),
        "{result:?}"
    );
    Ok(())
}

async fn the_kernel_ends_commands_before_the_guest_or_the_host(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    assert_eq!(sh(&sandbox, "cat /proc/self/oom_score_adj").await?, "1000\n");
    assert_ne!(sandbox.read_text("/proc/1/oom_score_adj").await?, "1000\n");
    Ok(())
}

async fn a_command_that_runs_out_of_processes_is_told_so(t: &Fixture) -> Result<()> {
    // The cap follows the caller's own limit, which is how this gets a small one with no cgroup.
    let create = r#"sandboxer create --backend "$BACKEND""#;
    let mut create = t.shell_under(&["prlimit", "--nproc=4096"], create);
    let status = create.env("BACKEND", &t.target.backend).json().await?;
    assert_eq!(status["enforced"]["limits"]["pids"], 1024);
    let sandbox = t.broker.attach(status["sandbox_id"].as_str().unwrap(), Default::default())?;
    let crowd = "for i in $(seq 1100); do sleep 600 >/dev/null 2>&1 & done";
    let result = sandbox.exec(["dash", "-c", crowd]).await?;
    assert_eq!(result.limits_reached, [Limit::Pids], "{result:?}");
    assert!(fails(result.check(), ErrorCode::CommandFailed).message().contains("limits.pids"));

    // Another sandbox has a count of its own, and this one can still be put right.
    assert_eq!(sh(&t.create().await?, "echo a | cat").await?, "a\n");
    sandbox.exec(["pkill", "-x", "sleep"]).await?.check()?;
    eventually("there was room again", async || {
        Ok(sandbox.exec(["sh", "-c", "true | false"]).await?.limits_reached.is_empty())
    })
    .await
}

async fn a_command_that_fills_shm_is_told_so(t: &Fixture) -> Result<()> {
    let sandbox = match t.create().set("limits.shm", "4MiB").await {
        // Before its release 0.7.
        Err(error) if t.target.backend == "bwrap" => {
            assert_eq!(error.code(), ErrorCode::Unsupported);
            return Ok(());
        }
        created => created?,
    };
    assert_eq!(sandbox.status().await?.enforced.limits.shm, Some(4 << 20));
    let fill = ["sh", "-c", "head -c 5M /dev/zero >/dev/shm/fill"];
    assert_eq!(json!(sandbox.exec(fill).await?)["limits_reached"], json!(["shm"]));
    let (_, _, stderr) = t.cli("exec", &[sandbox.id().as_str(), "--"]).args(fill).finish().await?;
    assert!(stderr.contains("raise limits.shm"), "{stderr}");
    Ok(())
}

/// Runs `script` with the state directory on a disk of `size`, where `$id` is a sandbox with `flags`.
async fn on_small_disk(t: &Fixture, size: &str, flags: &str, script: &str) -> Result<String> {
    let script = format!(
        r#"mkdir disk; mount -t tmpfs -o size={size},mode=700 tmpfs disk
        export SANDBOXER_STATE_DIR="$PWD/disk"
        field() {{ sed -n "s/.*\"$1\": \"*\([^\",]*\).*/\1/p"; }}
        id=$(sandboxer create --backend "$BACKEND" --ttl 120 {flags} | field sandbox_id)
        trap 'sandboxer destroy "$id" >/dev/null' EXIT
        inside() {{ sandboxer exec "$id" -- sh -c "$1"; }}
        outcome() {{ sandboxer exec --json "$id" -- sh -c "$1" | field outcome; }}
        {script}"#
    );
    t.shell_with_own_mounts(&script).env("BACKEND", &t.target.backend).succeed().await
}

/// Slow enough for a small disk, and it fails if it reaches the end of that.
const WRITER: &str = "while head -c 1M /dev/zero >>big; do sleep 0.02; done; exit 1";

async fn a_writer_is_ended_at_the_floor_and_nobody_else_is(t: &Fixture) -> Result<()> {
    let script = format!(
        r#"inside 'sleep 600 >/dev/null 2>&1 & echo $! >bystander'
        outcome '{WRITER}'
        inside 'kill -0 $(cat bystander) && rm big && echo freed'
        inside 'touch up; until [ -e go ]; do sleep 0.05; done; sleep 1.5; echo spared' &
        work=disk/sandboxes/$id/workspace
        until [ -e $work/up ]; do sleep 0.05; done; sleep 0.2
        head -c 150M /dev/zero >disk/others; touch $work/go; wait"#
    );
    let said = on_small_disk(t, "200M", "--set limits.min_free_disk=120MiB", &script).await?;
    assert_eq!(said, "out_of_disk\nfreed\nspared\n");
    Ok(())
}

async fn below_the_floor_small_work_goes_on_and_room_can_be_made(t: &Fixture) -> Result<()> {
    let script = format!(
        r#"outcome 'sleep 0.2; head -c 8M /dev/zero >small; sleep 1.5'
        outcome '{WRITER}'
        outcome 'rm big small; sleep 0.3'"#
    );
    let said = on_small_disk(t, "200M", "--set limits.min_free_disk=195MiB", &script).await?;
    assert_eq!(said, "exited\nout_of_disk\nexited\n");
    Ok(())
}

async fn a_full_disk_can_be_freed_and_the_log_says_what_it_missed(t: &Fixture) -> Result<()> {
    // Each command takes whatever was set free for its own entry, which is longer than a block.
    let script = r#"
        sandboxer exec --json "$id" -- sh -c 'cat /dev/zero >big' | grep -A1 limits_reached | tail -n 1
        padding=$(printf '%60000s' '')
        for i in $(seq 30); do inside "cat /dev/zero >>big 2>/dev/null; true $padding"; done
        sandboxer audit "$id" | field op | tail -n 1
        inside "rm big $padding"; inside 'echo works'
        sandboxer audit "$id" >log.json
        ls -s disk/guests/reserve | grep -cv '^0'"#;
    let said = on_small_disk(t, "32M", "--set limits.min_free_disk=0", script).await?;
    assert_eq!(said.split_whitespace().collect::<Vec<_>>(), ["\"disk\"", "missed", "works", "1"]);

    let log: Vec<Value> = serde_json::from_slice(&std::fs::read(t.path("log.json"))?)?;
    let missed: u64 = log.iter().filter_map(|entry| entry["missed"].as_u64()).sum();
    let logged = log.iter().filter(|entry| entry["op"] == "exec").count() as u64;
    assert!((1..30).contains(&missed), "{missed}");
    assert_eq!(missed + logged, 33);
    Ok(())
}

async fn an_idle_guest_never_wakes(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sh(&sandbox, "sleep 0.2").await?;
    let guest = sandbox.status().await?.reachability.pid.context("no pid")?;
    let switches = || -> Result<String> {
        let status = std::fs::read_to_string(format!("/proc/{guest}/status"))?;
        Ok(status.lines().filter(|line| line.contains("ctxt_switches")).collect())
    };
    // Longer than any interval at which it looks at a sandbox that has a process.
    eventually("the guest slept through", async || {
        let before = switches()?;
        tokio::time::sleep(secs(11.0)).await;
        Ok(switches()? == before)
    })
    .await
}

async fn another_bubblewrap_is_reported_as_the_guest_finds_it(t: &Fixture) -> Result<()> {
    assert!(t.create().await?.status().await?.enforced.guest_protected);
    if t.target.backend != "bwrap" {
        return Ok(());
    }
    // A root caller runs it as another user, who cannot enter the case's own folder.
    let folder =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir()?;
    let program = folder.path().join("bwrap");
    let write = r#"cat >"$PROGRAM" <<E
#!/bin/sh
for arg; do shift; [ "\$arg" = --as-pid-1 ] || set -- "\$@" "\$arg"; done
exec $(command -v bwrap) "\$@"
E
        chmod 755 "$PROGRAM""#;
    t.shell(write).env("PROGRAM", &program).succeed().await?;
    let sandbox = t.create().set("bwrap.program", program.to_str().unwrap()).await?;
    let status = sandbox.status().await?;
    assert!(!status.enforced.guest_protected && status.warnings[0].contains("PID 1"));
    // Nothing says that this one can size a tmpfs, so /dev/shm is under the floor of free disk.
    assert_eq!(status.enforced.limits.shm, None);
    assert_eq!(
        sh(&sandbox, "touch /dev/shm/f; stat -c %d /dev/shm /tmp | uniq | wc -l").await?,
        "1\n"
    );
    Ok(())
}
