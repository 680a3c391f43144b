//! The host's folders and toolchains inside, and what an ordinary Linux has.

use crate::harness::*;

cases! {
    each_mode_of_a_mount_decides_where_a_write_goes: HostPaths,
    a_layered_mount_keeps_its_writes_over_a_stop: HostPaths,
    a_mount_that_is_missing_or_shows_a_secret_is_refused_by_name: HostPaths,
    a_toolchain_shows_its_programs_and_caches_and_no_token: HostPaths,
    a_login_that_the_host_saves_in_a_toolchain_later_stays_hidden: HostPaths,
    a_program_that_only_the_host_has_names_the_flag: HostPaths,
    a_link_of_the_workloads_neither_moves_a_mount_nor_stops_a_resume: HostPaths,
    a_link_on_the_way_to_a_mount_is_left_out_of_a_fork_by_name: HostPaths,
    a_link_on_the_way_to_a_mount_is_left_out_of_a_rollback_by_name: HostPaths,
    a_tilde_is_the_home_folder: HostPaths,
    another_owner_is_refused_as_on_a_host: HostPaths,
    programs_find_the_processors: HostPaths,
    a_guest_that_may_send_no_signal_does_not_start: HostPaths,
}

async fn each_mode_of_a_mount_decides_where_a_write_goes(t: &Fixture) -> Result<()> {
    for (mode, inside, outside) in
        [("ro", "old\n", "old\n"), ("layered", "new\n", "old\n"), ("rw", "new\n", "new\n")]
    {
        let folder = t.folder(mode, "echo old >file").await?;
        let mount = format!("{}:~/data:{mode}", folder.display());
        let sandbox = t.create().overrides(json!({ "mounts": [mount] })).await?;
        assert_eq!(sh(&sandbox, "(echo new >~/data/file); cat ~/data/file").await?, inside);
        assert_eq!(std::fs::read_to_string(folder.join("file"))?, outside, "{mode}");
    }
    Ok(())
}

async fn a_layered_mount_keeps_its_writes_over_a_stop(t: &Fixture) -> Result<()> {
    let cache = t.folder("cache", "mkdir deep; touch deep/old").await?;
    let mount = json!({"source": cache, "target": "/cache", "mode": "layered"});
    let sandbox = t.create().overrides(json!({ "mounts": [mount] })).await?;
    sh(&sandbox, "mv /cache/deep/old /cache/deep/new").await?;
    assert!(sandbox.snapshot().await?.omits.contains(&"/cache".into()));
    sandbox.stop().await?;
    sandbox.resume().await?;
    assert_eq!(sh(&sandbox, "ls /cache/deep").await?, "new\n");
    assert!(cache.join("deep/old").exists());
    Ok(())
}

async fn a_mount_that_is_missing_or_shows_a_secret_is_refused_by_name(t: &Fixture) -> Result<()> {
    let keys = t.folder("keys", "mkdir .ssh").await?;
    let state = t.broker.state_dir();
    for (source, cause) in [
        (t.path("missing"), "missing"),
        (keys, ".ssh"),
        (state.into(), "state directory"),
        (state.join("sandboxes"), "state directory"),
    ] {
        t.create().await?.destroy().await?;
        let mount = json!({"source": source, "target": "/data"});
        let refused = t.create().overrides(json!({ "mounts": [mount] })).await;
        let error = fails(refused, ErrorCode::InvalidProfile);
        assert!(error.message().contains(cause), "{error}");
    }
    Ok(())
}

/// A home folder as the installers leave it. Each program only says its name.
const HOME: &str = r#"
    program() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\necho %s\n' "$2" >"$1"; chmod 755 "$1"; }
    file() { mkdir -p "$(dirname "$1")"; echo "$2" >"$1"; }
    node=.nvm/versions/node/v22.1.0
    program .cargo/bin/cargo ours-cargo; program .cargo/bin/uv ours-uv; program $node/bin/node ours-node
    mkdir -p $node/lib/node_modules
    for cache in .cargo/registry .npm/_cacache .m2/repository go/pkg/mod .cache/pip; do file $cache/package warm; done
    for secret in .cargo/credentials.toml .npmrc .npm/_logs/log $node/etc/npmrc .m2/settings.xml .netrc \
      .pyenv/versions/conda/envs/one/pip.conf .pyenv/.git/config go/pkg/mod/cache/vcs/config; do
      file $secret hunter2
    done
    file .cargo/config.toml '[registries.own]
index = "sparse+https://crates.example/"
token = "hunter2"
[registries.other]
index = "sparse+https://me:hunter2@crates.example/"'
    chmod -R a+rX .
"#;

async fn a_toolchain_shows_its_programs_and_caches_and_no_token(t: &Fixture) -> Result<()> {
    let home = t.folder("home", HOME).await?;
    let script = r#"cargo; node; grep -rl hunter2 "$0"; grep -c crates.example "$CARGO_HOME/config.toml"
        for cache in "$CARGO_HOME/registry" "$npm_config_cache/_cacache" "$MAVEN_USER_HOME/repository" \
          "$GOMODCACHE" "$PIP_CACHE_DIR"; do cat "$cache/package"; echo spoilt >"$cache/package"; done"#;
    let path =
        format!("{0}/.nvm/versions/node/v22.1.0/bin:{0}/.cargo/bin:/usr/bin:/bin", home.display());
    for _round in 0..2 {
        let mut run = t.cli("run", &["--toolchain", "auto", "--", "sh", "-c", script]);
        run.arg(&home).env("HOME", &home).env("PATH", &path);
        let theirs = "CARGO_HOME RUSTUP_HOME GOPATH GOMODCACHE PYENV_ROOT XDG_CACHE_HOME PIP_CACHE_DIR npm_config_cache";
        for name in theirs.split(' ') {
            run.env_remove(name);
        }
        assert_eq!(
            run.succeed().await?,
            format!("ours-cargo\nours-node\n1\n{}", "warm\n".repeat(5))
        );
    }
    Ok(())
}

async fn a_login_that_the_host_saves_in_a_toolchain_later_stays_hidden(t: &Fixture) -> Result<()> {
    let script = r#"mkdir -p versions/3.1/bin versions/3.1/envs/one/bin; cd versions; ln -s 3.1/envs/one one
        echo old >3.1/pip.conf; echo python >one/bin/python; chmod -R a+rX .."#;
    let pyenv = t.folder("pyenv", script).await?;
    let status =
        t.cli("create", &["--toolchain", "python"]).env("PYENV_ROOT", &pyenv).json().await?;
    let sandbox = t.broker.attach(status["sandbox_id"].as_str().unwrap(), Default::default())?;
    for version in ["3.1", "one"].map(|name| pyenv.join("versions").join(name)) {
        std::fs::write(pyenv.join("saved"), "hunter2")?;
        std::fs::rename(pyenv.join("saved"), version.join("pip.conf"))?;
    }
    let look = r#"cd "$PYENV_ROOT/versions"; cat one/bin/python; find . -name pip.conf"#;
    assert_eq!(sh(&sandbox, look).await?, "python\n");
    Ok(())
}

async fn a_program_that_only_the_host_has_names_the_flag(t: &Fixture) -> Result<()> {
    let bin = t.folder("bin", "touch rustup; chmod 755 rustup").await?;
    let mut run = t.cli("run", &["rustup"]);
    run.env("PATH", format!("{}:/usr/bin:/bin", bin.display()));
    let (code, _, said) = run.finish().await?;
    assert!(code == 127 && said.contains("--toolchain rust"), "{code}: {said}");
    Ok(())
}

async fn a_link_of_the_workloads_neither_moves_a_mount_nor_stops_a_resume(
    t: &Fixture,
) -> Result<()> {
    let outer = t.folder("outer", "mkdir inner; touch inner/file; chmod -R a+rX .").await?;
    let profile = json!({"mounts": [format!("{}:/outer:rw", outer.display())], "read_only": [outer.join("inner")]});
    let error = fails(t.create().overrides(profile).await, ErrorCode::InvalidProfile);
    assert!(error.message().contains("mounted read_write"), "{error}");

    let sandbox = t.create().set("mounts", format!("{}/inner:~/x/y", outer.display())).await?;
    sh(&sandbox, "cd; mv x z; ln -s z x").await?;
    sandbox.stop().await?;
    sandbox.resume().await?;
    assert_eq!(sh(&sandbox, "ls ~/x/y").await?, "file\n");
    Ok(())
}

async fn a_link_on_the_way_to_a_mount_is_left_out_of_a_fork_by_name(t: &Fixture) -> Result<()> {
    let data = t.folder("data", "echo mounted >file").await?;
    let sandbox = t.create().set("mounts", format!("{}:~/x/y/data", data.display())).await?;
    sh(&sandbox, "cd; mv x moved; ln -s moved x; echo work >x/y/work").await?;
    let fork = sandbox.fork().await?;
    assert_eq!(sh(&fork, "cat ~/x/y/data/file ~/moved/y/work").await?, "mounted\nwork\n");
    let is_named =
        fork.status().await?.warnings.iter().any(|it| it.contains("/x\" was not restored"));
    assert!(is_named);
    Ok(())
}

async fn a_link_on_the_way_to_a_mount_is_left_out_of_a_rollback_by_name(t: &Fixture) -> Result<()> {
    let data = t.folder("data", "echo mounted >file").await?;
    let sandbox = t.create().set("mounts", format!("{}:~/x/y/data", data.display())).await?;
    sh(&sandbox, "cd; mv x moved; ln -s moved x; echo work >x/y/work").await?;
    let snapshot = sandbox.snapshot().await?;
    sh(&sandbox, "cd; rm x; mv moved x; echo later >x/y/work").await?;
    sandbox.rollback(&snapshot).await?;
    assert_eq!(sh(&sandbox, "cat ~/x/y/data/file ~/moved/y/work").await?, "mounted\nwork\n");
    let warnings = sandbox.status().await?.warnings;
    assert!(warnings.iter().any(|it| it.contains("/x\" was not restored")), "{warnings:?}");
    Ok(())
}

async fn a_tilde_is_the_home_folder(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("env.TOOLS", "~/bin:/a/~:~b").await?;
    sandbox.write_file("~/note", "x").await?;
    let said = sandbox.exec(["sh", "-c", "pwd; cat note; echo $TOOLS"]).cwd("~").await?;
    assert_eq!(said.stdout_text(), "/home/sandbox\nx/home/sandbox/bin:/a/~:~b\n");
    Ok(())
}

async fn another_owner_is_refused_as_on_a_host(t: &Fixture) -> Result<()> {
    let script = "touch a; chown 1000:1000 a && (chown 0 a; chgrp 5 a; true) 2>&1";
    let said = sh(&t.create().await?, script).await?;
    assert_eq!(said.matches("Operation not permitted").count(), 2, "{said}");
    Ok(())
}

async fn programs_find_the_processors(t: &Fixture) -> Result<()> {
    let count = "lscpu --parse=cpu | grep -vc '#'";
    assert_eq!(sh(&t.create().await?, count).await?, t.shell(count).succeed().await?);
    Ok(())
}

/// A filter stands in for AppArmor, and gives `kill` the same `EACCES`.
async fn a_guest_that_may_send_no_signal_does_not_start(t: &Fixture) -> Result<()> {
    let deny = "import ctypes, os, platform, struct, sys
kill = 62 if platform.machine() == 'x86_64' else 129
code = [(0x20, 0, 0, 0), (0x15, 0, 1, kill), (6, 0, 0, 0x5000d), (6, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *it) for it in code))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(code))) == 0
os.execvp('sh', ['sh', '-c', sys.argv[1]])";
    let run = format!("\"$SELF\" @sandboxer run --backend {} true", t.target.backend);
    let (code, _, said) = t.shell(r#"python3 -c "$0" "$1""#).args([deny, &run]).finish().await?;
    assert!(code == 125 && said.contains("no signal may be sent"), "{code}: {said}");
    Ok(())
}
