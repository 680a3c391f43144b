"""Groups, as an ordinary user with no engine."""

import json
import subprocess
import time
from datetime import datetime

import pytest

SERVER = "image: BASE_IMAGE, command: [sh, -c, 'hostname >/tmp/index.html; httpd -f -h /tmp']"
READY = "healthcheck: {test: wget -qO- localhost}"
SERVICE = f"{SERVER}, {READY}"


def get(host):
    return f"wget -qO- {host}"


def test_services_find_each_other_by_name_and_down_leaves_nothing(builds):
    group = builds.up(f"""
services:
  web: {{{SERVICE}, container_name: front, networks: {{default: {{aliases: [www.test]}}}}}}
  db: {{{SERVICE}, hostname: storage}}
  client: {{image: BASE_IMAGE, links: ["db:linked"], extra_hosts: ["self.test:127.0.0.1"]}}
""")
    assert group["warnings"] == []
    assert [it["service"] for it in group["services"]] == ["web", "db", "client"]
    assert {it["group"] for it in group["services"]} == {group["group_id"]}
    names = ["web", "front", "www.test", "db", "storage", "linked"]
    assert builds.sh("client", "; ".join(map(get, names))) == 3 * "web\n" + 3 * "storage\n"
    assert builds.sh("web", f"{get('web')}; {get('db')}; ping -qc1 client >/dev/null")
    assert builds.sh("web", get("linked")) is None
    error = builds.attempt_up("services: {a: {image: BASE_IMAGE}}")["error"]
    assert error["code"] == "already_exists"

    builds.json("down", "g")
    assert builds.leftovers() == []
    assert {it["state"] for it in builds.json("list")} == {"destroyed"}
    assert json.loads(builds.run("down", "g").stdout)["error"]["code"] == "sandbox_not_found"


def test_networks_keep_apart_what_compose_keeps_apart(builds):
    text = f"""
services:
  front: {{{SERVICE}, networks: [outer]}}
  middle: {{{SERVICE}, networks: {{outer: ~, inner: {{aliases: [inside]}}}}}}
  back: {{{SERVICE}, networks: {{inner: {{ipv4_address: 172.30.0.9}}}}}}
  alone: {{{SERVICE}, network_mode: none}}
networks:
  outer:
  inner: {{internal: true, ipam: {{config: [{{subnet: 172.30.0.0/24}}]}}}}
"""
    # This wget does not know `no_proxy`.
    group = builds.up(text.replace("test: wget", "test: wget -Y off"), "--allow", "allowed.test")
    modes = [it["enforced"]["network"] for it in group["services"]]
    assert modes == ["allowlist", "allowlist", "none", "none"]
    assert builds.sh("middle", f"unset http_proxy; {get('172.30.0.9')}; {get('front')}")
    assert {"front", "back", "172.30.0.9"} < set(builds.sh("middle", "echo $no_proxy").split(","))
    assert builds.sh("back", get("inside")) == "middle\n"
    for host in "back", "172.30.0.9", "inside":
        assert builds.sh("front", f"unset http_proxy; {get(host)}") is None
    assert builds.sh("middle", "cat /proc/sys/net/ipv4/conf/eth[1-9]/forwarding") == "0\n0\n"
    assert builds.sh("alone", f"ls /sys/class/net; {get('alone')}") == "lo\nalone\n"

    other = builds.json("up", "--name=other", "-f", builds.context)["services"][1]["sandbox_id"]
    builds.sh("back", "echo ours >/tmp/index.html")
    assert builds.run("exec", other, "--", "sh", "-c", get("back")).stdout == "back\n"


def test_a_service_is_reached_again_after_a_resume_and_a_rollback(builds):
    builds.up(f"services: {{a: {{{SERVICE}}}, b: {{{SERVICE}}}}}", "--ttl=10m")
    again = f"until {get('b')}; do usleep 50000; done"
    builds.json("snapshot", "g-b", "first")
    builds.json("rollback", "g-b", "first")
    assert builds.sh("a", again) == "b\n"
    builds.json("stop", "g-a", "g-b")
    for service in "b", "a":
        builds.json("resume", f"g-{service}")
    assert builds.sh("a", again) == "b\n"

    expiry = builds.json("set-ttl", "g-a", "2h")["expires_at"]
    assert builds.json("get", "g-b")["expires_at"] == expiry
    builds.json("stop", "g-b")
    resumed = builds.json("resume", "g-b")["expires_at"]
    assert (datetime.fromisoformat(resumed) - datetime.fromisoformat(expiry)).seconds < 5
    builds.json("set-ttl", "g-b", "1s")
    time.sleep(1.2)
    assert {it["state"] for it in builds.json("list")} == {"expired"}


def test_each_service_waits_for_what_it_depends_on(builds):
    builds.write(
        "FROM BASE_IMAGE\nHEALTHCHECK CMD test -e /up\n"
        "CMD usleep 300000; echo db >>/log/order; touch /up; sleep 600"
    )
    builds.up("""
x-logs: &logs {image: BASE_IMAGE, volumes: [log:/log]}
services:
  app:
    <<: *logs
    command: sh -c 'echo app >>/log/order; sleep 600'
    healthcheck: {test: [CMD, grep, app, /log/order], interval: 1h}
    depends_on: {migrate: {condition: service_completed_successfully}}
  migrate:
    <<: *logs
    command: sh -c 'echo migrate >>/log/order; test -e /tried || ! touch /tried'
    restart: on-failure
    depends_on: {db: {condition: service_healthy}}
  db: {build: ., volumes: [log:/log]}
volumes: {log: }
""")
    assert builds.sh("app", "cat /log/order") == "db\nmigrate\nmigrate\napp\n"


def test_an_unhealthy_service_says_why_it_was_restarted(builds):
    check = "healthcheck: {test: 'false', interval: 500ms}"
    command = "command: sh -c 'echo no config; exit 3', restart: always"
    status = builds.attempt_up(f"services: {{a: {{image: BASE_IMAGE, {command}, {check}}}}}")
    for part in "unhealthy", "restarted after it exited with 3", "no config":
        assert part in status["error"]["message"]


def test_a_command_is_started_again_as_its_policy_says(builds):
    builds.up("services: {a: {image: BASE_IMAGE, command: sleep 600, restart: always}}")
    first = builds.sh("a", "pidof sleep; killall sleep")
    assert builds.sh("a", "until pidof sleep; do usleep 20000; done") not in (first, None)
    [running] = [it for it in builds.json("processes", "g-a") if it["running"]]
    builds.json("kill", "g-a", running["process_id"])
    assert builds.sh("a", "usleep 600000; pidof sleep") is None


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ("healthcheck: {test: echo why; false, interval: 50ms}, command: sleep 9", "\n  why"),
        ("healthcheck: {test: 'false'}, command: sh -c 'echo why; exit 3'", "exited with 3\n  why"),
        ("healthcheck: {test: [CMD, missing]}, command: sleep 9", "health check cannot run"),
        ("command: missing", "missing"),
        ('build: {dockerfile_inline: "FROM BASE_IMAGE\\nRUN false"}', "line 2"),
        ("cap_add: [SYS_ADMIN]", "SYS_ADMIN"),
    ],
)
def test_a_group_comes_up_whole_or_not_at_all(builds, service, cause):
    error = builds.attempt_up(f"""
services:
  good: {{{SERVICE}, volumes: [v:/v]}}
  bad: {{image: "BASE_IMAGE:latest", volumes: [v:/v], {service}}}
volumes: {{v: }}
""")["error"]
    assert error["message"].startswith('the service "bad"') and cause in error["message"]
    assert builds.json("list") == builds.leftovers() == []


@pytest.mark.parametrize("signal", ["kill", "terminate"])
def test_a_group_leaves_nothing_when_its_creator_is_killed(builds, signal):
    never = "image: BASE_IMAGE, command: sleep 601, healthcheck: {test: 'false'}"
    text = f"services: {{a: {{{SERVICE}, volumes: [v:/v]}}, b: {{{never}, volumes: [v:/v]}}}}"
    builds.add(**{"compose.yaml": f"{text}\nvolumes: {{v: }}"})

    def runs():
        return subprocess.run(["pgrep", "-fx", "sleep 601"], check=False).returncode == 0

    with subprocess.Popen([*builds.program, "up", "--name=g", "-f", builds.context]) as up:
        while not runs():
            assert up.poll() is None
            time.sleep(0.02)
        getattr(up, signal)()
    while runs() or any(it["state"] == "ready" for it in builds.json("list")):
        time.sleep(0.02)
    if signal == "kill":
        assert len(builds.json("gc")["removed"]) == 2
    assert builds.json("list") == builds.leftovers() == []


def test_volumes_are_shared_and_start_with_the_images_files(builds):
    builds.write("FROM BASE_IMAGE\nRUN echo first >/home/app/file; chown app /home/app/file")
    group = builds.up("""
services:
  reader: {image: BASE_IMAGE, volumes: [shared:/data:ro], tmpfs: "/fast:size=1m"}
  writer: {build: ., user: app, volumes: [shared:/home/app, own:/tmp, /new/anonymous]}
volumes: {shared: , own: }
""")
    assert group["warnings"] == []
    assert builds.sh("writer", "echo second >>~/file; touch /tmp/own; ls /new") == "anonymous\n"
    assert builds.sh("reader", "cat /data/file; stat -c %u /data") == "first\nsecond\n1000\n"
    assert builds.sh("reader", "touch /data/more") is None
    assert builds.sh("reader", "head -c 2000000 /dev/zero >/fast/file") is None

    assert builds.json("snapshot", "g-writer")["omits"] == ["/home/app"]
    fork = builds.json("fork", "g-writer", "--name", "g-fork")
    assert "group" not in fork and "/home/app" in fork["warnings"][0]
    assert builds.sh("fork", "ls /tmp; cat ~/file") == "own\nfirst\n"
    builds.json("destroy", "g-writer")
    assert builds.sh("reader", "cat /data/file") == "first\nsecond\n"
    builds.json("destroy", "g-reader", "g-fork")
    assert builds.leftovers() == []


def test_a_bind_is_a_copy_and_one_at_the_working_directory_is_the_repo(builds):
    text = """
services:
  app: {image: BASE_IMAGE, working_dir: /app, volumes: [./src:/app, /app/deps]}
  other:
    image: BASE_IMAGE
    user: app
    volumes: ["./we[ird]*.conf:/etc/a.conf:ro", ./data:/data, ./missing:/missing]
    secrets: [key]
    configs: [{source: inline, target: /etc/inline, mode: 0440, gid: 1001}]
secrets: {key: {file: ./id_rsa}}
configs: {inline: {content: "port=${PORT:-80}"}}
"""
    files = {"src/main": "1", "src/deps/host": "", "data/old": "", "data/.env": "A=1"}
    builds.add(**files, **{"we[ird]*.conf": "conf ", "id_rsa": "key "})
    subprocess.run(["chown", "-R", "rig", builds.context], check=True)
    group = builds.up(text)
    assert "have a copy" in group["warnings"][0] and "data/.env" in group["warnings"][1]
    read = "cat /etc/a.conf /run/secrets/key /etc/inline; touch /data/new /missing/new; ls -A /data"
    assert builds.sh("other", read) == "conf key port=80new\nold\n"
    assert not [*builds.context.glob("data/new"), *builds.context.glob("missing")]

    assert builds.sh("app", "echo 2 >main; ls deps") == ""
    builds.json("apply", "g-app")
    assert (builds.context / "src/main").read_text() == "2\n"
    assert (builds.context / "src/deps/host").exists()


def test_files_are_merged_with_their_variables_and_none_of_the_callers(builds, monkeypatch):
    monkeypatch.setenv("OF_THE_CALLER", "secret")
    monkeypatch.setenv("PASSED", "passed")
    text = """
include: [more/compose.yaml]
services:
  a:
    extends: {file: more/base.yaml, service: base}
    env_file: [vars, {path: absent, required: false}]
    environment: [DOTENV=$WORD, PASSED, LEAK=$OF_THE_CALLER, "DOLLAR=$$WORD", VERSION=1]
    user: app
  unused: {image: BASE_IMAGE, profiles: [debug], privileged: true}
"""
    files = {
        ".env": "WORD=dotenv\n",
        "vars": "FILE=file\nDOTENV=loses\n",
        "more/base.yaml": "services: {base: {image: BASE_IMAGE, env_file: own}}",
        "more/own": "BASE_FILE=base",
        "more/.env": "WORD=loses\nOWN=included",
        "more/compose.yaml": "services: {b: {image: BASE_IMAGE, environment: {SAW: $WORD $OWN}}}",
        "compose.override.yaml": "services: {a: {environment: {VERSION: 3.10}, user: !reset ~}}",
    }
    typed = {name: "\ufeff" + it.replace("\n", "\r\n") for name, it in files.items()}
    group = builds.up(text.replace("  ", "\t"), "--env=PASSED", **typed)
    [warning] = group["warnings"]
    assert "OF_THE_CALLER" in warning and len(group["services"]) == 2
    said = builds.sh("a", "echo $DOTENV $PASSED [$LEAK] $DOLLAR $FILE $BASE_FILE $VERSION $(id -u)")
    assert said == "dotenv passed [] $WORD file base 3.10 0\n"
    assert builds.sh("b", "echo $SAW") == "dotenv included\n"


def test_limits_are_the_files_within_the_profiles(builds):
    service = "image: BASE_IMAGE, mem_limit: 0.5gb, shm_size: 2m, pids_limit: 500, cpu_shares: 2"
    group = builds.up(f"services: {{a: {{{service}, ports: ['80']}}}}", "--set=limits.pids=99")
    limits = group["services"][0]["enforced"]["limits"]
    assert (limits["memory"], limits["shm"], limits["pids"]) == (512 << 20, 2 << 20, 99)
    assert "not published" in group["warnings"][0] and "cpu_shares" in group["warnings"][1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("privileged: true", "`privileged`"),
        ("devices: [/dev/null]", "`devices`"),
        ("cap_drop: [ALL]", "`services.a.cap_drop`"),
        ("healthcheck: {tests: x}", "`services.a.healthcheck.tests`"),
        ("deploy: {replicas: 2}", "replicas: 2"),
        ("network_mode: 'service:b'", "service:b"),
        ("network_mode: host", "the host's network"),
        ("networks: [missing]", 'no network "missing"'),
        ('hostname: "a\\n192.0.2.9 b"', "cannot be a host's name"),
        ("depends_on: [a]", "in a circle"),
        ("extends: a", "in a circle"),
        ("mem_limit: much", "services.a.mem_limit"),
        ("volumes: ['../outside:/x']", "outside its folder"),
        ("volumes: ['./link:/x']", "outside its folder"),
        ("volumes: ['./up/outside:/x']", "outside its folder"),
        ("env_file: link", "outside its folder"),
        ("extends: {file: link, service: b}", "outside its folder"),
        ("build: ./up", "outside its folder"),
        ("build: {dockerfile: ../outside}", "outside its folder"),
        ("secrets: [s]}}\nsecrets: {s: {file: link", "outside its folder"),
        ("}}\ninclude: [link]\nx-a: {a: {", "outside its folder"),
        ("}}\ninclude: [compose.yaml]\nx-a: {a: {", "in a circle"),
        ("volumes: ['./.aws:/x']", "a folder of credentials"),
        ("env_file: .aws/credentials", "a folder of credentials"),
        ("build: {context: sub, dockerfile: ../Linked}", "outside its folder"),
        ("volumes: [{type: bind, source: ./missing, target: /x}]", "missing"),
        ("}, b: {image: 'oci:/tmp'", "cannot name a file"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(builds, fields, cause):
    (builds.folder / "outside").write_text("A=1")
    builds.add(**{".aws/credentials": "A=1"})
    for name, target in {"link": "../outside", "Linked.dockerignore": "link", "up": ".."}.items():
        (builds.context / name).symlink_to(target)
    error = builds.attempt_up(f"services: {{a: {{image: BASE_IMAGE, {fields}}}}}")["error"]
    assert cause in error["message"]
    assert builds.leftovers() == []


def test_a_volume_cannot_take_the_place_of_the_devices(builds):
    builds.write("FROM BASE_IMAGE\nRUN ln -s /dev /data", **{"devices/null": ""})
    status = builds.attempt_up("services: {a: {build: ., volumes: [./devices:/data:ro]}}")
    assert "a volume cannot cover /dev" in status["error"]["message"]


def test_a_bind_hides_the_images_files_but_not_a_volume_within_it(builds):
    builds.write(
        "FROM BASE_IMAGE\nWORKDIR /app/web/deps\nRUN touch kept ../stale ../../stale\nWORKDIR /app"
    )
    builds.add(**{"src/main": "", "config/master.key": "", "config/routes": ""})
    (builds.context / "same").symlink_to("config")
    builds.up("""
services:
  app: {build: ., volumes: [./src:/app, /app/web/deps, ./config:/config]}
  other:
    image: BASE_IMAGE
    network_mode: bridge
    volumes: [{type: bind, source: ./same, target: /config}]
""")
    assert (
        builds.sh("app", "touch /config/new; find . -type f | sort") == "./main\n./web/deps/kept\n"
    )
    assert (
        builds.sh("other", "ls /config /sys/class/net")
        == "/config:\nnew\nroutes\n\n/sys/class/net:\nlo\n"
    )


def test_the_profile_grants_a_path_outside(builds):
    (builds.folder / "outside").write_text("granted")
    text = "services: {a: {image: BASE_IMAGE, volumes: ['../outside:/x:ro']}}"
    assert builds.up(text, "--set=group.allow_host_paths=true")["warnings"] == []
    assert builds.sh("a", "cat /x") == "granted"


@pytest.mark.parametrize(("is_root", "ids"), [(True, "range"), (True, "single"), (False, "single")])
def test_a_group_comes_up_for_root_and_with_one_id(builds, is_root, ids):
    if is_root:
        builds.become_root()
    text = f"services: {{a: {{{SERVICE}, volumes: [v:/v]}}, b: {{{SERVICE}, volumes: [v:/v]}}}}"
    builds.up(f"{text}\nvolumes: {{v: }}", f"--set=ids={ids}", "--network=internet")
    assert builds.sh("a", f"{get('b')} >/v/got") == ""
    assert builds.sh("b", "cat /v/got") == "b\n"
    builds.json("down", "g")
    assert builds.leftovers() == []
