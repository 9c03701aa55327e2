//! `oci-registry` pushes to a real registry, with faults in front of it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::ready, stream};
use http::Method;
use kuik_core::Digest;
use kuik_tests::{
    front::{Auth, Fault, Front, Seen},
    image::noise,
    registry::Registry,
    sandbox::Sandbox,
};
use oci_registry::{BlobRest, Client, Config, Credential, Error, PushError, Pushed, Remote};

const MIB: usize = 1 << 20;

struct Mirror {
    client: Client,
    front: Front,
    _registry: Registry,
    _sandbox: Arc<Sandbox>,
}

impl Mirror {
    async fn start(stall_timeout: Duration) -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let registry = Registry::start(&sandbox).await?;
        let front = Front::new(&sandbox, &registry)?;
        front.require(Auth::token("sesame"));
        let client = Client::new(Config {
            insecure_registries: vec![front.host.clone()],
            stall_timeout,
            ..Config::default()
        })?;
        Ok(Self {
            client,
            front,
            _registry: registry,
            _sandbox: sandbox,
        })
    }

    async fn patient() -> Result<Self> {
        Self::start(Duration::from_secs(60)).await
    }

    fn remote(&self, path: &str) -> Result<Remote> {
        let repo = format!("{}/{path}", self.front.host).parse()?;
        Ok(self
            .client
            .remote(&repo, vec![Credential::basic("user", "sesame")]))
    }

    /// The length of each body that has been sent to a repository, in MiB.
    fn bodies(&self, path: &str) -> Vec<usize> {
        let uploads = self.front.seen(&format!("/v2/{path}/blobs/uploads/"));
        let lengths = uploads.iter().map(|seen| seen.body.len() / MIB);
        lengths.filter(|length| *length > 0).collect()
    }

    async fn has(&self, path: &str, blob: &Bytes) -> Result<bool> {
        match self.remote(path)?.blob_size(&Digest::of(blob)).await {
            Err(Error::NotFound { .. }) => Ok(false),
            size => Ok(size? == Some(blob.len() as u64)),
        }
    }
}

/// Pushes `blob` in pieces of 1 MiB, with `pause` before each.
async fn push(
    remote: &Remote,
    blob: &Bytes,
    holder: Option<&Remote>,
    pause: Duration,
) -> Result<Pushed, PushError> {
    let open = |start: u64| {
        let pieces: Vec<_> = blob[start as usize..]
            .chunks(MIB)
            .map(|piece| blob.slice_ref(piece))
            .collect();
        let paced = stream::iter(pieces).then(move |piece| async move {
            tokio::time::sleep(pause).await;
            Ok(piece)
        });
        let chunks = paced.boxed();
        ready(Ok(BlobRest { start, chunks })).boxed()
    };
    let holder = holder.map(Remote::repo);
    remote
        .push_blob(&Digest::of(blob), blob.len() as u64, holder, open)
        .await
}

/// Applies `fault` to the second chunk, once.
fn on_second_chunk(fault: Option<Fault>) -> impl FnMut(&Seen) -> Option<Fault> {
    let mut fault = fault;
    move |seen| fault.take_if(|_| seen.header("content-range").starts_with("16777216-"))
}

#[tokio::test]
async fn an_upload_resumes_at_the_chunk_that_failed_and_is_never_sent_again() -> Result<()> {
    let mirror = Mirror::patient().await?;
    let blob = noise("large", 35 * MIB);
    let [first, second] = [mirror.remote("first")?, mirror.remote("second")?];
    mirror.front.when(on_second_chunk(Fault::status(503)));
    assert_eq!(
        push(&first, &blob, None, Duration::ZERO).await?,
        Pushed::Uploaded
    );
    assert_eq!(mirror.bodies("first"), [16, 16, 16, 3]);

    assert_eq!(
        push(&first, &blob, None, Duration::ZERO).await?,
        Pushed::AlreadyThere
    );
    assert_eq!(
        push(&second, &blob, Some(&first), Duration::ZERO).await?,
        Pushed::Mounted
    );
    assert!(mirror.has("second", &blob).await?);
    assert_eq!(mirror.bodies("first").len(), 4);
    assert!(mirror.bodies("second").is_empty());
    assert!(!mirror.front.seen("repository%3Afirst%3Apull&").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_registry_that_takes_no_chunks_and_no_mounts_still_gets_the_blob() -> Result<()> {
    let mirror = Mirror::patient().await?;
    let blob = noise("large", 17 * MIB);
    mirror.front.when(|seen| match seen.method {
        Method::PATCH => Fault::status(405),
        Method::POST if seen.param("mount").is_some() => Fault::status(401),
        _ => None,
    });
    let holder = mirror.remote("other")?;
    push(&mirror.remote("app")?, &blob, Some(&holder), Duration::ZERO).await?;
    assert!(mirror.has("app", &blob).await?);
    assert_eq!(mirror.bodies("app"), [16, 17]);
    Ok(())
}

#[tokio::test]
async fn an_upload_may_outlast_the_stall_timeout_but_a_silent_registry_may_not() -> Result<()> {
    let mirror = Mirror::start(Duration::from_secs(3)).await?;
    let blob = noise("slow", 4 * MIB);
    push(&mirror.remote("slow")?, &blob, None, Duration::from_secs(1)).await?;
    assert_eq!(mirror.bodies("slow"), [4]);

    mirror.front.when_asked_for("digest=", Fault::hang);
    let once = mirror
        .remote("silent")?
        .with_retry(oci_registry::Retry::NEVER);
    let outcome = push(&once, &blob, None, Duration::ZERO).await;
    assert!(
        matches!(outcome, Err(PushError::Write(Error::Interrupted { .. }))),
        "{outcome:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_blob_that_is_cut_short_or_changed_is_not_stored() -> Result<()> {
    let mirror = Mirror::patient().await?;
    let blob = noise("real", MIB);
    let remote = mirror.remote("app")?;
    let digest = Digest::of(&blob);
    let push_instead = async |bytes: Bytes| {
        let open = |_offset| {
            let chunks = stream::iter([Ok(bytes.clone())]).boxed();
            ready(Ok(BlobRest { start: 0, chunks })).boxed()
        };
        remote.push_blob(&digest, MIB as u64, None, open).await
    };
    assert!(matches!(
        push_instead(blob.slice(1..)).await,
        Err(PushError::Read(_))
    ));
    assert!(matches!(
        push_instead(noise("other", MIB)).await,
        Err(PushError::Write(_))
    ));
    assert!(!mirror.has("app", &blob).await?);
    Ok(())
}

#[tokio::test]
async fn a_login_that_may_not_push_still_pulls() -> Result<()> {
    let mirror = Mirror::patient().await?;
    let remote = mirror.remote("app")?;
    let blob = noise("first", 1024);
    push(&remote, &blob, None, Duration::ZERO).await?;
    mirror
        .front
        .when_asked_for("/uploads/", || Fault::status(401));
    let refused = push(&remote, &noise("second", 1024), None, Duration::ZERO).await;
    assert!(matches!(
        refused,
        Err(PushError::Write(Error::Unauthorized { .. }))
    ));
    assert!(mirror.has("app", &blob).await?);
    Ok(())
}

#[tokio::test]
async fn a_token_that_runs_out_during_an_upload_is_renewed_before_the_next_chunk() -> Result<()> {
    let mirror = Mirror::patient().await?;
    mirror.front.require(Auth::Token {
        secret: Some("sesame"),
        field: "token",
        expires_in: Some(1),
    });
    let blob = noise("large", 33 * MIB);
    let slowly = Duration::from_millis(70);
    push(&mirror.remote("app")?, &blob, None, slowly).await?;
    let uploads = mirror.front.seen("/uploads/");
    let mut chunks = uploads.iter().filter(|seen| seen.method == Method::PATCH);
    assert!(chunks.all(|seen| !seen.header("authorization").is_empty()));
    assert_eq!(mirror.bodies("app"), [16, 16, 1]);
    Ok(())
}
