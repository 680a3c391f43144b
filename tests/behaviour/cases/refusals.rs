//! After a refusal, nothing has run.

use sandboxer_core::Identity;

use crate::harness::*;

cases! {
    each_part_of_the_identity_must_match,
    an_identity_is_any_text_of_up_to_256_bytes,
    a_second_command_is_refused_while_other_calls_go_on,
    commands_can_wait_their_turn,
    the_slot_is_free_before_the_result_returns,
    routes_must_be_in_the_catalog,
    variables_that_look_like_credentials_are_refused,
    a_sandbox_takes_nothing_until_its_setup_is_done,
}

const HOLD: [&str; 3] = ["sh", "-c", "touch holding; until [ -e go ]; do sleep 0.05; done"];

async fn each_part_of_the_identity_must_match(t: &Fixture) -> Result<()> {
    let of = |actor, project| {
        Identity::new(actor, project).with_session_id("session-1").with_run_id("run-1")
    };
    let owner = of("agt", "harness");
    let sandbox = t.create().identity(owner.clone()).await?;
    sandbox.write_file("file", "").await?;
    for (wrong, part) in [
        (of("other", "harness"), "actor"),
        (of("agt", "other"), "project"),
        (owner.clone().with_session_id("session-1 "), "session_id"),
        (Identity::new("agt", "harness").with_session_id("session-1"), "run_id"),
    ] {
        let stranger = t.broker.attach(sandbox.id(), wrong)?;
        for result in [
            stranger.exec(["touch", "ran"]).await.map(drop),
            stranger.write_file("ran", "").await,
            stranger.read_file("file").await.map(drop),
            stranger.remove("file").await,
            stranger.list_dir(".").await.map(drop),
            stranger.stat("file").await.map(drop),
            stranger.upload("/etc/passwd", "ran").await.map(drop),
            stranger.download("file", t.path("stolen")).await.map(drop),
            stranger.set_ttl(secs(1.0)).await.map(drop),
        ] {
            let error = fails(result, ErrorCode::IdentityMismatch);
            assert!(error.message().ends_with(&format!("wrong {part}")), "{error}");
        }
    }
    assert_eq!(sh(&t.broker.attach(sandbox.id(), owner)?, "ls").await?, "file\n");
    assert!(!t.path("stolen").exists());
    Ok(())
}

async fn an_identity_is_any_text_of_up_to_256_bytes(t: &Fixture) -> Result<()> {
    let identity =
        Identity::new("../é\n\"$(x)\0", "é".repeat(128)).with_session_id("a:b/c d").with_run_id("");
    let sandbox = t.create().identity(identity.clone()).await?;
    assert_eq!(sandbox.status().await?.identity, identity);
    assert!(t.broker.attach(sandbox.id(), identity)?.exec(["true"]).await?.ok());
    fails(
        t.create().identity(Identity::new("a".repeat(257), "p")).await,
        ErrorCode::InvalidRequest,
    );
    Ok(())
}

async fn a_second_command_is_refused_while_other_calls_go_on(t: &Fixture) -> Result<()> {
    let sandbox = t.create().await?;
    let meanwhile = async {
        appears(&sandbox, "holding").await?;
        fails(sandbox.exec(["touch", "ran"]).await, ErrorCode::Busy);
        let (code, stdout, _) =
            t.cli("exec", &["--json", sandbox.id().as_str(), "touch", "ran"]).finish().await?;
        assert_eq!(
            (code, &serde_json::from_str::<Value>(&stdout)?["error"]["code"]),
            (125, &json!("busy"))
        );
        anyhow::Ok(sandbox.write_file("go", "").await?)
    };
    let (held, meanwhile) = tokio::join!(sandbox.exec(HOLD).into_future(), meanwhile);
    assert!(meanwhile.and(Ok(held?))?.ok());
    fails(sandbox.stat("ran").await, ErrorCode::FileNotFound);
    Ok(())
}

async fn commands_can_wait_their_turn(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("exec.when_busy", "wait").await?;
    let meanwhile = async {
        appears(&sandbox, "holding").await?;
        let gave_up =
            sandbox.exec(["touch", "ran"]).cancel_on(tokio::time::sleep(secs(0.1))).await?;
        assert_eq!(gave_up.outcome, Outcome::Cancelled);
        // It waits for longer than its timeout, which counts from its start.
        let release = async {
            tokio::time::sleep(secs(2.5)).await;
            sandbox.write_file("go", "").await
        };
        anyhow::Ok(
            tokio::try_join!(sandbox.exec(["ls"]).timeout(secs(2.0)).into_future(), release)?.0,
        )
    };
    let (held, waited) = tokio::join!(sandbox.exec(HOLD).into_future(), meanwhile);
    assert!(held?.ok());
    assert_eq!(waited?.check()?.stdout_text(), "go\nholding\n");
    Ok(())
}

async fn the_slot_is_free_before_the_result_returns(t: &Fixture) -> Result<()> {
    let first = t.create().await?;
    let second = t.broker.attach(first.id(), Identity::default())?;
    for sandbox in [&first, &second].repeat(200) {
        assert!(sandbox.exec(["true"]).await?.ok());
    }
    Ok(())
}

async fn routes_must_be_in_the_catalog(t: &Fixture) -> Result<()> {
    let sandbox = t.create().set("credentials.routes", r#"["github/read", "pypi"]"#).await?;
    let show = || sandbox.exec(["sh", "-c", "echo \"${SANDBOXER_CREDENTIAL_ROUTES-unset}\""]);
    assert_eq!(
        show().credential_routes(["github/read", "pypi"]).await?.stdout_text(),
        "github/read,pypi\n"
    );
    assert_eq!(show().await?.stdout_text(), "unset\n");
    fails(show().credential_routes(["pypi", "github/write"]).await, ErrorCode::CredentialRefused);
    fails(show().env("SANDBOXER_CREDENTIAL_ROUTES", "pypi").await, ErrorCode::CredentialRefused);
    let error =
        fails(show().credential_routes(["pypi=Hunter2"]).await, ErrorCode::CredentialRefused);
    assert!(!format!("{error:?}{:?}", t.broker.audit(sandbox.id()).await?).contains("Hunter2"));
    Ok(())
}

async fn variables_that_look_like_credentials_are_refused(t: &Fixture) -> Result<()> {
    let (strict, lax) = (t.create().await?, t.create().set("exec.deny_env", "[]").await?);
    for name in ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "db_password", "OPENAI_API_KEY"] {
        fails(strict.exec(["true"]).env(name, "x").await, ErrorCode::CredentialRefused);
        assert!(lax.exec(["true"]).env(name, "x").await?.ok());
    }
    Ok(())
}

async fn a_sandbox_takes_nothing_until_its_setup_is_done(t: &Fixture) -> Result<()> {
    let create = t.create().overrides(json!({ "setup": [["sleep", "600"]] }));
    let meanwhile = async {
        let in_setup = async || match t.broker.list().await?.first() {
            Some(status) => Ok(t.broker.audit(&status.sandbox_id).await?.len() == 2),
            None => Ok(false),
        };
        eventually("setup began", in_setup).await?;
        let status = t.broker.list().await?.remove(0);
        assert_eq!((status.state, status.expires_at), (State::Provisioning, None));
        let early = t.broker.attach(&status.sandbox_id, Identity::default())?;
        fails(early.exec(["true"]).await, ErrorCode::NotReady);
        fails(early.download(".", t.path("early")).await, ErrorCode::NotReady);
        assert!(t.broker.gc().older_than(secs(0.0)).await?.removed.is_empty());
        anyhow::Ok(early.destroy().await?)
    };
    let (created, destroyed) = tokio::join!(create.into_future(), meanwhile);
    destroyed?;
    assert!(created.is_err());
    assert_eq!(t.broker.list().await?[0].state, State::Destroyed);
    Ok(())
}
