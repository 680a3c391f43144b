//! What root can do in an image, as in `docker run`, and what it still cannot.

use sandboxer_core::SnapKind;

use crate::harness::*;

cases! {
    chroot_sendfile_and_32_bit_programs_work: Images & Confinement,
    a_sendfile_that_holds_a_pipe_holds_up_nothing_else: Images & Confinement,
    a_user_past_the_range_is_explained: Rootless,
    packages_install_and_their_servers_run: ImageLayers,
    a_pulled_image_gets_a_database_that_a_fork_has_too: Registry,
    root_reaches_neither_the_guest_nor_the_kernel: ImageLayers,
    root_cannot_keep_a_resume_from_its_files: ImageLayers,
    a_users_link_in_place_of_the_workspace_gains_nothing_of_roots: RangeOfIds,
    a_workspace_in_a_new_users_home_leaves_that_home_theirs: RangeOfIds,
    no_entry_in_the_tables_of_accounts_locks_root_out: RangeOfIds,
    no_thread_of_the_guest_keeps_more_capabilities_than_the_others: RangeOfIds,
    one_id_is_the_images_user_and_no_other: ImageLayers,
}

/// Installs the packages in `$@` from those that have been pushed to `/packages`.
const INSTALL: &str = r#"
    echo 'deb [trusted=yes] file:/packages ./' >/etc/apt/sources.list
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null"#;

/// A static i386 program that makes one system call, and exits with its `errno`.
pub fn i386_program(call: u32, first: u32) -> Vec<u8> {
    const BASE: u32 = 0x0804_8000;
    // mov eax, call; mov ebx, first; mov ecx, 1; xor edx, edx; int 0x80;
    // xor ebx, ebx; test eax, eax; jns +2; sub ebx, eax; mov eax, 1; int 0x80
    let code = [
        &[0xb8][..],
        &call.to_le_bytes(),
        &[0xbb],
        &first.to_le_bytes(),
        b"\xb9\x01\0\0\0\x31\xd2\xcd\x80\x31\xdb\x85\xc0\x79\x02\x29\xc3\xb8\x01\0\0\0\xcd\x80",
    ]
    .concat();
    let size = 84 + code.len() as u32;
    let header = [0x0003_0002, 1, BASE + 84, 52, 0, 0, 0x0020_0034, 1, 0];
    let segment = [1, 0, BASE, BASE, size, size, 5, 0x1000];
    let words = header.iter().chain(&segment).flat_map(|word| word.to_le_bytes());
    b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0".iter().copied().chain(words).chain(code).collect()
}

async fn chroot_sendfile_and_32_bit_programs_work(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let script =
        "import os; os.sendfile(1, os.open('/etc/hostname', 0), None, 7); os.chroot('/usr')";
    assert_eq!(sandbox.exec(["python3", "-c", script]).await?.check()?.stdout_text(), "sandbox");
    if !cfg!(target_arch = "x86_64") || t.target.is_emulated() {
        return Ok(());
    }
    let (getpid, unshare, socket, socketcall) = (20, 310, 359, 102);
    let (new_user, unix, vsock, make_socket, make_pair) = (0x1000_0000, 1, 40, 1, 8);
    for (call, first, is_allowed) in [
        (getpid, 0, true),
        (socket, unix, true),
        (unshare, new_user, false),
        (socket, vsock, false),
        (socketcall, make_socket, false),
        (socketcall, make_pair, false),
    ] {
        sandbox.write_file("program", i386_program(call, first)).mode(0o755).await?;
        let code = sandbox.exec(["./program"]).await?.exit_code;
        // `EPERM`, `ENOSYS` and `EAFNOSUPPORT` are the filter's.
        let expected: &[_] = if is_allowed { &[Some(0)] } else { &[Some(1), Some(38), Some(97)] };
        assert!(expected.contains(&code), "call {call}: {code:?}");
    }
    Ok(())
}

async fn a_sendfile_that_holds_a_pipe_holds_up_nothing_else(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.max_concurrent", "2").await?;
    let script = "import os, socket
listener = socket.create_server(('127.0.0.1', 0))
quiet = socket.create_connection(listener.getsockname())
open('holding', 'w')
os.write(1, b'before')
os.sendfile(1, quiet.fileno(), None, 100)";
    let holder = sandbox.exec(["python3", "-c", script]).stdin(vec![0; 1 << 20]).timeout(secs(4.0));
    let other = async {
        appears(&sandbox, "holding").await?;
        sh(&sandbox, "sleep 0.5; echo beside").await
    };
    let (held, other) = tokio::join!(holder.into_future(), other);
    let held = held?;
    assert_eq!(
        (held.outcome, held.stdout_text(), other?),
        (Outcome::TimedOut, "before".into(), "beside\n".into())
    );
    Ok(())
}

async fn a_user_past_the_range_is_explained(t: &Fixture) -> Result<()> {
    let error = fails(t.create().set("user", r#""100000""#).await, ErrorCode::UserNotFound);
    assert!(error.message().contains("/etc/subuid"), "{error}");
    Ok(())
}

async fn packages_install_and_their_servers_run(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    sandbox.upload(rig("PACKAGES"), "/packages").await?;
    let packages =
        ["nginx-light", "openssh-server", "openssh-client", "sudo", "libcap2-bin", "iputils-ping"];
    sandbox.exec(["sh", "-ec", INSTALL, "sh"].into_iter().chain(packages)).await?.check()?;
    let script = r#"set -e
        useradd -m -p '*' ada; echo 'ada ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ada
        su ada -c 'whoami; sudo whoami; ssh-keygen -qN "" -t ed25519 -f ~/.ssh/id_ed25519'
        su ada -c 'cp ~/.ssh/id_ed25519.pub ~/.ssh/authorized_keys; ping -c1 localhost >/dev/null'
        nginx; mkdir -p /run/sshd; /usr/sbin/sshd
        curl -fs --retry 9 --retry-all-errors localhost | grep -o '<title>.*nginx'
        su ada -c 'ssh -tt -q -o StrictHostKeyChecking=no -o ConnectionAttempts=9 localhost id -un'"#;
    assert_eq!(sh(&sandbox, script).await?, "ada\nroot\n<title>Welcome to nginx\nada\r\n");
    let ping = "getcap /usr/bin/ping; stat -c %a /usr/bin/sudo";
    assert_eq!(sh(&sandbox.fork().await?, ping).await?, "/usr/bin/ping cap_net_raw=ep\n4755\n");
    Ok(())
}

async fn a_pulled_image_gets_a_database_that_a_fork_has_too(t: &Fixture) -> Result<()> {
    let script = r#"
        export SANDBOXER_STATE_DIR=$PWD/fresh
        trap 'sandboxer destroy db copy >/dev/null; sandboxer images delete "$image" >/dev/null' EXIT
        image=$SANDBOXER_TEST_REGISTRY/sandboxer-test/debian
        sandboxer create --name db --image "$image" >/dev/null
        sandboxer push db "$SANDBOXER_TEST_PACKAGES" /packages >/dev/null
        sandboxer exec db -- sh -ec "$INSTALL" sh postgresql
        sql() { sandboxer exec --user postgres "$1" -- psql -qAtc "$2"; }
        sandboxer exec db -- pg_ctlcluster 15 main start
        sql db "create table notes (text text); insert into notes values ('before the fork')"
        sandboxer fork db --name copy >/dev/null
        sandboxer exec copy -- pg_ctlcluster 15 main start >&2
        sql copy "insert into notes values ('only in the fork')"
        sql db 'table notes'; sql copy 'table notes'"#;
    let said = t.shell(script).env("INSTALL", INSTALL).succeed().await?;
    assert_eq!(said, "before the fork\nbefore the fork\nonly in the fork\n");
    let left = t.shell("find fresh/images fresh/sandboxes -type d -name tree").succeed().await?;
    assert_eq!(left, "");
    Ok(())
}

async fn root_reaches_neither_the_guest_nor_the_kernel(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    for attempt in [
        "cat /proc/1/environ",
        "ls /proc/1/fd/ && cat /proc/1/fdinfo/0",
        "head -c1 /proc/1/exe",
        "head -c1 /proc/1/mem",
        "echo 1000 >/proc/1/oom_score_adj",
        "python3 -c 'import ctypes, sys; sys.exit(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))'",
        "prlimit --pid 1 --nofile=1",
        "renice 19 -p 1",
        "mount -t tmpfs none /mnt",
        "umount /proc/sys",
        "unshare --user true",
        "python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'",
        "python3 -c 'import socket; socket.socket(socket.AF_INET, 10)'",
        "mknod /disk b 8 0",
        "mknod /whiteout c 0 0",
        "echo 1 >/proc/sys/vm/drop_caches",
        "echo h >/proc/sysrq-trigger",
        "chmod 600 /dev/null",
        "test -s /proc/cmdline || test -n \"$(cat /proc/cmdline /proc/keys; ls /sys/firmware)\"",
    ] {
        assert!(!sandbox.exec(["sh", "-c", attempt]).await?.ok(), "{attempt}");
    }
    sandbox.exec(["sh", "-c", "kill -STOP 1; kill -KILL 1; kill -KILL -1"]).await?;
    assert_eq!(sh(&sandbox, "test -d /sys/devices && id -u").await?, "0\n");
    Ok(())
}

async fn root_cannot_keep_a_resume_from_its_files(t: &Fixture) -> Result<()> {
    let outside = t.folder("outside", "").await?;
    let sandbox = t.create().await?;
    let script = format!(
        "echo work >file; chmod 0 /; rm -r /tmp /var /etc/group; touch /var; ln -s {} /tmp; ln -s /proc/self/fd/5 /etc/group",
        outside.display()
    );
    sh(&sandbox, &script).await?;
    sandbox.stop().await?;
    assert_eq!(sandbox.diff().await?.changes.len(), 1);
    sandbox.resume().await?;
    assert_eq!(sandbox.read_text("file").await?, "work\n");
    assert_eq!(outside.read_dir()?.count(), 0);
    Ok(())
}

async fn a_users_link_in_place_of_the_workspace_gains_nothing_of_roots(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("user", "ada").set("workspace.dir", "/tmp/way/apt").await?;
    let snapshot = sandbox.snapshot().kind(SnapKind::Workspace).await?;
    sandbox.exec(["chown", "ada", "/tmp/way"]).user("root").await?.check()?;
    sh(&sandbox, "mv /tmp/way /tmp/old; ln -s /etc /tmp/way").await?;
    sandbox.grant("bob").await?;
    fails(sandbox.rollback(&snapshot).await, ErrorCode::PermissionDenied);
    fails(sandbox.diff().await, ErrorCode::PermissionDenied);
    fails(sandbox.snapshot().kind(SnapKind::Workspace).await, ErrorCode::PermissionDenied);
    let script = "stat -c '%U:%G %a' /etc/apt /etc/apt/sources.list";
    assert_eq!(sh(&sandbox, script).await?, "root:root 755\nroot:root 644\n");
    Ok(())
}

async fn a_workspace_in_a_new_users_home_leaves_that_home_theirs(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("user", "ada").set("workspace.dir", "/home/ada/app").await?;
    assert_eq!(sh(&sandbox, "touch ~/mine; stat -c %U ~").await?, "ada\n");
    Ok(())
}

async fn no_entry_in_the_tables_of_accounts_locks_root_out(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let groups = "echo past:x:4000000000:root >>/etc/group
        seq 70000 | sed 's/.*/g&:x:&:root/' >>/etc/group";
    sh(&sandbox, groups).await?;
    sandbox.exec(["touch", "work"]).user("root").await?.check()?;
    for ids in ["0:4000000000", "5:0"] {
        sh(&sandbox, &format!("sed -i 's/^root:x:0:0:/root:x:{ids}:/' /etc/passwd")).await?;
        sandbox.stop().await?;
        assert_eq!(sandbox.diff().await?.changes.len(), 1);
        sandbox.resume().await?;
        assert_eq!(sandbox.exec(["id", "-u"]).user("root").await?.stdout_text(), "0\n");
    }
    Ok(())
}

async fn no_thread_of_the_guest_keeps_more_capabilities_than_the_others(t: &Fixture) -> Result<()> {
    let script = "grep -h CapPrm /proc/1/task/*/status | sort -u | wc -l";
    assert_eq!(sh(&t.create().await?, script).await?, "1\n");
    Ok(())
}

async fn one_id_is_the_images_user_and_no_other(t: &Fixture) -> Result<()> {
    let sandbox = t.create().image(super::containers::AWKWARD).set("ids", "single").await?;
    let script = "/busybox id -u; echo $FROM_IMAGE $PWD; /busybox touch f; /busybox chown 5 f || echo refused";
    let expected = "4321\nyes /elsewhere\nrefused\n";
    assert_eq!(sandbox.exec(["/busybox", "sh", "-c", script]).await?.stdout_text(), expected);
    fails(sandbox.exec(["/busybox"]).user("root").await, ErrorCode::Unsupported);
    let fork = sandbox.fork().await?;
    assert_eq!(json!(fork.status().await?.enforced)["ids"], "single");
    assert_eq!(fork.diff().await?.changes.len(), 1);
    Ok(())
}
