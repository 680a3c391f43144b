"""A private OpenSSH server on the loopback of the rig's network, with a login that chatters."""

import os
from pathlib import Path

from .enclosure import USER, add_user
from .system import conda, run, start, wait_until

PACKAGES = ("openssh-server", "openssh-client")
PORT = 2022

# What each name gets wrong, or does differently.
HOSTS = {
    "wrong-key": "IdentityFile {0}/other",
    "changed": "UserKnownHostsFile {0}/changed_hosts\nIdentityFile {0}/key",
    "unknown": "UserKnownHostsFile /dev/null\nStrictHostKeyChecking no\nIdentityFile {0}/key",
    "closed": f"Port {PORT + 1}",
    "jump": "ProxyJump rig\nIdentityFile {0}/key",
    "lending": "IdentityFile {0}/key\nSendEnv LENT_*\nSetEnv SET=hunter2\nForwardX11 yes\n"
    "ForwardAgent $SSH_AUTH_SOCK\nGSSAPIDelegateCredentials yes\nStdinNull yes\n"
    f"RemoteForward {PORT + 2} 127.0.0.1:{PORT}",
    "rig build-box": "IdentityFile {0}/key",
}

# A login that is asked to notes its variables, and who listens beside the server.
RC = f"""echo Welcome
[ -z "$SET$SANDBOXER" ] || (env; ss -Hltn sport = :{PORT + 2}) >>"$HOME/lent"
"""


def newer_client():
    """An `ssh` of 9.5 or later, which says less than Debian 12's."""
    return conda("openssh", "openssh>=9.5") / "bin/ssh"


def serve(scratch, network, variables=(), login=USER):
    """Starts it, and gives the `[ssh]` table of a profile. A login gets `variables` from ours."""
    add_user(scratch)
    folder = scratch / "ssh"
    folder.mkdir()
    for name in ("host", "key", "other"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name)
    for name, key in [("known_hosts", "host.pub"), ("changed_hosts", "other.pub")]:
        (folder / name).write_text(f"[127.0.0.1]:{PORT} {(folder / key).read_text()}")
    own = "".join(f"Host {name}\n{text.format(folder)}\n" for name, text in HOSTS.items())
    (folder / "config").write_text(f"""{own}
        Host *
        HostName 127.0.0.1
        Port {PORT}
        User {login}
        IdentitiesOnly yes
        UserKnownHostsFile {folder}/known_hosts
        KexAlgorithms curve25519-sha256
    """)

    home = scratch / "home"
    # `/etc` is the rig's own by now. A login's `~/.ssh/rc` would be looked for in root's real home.
    Path("/etc/ssh/sshrc").write_text(RC)
    passed = " ".join(f"{name}={os.environ[name]}" for name in ("PATH", *variables))
    (folder / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{PORT}
        HostKey {folder}/host
        AuthorizedKeysFile {folder}/key.pub
        Banner {folder}/host.pub
        StrictModes no
        UsePAM no
        PasswordAuthentication no
        PermitUserRC no
        PidFile none
        AcceptEnv LENT_* SET SANDBOXER
        SetEnv {passed} HOME={home}
    """)
    os.makedirs("/run/sshd", exist_ok=True)
    log = scratch / "sshd.log"
    start(log, *network, "/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
    wait_until([*network, "ssh", "-F", folder / "config", "rig", "true"], log)
    os.environ["SANDBOXER_TEST_SSH_HOME"] = str(home)
    os.environ["SANDBOXER_TEST_REMOTE_DIRS"] = f"{home}/.local/state/sandboxer-remote"
    return f'[ssh]\nhost = "rig"\nconfig_file = "{folder}/config"\n'
