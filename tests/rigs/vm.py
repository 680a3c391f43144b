"""A virtual machine with Linux 6.1, systemd and cgroup v2, under emulation and with no network."""

import shlex
import shutil
import tempfile
from pathlib import Path

from . import images
from .enclosure import Rig, make_network
from .system import cached, run, start, wait_until

USER = "tester"
PORT = 2222

SYSTEM = "linux-image-cloud-amd64,openssh-server,systemd-sysv,udev,dbus,libpam-systemd,sudo"
TOOLS = "python3,git,bash,procps,adduser,ca-certificates,curl,bubblewrap,python3-pip,cloud-init"
ENGINES = "podman,crun,uidmap,slirp4netns,fuse-overlayfs,dbus-user-session,docker.io,xfsprogs"

# The image has no AppArmor tools, which dockerd would ask for.
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 quiet apparmor=0"

CUSTOMISE = f"""
    useradd --create-home --shell /bin/bash --password '*' {USER}
    echo '{USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
    install -D -m 644 -o {USER} /key.pub /home/{USER}/.ssh/authorized_keys
    printf '[Match]\\nName=e*\\n[Network]\\nDHCP=ipv4\\n' >/etc/systemd/network/wired.network
    systemctl enable systemd-networkd
    systemctl disable docker.service docker.socket containerd.service
    echo vm >/etc/hostname; echo 127.0.0.1 localhost vm >/etc/hosts
"""

# The whole of a boot that takes seconds under emulation, where systemd takes half a minute.
QUICK_INIT = """
    export PATH=/; /busybox --install -s /
    for module in $(cat /modules); do insmod /$module; done
    mkdir /new; mount -t devtmpfs dev /dev; mount -t ext4 ${disk:-/dev/vda} /new; cd /new
    mount -t devtmpfs dev dev; mount -t proc proc proc; mount -t sysfs sys sys
    mkdir -p dev/pts dev/shm run/sshd; mount -t devpts pts dev/pts; mount -t tmpfs shm dev/shm
    ln -s /proc/self/fd dev/fd; ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
    hostname vm; ifconfig lo up; ifconfig eth0 10.0.2.15; route add default gw 10.0.2.2
    exec switch_root /new /usr/sbin/sshd -D -o UsePAM=no
"""

ON_XFS = """
    sudo sh -ec 'truncate -s 2G /xfs; mkfs.xfs -q /xfs; mkdir -p {0}; mount -o loop,pquota /xfs {0}'
"""
IN_A_LEAF = """
    own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
    mkdir "$own/leaf" && echo 0 >"$own/leaf/cgroup.procs" && exec "$@"
"""
AS_ROOT = "sudo -E env SANDBOXER_TEST_DISK_LIMIT=1"
LOAD = "load --quiet --input /image.tar"
# An ordinary user's Podman would otherwise copy the whole image for each container.
OVERLAY = """
    mkdir -p .config/containers
    printf '[storage]\\ndriver = "overlay"\\n' >.config/containers/storage.conf
"""
ON_AN_IMAGE = "env SANDBOXER_TEST_IMAGE_ARCHIVE=/image.tar SANDBOXER_TEST_STORE=$HOME/store"
SMALL_IMAGES = {
    "ONE_PROGRAM": images.one_program_image,
    "AWKWARD": images.awkward_image,
    "TASK": images.task_image,
}

# For each: the backend, a script that prepares the machine, and what the command runs under.
VARIANTS = {
    "vm-namespace": ("namespace", "true", ""),
    "vm-image": ("namespace", "true", ON_AN_IMAGE),
    "vm-image-bare": (
        "namespace",
        "sudo truncate --size=0 /etc/subuid /etc/subgid",
        f"{ON_AN_IMAGE} SANDBOXER_TEST_EMULATED=1",
    ),
    "vm-bwrap-delegated": (
        "bwrap",
        "true",
        f"systemd-run --user --scope -q -p Delegate=yes sh -c {shlex.quote(IN_A_LEAF)} sh",
    ),
    "vm-podman-rootless": ("podman", f"{OVERLAY} podman {LOAD}", ""),
    "vm-podman-xfs": (
        "podman",
        ON_XFS.format("/var/lib/containers") + f"sudo podman {LOAD}",
        AS_ROOT,
    ),
    "vm-docker-xfs": (
        "docker",
        ON_XFS.format("/var/lib/docker") + f"sudo systemctl start docker; sudo docker {LOAD}",
        AS_ROOT,
    ),
}


def build(folder):
    """Makes `disk.raw`, its `kernel` and `initrd`, and the `key` of its user."""
    folder.mkdir()
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch) / "root"
        run(
            *("mmdebstrap", "--variant=minbase", f"--include={SYSTEM},{TOOLS},{ENGINES}"),
            f"--customize-hook=upload {folder}/key.pub /key.pub",
            f'--customize-hook=chroot "$1" sh -ec {shlex.quote(CUSTOMISE)}',
            *("bookworm", root),
        )
        shutil.copy(images.debian_image(), root / "image.tar")
        for name, source in [("kernel", "vmlinuz"), ("initrd", "initrd.img")]:
            shutil.copy(root / source, folder / name)
        shutil.copy(root / "etc/ssh/ssh_host_ed25519_key.pub", folder / "host_key.pub")
        run("mkfs.ext4", "-q", "-d", root, folder / "disk.raw", "4G")
        build_quick_initrd(root, folder / "quick-initrd")
    run("qemu-img", "convert", "-O", "qcow2", folder / "disk.raw", folder / "base.qcow2")


def uefi_disk():
    """A disk that only UEFI can boot. It takes its root from the second disk."""

    def build(path):
        folder, partition = machine(), f"{path}@@1M"
        run("truncate", "--size=66M", path)
        run("sfdisk", path, input="label: gpt\nsize=64M, type=uefi\n")
        run("mformat", "-i", partition, "-T", str(64 << 11))
        run("mcopy", "-i", partition, folder / "kernel", "::kernel.efi")
        run("mcopy", "-i", partition, folder / "quick-initrd", "::initrd")
        boot = "fs0:kernel.efi initrd=initrd disk=/dev/vdb quiet mitigations=off cryptomgr.notests"
        run("mcopy", "-i", partition, "-", "::startup.nsh", input=f"{boot}\r\n")

    return cached("uefi.raw", build)


def build_quick_initrd(root, path):
    files = root.with_name("initrd")
    (files / "dev").mkdir(parents=True)
    shutil.copy("/bin/busybox", files)
    release = next((root / "lib/modules").iterdir()).name
    drivers = ["virtio_pci", "virtio_blk", "virtio_net", "virtio_rng"]
    needed = run("chroot", root, "modprobe", "-S", release, "--show-depends", "--all", *drivers)
    modules = dict.fromkeys(word for word in needed.split() if word.startswith("/"))
    copies = [shutil.copy(root / module[1:], files) for module in modules]
    (files / "modules").write_text(" ".join(Path(copy).name for copy in copies))
    (files / "init").write_text(f"#!/busybox sh\n{QUICK_INIT}")
    (files / "init").chmod(0o755)
    run("sh", "-c", 'find . | busybox cpio -o -H newc >"$0"', path, cwd=files)


def quick_boot(folder):
    """QEMU's arguments for it."""
    arguments = "quiet mitigations=off cryptomgr.notests"
    return [
        "-kernel",
        f"{folder}/kernel",
        "-initrd",
        f"{folder}/quick-initrd",
        "-append",
        arguments,
    ]


def machine():
    return cached("vm", build)


class Cgroup2(Rig):
    """Copies the command's program into the machine, and runs it in an ordinary user's login."""

    packages = (*images.PACKAGES, "qemu-system-x86", "qemu-utils", "openssh-client", "iproute2")

    def prepare(self):
        machine()
        for archive in SMALL_IMAGES.values():
            archive()

    def start(self, scratch):
        folder, log = machine(), scratch / "qemu.log"
        network = make_network()
        # With two emulated processors, the kernel has locked up under QEMU 7.2.
        start(
            *(log, *network, "qemu-system-x86_64", "-accel", "tcg", "-smp", "1", "-m", "2048"),
            *("-nographic", "-kernel", folder / "kernel", "-initrd", folder / "initrd"),
            *("-append", KERNEL_ARGUMENTS, "-snapshot"),
            *("-drive", f"file={folder}/disk.raw,format=raw,if=virtio"),
            *("-nic", f"user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:{PORT}-:22"),
        )
        known = scratch / "known_hosts"
        known.write_text(f"[127.0.0.1]:{PORT} {(folder / 'host_key.pub').read_text()}")
        ssh = [*network, "ssh", "-F", "none", "-i", str(folder / "key"), "-p", str(PORT)]
        ssh += ["-o", "ServerAliveInterval=60"]
        ssh += ["-o", f"UserKnownHostsFile={known}", "-o", "BatchMode=yes", f"{USER}@127.0.0.1"]
        wait_until([*ssh, "true"], log, seconds=300)
        backend, prepare, wrapper = VARIANTS[self.name]
        has_image = backend in ("podman", "docker") or ON_AN_IMAGE in wrapper
        image = f'image = "{images.DEBIAN}"\npull = "never"' if has_image else ""
        run(*ssh, "cat >profile.toml", input=f'backend = "{backend}"\n{image}\n')
        run(*ssh, prepare)

        variables = "SANDBOXER_TEST_LIMITS=1 SANDBOXER_TEST_SLOW=1"
        variables += f" SANDBOXER_TEST_PROFILE=/home/{USER}/profile.toml"
        for name, archive in SMALL_IMAGES.items() if ON_AN_IMAGE in wrapper else ():
            run("sh", "-c", '"$@" <"$0"', archive(), *ssh, f"cat >{name}.tar")
            variables += f" SANDBOXER_TEST_{name}_ARCHIVE=/home/{USER}/{name}.tar"
        remote = shlex.quote(f"{variables} {wrapper} ./program")
        script = f"""
            {shlex.join(ssh)} 'cat >program; chmod +x program' <"$(command -v "$1")" || exit
            shift; exec {shlex.join(ssh)} {remote} "${{@@Q}}"
        """
        return "", ["bash", "-c", script, "bash"]
