"""The backends that need no engine."""

import os

from . import images, registry
from .enclosure import Rig, make_network, share, user_for


class Host(Rig):
    packages = ("bubblewrap",)

    def start(self, scratch):
        os.environ["SANDBOXER_TEST_LIMITS"] = "1"
        backend = self.name.partition("-")[0]
        return f'backend = "{backend}"\n', user_for(self.name, scratch)


class Image(Rig):
    """`namespace` with an image, which the tests import from the archives that they are given."""

    packages = (*images.PACKAGES, "uidmap", "dpkg-dev")

    def prepare(self):
        self.files = {
            "SANDBOXER_TEST_IMAGE_ARCHIVE": images.debian_image(),
            "SANDBOXER_TEST_ONE_PROGRAM_ARCHIVE": images.one_program_image(),
            "SANDBOXER_TEST_AWKWARD_ARCHIVE": images.awkward_image(),
            "SANDBOXER_TEST_TASK_ARCHIVE": images.task_image(),
            "SANDBOXER_TEST_PACKAGES": images.server_packages(),
        }

    def start(self, scratch):
        self.prepare()
        for name, path in self.files.items():
            os.environ[name] = str(share(path, scratch))
        os.environ["SANDBOXER_TEST_LIMITS"] = "1"
        # A state directory in which the cases share what they import.
        os.environ["SANDBOXER_TEST_STORE"] = str(scratch / "stores" / "shared")
        (scratch / "stores").mkdir()
        (scratch / "stores").chmod(0o1777)
        profile = f'backend = "namespace"\nimage = "{images.DEBIAN}"\npull = "never"\n'
        return profile, user_for(self.name, scratch)


class WithTools(Image):
    """For the benchmark of ids: also a repository of compilers and peers."""

    def prepare(self):
        super().prepare()
        tools = ("gcc", "libc6-dev", "libpython3.11-testsuite", "fakeroot", "proot")
        self.files["SANDBOXER_TEST_BENCH_PACKAGES"] = images.packages(
            "bench-packages", *tools, *images.SERVERS
        )


class Registry(Image):
    """The same in a network with no way out, where a registry holds the image."""

    packages = (*Image.packages, "iproute2", "docker-registry", "skopeo", "curl", "umoci")

    def prepare(self):
        super().prepare()
        images.debian_layout()

    def start(self, scratch):
        network = make_network()
        registry.start(scratch, network)
        registry.push_debian(network)
        os.environ["SANDBOXER_TEST_REGISTRY"] = registry.REGISTRY
        profile, user = super().start(scratch)
        return profile, [*network, *user]
