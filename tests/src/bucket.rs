//! A real SeaweedFS with one S3 bucket.

use std::{process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use http::Method;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
    signer::{SignedUrlOptions, Signer},
};
use serde_json::json;

use crate::{
    eventually,
    sandbox::{self, Process, Sandbox},
};

const NAME: &str = "images";
const KEY: &str = "test-key";
/// The secret that goes with the key.
pub const SECRET: &str = "test-secret";
/// The bucket, with the prefix that the cache's store has in it.
pub const LOCATION: &str = "images/kuik";

/// A bucket whose content outlives [`Bucket::stop`].
pub struct Bucket {
    /// A client of its own.
    pub s3: AmazonS3,
    /// Where it is served.
    pub endpoint: String,
    command: Command,
    sandbox: Arc<Sandbox>,
    process: Option<Process>,
}

/// A client's settings for an endpoint. With keys and an endpoint it asks no metadata service.
pub fn builder(endpoint: &str) -> AmazonS3Builder {
    AmazonS3Builder::new()
        .with_endpoint(endpoint)
        .with_access_key_id(KEY)
        .with_secret_access_key(SECRET)
}

impl Bucket {
    /// Starts the server, and makes the bucket.
    pub async fn start(sandbox: &Arc<Sandbox>) -> Result<Self> {
        let directory = sandbox.path("seaweed");
        let port = sandbox.port()?;
        std::fs::create_dir(&directory)?;
        let credentials = json!([{"accessKey": KEY, "secretKey": SECRET}]);
        let identity = json!({"name": "test", "credentials": credentials, "actions": ["Admin"]});
        let identities = json!({"identities": [identity]});
        let mut command = sandbox.command("weed")?;
        command
            .current_dir(&directory)
            .env("TMPDIR", &directory)
            .args([
                "server",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-master.electionTimeout=300ms",
                "-master.heartbeatInterval=50ms",
                "-master.volumeSizeLimitMB=256",
                "-volume.max=64",
                "-volume.minFreeSpace=100MiB",
                "-filer.localSocket=filer.sock",
                "-s3",
                "-s3.localSocket=s3.sock",
                "-s3.port.iceberg=0",
            ]);
        command.arg(format!(
            "-s3.config={}",
            sandbox.write("s3.json", identities.to_string())?
        ));
        command.arg(format!("-s3.port={port}"));
        for flag in [
            "master.port",
            "master.port.grpc",
            "volume.port",
            "volume.port.grpc",
            "filer.port",
            "filer.port.grpc",
            "s3.port.grpc",
        ] {
            command.arg(format!("-{flag}={}", sandbox.port()?));
        }
        let endpoint = format!("http://127.0.0.1:{port}");
        let options = ClientOptions::new()
            .with_allow_http(true)
            .with_no_system_certificates(true);
        let options = options
            .with_proxy_url(&endpoint)
            .with_proxy_excludes("127.0.0.1");
        let once = RetryConfig {
            max_retries: 0,
            ..RetryConfig::default()
        };
        let s3 = builder(&endpoint)
            .with_bucket_name(NAME)
            .with_client_options(options)
            .with_retry(once)
            .build()?;
        let mut bucket = Self {
            s3,
            endpoint,
            command,
            sandbox: sandbox.clone(),
            process: None,
        };
        bucket.resume().await?;
        Ok(bucket)
    }

    /// Kills it.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Has it take connections and answer nothing, until it is stopped.
    pub fn hang(&self) -> Result<()> {
        let process = self.process.as_ref().context("it is not running")?;
        process.signal(crate::sandbox::Signal::STOP)
    }

    /// Starts it again, unless it is running, and waits until it takes writes.
    pub async fn resume(&mut self) -> Result<()> {
        if self.process.is_none() {
            self.process = Some(self.sandbox.spawn("seaweed", &mut self.command)?);
        }
        let write = async || {
            self.on_bucket(Method::PUT, SignedUrlOptions::new()).await?;
            self.s3.put(&"probe".into(), vec![0; 4096].into()).await?;
            self.s3.get(&"probe".into()).await?.bytes().await?;
            Ok(())
        };
        eventually("SeaweedFS", write).await
    }

    async fn on_bucket(&self, method: Method, options: SignedUrlOptions) -> Result<String> {
        let url = self
            .s3
            .signed_url_opts(
                method.clone(),
                &Path::default(),
                Duration::from_secs(60),
                &options,
            )
            .await?;
        Ok(sandbox::http()
            .request(method, url)
            .send()
            .await?
            .text()
            .await?)
    }

    /// The variables that put a cache's store here.
    pub fn env(&self) -> [(&str, String); 5] {
        [
            ("KUIK_STORE", format!("s3://{LOCATION}")),
            ("AWS_ENDPOINT_URL", self.endpoint.clone()),
            ("AWS_ACCESS_KEY_ID", KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
            ("TMPDIR", self.sandbox.directory().display().to_string()),
        ]
    }

    /// The settings that give docker-registry a part of this bucket, and have it send the bytes
    /// itself.
    pub fn registry_storage(&self) -> serde_json::Value {
        let s3 = json!({
            "regionendpoint": self.endpoint,
            "region": "us-east-1",
            "bucket": NAME,
            "rootdirectory": "/registry",
            "accesskey": KEY,
            "secretkey": SECRET,
            "secure": false,
        });
        json!({"filesystem": null, "s3": s3, "redirect": {"disable": true}})
    }

    /// The sum of the sizes of the store's blobs and manifests.
    pub async fn content_bytes(&self) -> Result<u64> {
        let objects: Vec<_> = self
            .s3
            .list(Some(&Self::path("blobs")))
            .try_collect()
            .await?;
        Ok(objects.iter().map(|object| object.size).sum())
    }

    /// One of the store's files.
    pub async fn read(&self, key: &str) -> Result<Vec<u8>> {
        Ok(self.s3.get(&Self::path(key)).await?.bytes().await?.into())
    }

    /// The files in one directory of the store, less those that are deleted meanwhile.
    pub async fn read_all(&self, directory: &str) -> Result<Vec<Vec<u8>>> {
        let mut files = Vec::new();
        for key in self.keys().await? {
            if key.starts_with(directory) {
                files.extend(self.read(&key).await.ok());
            }
        }
        Ok(files)
    }

    /// The path of one of the store's keys.
    pub fn path(key: &str) -> Path {
        format!("{}/{key}", &LOCATION[NAME.len() + 1..]).into()
    }

    /// Every key of the store.
    pub async fn keys(&self) -> Result<Vec<String>> {
        let root = Self::path("");
        let mut keys = Vec::new();
        let mut objects = self.s3.list(Some(&root));
        while let Some(object) = objects.try_next().await? {
            keys.push(object.location.as_ref()[root.as_ref().len() + 1..].to_owned());
        }
        Ok(keys)
    }

    /// How many multipart uploads are unfinished.
    pub async fn uploads(&self) -> Result<usize> {
        let xml = self
            .on_bucket(
                Method::GET,
                SignedUrlOptions::new().with_query([("uploads", "")]),
            )
            .await?;
        ensure!(xml.contains("<ListMultipartUploadsResult"), "{xml}");
        Ok(xml.matches("<Upload>").count())
    }
}
