//! containerd's own Images service, and the files of its content store.
//!
//! CRI hides which manifest a name stands for, and cannot give an image a second name. Both are
//! asked of containerd itself, on the same socket.

mod messages;

use std::path::{Path, PathBuf};

use kuik_core::Digest;
use tonic::Code;

pub use self::messages::Descriptor;
use self::messages::{Image, ImageList, ImageMessage, ListedImage, NameRequest};
use crate::cri::{Error, Runtime, failed_to, messages::Empty};

/// CRI takes no notice of an image without this label.
const MANAGED_LABEL: (&str, &str) = ("io.cri-containerd.image", "managed");

/// The file in which a content store keeps a manifest or a blob.
pub fn content_file(store: &Path, digest: &Digest) -> PathBuf {
    store
        .join("blobs")
        .join(digest.algorithm())
        .join(digest.hex())
}

impl Runtime {
    /// Every name of an image, with the digest of the index or the manifest that it stands for. An
    /// image's ID is no name, and would read as a tag of Docker Hub's repository `sha256`.
    pub async fn names(&mut self) -> Result<Vec<(String, Digest)>, Error> {
        let path = "/containerd.services.images.v1.Images/List";
        let reply = self.call::<ImageList>(path, Empty {}).await;
        let images = reply.map_err(failed_to("list containerd's images"))?.images;
        let with_digest = |image: &ListedImage| {
            let name = str::from_utf8(&image.name).ok()?;
            if name.parse::<Digest>().is_ok() {
                return None;
            }
            let digest = str::from_utf8(&image.target.digest).ok()?;
            Some((name.into(), digest.parse().ok()?))
        };
        Ok(images.iter().filter_map(with_digest).collect())
    }

    /// What a name stands for, if the node has it.
    pub async fn target_of(&mut self, name: &str) -> Result<Option<Descriptor>, Error> {
        let path = "/containerd.services.images.v1.Images/Get";
        let request = NameRequest { name: name.into() };
        match self.call::<ImageMessage>(path, request).await {
            Ok(reply) => Ok(reply.image.and_then(|image| image.target)),
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(failed_to("look up an image")(status)),
        }
    }

    /// Makes a name stand for content that the node has, whatever it stood for before.
    pub async fn set_name(&mut self, name: &str, target: &Descriptor) -> Result<(), Error> {
        let (key, value) = MANAGED_LABEL;
        let request = ImageMessage {
            image: Some(Image {
                name: name.into(),
                labels: [(key.into(), value.into())].into(),
                target: Some(target.clone()),
            }),
        };
        let create = "/containerd.services.images.v1.Images/Create";
        let mut reply = self.call::<Empty>(create, request.clone()).await;
        if matches!(&reply, Err(status) if status.code() == Code::AlreadyExists) {
            let update = "/containerd.services.images.v1.Images/Update";
            reply = self.call(update, request).await;
        }
        reply.map(drop).map_err(failed_to("name an image"))
    }
}
