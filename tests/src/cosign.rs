//! Signs and verifies with cosign, by a key in the sandbox and without any transparency log.

use anyhow::Result;

use crate::sandbox::{self, Sandbox};

/// How a signature is stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// Under a tag, as cosign 2 does.
    Tag,
    /// As a referrer, as cosign 3 does.
    Bundle,
}

/// Runs cosign with its keys in the sandbox.
pub async fn run(sandbox: &Sandbox, args: &[&str]) -> Result<String> {
    let mut command = sandbox.command("cosign")?;
    command
        .args(args)
        .env("COSIGN_PASSWORD", "")
        .current_dir(sandbox.directory());
    sandbox::output(command).await?.success()
}

/// Signs an image that is named by its digest. The first call makes the key.
pub async fn sign(sandbox: &Sandbox, image: &str, format: Format) -> Result<()> {
    if !sandbox.directory().join("cosign.key").exists() {
        run(sandbox, &["generate-key-pair"]).await?;
    }
    attach(sandbox, &["sign", "--key=cosign.key", image], format).await
}

/// Runs `sign` or `attest`, with the arguments that follow it.
pub async fn attach(sandbox: &Sandbox, command: &[&str], format: Format) -> Result<()> {
    let format = format!("--new-bundle-format={}", format == Format::Bundle);
    let offline = ["--yes", "--use-signing-config=false", "--tlog-upload=false"];
    run(sandbox, &[command, &offline, &[&format]].concat())
        .await
        .map(drop)
}

/// Fails unless the image has a signature by that key.
pub async fn verify(sandbox: &Sandbox, image: &str) -> Result<()> {
    let args = [
        "verify",
        "--key=cosign.pub",
        "--insecure-ignore-tlog",
        image,
    ];
    run(sandbox, &args).await.map(drop)
}
