"""What the `test_faults.py` of each folder share. They run in a rig."""

import contextlib
import os
import subprocess
import time
from pathlib import Path


def processes():
    """The rig has a pid namespace of its own, so these are all the tests'."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if argv := (folder / "cmdline").read_text():
                found[int(folder.name)] = argv.split("\0")
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, processes()
        time.sleep(0.01)


def duration(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


@contextlib.contextmanager
def small_disk(path, owner=0):
    """A tmpfs that only the rig's mount namespace has. Gives a function that says what is left."""

    def set_room(resource, room):
        """`room` counts inodes, or steps of 16KiB."""
        disk = os.statvfs(path)
        if resource == "size":
            limit = (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (room << 14)
        else:
            limit = disk.f_files - disk.f_ffree + room
        subprocess.run(["mount", "-o", f"remount,{resource}={limit}", path], check=True)

    path.mkdir()
    options = f"size=64m,nr_inodes=4096,mode=700,uid={owner}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", path], check=True)
    try:
        yield set_room
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
