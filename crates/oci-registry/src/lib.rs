//! A client for OCI registries. It streams what it reads and pushes, and checks what it reads
//! against its digest.
//!
//! A [`Client`] holds connections and tokens. [`Client::remote`] gives one repository, with the
//! credentials to try on it. Those come from one of the [`logins`].
//!
//! ```no_run
//! use kuik_core::ImageRef;
//! use oci_registry::{Client, Config, Content};
//!
//! # async fn example() -> anyhow::Result<()> {
//! let image: ImageRef = "registry.example/shop/web:1.0".parse()?;
//! let remote = Client::new(Config::default())?.remote(image.repo(), Vec::new());
//!
//! if let Content::Image { layers, .. } = remote.manifest(&image.reference()).await?.content {
//!     for layer in layers {
//!         let mut blob = remote.blob(&layer.digest, Some(layer.size)).await?;
//!         while let Some(chunk) = blob.chunk().await? {
//!             println!("{} more bytes of {}", chunk.len(), layer.digest);
//!         }
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod access;
pub mod attachments;
mod auth;
mod blob;
mod build_time;
mod challenge;
mod client;
mod credentials;
mod error;
mod exchange;
mod finding;
mod gather;
mod health;
pub mod logins;
mod manifest;
mod p521;
mod pages;
mod platforms;
mod proxy;
mod pullable;
mod push;
mod referrers;
mod remote;
mod reply;
mod retry;
pub mod signatures;
mod summaries;
mod tags;
mod tls;
mod transport;
mod upload;

pub use blob::{Blob, BlobBytes, ensure_digest};
pub use client::{Client, Config};
pub use credentials::Credential;
pub use error::{ConfigError, Error};
pub use finding::Finding;
pub use gather::{GatherError, gather};
pub use health::{Quota, RegistryHealth, RequestKind, RequestResult};
pub use logins::keyring::{InvalidDockerConfig, Keyring, pattern_matches};
pub use manifest::{
    Child, Content, Descriptor, MAX_MANIFEST_BYTES, MAX_NESTING, Manifest, ManifestHead, OCI_INDEX,
};
pub use proxy::ProxySetting;
pub use referrers::Referrers;
pub use remote::Remote;
pub use retry::Retry;
pub use summaries::Summary;
pub use tags::MAX_TAGS;
pub use tls::{ServerCheck, Tls, crypto_provider, install_crypto_provider};
pub use upload::{BlobRest, BlobStream, PushError, Pushed};
