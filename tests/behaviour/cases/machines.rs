//! Machines under QEMU: how they are built and entered, and one that already runs.

use std::path::PathBuf;

use sandboxer_core::Create;

use crate::harness::*;

cases! {
    a_template_is_built_once_for_its_inputs,
    each_failure_has_its_own_message_and_leaves_nothing,
    limits_are_the_machines_size,
    only_an_open_network_reaches_the_host,
    with_no_ssh_host_it_boots_here,
    cloud_init_is_given_a_key,
    work_is_spared_on_a_machine_whose_clock_is_behind,
    a_disk_with_no_code_for_a_bios_gets_uefi,
    every_disk_that_packer_makes_is_kept,
    a_machine_that_already_runs_says_what_is_shared,
}

fn in_the_rig(name: &str) -> PathBuf {
    PathBuf::from(rig("VM")).join(name)
}

/// With the profile under test, less the keys that start as any of `dropped` does.
fn without(t: &Fixture, dropped: &[&str]) -> Result<Create<'static>> {
    let text = std::fs::read_to_string(t.profile())?;
    let kept = text.lines().filter(|line| !dropped.iter().any(|key| line.trim().starts_with(key)));
    let path = t.path(format!("{}.toml", dropped.concat()));
    std::fs::write(&path, kept.collect::<Vec<_>>().join("\n"))?;
    Ok(t.broker.create().profile(path))
}

/// From a template that runs `script` in the rig's image.
async fn built(t: &Fixture, script: &str, word: &str) -> Result<sandboxer_core::Result<Sandbox>> {
    let settings: Value = t.broker.profile(t.profile())?.settings("vm-packer")?;
    let builder = json!({
        "type": "qemu", "accelerator": "tcg", "headless": true, "boot_wait": "1s", "memory": 1024,
        "disk_image": true, "iso_url": in_the_rig("base.qcow2"), "iso_checksum": "none", "disk_size": "4G", "skip_compaction": true,
        "ssh_username": settings["login"], "ssh_private_key_file": settings["identity_file"],
        "qemuargs": settings["qemu_args"].as_array().unwrap().chunks(2).collect::<Vec<_>>(),
    });
    let run = json!({"type": "shell", "script": "provision.sh", "environment_vars": ["WORD={{user `word`}}"]});
    let folder = t.folder("template", "").await?;
    std::fs::write(folder.join("provision.sh"), format!("#!/bin/sh -e\n{script}\nsync\n"))?;
    let template = json!({"variables": {"word": ""}, "builders": [builder], "provisioners": [run]});
    std::fs::write(folder.join("vm.json"), template.to_string())?;
    let table = json!({"template": folder.join("vm.json"), "variables": {"word": word}});
    Ok(without(t, &["image"])?.overrides(json!({ "vm-packer": table })).await)
}

async fn a_template_is_built_once_for_its_inputs(t: &Fixture) -> Result<()> {
    let mut marks = Vec::new();
    for word in ["one", "one", "two $HOME"] {
        let sandbox =
            built(t, "echo $WORD $(cat /proc/sys/kernel/random/uuid) >~/mark", word).await??;
        marks.push(sh(&sandbox, "cat ~/mark; echo spoilt >~/mark; sync").await?);
        sandbox.destroy().await?;
    }
    assert!(
        marks[0].starts_with("one ") && marks[0] == marks[1] && marks[2].starts_with("two $HOME "),
        "{marks:?}"
    );
    let records = t.leftovers();
    let error = fails(built(t, "exit 7", "one").await?, ErrorCode::BackendFailed);
    assert!(
        error.message().starts_with("Packer could not build")
            && error.message().contains("status: 7"),
        "{error}"
    );
    assert_eq!(t.leftovers(), records);
    Ok(())
}

async fn each_failure_has_its_own_message_and_leaves_nothing(t: &Fixture) -> Result<()> {
    let other_key = std::fs::read_to_string(in_the_rig("key.pub"))?;
    for (profile, expected) in [
        (json!({"image": "/missing.qcow2"}), "cannot use the image"),
        (json!({"vm-packer": {"qemu_args": ["-nonsense"]}}), "-nonsense: invalid option"),
        (
            json!({"vm-packer": {"qemu_args": [], "boot_timeout": 3}}),
            "no login to the machine worked within 3s",
        ),
        (json!({"vm-packer": {"host_key": other_key}}), "not the one that was expected"),
    ] {
        let error = fails(t.create().overrides(profile).await, ErrorCode::BackendFailed);
        assert!(error.message().contains(expected), "{error}");
        assert_eq!(t.leftovers(), [""; 0]);
    }
    fails(without(t, &["image"])?.await, ErrorCode::BackendUnavailable);
    fails(t.create().set("vm-packer.existing", "true").await, ErrorCode::InvalidProfile);
    Ok(())
}

async fn limits_are_the_machines_size(t: &Fixture) -> Result<()> {
    let limits = json!({"memory": 400 << 20, "cpus": 2.0, "disk": 5_u64 << 30});
    let sandbox = t.create().overrides(json!({ "limits": limits })).await?;
    let enforced = json!({"isolation": "vm", "network": "none", "seccomp": false, "guest_protected": false, "limits": limits, "ids": "range"});
    assert_eq!(json!(sandbox.status().await?.enforced), enforced);
    let script = "nproc; cat /sys/block/vda/size; awk '/MemTotal/ { print int($2 / 102400) }' /proc/meminfo; sudo whoami";
    assert_eq!(sh(&sandbox, script).await?, "2\n10485760\n3\nroot\n");
    for key in ["limits.shm", "limits.min_free_disk"] {
        let error = fails(t.create().set(key, "1GiB").await, ErrorCode::Unsupported);
        assert!(error.message().contains(&format!("cannot enforce {key}")), "{error}");
    }
    for (key, value) in [("limits.pids", "100"), ("limits.cpus", "0.5"), ("limits.disk", "1GiB")] {
        fails(t.create().set(key, value).await, ErrorCode::Unsupported);
    }
    Ok(())
}

async fn only_an_open_network_reaches_the_host(t: &Fixture) -> Result<()> {
    let server = std::net::TcpListener::bind("127.0.0.1:0")?;
    // QEMU's address for the loopback of its host.
    let connect = format!(
        "import socket; socket.create_connection(('10.0.2.2', {}), 5)",
        server.local_addr()?.port()
    );
    let setup = json!([["python3", "-c", connect], ["touch", "/installed"]]);
    let sandbox =
        t.create().overrides(json!({"setup": setup, "network": {"setup_mode": "open"}})).await?;
    sandbox.stat("/installed").await?;
    assert!(!sandbox.exec(["python3", "-c", &connect]).user("root").await?.ok());
    Ok(())
}

async fn with_no_ssh_host_it_boots_here(t: &Fixture) -> Result<()> {
    let key = std::fs::read_to_string(in_the_rig("host_key.pub"))?;
    let sandbox = without(t, &["host", "config_file"])?.set("vm-packer.host_key", &key).await?;
    assert_eq!(sh(&sandbox, "uname -n").await?, "vm\n");
    let folder = t
        .broker
        .state_dir()
        .join("machines/.local/state/sandboxer-remote")
        .join(sandbox.id().as_str());
    let qemu = format!("/proc/{}", std::fs::read_to_string(folder.join("qemu.pid"))?.trim());
    sandbox.destroy().await?;
    assert!(!folder.exists() && !std::fs::exists(qemu)?);
    Ok(())
}

async fn a_disk_with_no_code_for_a_bios_gets_uefi(t: &Fixture) -> Result<()> {
    let root =
        format!("file={},format=raw,if=virtio,snapshot=on", in_the_rig("disk.raw").display());
    let table = json!({"qemu_args": ["-drive", root]});
    let sandbox =
        t.create().image(rig("UEFI_DISK")).overrides(json!({ "vm-packer": table })).await?;
    assert_eq!(sh(&sandbox, "ls -d /sys/firmware/efi").await?, "/sys/firmware/efi\n");
    Ok(())
}

/// The rig's Packer adds disks only to a system that it installs. So a stand-in reports them as it would.
async fn every_disk_that_packer_makes_is_kept(t: &Fixture) -> Result<()> {
    let packer = format!(
        "#!/bin/sh -e
         qemu-img create -q -f qcow2 -F raw -b {} vm; qemu-img create -q -f qcow2 vm-1 7M
         printf '1,qemu,artifact,0,file,%s\\n' 0,vm 1,vm-1",
        in_the_rig("disk.raw").display()
    );
    let bin = t.folder("bin", "touch packer; chmod +x packer").await?;
    std::fs::write(bin.join("packer"), packer)?;
    let template = t.folder("template", "touch vm.json").await?.join("vm.json");
    drop(without(t, &["image", "host", "config_file"])?);
    let run = format!(
        "PATH=$PWD/bin:$PATH sandboxer run --profile ./imagehostconfig_file.toml \
         --set vm-packer.template={} -- cat /sys/block/vdb/size",
        template.display()
    );
    assert_eq!(t.shell(&run).succeed().await?, "14336\n");
    Ok(())
}

async fn work_is_spared_on_a_machine_whose_clock_is_behind(t: &Fixture) -> Result<()> {
    let mut table: Value = t.broker.profile(t.profile())?.settings("vm-packer")?;
    let yesterday = t.shell("date --utc --date=yesterday +base=%FT%T").succeed().await?;
    table["qemu_args"].as_array_mut().unwrap().extend([json!("-rtc"), json!(yesterday.trim())]);
    let sandbox =
        t.create().overrides(json!({"vm-packer": {"qemu_args": table["qemu_args"]}})).await?;
    sh(&sandbox, "echo result >~/result").await?;
    super::collecting::expire(t, &sandbox).await?;
    assert_eq!(super::collecting::collect(t).await?.spared.len(), 1);
    Ok(())
}

async fn cloud_init_is_given_a_key(t: &Fixture) -> Result<()> {
    let [kernel, initrd] = ["kernel", "initrd"].map(in_the_rig);
    let boot = json!(["-kernel", kernel, "-initrd", initrd, "-append", "root=/dev/vda rw quiet"]);
    let create = without(t, &["login", "identity_file"])?;
    let sandbox =
        create.overrides(json!({"vm-packer": {"qemu_args": boot, "boot_timeout": 800}})).await?;
    assert_eq!(sh(&sandbox, "whoami; sudo whoami").await?, "sandbox\nroot\n");
    Ok(())
}

async fn a_machine_that_already_runs_says_what_is_shared(t: &Fixture) -> Result<()> {
    let machine = t.create().await?;
    let folder = format!("{}/{}", rig("REMOTE_DIRS"), machine.id());
    let config = std::fs::read_to_string(format!("{folder}/ssh_config"))?;
    std::fs::write(t.path("config"), config.replace("./", &format!("{folder}/")))?;
    let profile = json!({"ssh": {"host": "vm", "config_file": t.path("config")}, "vm-packer": {"existing": true}});
    let create = || t.broker.create().backend("vm-packer").overrides(profile.clone());
    fails(create().set("limits.memory", "1GiB").await, ErrorCode::Unsupported);

    let first = create().repo(t.folder("repo", "touch copied").await?).set("user", "agent").await?;
    let (second, status) = (create().await?, first.status().await?);
    assert_eq!((&*status.enforced.isolation, status.enforced.network.as_str()), ("vm", "open"));
    assert!(
        status.warnings[0].contains("is shared") && status.warnings[1].contains("not enforced"),
        "{status:?}"
    );
    sh(&first, "touch mine /tmp/ours; sleep 7000 &").await?;
    assert_eq!(sh(&second, "ls . /tmp/ours; pgrep -c sleep; true").await?, "/tmp/ours\n\n.:\n0\n");

    first.set_ttl(secs(0.1)).await?;
    reaches(t, first.id().as_str(), State::Expired).await?;
    assert_eq!(super::changes::summary(&first.diff().await?), ["added mine"]);
    first.destroy().await?;
    second.destroy().await?;
    assert_eq!(sh(&machine, "ls -A ~/.local/state/sandboxer-remote").await?, "");
    Ok(())
}
