//! Runs a project's tests in a sandbox, fixes the bug there, and runs them again. The project on
//! the host is never written.
//!
//!     cargo run --example fix_a_test

use std::time::Duration;

use sandboxer_core::{Result, Sandbox};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/sample-project");

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let sandbox = Sandbox::create().repo(PROJECT).await?;
    let tests =
        || sandbox.exec(["python3", "-B", "-m", "unittest"]).timeout(Duration::from_secs(60));

    let before = tests().await?;
    println!("before: {}", before.stderr_text().lines().last().unwrap_or_default());

    let source = sandbox.read_text("stats.py").await?;
    sandbox.write_file("stats.py", source.replace("list(numbers)", "sorted(numbers)")).await?;

    let after = tests().await?.check()?;
    println!("after:  {}", after.stderr_text().lines().last().unwrap_or_default());
    sandbox.destroy().await
}
