//! A store in an S3 bucket, which several replicas share.

use std::{
    ffi::OsString, fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc, time::Duration,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http::Method;
use kuik_core::text::{root_cause, shorten};
use object_store::{
    BackoffConfig, Certificate, ClientOptions, GetOptions, ObjectStore, ObjectStoreExt,
    RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    client::{HttpClient, HttpConnector, HttpRequestBody, ReqwestConnector},
    multipart::MultipartStore,
    path::Path,
    signer::{SignedUrlOptions, Signer},
};
use oci_serve::file::blocking;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{
    bucket_lease::{Leases, UPLOADS},
    disk::check_room,
    incoming::Incoming,
    layout::{self, BLOB_DIRECTORIES, IMAGES, ListedFile, MARKER},
};

const PART_BYTES: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
/// Each part in flight is in memory.
const PARTS_AT_ONCE: usize = 3;
/// How long a node's pull waits for the bucket, before its proxy is told to try upstream.
const OPEN_DEADLINE: Duration = Duration::from_secs(10);

pub struct Bucket {
    s3: AmazonS3,
    /// This lists multipart uploads, which `object_store` cannot.
    http: HttpClient,
    /// What every key starts with. It is empty, or ends with a slash.
    prefix: String,
    /// Bounds the parts that are in memory, over all uploads.
    part_slots: Semaphore,
    pub(super) leases: Leases,
}

/// Why a bucket cannot be used as a store.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// It did not answer, and may later.
    #[error(transparent)]
    Unavailable(#[from] io::Error),
    /// It holds other data, or a store of a newer format.
    #[error(transparent)]
    Foreign(anyhow::Error),
}

/// The answer to ListMultipartUploads.
#[derive(Deserialize)]
struct Uploads {
    #[serde(rename = "Upload", default)]
    uploads: Vec<Upload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
}

impl Bucket {
    /// Nothing is dialled yet. `location` is `bucket[/prefix]`, and `builder` has the endpoint and
    /// the credentials.
    pub fn new(
        builder: AmazonS3Builder,
        location: &str,
        authorities: &[Vec<u8>],
        lease_duration: Duration,
    ) -> anyhow::Result<Self> {
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        ensure!(!name.is_empty(), "it names no bucket");
        let prefix = Path::parse(prefix).context("its prefix is invalid")?;
        let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
        let is_plain = endpoints
            .iter()
            .filter_map(|key| builder.get_config_value(key))
            .any(|endpoint| endpoint.starts_with("http://"));
        let mut options = ClientOptions::new()
            .with_allow_http(is_plain)
            .with_no_system_certificates(is_plain)
            .with_connect_timeout(Duration::from_secs(2))
            .with_timeout_disabled()
            .with_read_timeout(Duration::from_secs(30));
        for pem in authorities {
            for certificate in Certificate::from_pem_bundle(pem)? {
                options = options.with_root_certificate(certificate);
            }
        }
        let options = with_variables(options, std::env::vars_os());

        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: Duration::from_secs(10),
            // Two pauses outlast the second in which R2 refuses another write to the same key.
            backoff: BackoffConfig {
                init_backoff: Duration::from_millis(550),
                ..BackoffConfig::default()
            },
        };
        let builder = builder
            .with_bucket_name(name)
            .with_disable_bulk_delete(true)
            .with_retry(retry);
        Ok(Self {
            http: ReqwestConnector::default().connect(&options)?,
            s3: builder.with_client_options(options).build()?,
            prefix: prefix
                .parts()
                .map(|part| format!("{}/", part.as_ref()))
                .collect(),
            part_slots: Semaphore::new(PARTS_AT_ONCE),
            leases: Leases::new(lease_duration),
        })
    }

    /// Checks that the prefix is empty, or holds a store that this version can read.
    pub async fn check_format(&self) -> Result<(), OpenError> {
        let mut has_objects = false;
        for directory in [IMAGES, BLOB_DIRECTORIES[0]] {
            let mut objects = self.s3.list(Some(&self.path(directory)));
            has_objects |= objects.try_next().await.map_err(failure)?.is_some();
        }
        // The marker is read last, since another replica may have made the store in the meantime.
        match self.read(MARKER).await? {
            Some(json) => layout::check_marker(&json).map_err(OpenError::Foreign),
            None if has_objects => Err(OpenError::Foreign(anyhow::anyhow!(
                "it holds other data, and no {MARKER}; use an empty prefix"
            ))),
            None => Ok(()),
        }
    }

    fn path(&self, key: &str) -> Path {
        let full = format!("{}{key}", self.prefix);
        Path::parse(&full).unwrap_or_else(|_| full.into())
    }

    pub fn list(&self, directory: &str) -> BoxStream<'static, io::Result<ListedFile>> {
        let listed = self
            .s3
            .list(Some(&self.path(directory)))
            .map_ok(|object| ListedFile {
                name: object.location.filename().unwrap_or_default().into(),
                size: object.size,
                version: format!(
                    "{} {}",
                    object.e_tag.unwrap_or_default(),
                    object.last_modified
                ),
            });
        listed.map_err(failure).boxed()
    }

    pub async fn size(&self, key: &str) -> io::Result<Option<u64>> {
        Ok(ignore_missing(self.s3.head(&self.path(key)).await)?.map(|object| object.size))
    }

    pub async fn read(&self, key: &str) -> io::Result<Option<Bytes>> {
        match ignore_missing(self.s3.get(&self.path(key)).await)? {
            Some(object) => ignore_missing(object.bytes().await),
            None => Ok(None),
        }
    }

    pub async fn write(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        let path = self.path(key);
        self.s3.put(&path, bytes.into()).await.map_err(failure)?;
        Ok(())
    }

    pub async fn delete(&self, key: &str) -> io::Result<()> {
        ignore_missing(self.s3.delete(&self.path(key)).await).map(drop)
    }

    pub async fn open(
        &self,
        key: &str,
        size: u64,
        range: Range<u64>,
    ) -> io::Result<Option<BoxStream<'static, io::Result<Bytes>>>> {
        let options = GetOptions::new().with_range((range != (0..size)).then_some(range));
        let opened =
            tokio::time::timeout(OPEN_DEADLINE, self.s3.get_opts(&self.path(key), options)).await?;
        let object = ignore_missing(opened)?.filter(|object| object.meta.size == size);
        Ok(object.map(|object| object.into_stream().map_err(failure).boxed()))
    }

    /// Starts a local file for a large upload. It has no name, so that a crash leaves nothing
    /// behind.
    pub fn spool(size: u64) -> io::Result<Incoming> {
        check_room(&std::env::temp_dir(), size)?;
        Ok(Incoming {
            file: tempfile::tempfile()?.into(),
            path: None,
            length: 0,
        })
    }

    pub async fn upload(self: &Arc<Self>, key: &str, file: Arc<File>) -> io::Result<()> {
        let path = self.path(key);
        let size = file.metadata()?.len();
        let part_bytes = PART_BYTES.max(size.div_ceil(MAX_PARTS));
        let read = |start: u64| {
            let file = file.clone();
            async move {
                let slot = self.part_slots.acquire().await;
                let mut part = vec![0; part_bytes.min(size - start) as usize];
                let part =
                    blocking(move || file.read_exact_at(&mut part, start).map(|()| part)).await?;
                io::Result::Ok((slot, part))
            }
        };
        if size <= part_bytes {
            let (_slot, whole) = read(0).await?;
            return self.write(key, whole.into()).await;
        }

        let _lease = self.take_lease(UPLOADS, &path.as_ref()).await?;
        let id = self.s3.create_multipart(&path).await.map_err(failure)?;
        let path = &path;
        let id = &id;
        let put = |index: u64| async move {
            let (_slot, part) = read(index * part_bytes).await?;
            self.s3
                .put_part(path, id, index as usize, part.into())
                .await
                .map_err(failure)
        };
        let send = async {
            let parts = futures::stream::iter(0..size.div_ceil(part_bytes))
                .map(put)
                .buffered(2)
                .try_collect()
                .await?;
            self.s3
                .complete_multipart(path, id, parts)
                .await
                .map(drop)
                .map_err(failure)
        };
        let outcome = send.await;
        if outcome.is_err() {
            // Should this fail too, the upload is abandoned, and a later collection aborts it.
            let _ = self.s3.abort_multipart(path, id).await;
        }
        outcome
    }

    /// Aborts the uploads that have no live lease. An upload takes its lease before it begins, so
    /// the uploads are listed first.
    pub async fn abort_abandoned_uploads(&self) -> io::Result<()> {
        let uploads = self.uploads().await?;
        let leased_keys: Vec<String> = self.read_leases(UPLOADS).await?;
        for Upload { key, upload_id } in uploads {
            if leased_keys.contains(&key) {
                continue;
            }
            tracing::info!(key, "aborting an abandoned upload");
            let path = Path::parse(key).map_err(io::Error::other)?;
            ignore_missing(self.s3.abort_multipart(&path, &upload_id).await)?;
        }
        Ok(())
    }

    /// The first thousand multipart uploads of our blobs.
    async fn uploads(&self) -> io::Result<Vec<Upload>> {
        let ours = format!("{}blobs/", self.prefix);
        let root = Path::default();
        let query = SignedUrlOptions::new().with_query([("uploads", ""), ("prefix", &ours)]);
        let url = self
            .s3
            .signed_url_opts(Method::GET, &root, Duration::from_secs(60), &query)
            .await
            .map_err(failure)?;
        let request = http::Request::get(url.as_str())
            .body(HttpRequestBody::empty())
            .map_err(io::Error::other)?;
        let reply = self.http.execute(request).await.map_err(failure)?;
        if !reply.status().is_success() {
            return Err(io::Error::other(format!(
                "listing the multipart uploads: S3 answered {}",
                reply.status()
            )));
        }
        let xml = reply.into_body().bytes().await.map_err(failure)?;
        let Uploads { mut uploads } =
            quick_xml::de::from_reader(&*xml).map_err(io::Error::other)?;
        uploads.retain(|upload| upload.key.starts_with(&ours));
        Ok(uploads)
    }
}

/// Applies variables such as `AWS_PROXY_URL`. The builder has read them too, but forgets them when
/// it is given options of ours.
fn with_variables(
    mut options: ClientOptions,
    variables: impl IntoIterator<Item = (OsString, OsString)>,
) -> ClientOptions {
    for (name, value) in variables {
        let name = name.to_string_lossy();
        if name.starts_with("AWS_")
            && let Ok(AmazonS3ConfigKey::Client(key)) = name.to_ascii_lowercase().parse()
        {
            options = options.with_config(key, value.to_string_lossy());
        }
    }
    options
}

/// Tells only the code of S3's answer, because a refusal quotes the request with its session token.
fn failure(error: impl std::error::Error + 'static) -> io::Error {
    let cause = root_cause(&error);
    if let Some((_, rest)) = cause.split_once("<Code>")
        && let Some((code, _)) = rest.split_once('<')
    {
        return io::Error::other(format!("S3 answered {}", shorten(code, 64)));
    }
    // A body or a URL's query may hold a credential too.
    let summary = cause.split(['<', '?']).next().unwrap_or_default();
    io::Error::other(format!("S3: {}", shorten(summary.trim_end(), 200)))
}

fn ignore_missing<T>(outcome: object_store::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(failure),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environments_client_options_are_kept() {
        let variables = [("AWS_PROXY_URL".into(), "http://proxy.example".into())];
        let options = with_variables(ClientOptions::new(), variables);
        let proxy = options.get_config_value(&object_store::ClientConfigKey::ProxyUrl);
        assert_eq!(proxy.unwrap(), "http://proxy.example");
    }

    #[test]
    fn a_refusal_is_told_without_what_it_quotes() {
        let body = "403: <Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token</CanonicalRequest></Error>";
        assert_eq!(
            failure(io::Error::other(body)).to_string(),
            "S3 answered SignatureDoesNotMatch"
        );
    }
}
