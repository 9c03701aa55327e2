//! What containerd has beside CRI: its Images service, and the files of its content store.

use std::{fs, path::Path};

use anyhow::Result;
use hyper::body::Incoming;
use kuik_core::{Digest, ImageRef};
use parking_lot::Mutex;
use prost::Message;
use tonic::{Status, body::Body};

use super::cri::{Runtime, RuntimeState, unary};

pub(super) const SERVICE: &str = "/containerd.services.images.v1.Images/";

#[derive(Clone, Message)]
struct Descriptor {
    #[prost(string, tag = "2")]
    digest: String,
}

#[derive(Clone, Message)]
struct Image {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "3")]
    target: Option<Descriptor>,
}

#[derive(Message)]
struct Name {
    #[prost(string, tag = "1")]
    name: String,
}

/// Every other request and reply, which are alike on the wire.
#[derive(Message)]
struct Images {
    #[prost(message, repeated, tag = "1")]
    images: Vec<Image>,
}

/// A record for each name of each image, and one for its ID.
fn records(state: &RuntimeState) -> Vec<Image> {
    let mut records = Vec::new();
    for image in state.images.values() {
        let pinned = image.repo_digests.first();
        let Some((_, digest)) = pinned.and_then(|name| name.split_once('@')) else {
            continue;
        };
        let names = image.repo_tags.iter().chain(&image.repo_digests);
        for name in names.chain([&image.id]) {
            records.push(Image {
                name: name.clone(),
                target: Some(Descriptor {
                    digest: digest.into(),
                }),
            });
        }
    }
    records
}

pub(super) async fn handle(
    state: &Mutex<RuntimeState>,
    request: http::Request<Incoming>,
) -> http::Response<Body> {
    if request
        .headers()
        .get("containerd-namespace")
        .is_none_or(|name| name != "k8s.io")
    {
        return Status::failed_precondition("namespace is required").into_http();
    }
    let method = request.uri().path().trim_start_matches(SERVICE).to_owned();
    let named = |name: &str| {
        let mut images = records(&state.lock());
        images.retain(|image| image.name == name);
        images.truncate(1);
        images
    };
    match method.as_str() {
        "List" => {
            let images = records(&state.lock());
            unary(request, |()| {
                Ok(Images {
                    images: images.clone(),
                })
            })
            .await
        }
        "Get" => {
            let get = |Name { name }| match named(&name) {
                images if images.is_empty() => Err(Status::not_found(name)),
                images => Ok(Images { images }),
            };
            unary(request, get).await
        }
        "Create" | "Update" => {
            let set = |Images { images }| {
                for Image { name, target } in images {
                    if method == "Create" && !named(&name).is_empty() {
                        return Err(Status::already_exists(name));
                    }
                    let image = name.parse().map_err(|_| Status::invalid_argument(name))?;
                    state
                        .lock()
                        .name(&image, &target.unwrap_or_default().digest);
                }
                Ok(())
            };
            unary(request, set).await
        }
        _ => Status::unimplemented("the harness has no such call").into_http(),
    }
}

impl Runtime {
    /// The file in which it keeps some content.
    pub fn content_file(&self, digest: &Digest) -> std::path::PathBuf {
        self.content.join("blobs/sha256").join(digest.hex())
    }

    /// Puts an image on the node with all its files, as `ctr images import` does.
    pub fn load(&self, name: &str, image: &crate::image::Image) -> Result<()> {
        let mut files = image.blobs();
        files.push(image.manifest.clone());
        files.extend(
            image
                .descendants()
                .iter()
                .map(|child| child.manifest.clone()),
        );
        for bytes in files {
            self.store(&bytes)?;
        }
        let name: ImageRef = name.parse()?;
        self.state().name(&name, image.digest.as_str());
        Ok(())
    }

    /// Keeps a pulled manifest, and the files of an OCI layout. Layers are those that are no JSON.
    pub(super) fn keep(&self, manifest: &[u8], layout: &Path) -> Result<()> {
        self.store(manifest)?;
        for file in fs::read_dir(layout.join("blobs/sha256"))? {
            let bytes = fs::read(file?.path())?;
            let is_layer = serde_json::from_slice::<serde::de::IgnoredAny>(&bytes).is_err();
            if !(is_layer && self.state().discards_layers) {
                self.store(&bytes)?;
            }
        }
        Ok(())
    }

    /// A file appears only whole.
    pub fn store(&self, bytes: &[u8]) -> Result<()> {
        let partial = tempfile::NamedTempFile::new_in(&self.content)?;
        fs::write(&partial, bytes)?;
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        fs::set_permissions(&partial, readable)?;
        partial.persist(self.content_file(&Digest::of(bytes)))?;
        Ok(())
    }
}
