"""An SSH host that has QEMU, Packer and a disk image, but no KVM and no way out to any network."""

import json
import os
import shutil

from . import ssh, vm
from .enclosure import UID, Rig, make_network, share
from .system import run, script

# The command lines of the processes in every machine that has a guest.
PROCESSES = """
    for socket in "$SANDBOXER_TEST_REMOTE_DIRS"/*/guest.sock; do
        cd "${socket%/*}" && [ -d "/proc/$(cat qemu.pid || echo none)" ] || continue
        ssh -F ssh_config -oControlMaster=auto -oControlPath=/run/ssh-%p -oControlPersist=600 \\
            vm 'cat /proc/[0-9]*/cmdline'
    done 2>/dev/null
"""


class Host(Rig):
    packages = (*vm.Cgroup2.packages, *ssh.PACKAGES, "packer", "ovmf", "fdisk", "mtools")

    def prepare(self):
        vm.uefi_disk()

    def start(self, scratch):
        network, folder = make_network(), scratch / "vm"
        folder.mkdir()
        run("mount", "--bind", "-o", "ro", vm.machine(), folder)
        if os.path.exists("/dev/kvm"):
            run("mount", "--bind", "/dev/null", "/dev/kvm")
        here = f"""
            backend = "vm-packer"
            image = "{folder}/disk.raw"
            [vm-packer]
            login = "{vm.USER}"
            identity_file = "{scratch}/vm-key"
            qemu_args = {json.dumps(vm.quick_boot(folder))}
        """
        table = ssh.serve(scratch, network)
        shutil.copy(folder / "key", scratch / "vm-key")
        os.chown(scratch / "vm-key", UID, UID)
        (scratch / "here.toml").write_text(here)
        os.environ["SANDBOXER_TEST_UEFI_DISK"] = str(share(vm.uefi_disk(), scratch))
        os.environ["SANDBOXER_TEST_VM"] = str(folder)
        os.environ["SANDBOXER_TEST_PROCESSES"] = script(scratch / "processes", PROCESSES)
        os.environ["SANDBOXER_TEST_KILL"] = (
            'kill -KILL $(cat "$SANDBOXER_TEST_REMOTE_DIRS/$0/qemu.pid")'
        )
        return here + table, network
