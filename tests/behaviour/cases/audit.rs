//! What is written down, and what never is.

use sandboxer_core::Identity;

use crate::harness::*;

cases! {
    every_request_and_refusal_is_logged,
    secrets_are_in_no_log_state_file_or_command_line,
}

async fn every_request_and_refusal_is_logged(t: &Fixture) -> Result<()> {
    let sandbox = t
        .create()
        .overrides(json!({ "setup": [["true"]], "credentials": {"routes": ["pypi"]} }))
        .await?;
    sandbox.exec(["sh", "-c", "exit 3\n"]).env("MODE", "x").credential_routes(["pypi"]).await?;
    sandbox.write_file("a", "").await?;
    let _ = sandbox.read_file("b").await;
    let _ = t.broker.attach(sandbox.id(), Identity::new("mallory", "default"))?.exec(["id"]).await;
    sandbox.exec(["sleep", "600"]).timeout(secs(0.05)).await?;
    t.broker.destroy(sandbox.id()).await?;
    let _ = sandbox.exec(["true"]).await;

    let entries = t.broker.audit(sandbox.id()).await?;
    let summary = entries.iter().map(|entry| {
        let actor = entry.identity.as_ref().map_or("operator", |identity| &identity.actor);
        format!("{actor} {} {}", entry.op, entry.outcome)
    });
    assert_eq!(
        summary.collect::<Vec<_>>(),
        [
            "user create ok",
            "user setup exited",
            "user exec exited",
            "user write_file ok",
            "user read_file file_not_found",
            "mallory exec identity_mismatch",
            "user exec timed_out",
            "operator destroy ok",
            "user exec not_ready",
        ]
    );
    let exec = &entries[2];
    assert_eq!(
        json!([exec.argv, exec.env_names, exec.credential_routes, exec.exit_code]),
        json!([["sh", "-c", "exit 3\n"], ["MODE"], ["pypi"], 3])
    );
    assert_eq!((entries[3].path.as_deref(), &entries[5].argv), (Some("a"), &vec!["id".to_owned()]));
    Ok(())
}

async fn secrets_are_in_no_log_state_file_or_command_line(t: &Fixture) -> Result<()> {
    // Spelled so that neither this test's own commands nor their log entries hold them.
    let (inherited, requested) = ("in".repeat(9), "re".repeat(9));
    let status = t.cli("create", &[]).env("CALLERS_OWN", &inherited).json().await?;
    let sandbox = t.broker.attach(status["sandbox_id"].as_str().unwrap(), Identity::default())?;
    let look = "echo \"$GIVEN\"; env; cat /proc/$PPID/environ /proc/[0-9]*/cmdline 2>/dev/null; cat >/dev/null";
    let seen = sandbox
        .exec(["sh", "-c", look])
        .env("GIVEN", &requested)
        .stdin(requested.clone())
        .await?
        .stdout_text();
    assert_eq!((seen.matches(&inherited).count(), seen.matches(&requested).count()), (0, 2));

    sandbox.write_file("file", requested.clone()).await?;
    let _ = sandbox.exec(["true"]).env("A_TOKEN", &requested).await;
    let _ = sandbox.exec(["true"]).env(format!("A={requested}"), "").await;
    let search = || {
        t.shell("grep -rlE '(in){9}|(re){9}' \"$SANDBOXER_STATE_DIR/sandboxes\" | sed 's|.*/||'")
    };
    let found = search().succeed().await?;
    assert!(["", "file\n"].contains(&found.as_str()), "{found}");
    Ok(())
}
