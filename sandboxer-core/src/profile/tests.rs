use serde_json::json;

use super::*;
use crate::{Error, ErrorCode};

fn load(bytes: impl AsRef<[u8]>, overrides: Vec<Override>) -> Result<Profile> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("p.toml"), bytes).unwrap();
    Profile::load(Some(&dir.path().join("p.toml")), overrides, &["namespace", "bwrap"])
}

fn set(key: &str, value: &str) -> Override {
    Override::Typed(key.into(), value.into())
}

fn mistake(text: &str, overrides: Vec<Override>) -> Error {
    let error = load(text, overrides).unwrap_err();
    assert_eq!(error.code(), ErrorCode::InvalidProfile);
    error
}

#[test]
fn a_profile_saved_elsewhere_reads_as_its_clean_twin() {
    let clean = "ttl = \"5m\"\n[env]\nA = '''\nx\ny'''\n[exec]\nmax_output = \"512MB\"\n";
    let typed = clean.replace("5m", "5 min").replace("512MB", "512 MB").replace('\n', "\r\n");
    let utf16: Vec<u8> =
        format!("\u{feff}{typed}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = load(clean, vec![]).unwrap();
    assert_eq!((expected.ttl.as_secs(), expected.exec.max_output), (300, 512_000_000));
    for twin in [format!("\u{feff}{typed}").into_bytes(), utf16] {
        assert_eq!(load(twin, vec![]).unwrap().to_toml(), expected.to_toml());
    }
}

#[test]
fn a_mistake_gives_its_line_and_the_nearest_valid_word() {
    for (text, expected) in [
        (
            "\n\nbakend = 1",
            "line 3: bakend: unknown key \"bakend\"; the nearest valid one is `backend`",
        ),
        (
            "[exec]\n\ntimout = 3",
            "line 3: exec.timout: unknown key \"timout\"; the nearest valid one is `timeout`",
        ),
        (
            "[network]\nmode = 'opn'",
            "line 2: network.mode: unknown value \"opn\"; the nearest valid one is `open`",
        ),
        (
            "backend = 'bwarp'",
            "line 1: backend: unknown backend \"bwarp\"; the nearest valid one is `bwrap`",
        ),
        ("\nttl = 'soon'", "line 2: ttl: \"soon\" is not a duration"),
        ("ttl = '2d'", "line 1: ttl: is longer than max_ttl, which is 24h"),
        (
            "setup = ['make deps']",
            "line 1: setup: expected a list of commands, each a list of arguments",
        ),
        (
            "[exec]\nmax_concurrent = -1",
            "line 2: exec.max_concurrent: expected a whole number, found integer `-1`",
        ),
        (
            "read_only = ['lib']",
            "line 1: read_only: \"lib\" must start with / or ~/ and hold no ..",
        ),
        (
            "network.allow = ['localhost:8000']",
            "line 1: network.allow: \"localhost:8000\" is the sandbox",
        ),
        ("[network]\nmode = 'none'\nallow = ['a.org']", "line 3: network.allow: has no effect"),
        ("network.proxy = 'socks5://a.org'", "line 1: network.proxy: must be an http:// proxy"),
        ("allow_unisolated = true", "line 1: allow_unisolated: unknown key"),
        ("\nttl = 5 min", "p.toml, line 2: "),
    ] {
        let error = mistake(text, vec![]);
        assert!(error.message().contains(expected), "{error}");
    }
    assert!(mistake("ttl =\u{a0}'1h'", vec![]).hint().unwrap().contains("special space"));
    let error = mistake("ttl = '1h'", vec![set("ttl", "soon")]);
    assert_eq!(error.message(), "an override: ttl: \"soon\" is not a duration");
}

#[test]
fn allow_implies_an_allowlist_unless_it_is_for_setup_or_is_switched_off() {
    let mode = |more: &str, overrides| {
        load(format!("[network]\nallow = ['a.org']\n{more}"), overrides)
            .unwrap()
            .network
            .mode
            .as_str()
    };
    assert_eq!(mode("", vec![]), "allowlist");
    assert_eq!(mode("mode = 'internet'", vec![]), "internet");
    assert_eq!(mode("setup_mode = 'allowlist'", vec![]), "none");
    assert_eq!(mode("", vec![set("network.mode", "none")]), "none");
}

#[test]
fn overrides_merge_key_by_key() {
    let file = "image = 'a'\nuser = 'b'\n[exec]\ntimeout = 5\nmax_concurrent = 3\n[env]\nA = 1";
    let overrides = vec![
        Override::Tables(json!({"exec": {"timeout": 0.25}, "user": null, "backend": "ext.bwrap"})),
        set("env.B", "[1]"),
        set("image", "20.10"),
        set("workspace.exclude", r#"["target"]"#),
        set("exec.max_background", "2"),
    ];
    let profile = load(file, overrides).unwrap();
    assert_eq!((profile.exec.timeout.as_millis(), profile.exec.max_concurrent), (250, 3));
    assert_eq!((profile.exec.max_background, profile.backend.as_str()), (2, "bwrap"));
    assert_eq!((profile.image.as_deref(), profile.user), (Some("20.10"), None));
    assert_eq!(profile.env, [("A".into(), "1".into()), ("B".into(), "[1]".into())].into());
    assert_eq!(profile.workspace.exclude, ["target"]);
}

#[test]
fn text_is_kept_as_it_was_written() {
    let file = "image = 20.10\nsetup = [['use', 3.10]]\n\
        [env]\nA = 3.10\nB = 0o22\nC = 1_000\nD = inf\nE = 2026-01-02\nF = true";
    let overrides = vec![
        set("env.G", r#""/x:$PATH""#),
        set("env.H", r"'C:\dir'"),
        set("env.I", r#""a" "b""#),
        set("env.J", " 3.10"),
        set("env", "{K = 1.50}"),
    ];
    let profile = load(file, overrides).unwrap();
    let expected = json!({
        "A": "3.10", "B": "0o22", "C": "1_000", "D": "inf", "E": "2026-01-02", "F": "true",
        "G": "/x:$PATH", "H": r"C:\dir", "I": r#""a" "b""#, "J": " 3.10", "K": "1.50",
    });
    assert_eq!(json!(profile.env), expected);
    assert_eq!(json!([profile.image, profile.setup]), json!(["20.10", [["use", "3.10"]]]));

    let error = mistake("", vec![Override::Tables(json!({"env": {"V": 3.10}}))]);
    assert!(error.message().contains("quote it"), "{error}");
    assert!(mistake("ttl = inf", vec![]).message().contains("not a duration"));
}

#[test]
fn a_backend_reads_its_own_table() {
    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Settings {
        program: Option<String>,
    }
    let read = |text| load(text, vec![]).unwrap().settings::<Settings>("bwrap");
    assert_eq!(read("[bwrap]\nprogram = 'x'").unwrap().program.as_deref(), Some("x"));
    assert_eq!(read("").unwrap().program, None);
    let error = read("[bwrap]\nprogramme = 'x'").unwrap_err();
    assert!(error.message().contains("line 2: bwrap.programme: unknown key"), "{error}");
}

#[test]
fn a_written_profile_reads_back() {
    let text = "setup = [['a', 'b']]\n[limits]\nmemory = '64m'\ncpus = 0.5\n[bwrap]\nprogram = 'x'";
    let written = load(text, vec![]).unwrap().to_toml();
    assert!(written.contains("memory = 67108864") && written.contains("[bwrap]"), "{written}");
    assert_eq!(load(&written, vec![]).unwrap().to_toml(), written);
}

#[test]
fn every_example_is_a_valid_profile() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/profiles");
    let broker = crate::Broker::builder().state_dir("/nonexistent").build().unwrap();
    let backends = folder
        .read_dir()
        .unwrap()
        .map(|file| broker.profile(file.unwrap().path()).unwrap().backend);
    assert!(backends.count() >= 3);
}

#[test]
fn a_saved_profile_that_cannot_be_read_is_reported() {
    let load = |saved: SavedProfile| saved.load(Vec::new(), &[], |_, _| true);
    assert!(load(SavedProfile::new("p", &Profile::default())).is_ok());
    // TOML has no null.
    let saved = json!({ "name": "p", "keys": { "ttl": "5m", "env": { "A": null } } });
    let error = load(serde_json::from_value(saved).unwrap()).unwrap_err();
    assert_eq!(error.code(), crate::ErrorCode::StateCorrupt);
}

#[test]
fn a_profile_as_people_type_it_reads_as_its_clean_twin() {
    let clean = r#"backend = "bwrap"
        setuid = true
        toolchains = ["rust"]
        env.Name = "Value"
        exec = {max_concurrent = 2, when_busy = "wait", timeout = "3650d"}
        limits.cpus = 2
        network = {mode = "internet", allow = ["example.org", "example.com", "*.example.com", "a.org:8"]}
        mounts = [{source = "/a", target = "~/b", mode = "read_write"}, {source = "/c", mode = "layered"}]"#;
    let typed = r#"Backend = "BWrap"
        setuid = "True"
        toolchains = "Rust"
        ENV.Name = "Value"
        exec = {Max-Concurrent = "2", when_busy = "WAIT", timeout = "never"}
        limits.cpus = "2"
        network = "Internet"
        mounts = ["/a:~/b:rw", {Source = "/c", mode = "Layered"}]"#;
    let allow =
        set("network.allow", r#"["https://example.org/", ".example.com", "http://a.org:8"]"#);
    assert_eq!(load(typed, vec![allow]).unwrap().to_toml(), load(clean, vec![]).unwrap().to_toml());
    for (text, expected) in [
        ("network = 'off'", "line 1: network.mode: unknown value \"off\""),
        ("ttl = 1\nTTL = 2", "ttl: is there twice, in two spellings"),
        ("network.allow = 'https://a.org/only/this'", "with an optional port"),
    ] {
        let error = mistake(text, vec![]);
        assert!(error.message().ends_with(expected), "{error}");
    }
}
