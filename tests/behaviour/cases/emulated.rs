//! `ids = "emulated"`: the same answers as with a range, and an error where there can be none.

use sandboxer_core::Create;

use crate::harness::*;

cases! {
    random_calls_have_the_same_answers_as_with_a_range: RangeOfIds,
    owners_mean_the_same_under_both: RangeOfIds,
    no_call_fails_or_is_repeated_in_a_storm_of_signals: ImageLayers,
    a_new_folder_is_its_makers_from_the_start: ImageLayers,
    a_file_is_its_makers_even_if_that_is_killed: ImageLayers,
    root_sees_whose_a_process_is_and_a_user_cannot_end_roots: ImageLayers,
    what_cannot_be_emulated_names_the_key: ImageLayers,
    the_tracer_lends_nobody_its_hold_on_the_guest: ImageLayers,
    links_in_proc_lead_where_they_should: ImageLayers,
    a_link_that_ends_in_a_slash_makes_no_file: ImageLayers,
    root_is_not_slowed_for_reading_its_own_maps: ImageLayers,
    a_new_thread_stops_with_its_process: ImageLayers,
    waiting_for_a_pipe_takes_no_descriptor_of_the_tracers: ImageLayers,
    no_call_gets_past_the_tracer: ImageLayers,
    no_signal_holds_up_the_guest: ImageLayers,
    a_call_that_the_kernel_would_refuse_is_refused: ImageLayers,
    a_queue_gets_the_size_that_it_is_given: ImageLayers,
    only_root_makes_a_raw_socket: ImageLayers,
    the_sandbox_stops_with_its_tracer: ImageLayers,
}

fn emulated(t: &Fixture) -> Create<'static> {
    t.create().set("ids", "emulated")
}

/// `SANDBOXER_TEST_SEEDS` is how many programs there are.
async fn random_calls_have_the_same_answers_as_with_a_range(t: &Fixture) -> Result<()> {
    let seeds = std::env::var("SANDBOXER_TEST_SEEDS").unwrap_or("20".into());
    let answers = async |create: Create<'static>| {
        let sandbox = create.await?;
        let argv = ["python3", "-c", include_str!("../scripts/random_calls.py"), "1", &seeds];
        let run = sandbox.exec(argv).max_output(256 << 20).timeout(secs(3600.0));
        anyhow::Ok(run.await?.check()?.stdout_text())
    };
    let (real, ours) =
        tokio::try_join!(answers(t.create().set("ids", "range")), answers(emulated(t)))?;
    // One difference leads to others, so only the first of each program tells anything.
    let mut differences = Vec::new();
    for (real, ours) in real.split("program ").zip(ours.split("program ")) {
        let same = real.lines().zip(ours.lines()).take_while(|(real, ours)| real == ours).count();
        if real != ours {
            let before: Vec<_> = real.lines().take(same).collect();
            let session = before.iter().rposition(|line| line.starts_with("session")).unwrap_or(0);
            let [real, ours] = [real, ours].map(|text| text.lines().nth(same).unwrap_or_default());
            differences.push(format!(
                "{}\n   range: {real}\nemulated: {ours}",
                before[session..].join("\n")
            ));
        }
    }
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n\n"));
    assert_eq!(ours.matches("program ").count().to_string(), seeds);
    assert!(["EACCES", "EPERM", "euid="].iter().all(|answer| real.contains(answer)));
    Ok(())
}

async fn owners_mean_the_same_under_both(t: &Fixture) -> Result<()> {
    let make =
        "mkdir /own; cd /own; touch file; ln file twin; ln -s file link; mkfifo pipe; mkdir folder
        chown -h 5:6 *; chmod 6755 file; touch -h -d @1000 link";
    let look = "stat -c '%n %a %u:%g' /own/* /etc/shadow; stat -c %Y /own/link; python3 -c 'import os; print(os.listxattr(\"/own/file\"))'";
    let first = t.create().set("ids", "range").await?;
    sh(&first, make).await?;
    let expected = sh(&first, look).await?;
    assert!(
        expected.contains("/own/link 777 5:6\n") && expected.contains("/etc/shadow 640 0:42\n"),
        "{expected}"
    );

    let second = emulated(t).snapshot(first.snapshot().await?).await?;
    assert_eq!(json!(second.status().await?.enforced.ids), "emulated");
    assert_eq!(sh(&second, look).await?, expected);
    sh(&second, &format!("rm -r /own; {make}")).await?;
    assert_eq!(sh(&second.fork().await?, look).await?, expected);

    let snapshot = second.snapshot().await?;
    t.broker.export_snapshot(&snapshot, t.path("file")).await?;
    t.broker.delete_snapshot(&snapshot).await?;
    let imported = t.broker.import_snapshot(t.path("file")).await?;
    for ids in ["range", "emulated"] {
        assert_eq!(
            sh(&t.create().set("ids", ids).snapshot(&imported).await?, look).await?,
            expected,
            "{ids}"
        );
    }
    Ok(())
}

async fn no_call_fails_or_is_repeated_in_a_storm_of_signals(t: &Fixture) -> Result<()> {
    let storm = emulated(t)
        .await?
        .exec(["python3", "-c", include_str!("../scripts/signal_storm.py")])
        .await?;
    assert_eq!(storm.check()?.stdout_text(), "[]\n");
    Ok(())
}

async fn a_new_folder_is_its_makers_from_the_start(t: &Fixture) -> Result<()> {
    let race = "import os
os.chdir('/tmp'); os.setuid(5); others = [os.fork(), os.fork()]
for number in range(1000):
    os.makedirs(f'{number}/a/b', 0o700, exist_ok=True); open(f'{number}/a/b/file', 'a').close()
for pid in reversed(others):
    if not pid: break
    assert os.waitpid(pid, 0)[1] == 0";
    let sandbox = emulated(t).await?;
    sandbox.exec(["python3", "-c", race]).await?.check()?;
    assert_eq!(sh(&sandbox, "find /tmp -mindepth 1 ! -uid 5").await?, "");
    Ok(())
}

async fn a_file_is_its_makers_even_if_that_is_killed(t: &Fixture) -> Result<()> {
    let kill = "import itertools, os, time
os.chdir('/tmp'); os.setuid(5)
for round in range(40):
    if not (pid := os.fork()):
        for number in itertools.count(): os.close(os.open(f'{round}-{number}', os.O_CREAT))
    time.sleep(0.005); os.kill(pid, 9); os.wait()";
    let sandbox = emulated(t).await?;
    sandbox.exec(["python3", "-c", kill]).await?.check()?;
    assert_eq!(sh(&sandbox, "find /tmp -mindepth 1 ! -uid 5").await?, "");
    Ok(())
}

async fn root_sees_whose_a_process_is_and_a_user_cannot_end_roots(t: &Fixture) -> Result<()> {
    let script = "sleep 600 & roots=$!
        setpriv --reuid=5 --regid=6 --clear-groups sleep 600 & its=$!
        until [ $(cat /proc/$its/comm) = sleep ]; do :; done
        ps -o uid=,gid= -p $its | xargs; grep ^Uid /proc/$its/status
        setpriv --reuid=5 sh -c \"kill $roots 2>/dev/null || echo refused; kill -KILL -1\"
        wait $its; kill $roots && echo spared";
    assert_eq!(sh(&emulated(t).await?, script).await?, "5 6\nUid:\t5\t5\t5\t5\nrefused\nspared\n");
    Ok(())
}

async fn what_cannot_be_emulated_names_the_key(t: &Fixture) -> Result<()> {
    let sandbox = emulated(t).await?;
    let getpid = 20;
    sandbox.write_file("old", super::root_inside::i386_program(getpid, 0)).mode(0o755).await?;
    let debug = "import ctypes, sys; sys.exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0))";
    let acl = "import os, struct
entries = [(1, 6, -1), (2, 6, 5), (4, 4, -1), (16, 6, -1), (32, 4, -1)]
os.setxattr('old', 'system.posix_acl_access', b'\\2\\0\\0\\0' + b''.join(struct.pack('HHi', *it) for it in entries))";
    for (argv, what) in [
        (&["python3", "-c", debug][..], "a debugger"),
        (&["python3", "-c", acl], "an ACL"),
        (&["./old"], "a 32-bit program"),
    ] {
        let result = sandbox.exec(argv).await?;
        let said = result.stderr_text();
        assert!(!result.ok() && said.contains(what) && said.contains(r#"ids = "range""#), "{said}");
    }
    Ok(())
}

async fn the_tracer_lends_nobody_its_hold_on_the_guest(t: &Fixture) -> Result<()> {
    let sandbox = emulated(t).await?;
    let script = "ln -s /proc/1/exe link
        for path in link /proc/1/exe /proc/1/cwd/ /proc/1/task/1/root/ /proc/1/fd/0; do
          stat -L $path || chown 5 $path
        done 2>/dev/null
        cd /proc/1; stat -L exe 2>/dev/null; kill -STOP 1; stat -L -c %F /proc/self/cwd";
    assert_eq!(sh(&sandbox, script).await?, "directory\n");
    assert!(sandbox.exec(["true"]).await?.ok() && sandbox.status().await?.enforced.guest_protected);
    Ok(())
}

async fn links_in_proc_lead_where_they_should(t: &Fixture) -> Result<()> {
    let script = "stat -L -c %F /proc/self/ns/net /proc/net /proc/mounts";
    assert_eq!(
        sh(&emulated(t).await?, script).await?,
        "regular empty file\ndirectory\nregular empty file\n"
    );
    Ok(())
}

async fn a_link_that_ends_in_a_slash_makes_no_file(t: &Fixture) -> Result<()> {
    let script = "cd /tmp; ln -s loop/ loop; ln -s none/ dangling; ln -s loop/x deeper
        for link in loop dangling deeper; do (: >$link) 2>&1 | sed 's/.*: //'; done";
    assert_eq!(
        sh(&emulated(t).await?, script).await?,
        "Is a directory\nIs a directory\nToo many levels of symbolic links\n"
    );
    Ok(())
}

async fn root_is_not_slowed_for_reading_its_own_maps(t: &Fixture) -> Result<()> {
    let script = "import os
def filters():
    status = os.read(os.open('/proc/self/status', os.O_RDONLY), 9999).decode()
    return [line for line in status.splitlines() if line.startswith('Seccomp')]
before = filters(); open('/proc/self/maps').close(); os.listdir('/proc/self/fd')
print(filters() == before)";
    let run = emulated(t).await?.exec(["python3", "-c", script]).await?;
    assert_eq!(run.check()?.stdout_text(), "True\n");
    Ok(())
}

async fn a_new_thread_stops_with_its_process(t: &Fixture) -> Result<()> {
    let script = "import glob, os, signal, threading, time
def spawn():
    while True: threading.Thread(target=time.sleep, args=[0.005]).start()
def is_moving(path):
    try: return open(path).read().split()[2] in 'RS'
    except (OSError, IndexError): return False
if not (pid := os.fork()):
    threading.Thread(target=spawn).start(); time.sleep(600)
try:
    for _ in range(300):
        time.sleep(0.001); os.kill(pid, signal.SIGSTOP); os.waitpid(pid, os.WUNTRACED)
        deadline = time.monotonic() + 5
        while any(map(is_moving, glob.glob(f'/proc/{pid}/task/*/stat'))):
            assert time.monotonic() < deadline
        os.kill(pid, signal.SIGCONT)
finally: os.kill(pid, signal.SIGKILL)";
    let run = emulated(t).await?.exec(["python3", "-c", script]).await?;
    assert_eq!(run.check()?.stdout_text(), "");
    Ok(())
}

async fn waiting_for_a_pipe_takes_no_descriptor_of_the_tracers(t: &Fixture) -> Result<()> {
    let script = "import os, threading, time
os.chdir('/tmp'); os.setuid(5); os.mkfifo('pipe')
for _ in range(50):
    threading.Thread(target=os.open, args=['pipe', os.O_CREAT | os.O_WRONLY]).start()
open('ready', 'w'); time.sleep(600)";
    let sandbox = emulated(t).await?;
    sandbox.write_file("wait.py", script).await?;
    sh(
        &sandbox,
        "python3 - <wait.py >/dev/null 2>&1 & until [ -e /tmp/ready ]; do sleep 0.05; done",
    )
    .await?;
    let guest = sandbox.status().await?.reachability.pid.unwrap();
    let tracer = format!("$(awk '/^TracerPid:.[1-9]/ {{ print $2 }}' /proc/{guest}/status)");
    t.shell(&format!("open=$(ls /proc/{tracer}/fd) && [ $(echo $open | wc -w) -lt 25 ]"))
        .succeed()
        .await?;
    Ok(())
}

async fn no_call_gets_past_the_tracer(t: &Fixture) -> Result<()> {
    let sandbox = emulated(t).await?;
    let listen = "import ctypes, struct
allow = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
program = struct.pack('HP', 1, ctypes.addressof(allow))
print([ctypes.CDLL(None).syscall(317, 1, flags, program) for flags in [8, 0]])";
    assert_eq!(sandbox.exec(["python3", "-c", listen]).await?.check()?.stdout_text(), "[-1, 0]\n");

    // While the refusal of its `ptrace` waits for a full pipe, that instruction becomes a jump to a `getpid`.
    let rewrite = "import ctypes, mmap, os, threading, time
code = mmap.mmap(-1, 4096, prot=7); code.write(bytes.fromhex('b865000000 0f05 c3 b827000000 0f05'))
reader, writer = os.pipe(); os.set_blocking(writer, False); os.write(writer, bytes(1 << 20))
os.set_blocking(writer, True); os.dup2(writer, 2)
def change():
    while not open(f'/proc/{os.getpid()}/syscall').read().startswith('1 0x2 '): time.sleep(0.01)
    code[5:7] = bytes.fromhex('eb01'); os.read(reader, 1 << 20)
threading.Thread(target=change).start()
ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()";
    sandbox.write_file("rewrite.py", rewrite).await?;
    assert_eq!(sh(&sandbox, "python3 rewrite.py; echo $?").await?, "137\n");
    Ok(())
}

async fn no_signal_holds_up_the_guest(t: &Fixture) -> Result<()> {
    let script = "import fcntl, os, signal
def switches():
    return next(int(line.split()[1]) for line in open('/proc/1/status') if line.startswith('voluntary'))
guest, before = os.pidfd_open(1), switches()
for number in [signal.SIGSTOP, signal.SIGCONT] * 1000:
    os.kill(1, number); signal.pidfd_send_signal(guest, number); switches()
print(switches() - before < 500)
try: fcntl.fcntl(os.pipe()[0], fcntl.F_SETSIG, signal.SIGCONT)
except OSError: print('refused')
if not (pid := os.fork()): signal.pause()
signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGSTOP)
print(os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])); os.kill(pid, signal.SIGKILL)";
    let run = emulated(t).await?.exec(["python3", "-c", script]).await?;
    assert_eq!(run.check()?.stdout_text(), "True\nrefused\nTrue\n");
    Ok(())
}

async fn a_call_that_the_kernel_would_refuse_is_refused(t: &Fixture) -> Result<()> {
    let script = "import ctypes, errno, os
libc, buffer = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(256)
def error(*args): return libc.syscall(*args) and errno.errorcode[ctypes.get_errno()]
fchown, fchownat, newfstatat, statx = 93, 260, 262, 332
file = os.open('/tmp/file', os.O_CREAT)
print(error(newfstatat, -100, b'/', buffer, 1), error(statx, -100, b'/', 1, 0, buffer))
print(error(fchownat, -100, b'/tmp/file', 5, 5, 1), error(fchownat, file, None, 5, 5, 0x1000))
print(error(fchown, os.open('/tmp/file', os.O_PATH), 5, 5), error(fchown, file, 5, 5))";
    let run = emulated(t).await?.exec(["python3", "-c", script]).await?;
    assert_eq!(run.check()?.stdout_text(), "EINVAL EINVAL\nEINVAL EFAULT\nEBADF 0\n");
    Ok(())
}

async fn a_queue_gets_the_size_that_it_is_given(t: &Fixture) -> Result<()> {
    let script = "import ctypes, struct
libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(120)
queue, (write, read), size = libc.msgget(0, 0o640), (1, 2), 88
libc.msgctl(queue, read, buffer); struct.pack_into('Q', buffer, size, 100)
print(libc.msgctl(queue, write, buffer), libc.msgctl(queue, read, buffer))
print(*struct.unpack_from('Q', buffer, size), oct(struct.unpack_from('H', buffer, 20)[0]))";
    let run = emulated(t).await?.exec(["python3", "-c", script]).await?;
    assert_eq!(run.check()?.stdout_text(), "0 0\n100 0o640\n");
    Ok(())
}

async fn only_root_makes_a_raw_socket(t: &Fixture) -> Result<()> {
    let script = "import os, socket
socket.socket(type=socket.SOCK_RAW, proto=1); os.setuid(5); socket.socket()
for flags in [0, socket.SOCK_NONBLOCK]:
    try: socket.socket(type=socket.SOCK_RAW | flags, proto=1)
    except PermissionError: print('refused')";
    let run = emulated(t).await?.exec(["python3", "-c", script]).await?;
    assert_eq!(run.check()?.stdout_text(), "refused\nrefused\n");
    Ok(())
}

async fn the_sandbox_stops_with_its_tracer(t: &Fixture) -> Result<()> {
    let sandbox = emulated(t).await?;
    sandbox.write_file("work", "kept").await?;
    let sleeper = Sleeper::start_in(&sandbox).await?;
    let guest = sandbox.status().await?.reachability.pid.unwrap();
    t.shell(&format!(
        "kill -KILL $(awk '/^TracerPid:.[1-9]/ {{ print $2 }}' /proc/{guest}/status)"
    ))
    .succeed()
    .await?;
    sleeper.ends().await?;
    reaches(t, sandbox.id().as_str(), State::Stopped).await?;
    sandbox.resume().await?;
    assert_eq!(sandbox.read_text("work").await?, "kept");
    Ok(())
}
