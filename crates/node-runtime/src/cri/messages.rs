//! CRI's messages, with only the fields that we read.
//!
//! They are declared here because the `k8s-cri` crate needs `protoc` to build. The scenarios on
//! real nodes prove the field numbers against containerd.

use std::collections::HashMap;

use prost::Message;

/// An image on a node.
#[derive(Clone, PartialEq, Message)]
pub struct Image {
    /// What the runtime knows it by, usually the digest of its configuration.
    #[prost(string, tag = "1")]
    pub id: String,
    /// Its names with a tag.
    #[prost(string, repeated, tag = "2")]
    pub repo_tags: Vec<String>,
    /// Its names with a digest.
    #[prost(string, repeated, tag = "3")]
    pub repo_digests: Vec<String>,
    /// Its size in bytes.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// Whether the runtime says that it must never be removed.
    #[prost(bool, tag = "8")]
    pub pinned: bool,
}

#[derive(Message)]
pub struct Empty {}

#[derive(Clone, Message)]
pub struct ImageSpec {
    #[prost(string, tag = "1")]
    pub image: String,
}

#[derive(Message)]
pub struct Container {
    #[prost(message, optional, tag = "4")]
    pub image: Option<ImageSpec>,
    #[prost(string, tag = "5")]
    pub image_ref: String,
    #[prost(int32, tag = "6")]
    pub state: i32,
    #[prost(string, tag = "10")]
    pub image_id: String,
}

#[derive(Message)]
pub struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    pub images: Vec<Image>,
}

#[derive(Message)]
pub struct ListContainersResponse {
    #[prost(message, repeated, tag = "1")]
    pub containers: Vec<Container>,
}

/// `PullImageRequest` and `RemoveImageRequest`.
#[derive(Message)]
pub struct ImageRequest {
    #[prost(message, optional, tag = "1")]
    pub image: Option<ImageSpec>,
}

#[derive(Message)]
pub struct ImageStatusRequest {
    #[prost(message, optional, tag = "1")]
    pub image: Option<ImageSpec>,
    #[prost(bool, tag = "2")]
    pub verbose: bool,
}

#[derive(Message)]
pub struct ImageStatusResponse {
    #[prost(message, optional, tag = "1")]
    pub image: Option<Image>,
    #[prost(map = "string, string", tag = "2")]
    pub info: HashMap<String, String>,
}

#[derive(Message)]
pub struct StatusRequest {
    #[prost(bool, tag = "1")]
    pub verbose: bool,
}

#[derive(Message)]
pub struct StatusResponse {
    #[prost(map = "string, string", tag = "2")]
    pub info: HashMap<String, String>,
}
