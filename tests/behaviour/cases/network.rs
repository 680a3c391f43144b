//! The allowlist, host ports and forwards, against servers that the cases start on loopback.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Child;

use super::background::sees;
use crate::harness::*;

cases! {
    curl_pip_and_git_work_with_no_caller_attached: Gateway & NoNetwork,
    a_refusal_names_the_fix_and_is_audited: Gateway & NoNetwork,
    bad_requests_disturb_no_other: Gateway & NoNetwork,
    an_allowlist_can_be_for_setup_alone: Gateway & NoNetwork & SetupNetwork,
    the_network_changes_for_the_owner_alone_and_a_fork_inherits_it: Gateway & NoNetwork,
    a_host_port_and_no_other_appears_inside: Gateway,
    the_proxy_gives_way_to_a_host_port: Gateway & NoNetwork,
    the_gateway_ends_with_a_create_that_fails: Gateway & NoNetwork,
    a_forward_reaches_either_family_until_it_is_closed,
    a_stalled_tunnel_holds_up_nothing,
}

/// A web server on the host's loopback, plain and with TLS, that has a page, a wheel and a git repo.
struct Web {
    _server: Child,
    plain: u16,
    tls: u16,
}

impl Web {
    async fn start(t: &Fixture) -> Result<Self> {
        std::fs::write(t.path("web.py"), include_str!("../scripts/web.py"))?;
        let mut server = t.shell("exec python3 web.py").stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await?;
        let [plain, tls] = serde_json::from_str(&line.context("the server did not start")?)?;
        Ok(Self { _server: server, plain, tls })
    }

    /// With these listed, the proxy leads to the host's loopback and not back to the sandbox's.
    fn allowlist(&self) -> Value {
        json!([self.plain, self.tls].map(|port| format!("127.0.0.1:{port}")))
    }
}

async fn the_gateway_ends_with_a_create_that_fails(t: &Fixture) -> Result<()> {
    let has_gateway = || {
        let wanted = format!("\0gateway\0{}/", t.broker.state_dir().display());
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let mut lines = processes.flat_map(|it| std::fs::read_to_string(it.path().join("cmdline")));
        lines.any(|line| line.contains(&wanted))
    };
    let with_setup = |argv: &[&str]| {
        let network = json!({"mode": "allowlist", "allow": ["example.invalid"]});
        t.create().overrides(json!({"network": network, "setup": [argv]})).detach(true)
    };
    fails(with_setup(&["false"]).await, ErrorCode::SetupFailed);
    eventually("the gateway ended", async || Ok(!has_gateway())).await?;

    let has_started = async {
        while !has_gateway() {
            tokio::time::sleep(secs(0.001)).await;
        }
    };
    fails(with_setup(&["sleep", "600"]).cancel_on(has_started).await, ErrorCode::Cancelled);
    eventually("the gateway ended", async || Ok(!has_gateway())).await
}

/// Without this, programs would not ask the proxy for 127.0.0.1.
const ALL_BY_PROXY: &str = "set -e; unset no_proxy NO_PROXY;";

async fn curl_pip_and_git_work_with_no_caller_attached(t: &Fixture) -> Result<()> {
    let web @ Web { plain, tls, .. } = &Web::start(t).await?;
    let allow = format!("network.allow={}", web.allowlist());
    let status = t
        .cli("create", &["--repo", "trust", "--set", "network.mode=allowlist", "--set", &allow])
        .json()
        .await?;
    assert_eq!(status["enforced"]["network"], "allowlist");
    let (id, site) = (status["sandbox_id"].as_str().unwrap(), format!("https://127.0.0.1:{tls}"));
    let script = format!(
        "{ALL_BY_PROXY} sleep 0.3; curl -fsS http://127.0.0.1:{plain}/page; curl -fsS --cacert ca.pem {site}/page
         python3 -m pip download -q --disable-pip-version-check --cert ca.pem --index-url {site}/simple demo; ls *.whl
         git -c http.sslCAInfo=ca.pem clone -q {site}/repo.git; cat repo/file
         curl -s --noproxy '*' http://127.0.0.1:{plain}/page || echo not direct"
    );
    t.cli("spawn", &[id, "--", "sh", "-c", &script]).succeed().await?;
    let sandbox = t.broker.attach(id, Default::default())?;
    let result = sandbox.processes().await?[0].wait().await?.check()?;
    assert_eq!(result.stdout_text(), "hello\nhello\ndemo-1-py3-none-any.whl\ncloned\nnot direct\n");

    let gateways =
        async || t.shell(&format!("pgrep -cf 'gatewa[y] .*{id}' || true")).succeed().await;
    assert_eq!(gateways().await?, "1\n");
    sandbox.destroy().await?;
    eventually("the gateway ended", async || Ok(gateways().await? == "0\n")).await
}

async fn a_refusal_names_the_fix_and_is_audited(t: &Fixture) -> Result<()> {
    let Web { plain, tls, _server } = Web::start(t).await?;
    let sandbox = t
        .create()
        .overrides(
            json!({"network": {"mode": "allowlist", "allow": [format!("127.0.0.1:{plain}")]}}),
        )
        .await?;
    let get =
        async |url: &str| sh(&sandbox, &format!("{ALL_BY_PROXY} curl -si {url} || true")).await;
    let said = get("https://unlisted.invalid/").await?;
    assert!(
        said.starts_with("HTTP/1.1 403 ")
            && said.contains(r#"add "unlisted.invalid" to network.allow"#),
        "{said}"
    );
    let said = get(&format!("http://127.0.0.1:{tls}/")).await?;
    assert!(said.contains(&format!("add {tls} to network.host_ports")), "{said}");
    assert!(get(&format!("http://127.0.0.1:{plain}/page")).await?.ends_with("hello\n"));
    let failed = sandbox.exec(["curl", "https://unlisted.invalid/"]).await?.check().unwrap_err();
    assert!(failed.message().contains("; unlisted.invalid:443 is not allowed; add"), "{failed}");

    // A flood of refusals fills no disk.
    sh(&sandbox, "curl -s 'http://unlisted.invalid:[1000-1300]/' >/dev/null").await?;
    let audit = t.broker.audit(sandbox.id()).await?;
    let refused: Vec<_> = audit
        .into_iter()
        .filter(|it| it.outcome == "not_granted")
        .filter_map(|it| it.destination)
        .collect();
    assert_eq!(
        (refused.len(), &*refused[0], &*refused[100]),
        (101, "unlisted.invalid:443", "(others)")
    );
    fails(
        t.create().set("network.allow", r#"["https://a.org/path"]"#).await,
        ErrorCode::InvalidProfile,
    );
    Ok(())
}

async fn bad_requests_disturb_no_other(t: &Fixture) -> Result<()> {
    let web = Web::start(t).await?;
    let sandbox = t
        .create()
        .overrides(json!({"network": {"mode": "allowlist", "allow": web.allowlist()}}))
        .await?;
    let script = r#"
import os, socket, sys
def ask(request):
    proxy = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rsplit(":", 1)[1])))
    proxy.sendall(request)
    return proxy
silent = [ask(b"GET http://") for _ in range(20)]
tunnel = ask(b"CONNECT 127.0.0.1:%b HTTP/1.1\r\n\r\n" % sys.argv[1].encode())
for request in b"\x16\x03\x01\0", b"GET / HTTP/1.1\r\n\r\n", b"GET http://a/" + b"a" * 3_000_000:
    print(ask(request).makefile().read().split()[1], end=" ")
tunnel.sendall(b"GET /page HTTP/1.0\r\n\r\n")
print(tunnel.makefile().read().split()[-1])
"#;
    let result = sandbox.exec(["python3", "-c", script, &web.plain.to_string()]).await?.check()?;
    assert_eq!(result.stdout_text(), "400 400 431 hello\n");
    Ok(())
}

async fn an_allowlist_can_be_for_setup_alone(t: &Fixture) -> Result<()> {
    let web = Web::start(t).await?;
    let fetch = format!("{ALL_BY_PROXY} curl -fsSO http://127.0.0.1:{}/page", web.plain);
    let profile = json!({"setup": [["sh", "-c", fetch]], "network": {"setup_mode": "allowlist", "allow": web.allowlist()}});
    let sandbox = t.create().overrides(profile).await?;
    assert_eq!(sh(&sandbox, "cat page; env | grep -ci _proxy || true").await?, "hello\n0\n");
    assert!(
        !sandbox.exec(["sh", "-c", &fetch]).env("http_proxy", "http://127.0.0.1:3128").await?.ok()
    );
    Ok(())
}

async fn the_network_changes_for_the_owner_alone_and_a_fork_inherits_it(t: &Fixture) -> Result<()> {
    let web = Web::start(t).await?;
    let fetch = ["sh", "-c", &format!("{ALL_BY_PROXY} curl -fsS 127.0.0.1:{}/page", web.plain)];
    let sandbox = t.create().await?;
    assert!(!sandbox.exec(fetch).await?.ok());
    sandbox.grant("ann").await?;
    let entry = format!("127.0.0.1:{}", web.plain);
    fails(sandbox.as_member("ann")?.set_network().allow([&entry]).await, ErrorCode::NotGranted);

    let enforced = sandbox.set_network().allow([&entry]).await?.enforced;
    assert_eq!((enforced.network.as_str(), enforced.allow), ("allowlist", vec![entry.clone()]));
    let fork = sandbox.fork().await?;
    assert!(sandbox.exec(fetch).await?.ok());
    sandbox.set_network().deny(entry).await?;
    assert!(!sandbox.exec(fetch).await?.ok());
    assert_eq!(fork.exec(fetch).await?.stdout_text(), "hello\n");
    Ok(())
}

async fn the_proxy_gives_way_to_a_host_port(t: &Fixture) -> Result<()> {
    let network = json!({"allow": ["example.invalid"], "host_ports": [3128]});
    let sandbox = t.create().overrides(json!({ "network": network })).await?;
    assert_eq!(sh(&sandbox, "echo $http_proxy").await?, "http://127.0.0.1:3129\n");
    Ok(())
}

async fn a_host_port_and_no_other_appears_inside(t: &Fixture) -> Result<()> {
    let Web { plain, tls, _server } = Web::start(t).await?;
    let closed = ["none", "allowlist"].into_iter().filter(|_| t.can(Capability::NoNetwork));
    for mode in closed.chain(["open"]) {
        let sandbox =
            t.create().overrides(json!({"network": {"mode": mode, "host_ports": [plain]}})).await?;
        assert_eq!(
            sh(&sandbox, &format!("curl -fsS http://localhost:{plain}/page")).await?,
            "hello\n"
        );
        if mode != "open" && t.can(Capability::Isolation) {
            assert_eq!(
                sandbox
                    .exec(["curl", "-k", &format!("https://localhost:{tls}/page")])
                    .await?
                    .exit_code,
                Some(7)
            );
        }
    }
    Ok(())
}

/// Starts a server inside that sends back all that it is sent, and gives its port.
pub async fn echo_server(sandbox: &Sandbox, address: &str) -> Result<u16> {
    let script = r#"
import socket, sys, threading
server = socket.create_server((sys.argv[1], 0), family=socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
print(server.getsockname()[1], flush=True)
def echo(peer):
    with peer:
        while data := peer.recv(65536):
            peer.sendall(data)
while True:
    threading.Thread(target=echo, args=server.accept()[:1]).start()
"#;
    Ok(sees(&sandbox.spawn(["python3", "-c", script, address]).merge_stderr(true).await?, "\n")
        .await?
        .trim()
        .parse()?)
}

async fn echoed(port: u16, bytes: &[u8]) -> Result<Vec<u8>> {
    let (mut socket, mut back) = (TcpStream::connect(("127.0.0.1", port)).await?, Vec::new());
    let (mut reader, mut writer) = socket.split();
    tokio::try_join!(
        async { writer.write_all(bytes).await.and(writer.shutdown().await) },
        reader.read_to_end(&mut back)
    )?;
    Ok(back)
}

async fn a_forward_reaches_either_family_until_it_is_closed(t: &Fixture) -> Result<()> {
    let (sandbox, bytes) = (t.create().await?, pattern(5 << 20));
    let has_ipv6 =
        sh(&sandbox, "cat /proc/net/if_inet6 2>/dev/null || true").await?.contains(" lo");
    for address in ["127.0.0.1"].into_iter().chain(has_ipv6.then_some("::1")) {
        let forward = sandbox.forward(echo_server(&sandbox, address).await?).await?;
        let (first, second) = tokio::try_join!(
            echoed(forward.host_port(), &bytes),
            echoed(forward.host_port(), b"x")
        )?;
        assert!(first == bytes && second == b"x");
        forward.close();
        assert!(TcpStream::connect(("127.0.0.1", forward.host_port())).await.is_err());
    }

    let taken = TcpListener::bind("127.0.0.1:0").await?;
    fails(
        sandbox.forward(80).host_port(taken.local_addr()?.port()).await,
        ErrorCode::AlreadyExists,
    );
    let mut verb = t.cli(
        "forward",
        &[sandbox.id().as_str(), &echo_server(&sandbox, "127.0.0.1").await?.to_string()],
    );
    let (mut verb, mut said) = (verb.stdout(Stdio::piped()).spawn()?, Vec::new());
    BufReader::new(verb.stdout.take().unwrap()).read_until(b'}', &mut said).await?;
    assert_eq!(
        echoed(serde_json::from_slice::<Value>(&said)?["host_port"].as_u64().unwrap() as u16, b"x")
            .await?,
        b"x"
    );
    sandbox.destroy().await?;
    assert!(verb.wait().await?.success());
    Ok(())
}

async fn a_stalled_tunnel_holds_up_nothing(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let port = sandbox.forward(echo_server(&sandbox, "127.0.0.1").await?).await?.host_port();
    // It sends and never reads, so every buffer on the way fills, and then it has to wait.
    let (mut flood, chunk, mut sent) =
        (TcpStream::connect(("127.0.0.1", port)).await?, pattern(1 << 20), 0);
    while tokio::time::timeout(secs(0.5), flood.write_all(&chunk)).await.is_ok() {
        sent += 1;
        assert!(sent < 200, "something holds all that was sent");
    }
    sh(&sandbox, "true").await?;
    assert_eq!(echoed(port, b"x").await?, b"x");
    Ok(())
}
