"""The library is a good guest in a server."""

import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import eventually

from sandboxer import Sandbox


def finishes(process, expected):
    assert (*process.communicate(timeout=60), process.returncode) == (expected, "", 0)


def test_other_threads_run_while_one_waits(sandbox):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sandbox.exec, ["sh", "-c", "until [ -e go ]; do sleep 0.01; done"])
        contents = [str(number) for number in range(50)]
        list(pool.map(sandbox.write_file, contents, contents))
        assert list(pool.map(sandbox.read_text, contents)) == contents
        sandbox.write_file("go", "")
        assert waiting.result().ok


def test_a_sandbox_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(Sandbox.create()))
    thread.start()
    thread.join()
    assert made[0].exec(["sleep", "0.2"]).ok


@pytest.mark.parametrize(
    "call",
    [
        "Sandbox.attach(id).exec(argv)",
        "asyncio.run(asyncio.run(AsyncSandbox.attach(id)).exec(argv))",
    ],
)
def test_ctrl_c_kills_the_exec(sandbox, sleeper, python, call):
    script = f"""
        import asyncio, sys
        from sandboxer import AsyncSandbox, Sandbox
        id, *argv = sys.argv[1:]
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted")
        input()
    """
    process = python(script, sandbox.id, *sleeper.family)
    sleeper.starts()
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    # The process is still there, so it is the cancel that does this and not a closed socket.
    sleeper.ends()
    assert sandbox.exec(["true"]).ok


def test_both_sides_of_a_fork_work_and_only_the_creator_destroys(python):
    script = """
        import os, sys, threading
        from sandboxer import Sandbox

        with Sandbox.create(overrides={"exec": {"max_concurrent": 4}}) as sandbox:
            stop = threading.Event()
            def keep_busy():
                while not stop.is_set():
                    sandbox.exec(["true"]).check()
            thread = threading.Thread(target=keep_busy, daemon=True)
            thread.start()
            for number in range(20):
                if os.fork() == 0:
                    sandbox.write_file(str(number), "")
                    with Sandbox.create() as own:
                        own.exec(["true"]).check()
                    sys.exit()
                assert os.wait()[1] == 0
            stop.set()
            thread.join()
            print(len(sandbox.list_dir()), sandbox.exec(["true"]).ok)
        print(sandbox.status().state)
    """
    finishes(python(script), "20 True\ndestroyed\n")


@pytest.mark.parametrize("detach", [False, True])
def test_a_forked_child_keeps_nothing_of_a_killed_parent_alive(broker, sleeper, python, detach):
    script = f"""
        import os, sys, threading
        from sandboxer import Sandbox

        sandbox = Sandbox.create(detach={detach})
        threading.Thread(target=sandbox.exec, args=[sys.argv[1:]]).start()
        input()
        # One write each, so that the two lines cannot mix.
        os.write(1, ("%s\\n" % (os.fork() and sandbox.id)).encode())
        sys.stdin.read()
    """
    parent = python(script, *sleeper.family)
    sleeper.starts()
    print(file=parent.stdin, flush=True)
    id = max(parent.stdout.readline(), parent.stdout.readline()).strip()
    parent.kill()
    sleeper.ends()
    eventually(lambda: broker.get(id).state == ("ready" if detach else "stopped"))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_handles_and_results_cross_multiprocessing(python, method):
    script = """
        import multiprocessing, sys
        from sandboxer import Identity, Sandbox

        def work(sandbox, number):
            with sandbox, Sandbox.create() as own:
                return own.exec(["cat"], stdin=sandbox.read_file(str(number)))

        if __name__ == "__main__":
            with Sandbox.create(identity=Identity("agt")) as sandbox:
                sandbox.exec(["sh", "-c", "for n in 0 1 2 3; do printf $n >$n; done"])
                with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                    results = pool.starmap(work, [(sandbox, number) for number in range(4)])
                    try:
                        pool.apply(work, (sandbox, 4))
                    except FileNotFoundError as error:
                        print(*(result.stdout_text for result in results), error.code)
    """
    finishes(python(script, method), "0 1 2 3 file_not_found\n")


def test_the_interpreter_exits_cleanly_with_work_pending(broker, sleeper, python):
    script = """
        import asyncio, logging, sys, threading
        from sandboxer import AsyncSandbox, Sandbox

        logging.getLogger("sandboxer").setLevel("DEBUG")
        sandbox = Sandbox.create(overrides={"exec": {"max_concurrent": 4}})
        def in_background(call, *args, **options):
            threading.Thread(target=call, args=args, kwargs=options, daemon=True).start()
        async def pending():
            await (await AsyncSandbox.attach(sandbox.id)).exec(["sleep", "600"])
        in_background(sandbox.exec, sys.argv[1:])
        in_background(sandbox.exec, ["yes"], on_stdout=len)
        in_background(Sandbox.create, overrides={"setup": [["sleep", "600"]]})
        in_background(asyncio.run, pending())
        sys.stdin.read()
    """
    process = python(script, *sleeper.family)
    sleeper.starts()
    eventually(lambda: len(broker.list()) == 2)
    finishes(process, "")
    sleeper.ends()
    eventually(lambda: {status.state for status in broker.list()} == {"stopped", "failed"})


def test_the_process_is_left_as_it_was(python):
    script = """
        import os, signal
        from sandboxer import Sandbox

        def state():
            status = dict(line.split(":", 1) for line in open("/proc/self/status"))
            # The two signals above 31 are libc's own, which it takes with the first thread.
            signals = [int(status[f"Sig{kind}"], 16) % 2**31 for kind in ("Cgt", "Ign", "Blk")]
            return signals, os.getcwd(), dict(os.environ), os.umask(0o022)

        os.umask(0o022)
        before = state()
        with Sandbox.create() as sandbox:
            sandbox.exec(["true"])
            try:
                os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                print("no child", state() == before)
    """
    finishes(python(script), "no child True\n")


def test_tracing_goes_to_logging(sandbox, caplog):
    sandbox.exec(["true"])
    assert caplog.records == []
    with caplog.at_level(logging.DEBUG, "sandboxer"):
        sandbox.exec(["sleep", "0.1"], env={"GIVEN": "hunter2"})
    [record] = caplog.records
    assert (record.name, record.levelname, record.thread) == (
        "sandboxer",
        "DEBUG",
        threading.get_ident(),
    )
    assert (
        record.message == f"request ended sandbox={sandbox.id} op=exec outcome=exited exit_code=0"
    )


def test_the_command_is_installed_and_passes_on_exit_codes():
    done = subprocess.run([sys.executable, "-m", "sandboxer", "run", "sh", "-c", "exit 7"])
    assert done.returncode == 7
