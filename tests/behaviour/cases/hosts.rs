//! Hosts that cannot do what is asked say so, and nothing falls back.

use crate::harness::*;

cases! {
    a_host_without_user_namespaces_gets_the_cause_and_the_fix,
    the_default_backend_needs_nothing_installed,
    a_state_directory_that_cannot_run_programs_is_named,
    the_local_backend_needs_the_callers_consent,
    what_a_backend_cannot_enforce_is_refused,
    a_root_caller_without_cap_sys_admin_is_still_isolated,
}

async fn a_host_without_user_namespaces_gets_the_cause_and_the_fix(t: &Fixture) -> Result<()> {
    // The limit is lowered in a user namespace of the test's own. Root first becomes somebody else.
    let script = r#"
        echo 0 >/proc/sys/user/max_user_namespaces
        export SANDBOXER_STATE_DIR="$PWD/state"
        sandboxer run --json -- touch "$PWD/ran" || echo "exit $?"
        sandboxer doctor || echo "exit $?"
        ls -A state/sandboxes
    "#;
    let folder = t.folder("open", "chmod 777 .; chmod 755 ..; cp \"$SELF\" self").await?;
    let as_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "unshare", "-Ur"];
    let wrapper = if rustix::process::geteuid().is_root() { &as_user[..] } else { &as_user[4..] };
    let said = t
        .shell_under(wrapper, script)
        .env("SELF", folder.join("self"))
        .current_dir(&folder)
        .succeed()
        .await?;

    let (run, doctor) = said.split_once("exit 125\n").context(said.clone())?;
    let doctor: Value =
        serde_json::from_str(doctor.strip_suffix("exit 1\n").context(said.clone())?)?;
    for error in [&serde_json::from_str::<Value>(run)?["error"], &doctor[0]["error"]] {
        assert_eq!(error["code"], "backend_unavailable");
        assert!(error["message"].as_str().unwrap().contains("switched off"), "{error}");
        assert!(error["hint"].as_str().unwrap().contains("user.max_user_namespaces"), "{error}");
    }
    assert!(!folder.join("ran").exists());
    Ok(())
}

async fn the_default_backend_needs_nothing_installed(t: &Fixture) -> Result<()> {
    assert_eq!(
        t.shell("sandboxer run -- echo hi").env("PATH", "/nowhere").succeed().await?,
        "hi\n"
    );
    let doctor = t.cli("doctor", &[]).env("PATH", "/nowhere").json().await?;
    let bwrap = doctor.as_array().unwrap().iter().find(|it| it["backend"] == "bwrap").unwrap();
    assert_eq!((&doctor[0]["ok"], &bwrap["ok"]), (&json!(true), &json!(false)));
    assert!(bwrap["error"]["hint"].as_str().unwrap().contains("install"), "{bwrap}");
    assert_eq!(t.leftovers().len(), 1, "doctor leaves no record");
    Ok(())
}

async fn a_state_directory_that_cannot_run_programs_is_named(t: &Fixture) -> Result<()> {
    let script = "mkdir disk; mount -t tmpfs -o noexec,mode=700 tmpfs disk; sandboxer --state-dir disk run true";
    let private_mounts =
        if rustix::process::geteuid().is_root() { ["unshare", "-m"] } else { ["unshare", "-Urm"] };
    let (code, _, stderr) = t.shell_under(&private_mounts, script).finish().await?;
    assert!(
        code == 125 && stderr.contains("noexec") && stderr.contains("SANDBOXER_STATE_DIR"),
        "{stderr}"
    );
    Ok(())
}

async fn the_local_backend_needs_the_callers_consent(t: &Fixture) -> Result<()> {
    fails(t.broker.create().backend("local").await, ErrorCode::Unsupported);
    fails(
        t.broker.create().backend("local").set("allow_unisolated", "true").await,
        ErrorCode::InvalidProfile,
    );
    assert_eq!(t.leftovers(), [""; 0]);
    let (code, _, stderr) =
        t.shell("sandboxer run --backend ext.local --allow-unisolated true").finish().await?;
    assert!(
        code == 0 && stderr.contains("warning: the local backend has no isolation"),
        "{stderr}"
    );
    Ok(())
}

async fn what_a_backend_cannot_enforce_is_refused(t: &Fixture) -> Result<()> {
    for (backend, key, value) in [
        ("bwrap", "image", "localhost/none"),
        ("namespace", "user", "root"),
        ("local", "limits.memory", "1g"),
        ("local", "read_only", r#"["/opt"]"#),
        ("local", "network.mode", "allowlist"),
        ("local", "workspace.mode", "layered"),
    ] {
        let error =
            fails(t.create().backend(backend).set(key, value).await, ErrorCode::Unsupported);
        assert!(error.hint().unwrap().contains(key.split('.').next().unwrap()), "{error:?}");
    }
    assert_eq!(t.leftovers(), [""; 0]);
    Ok(())
}

async fn a_root_caller_without_cap_sys_admin_is_still_isolated(t: &Fixture) -> Result<()> {
    // As in a container. An ordinary user is without it anyway.
    let without = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"];
    let wrapper = if rustix::process::geteuid().is_root() { &without[..] } else { &[] };
    t.folder("repo", "echo hi >file").await?;
    for target in Target::all()
        .iter()
        .filter(|it| !it.missing && it.capabilities.contains(&Capability::HostPaths))
    {
        let script = format!(
            "sandboxer run --backend {} --repo repo -- sh -c 'cat file; ! test -w /proc/sys/kernel/core_pattern'",
            target.backend
        );
        assert_eq!(t.shell_under(wrapper, &script).succeed().await?, "hi\n");
    }
    Ok(())
}
