"""A cluster of two nodes, each in namespaces of its own, with no way out to any network.

The command gets an account with exactly the documented role. `admin` on its PATH is `kubectl` with
every right, for what a test does to the cluster from outside.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

from . import cgroups, images
from .containers import RUNC, SERVER
from .enclosure import Rig, make_network
from .system import cached, conda, run, script, start, wait_until

API = "10.89.0.1"
NODES = {"one": 11, "two": 12}
HELPER, PAUSE = "localhost/sandboxer-test/helper", "localhost/sandboxer-test/pause"
ROLE = Path(__file__).resolve().parents[2] / "examples/kubernetes/rbac.yaml"
PROGRAMS = ("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd")

# The kubelet would write these of the machine's own settings.
NODE = """
    mount --make-rshared /; hostname {name}; mkdir {home}/log {home}/lib
    mount -t tmpfs run /run; mount --bind {home}/log /var/log; mount --bind {home}/lib /var/lib
    for setting in vm/overcommit_memory kernel/panic kernel/panic_on_oops; do
        copy={home}/${{setting#*/}}; cat /proc/sys/$setting >$copy
        mount --bind $copy /proc/sys/$setting
    done
    containerd --config {home}/containerd.toml &
    until ctr version; do sleep 0.1; done
    for image in {images}; do ctr -n k8s.io images import $image; done
    ctr -n k8s.io images tag {debian}:latest {debian}:1
    kubelet --config {home}/kubelet.json --kubeconfig {home}/../admin.json \\
        --node-ip 10.89.0.{number} &
    wait
"""
CONTAINERD = f"""
    version = 2
    [plugins."io.containerd.grpc.v1.cri"]
    restrict_oom_score_adj = true
    disable_apparmor = true
    sandbox_image = "{PAUSE}:latest"
    cni = {{{{ bin_dir = "/usr/lib/cni", conf_dir = "{{home}}/cni" }}}}
    containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
"""


def small_images():
    def helper(path):
        with tarfile.open(path, "w") as archive:
            archive.add(Path("/bin/busybox").resolve(), "bin/busybox")
            for name in ("sh", "mkdir", "printf", "sleep", "uname", "head", "wc", "chmod", "mv"):
                link = tarfile.TarInfo(f"bin/{name}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                archive.addfile(link)

    def image(name, layer, **config):
        file = f"{name.rsplit('/')[-1]}-pod-image.tar"
        return cached(file, lambda path: images.as_image(layer, name, path, tag="1", **config))

    awkward = {"Entrypoint": ["/busybox", "false"], "Env": ["FROM_IMAGE=yes"], "User": "4321"}
    pause = cached(
        "pause-image.tar",
        lambda path: images.as_image(
            images.one_program_tar(), PAUSE, path, Entrypoint=["/busybox", "sleep", "999999"]
        ),
    )
    return [
        image(HELPER, cached("helper.tar", helper)),
        image(images.AWKWARD, images.one_program_tar(), **awkward),
        pause,
    ]


# Kills the processes of a pod's `sandbox` container. The rig's /proc shows only its own.
KILL = """
    id=$(admin get pod "$0" -o json |
        jq -er '.status.containerStatuses[] | select(.name == "sandbox").containerID')
    kill -KILL $(grep -ls "${id#*://}" /proc/[0-9]*/cgroup | cut -d/ -f3)
"""


class Cluster(Rig):
    packages = (
        *images.PACKAGES,
        "iproute2",
        "iptables",
        *RUNC,
        "containernetworking-plugins",
        "openssl",
    )
    packages += () if shutil.which("containerd") else ("containerd",)

    def prepare(self):
        self.programs = conda("kubernetes", *PROGRAMS) / "bin"
        self.images = [images.debian_image(), images.task_image("1"), *small_images()]

    def start(self, scratch):
        self.prepare()
        (scratch / "bin").mkdir()
        (scratch / "bin/kubectl").symlink_to(self.programs / "kubectl")
        os.environ["PATH"] = f"{scratch}/bin:{os.environ['PATH']}:{self.programs}"
        os.environ["KUBECACHEDIR"] = str(scratch / "cache")
        self.scratch, self.network = scratch, make_network()
        self.ip(
            "link add nodes type bridge",
            f"address add {API}/24 dev nodes",
            "link set nodes up",
            f"address add {SERVER}/32 dev lo",
        )
        start(
            scratch / "web.log",
            *self.network,
            sys.executable,
            "-m",
            "http.server",
            "--bind",
            SERVER,
            "-d",
            scratch / "bin",
            "80",
        )
        self.control_plane()
        for name, number in NODES.items():
            self.node(name, number)
        self.tenants()
        ready = [
            *self.network,
            "admin",
            "wait",
            "--for=condition=Ready",
            "--timeout=1s",
            *(f"node/{name}" for name in NODES),
        ]
        wait_until(ready, scratch / "one.log", seconds=180)
        os.environ.update(
            KUBECONFIG=self.kubeconfig("tester", {"token": "tester"}),
            SANDBOXER_TEST_LIMITS="1",
            SANDBOXER_TEST_SERVER=f"{SERVER}:80",
            SANDBOXER_TEST_KILL=KILL,
        )
        return (
            f'backend = "kubernetes"\nimage = "{images.DEBIAN}:1"\n'
            f'[kubernetes]\nhelper_image = "{HELPER}:1"\n',
            self.network,
        )

    def ip(self, *commands, network="rig"):
        run(
            "nsenter",
            f"--net=/run/netns/{network}",
            "ip",
            "-batch",
            "-",
            input="\n".join(commands) + "\n",
        )

    def kubeconfig(self, name, user):
        cluster = {
            "server": f"https://{API}:6443",
            "certificate-authority": f"{self.scratch}/ca.crt",
        }
        contexts = [
            {"name": "rig", "context": {"cluster": "rig", "user": name, "namespace": "sandboxes"}}
        ]
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "rig",
            "contexts": contexts,
        }
        config.update(
            clusters=[{"name": "rig", "cluster": cluster}], users=[{"name": name, "user": user}]
        )
        (self.scratch / f"{name}.json").write_text(json.dumps(config))
        return f"{self.scratch}/{name}.json"

    def control_plane(self):
        scratch = self.scratch
        ca, cert, key = (scratch / name for name in ("ca.crt", "all.crt", "all.key"))
        request = [
            "openssl",
            "req",
            "-x509",
            "-nodes",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        run(*request, "-subj", "/CN=rig", "-out", ca, "-keyout", scratch / "ca.key")
        names = ",".join(f"IP:10.89.0.{number}" for number in (1, *NODES.values()))
        signed = ["-CA", ca, "-CAkey", scratch / "ca.key", "-addext", f"subjectAltName={names}"]
        run(*request, *signed, "-subj", "/O=system:masters/CN=admin", "-out", cert, "-keyout", key)
        rule = {"level": "Metadata", "users": ["tester"]}
        rule["omitStages"] = ["ResponseStarted", "ResponseComplete"]
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}
        (scratch / "audit.json").write_text(json.dumps(policy))
        os.environ["SANDBOXER_TEST_CALLS"] = f"{scratch}/calls"
        (scratch / "tokens").write_text("tester,tester,1\n")
        admin = self.kubeconfig("admin", {"client-certificate": str(cert), "client-key": str(key)})
        script(scratch / "bin/admin", f'exec kubectl --kubeconfig {admin} "$@"')

        def serve(program, flags):
            start(scratch / f"{program}.log", *self.network, program, *flags.split())

        serve("etcd", f"--data-dir {scratch}/etcd --unsafe-no-fsync --log-level error")
        serve(
            "kube-apiserver",
            f"""--etcd-servers http://127.0.0.1:2379 --advertise-address {API} --bind-address {API}
            --tls-cert-file {cert} --tls-private-key-file {key} --client-ca-file {ca}
            --kubelet-client-certificate {cert} --kubelet-client-key {key}
            --kubelet-preferred-address-types InternalIP --service-cluster-ip-range 10.96.0.0/24
            --service-account-issuer https://rig --service-account-key-file {cert}
            --service-account-signing-key-file {key} --token-auth-file {scratch}/tokens
            --audit-policy-file {scratch}/audit.json --audit-log-path {scratch}/calls
            --authorization-mode RBAC --default-unreachable-toleration-seconds 1""",
        )
        wait_until(
            [*self.network, "admin", "get", "--raw=/readyz"],
            scratch / "kube-apiserver.log",
            seconds=120,
        )
        shared = f"--kubeconfig {admin} --leader-elect=false --secure-port 0"
        controllers = "serviceaccount,resourcequota,nodelifecycle,taint-eviction-controller"
        serve("kube-scheduler", shared)
        serve(
            "kube-controller-manager",
            f"{shared} --controllers {controllers} --node-monitor-grace-period 30s",
        )

    def node(self, name, number):
        home = self.scratch / name
        (home / "cni").mkdir(parents=True)
        run("ip", "netns", "add", name)
        self.ip(
            f"link add {name} type veth peer eth0 netns {name}", f"link set {name} master nodes up"
        )
        links = ["link set lo up", f"address add 10.89.0.{number}/24 dev eth0", "link set eth0 up"]
        self.ip(*links, f"route add {SERVER} via {API}", network=name)
        self.ip(f"route add 10.90.{number}.0/24 via 10.89.0.{number}")
        ipam = {"type": "host-local", "subnet": f"10.90.{number}.0/24"}
        bridge = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "isDefaultGateway": True}
        (home / "cni/pods.conf").write_text(json.dumps({**bridge, "ipam": ipam}))
        (home / "containerd.toml").write_text(CONTAINERD.format(home=home))
        for point, _, names, _ in cgroups.hierarchies():
            (point / name).mkdir(exist_ok=True)
            for file in ("cpuset.cpus", "cpuset.mems") if "cpuset" in names else ():
                (point / name / file).write_text((point / file).read_text())
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": f"/{name}",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "maxOpenFiles": 20000,
            "resolvConf": "",
            "podPidsLimit": 2048,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "100Mi"},
            "tlsCertFile": f"{self.scratch}/all.crt",
            "tlsPrivateKeyFile": f"{self.scratch}/all.key",
            "authentication": {"x509": {"clientCAFile": f"{self.scratch}/ca.crt"}},
            "volumePluginDir": f"{home}/plugins",
            "nodeLeaseDurationSeconds": 20,
        }
        (home / "kubelet.json").write_text(json.dumps(kubelet))
        line = NODE.format(
            name=name,
            number=number,
            home=home,
            images=" ".join(map(str, self.images)),
            debian=images.DEBIAN,
        )
        namespaces = ["--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        node = start(
            self.scratch / f"{name}.log",
            "nsenter",
            f"--net=/run/netns/{name}",
            "unshare",
            *namespaces,
            "sh",
            "-ec",
            line,
        )
        os.environ[f"SANDBOXER_TEST_NODE_{name.upper()}"] = str(node.pid)

    def tenants(self):
        admin = [*self.network, "admin"]
        for namespace in ("sandboxes", "restricted", "full", "forbidden"):
            run(*admin, "create", "namespace", namespace)
            if namespace != "forbidden":
                run(*admin, "-n", namespace, "create", "--validate=false", "-f", ROLE)
                run(
                    *admin,
                    "-n",
                    namespace,
                    "create",
                    "rolebinding",
                    "tester",
                    "--role=sandboxer",
                    "--user=tester",
                )
        run(
            *admin,
            "label",
            "namespace",
            "restricted",
            "pod-security.kubernetes.io/enforce=restricted",
        )
        run(*admin, "-n", "full", "create", "quota", "none", "--hard=pods=0")
