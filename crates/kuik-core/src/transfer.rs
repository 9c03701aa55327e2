//! What the cache and `kubectl kuik` say to each other in an export, an import, and about the use
//! of the store.
//!
//! Each request carries a token of one of two ServiceAccounts. So the caller's RBAC decides, by
//! whether it may ask for that token, and the caller's own credentials never leave the API server.

use serde::{Deserialize, Serialize};

use crate::record::Record;

/// The audience of every token that the cache takes, and the name of its webhook configuration.
pub const CACHE_NAME: &str = "kuik-image-cache";
/// The name of the cache's second webhook configuration. The API server calls webhooks in the order
/// of these names.
pub const LAST_WEBHOOK_NAME: &str = "zz-kuik-image-cache";
/// The header with the token. The API server's proxy would drop `Authorization`.
pub const TOKEN_HEADER: &str = "kuik-token";
/// The ServiceAccount whose token allows an export.
pub const EXPORTER: &str = "kuik-image-cache-export";
/// The ServiceAccount whose token allows an import.
pub const IMPORTER: &str = "kuik-image-cache-import";

/// `GET ?image=` gives a [`TransferHeader`]. `POST` takes one as a line of JSON, and then its content in
/// the record's order.
pub const IMAGE_PATH: &str = "/transfer/image";
/// `GET ?image=&digest=` gives one file of that image.
pub const CONTENT_PATH: &str = "/transfer/content";
/// `GET` gives a [`UsageReport`], to whoever may export.
pub const USAGE_PATH: &str = "/transfer/usage";
/// The longest JSON of a header.
pub const MAX_HEADER_BYTES: usize = 4 << 20;

/// What goes ahead of the bytes of an image: its record, and who may pull it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransferHeader {
    /// The image.
    pub record: Record,
    /// The fingerprints of the credentials that upstream has accepted for it.
    #[serde(default)]
    pub grants: Vec<String>,
}

/// How full the store is, and whose bytes those are. Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageReport {
    /// All that is stored, also what no namespace uses.
    pub stored_bytes: u64,
    /// The store's limit, or else the size of its volume.
    pub capacity_bytes: Option<u64>,
    /// The namespaces that use an image, by name.
    pub namespaces: Vec<NamespaceUsage>,
}

/// One namespace's part of the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceUsage {
    /// The namespace.
    pub name: String,
    /// Its images, with each layer split evenly between the namespaces that use it.
    pub bytes: u64,
    /// The most that it may have now.
    pub limit: Option<u64>,
    /// Whether an administrator has set that. Otherwise it follows what the others leave.
    pub is_limit_set: bool,
    /// How many of its images are not cached because of the limit.
    pub refused_images: usize,
    /// What is wrong with its annotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}
