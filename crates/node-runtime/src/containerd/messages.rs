//! The messages of containerd's Images service, with only the fields that we use.
//!
//! The scenarios on real nodes prove the field numbers.

use std::collections::HashMap;

use prost::{Message, bytes::Bytes};

/// Points at an index or a manifest.
#[derive(Clone, PartialEq, Message)]
pub struct Descriptor {
    /// What it is.
    #[prost(string, tag = "1")]
    pub media_type: String,
    /// Its address.
    #[prost(string, tag = "2")]
    pub digest: String,
    /// Its length.
    #[prost(int64, tag = "3")]
    pub size: i64,
}

#[derive(Clone, Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(map = "string, string", tag = "2")]
    pub labels: HashMap<String, String>,
    #[prost(message, optional, tag = "3")]
    pub target: Option<Descriptor>,
}

#[derive(Message)]
pub struct ImageList {
    #[prost(message, repeated, tag = "1")]
    pub images: Vec<ListedImage>,
}

/// An [`Image`] of a list, which can have thousands. Its fields point into the reply, and are not
/// copied out of it.
#[derive(Message)]
pub struct ListedImage {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(message, required, tag = "3")]
    pub target: ListedTarget,
}

#[derive(Message)]
pub struct ListedTarget {
    #[prost(bytes = "bytes", tag = "2")]
    pub digest: Bytes,
}

#[derive(Message)]
pub struct NameRequest {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// The reply to `Get`, and the requests `Create` and `Update`, which are alike on the wire.
#[derive(Clone, Message)]
pub struct ImageMessage {
    #[prost(message, optional, tag = "1")]
    pub image: Option<Image>,
}
