"""The cache, failures, and what a Dockerfile cannot reach."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

STEPS = """FROM BASE_IMAGE
COPY first /
RUN cat /proc/sys/kernel/random/uuid >/id
ARG FLAVOUR=plain
RUN echo $FLAVOUR >/flavour
COPY src /src
"""
FILES = {"first": "1", "src/second": "2"}


def test_a_step_is_made_again_only_if_what_it_depends_on_has_changed(builds):
    builds.write(STEPS, **FILES)
    assert builds.made("-t", "task") == [2, 3, 5, 6]
    images = builds.json("images", "list")
    assert len(images) == 2
    builds.write(f"# written anew\n{STEPS}", **FILES, unused="3")
    assert builds.made("-t", "task") == [] and builds.json("images", "list") == images

    (builds.context / "src/second").chmod(0o755)
    assert builds.made() == [6]
    assert builds.made("--build-arg", "FLAVOUR=other") == [5, 6]
    assert builds.made("--build-arg", "UNUSED=1", "--build-arg", "http_proxy=x") == []
    (builds.context / "first").write_text("2")
    assert builds.made() == builds.made("--no-cache") == [2, 3, 5, 6]
    builds.json("images", "prune")
    assert builds.json("images", "list") == images
    assert builds.made() == [2, 3, 5, 6]
    assert builds.json("list", "--all") == []


@pytest.mark.parametrize("size", [1, 10**15])
def test_the_images_variables_do_not_size_the_guests_stacks(builds, size):
    builds.write(f"FROM BASE_IMAGE\nENV RUST_MIN_STACK={size}\n")
    assert builds.output("echo $RUST_MIN_STACK", "--repo", builds.context) == f"{size}\n"


def test_builds_that_start_together_make_each_step_once(builds):
    builds.write(STEPS, **FILES)
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: builds.made(), range(4)))
    assert sorted(step for steps in made for step in steps) == [2, 3, 5, 6]


@pytest.mark.parametrize("signal", ["kill", "terminate"])
def test_a_build_that_is_ended_keeps_its_finished_steps(builds, signal):
    builds.write(f"{STEPS}RUN sleep 600\n", **FILES)
    argv = [*builds.program, "images", "build", builds.context]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as build:
        next(line for line in build.stderr if "step 7" in line)
        while not any(it["state"] == "ready" for it in builds.json("list")):
            pass
        getattr(build, signal)()
    builds.write(f"{STEPS}RUN true\n", **FILES)
    assert builds.made() == [7]
    assert builds.json("gc", "--older-than", "0s")["spared"] == []
    assert builds.json("list", "--all") == []


def test_a_failure_names_the_step_its_line_and_its_last_output(builds):
    builds.write("FROM BASE_IMAGE\n\nRUN true\nRUN seq 100; \\\n  echo why >&2; exit 3\n")
    error = builds.error()
    assert error["code"] == "build_failed"
    first, *output = error["message"].splitlines()
    assert "Dockerfile, line 4, step 3 of 3: RUN seq 100" in first and "exited with 3" in first
    assert output[-2:] == ["  100", "  why"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("COPY missing /", 'there is no "missing"'),
        ("COPY first src/second /file", "must end with a slash"),
        ("COPY --chown=nobody first /", 'no user "nobody"'),
        ("COPY --from=1 first /", "does not come before"),
        ("COPY src /etc/passwd", "not a directory"),
        ("ADD http://127.0.0.1:5000/v2/ /", "URL is not supported"),
        ("RUN --mount=type=secret,id=a true", '"secret" is not supported'),
        ("RUN --security=insecure true", "--security is not supported"),
        ("RUN --mount=source=first,target=/in echo >/in", "ead-only"),
        ("FROM oci:/tmp", "cannot name a file of the host"),
    ],
)
def test_what_cannot_be_done_is_an_error_on_its_line(builds, line, cause):
    builds.write(f"FROM BASE_IMAGE\n{line}\n", **FILES)
    message = builds.error()["message"]
    assert "line 2" in message and cause in message


def test_a_dockerfile_as_people_save_it_reads_as_its_clean_twin(builds):
    clean = "FROM BASE_IMAGE\nRUN echo a \\\n b >/x\nRUN cat <<E >/y\nc\nE\nCOPY . /all\n"
    builds.write(clean, **{".dockerignore": "Dockerfile\n.dockerignore\n"})
    builds.made()
    typed = clean.replace("RUN ", "  run\t").replace("\\\n", "\\ \n").replace("\n", "\r\n")
    builds.write(f"\ufeff{typed}", **{".dockerignore": "\ufeffDockerfile\r\n.dockerignore\r\n"})
    assert builds.made() == []


def test_no_link_leads_out_of_the_context_or_of_the_image(builds):
    (builds.folder / "outside").write_text("FROM outside")
    for name, target in {"link": builds.folder / "outside", "up": ".."}.items():
        (builds.context / name).symlink_to(target)
    for source in "../outside", "link", "up/outside":
        builds.write(f"FROM BASE_IMAGE\nCOPY {source} /\n")
        assert "there is no" in builds.error()["message"]

    builds.write(f"FROM BASE_IMAGE\nRUN ln -s {builds.folder} /to\nCOPY Dockerfile /to/written\n")
    assert builds.output(f"ls {builds.folder}") == "written\n"
    assert not (builds.folder / "written").exists()
    (builds.context / "Dockerfile").unlink()
    (builds.context / "Dockerfile").symlink_to("../outside")
    assert builds.error()["code"] == "file_not_found"


def test_credentials_stay_out_of_the_context_unless_they_are_asked_for(builds):
    builds.write("FROM BASE_IMAGE\nCOPY . /all\n", **{".env": "A=1", ".env.example": ""})
    assert json.loads(builds.attempt().stdout)["withheld"] == [".env"]
    assert builds.output("ls -A /all") == ".env.example\nDockerfile\n"
    assert builds.output("cat /all/.env", "--set", "workspace.include=['.env']") == "A=1"
    builds.write("FROM BASE_IMAGE\nCOPY .env /\n")
    assert "is a credential" in builds.error()["hint"]
    assert builds.made("--with-secrets") == [2]


def test_a_profile_builds_beside_itself_and_a_run_has_the_network_of_the_build(builds):
    stage = "FROM BASE_IMAGE AS a\nARG V\nRUN echo $V $(ls /sys/class/net) >/v\n"
    builds.write(f"{stage}FROM a\nRUN false")
    profile = builds.context / "task.toml"
    for more, interfaces in ("", "eth0 lo"), ("network = 'none'", "lo"):
        profile.write_text(f"[build]\ncontext = '.'\ntarget = 'a'\nargs = {{ V = 3.10 }}\n{more}")
        done = builds.run("run", "--profile", profile, "--", "cat", "/v")
        assert done.stdout == f"3.10 {interfaces}\n", done.stderr


def test_where_buildah_differs_from_docker_a_build_does_as_docker_documents(builds):
    builds.write(
        "# escape=`\nFROM BASE_IMAGE\nENV A=back\\slash\n"
        'RUN <<E\n#!/bin/awk -f\nBEGIN { print 6 * 7 >"/answer" }\nE\n'
        'SHELL ["env", "B=shell", "sh", "-c"]\nCMD echo $B >/started\n'
    )
    script = 'until test -s /started; do usleep 10000; done; echo "$A"; cat /answer /started'
    assert builds.output(script, "--set", "command=image") == "back\\slash\n42\nshell\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FROM BASE_IMAGE\n" + "USER app\n" * 1000, "may have 1000 steps"),
        ("#" * (1 << 20) + "\nFROM BASE_IMAGE\n", "larger than 1MiB"),
        ("FROM BASE_IMAGE\nENV A=a\n" + "ENV A=$A$A\n" * 99, "longer than 1MiB"),
        ("FROM BASE_IMAGE\nENV A=a\n" + "ENV A=$A$A\n" * 19 + "LABEL a=$A\n" * 40, "16MiB in all"),
        ("FROM BASE_IMAGE\nEXPOSE" + " 1-65535" * 9999, "may expose"),
    ],
    ids=["steps", "size", "one variable", "all variables", "ports"],
)
def test_a_dockerfile_past_a_limit_is_refused(builds, text, cause):
    builds.write(text)
    assert cause in builds.error()["message"]
