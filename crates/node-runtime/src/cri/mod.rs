//! The few calls of the Container Runtime Interface, v1, that list, pull and remove images.

pub(crate) mod messages;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use kuik_core::text::root_cause;
use prost::Message;
use serde_json::Value;
use tokio::net::UnixStream;
use tonic::{
    Code, Request, Status,
    client::Grpc,
    metadata::MetadataValue,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

pub use self::messages::Image;
use self::messages::{
    Empty, ImageRequest, ImageSpec, ImageStatusRequest, ImageStatusResponse,
    ListContainersResponse, ListImagesResponse, StatusRequest, StatusResponse,
};

const MAX_REPLY_BYTES: usize = 64 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const PULL_TIMEOUT: Duration = Duration::from_secs(3600);
/// The containerd namespace that has the kubelet's images. Other runtimes ignore the header.
const NAMESPACE_HEADER: (&str, &str) = ("containerd-namespace", "k8s.io");

/// A failure of the runtime.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing answers on its socket.
    #[error("cannot reach the runtime at {}: {cause}", socket.display())]
    Unreachable {
        /// Where it was looked for.
        socket: PathBuf,
        /// The innermost error.
        cause: String,
    },
    /// It has failed to answer a question.
    #[error("cannot {what}: {:?}: {}", status.code(), status.message())]
    Call {
        /// What was asked, such as "list images".
        what: &'static str,
        /// Its answer.
        status: Status,
    },
    /// It has not removed an image. This holds its own words.
    #[error("{0}")]
    NotRemoved(String),
}

/// Parts of a runtime's configuration. Not every runtime tells them.
#[derive(Default)]
pub struct Settings {
    /// The image of its pods' sandboxes.
    pub sandbox_image: Option<String>,
    /// Whether it says that it deletes each layer once that is unpacked.
    pub discards_layers: bool,
}

/// A connection to a runtime.
pub struct Runtime {
    grpc: Grpc<Channel>,
}

impl Runtime {
    /// Connects to the runtime's Unix socket.
    pub async fn connect(socket: &Path) -> Result<Self, Error> {
        Self::connect_with(socket, CALL_TIMEOUT).await
    }

    /// Has the runtime pull an image, without credentials. That may take up to an hour, so it gets
    /// a connection of its own.
    pub async fn pull(socket: &Path, image: &str) -> Result<(), Error> {
        let mut runtime = Self::connect_with(socket, PULL_TIMEOUT).await?;
        let request = ImageRequest {
            image: Some(ImageSpec {
                image: image.into(),
            }),
        };
        let path = "/runtime.v1.ImageService/PullImage";
        let reply = runtime.call::<Empty>(path, request).await;
        reply.map(drop).map_err(failed_to("pull"))
    }

    async fn connect_with(socket: &Path, call_timeout: Duration) -> Result<Self, Error> {
        let path = socket.to_owned();
        let dial = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        // The address is required, and never dialled.
        let endpoint = Endpoint::from_static("http://localhost").timeout(call_timeout);
        match endpoint.connect_with_connector(dial).await {
            Ok(channel) => Ok(Self {
                grpc: Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES),
            }),
            Err(error) => Err(Error::Unreachable {
                socket: socket.into(),
                cause: root_cause(&error),
            }),
        }
    }

    /// Every image on the node.
    pub async fn images(&mut self) -> Result<Vec<Image>, Error> {
        let path = "/runtime.v1.ImageService/ListImages";
        let reply = self.call::<ListImagesResponse>(path, Empty {}).await;
        Ok(reply.map_err(failed_to("list images"))?.images)
    }

    /// Every name by which a container, running or not, refers to its image.
    pub async fn container_images(&mut self) -> Result<Vec<String>, Error> {
        self.images_of_containers(|_| true).await
    }

    /// Like [`Self::container_images`], without the containers that have exited.
    pub async fn running_images(&mut self) -> Result<Vec<String>, Error> {
        const CONTAINER_EXITED: i32 = 2;
        self.images_of_containers(|state| state != CONTAINER_EXITED)
            .await
    }

    async fn images_of_containers(
        &mut self,
        is_counted: fn(i32) -> bool,
    ) -> Result<Vec<String>, Error> {
        let path = "/runtime.v1.RuntimeService/ListContainers";
        let reply = self.call::<ListContainersResponse>(path, Empty {}).await;
        let mut names = Vec::new();
        let mut containers = reply.map_err(failed_to("list containers"))?.containers;
        containers.retain(|container| is_counted(container.state));
        for container in containers {
            let as_requested = container.image.unwrap_or_default().image;
            names.extend([as_requested, container.image_ref, container.image_id]);
        }
        names.retain(|name| !name.is_empty());
        Ok(names)
    }

    /// What the runtime's verbose status tells of its configuration.
    pub async fn settings(&mut self) -> Result<Settings, Error> {
        let path = "/runtime.v1.RuntimeService/Status";
        let request = StatusRequest { verbose: true };
        match self.call::<StatusResponse>(path, request).await {
            Ok(reply) => Ok(Settings {
                sandbox_image: text_in(&reply.info, "config", "/sandboxImage"),
                discards_layers: value_in(
                    &reply.info,
                    "config",
                    "/containerd/discardUnpackedLayers",
                ) == Some(Value::Bool(true)),
            }),
            Err(status) if status.code() == Code::Unimplemented => Ok(Settings::default()),
            Err(status) => Err(failed_to("read the runtime's status")(status)),
        }
    }

    /// An image as it is now, unless it is gone.
    pub async fn image(&mut self, id: &str) -> Result<Option<Image>, Error> {
        let request = ImageStatusRequest {
            image: Some(ImageSpec { image: id.into() }),
            verbose: false,
        };
        Ok(self.image_status(request).await?.image)
    }

    /// When an image was built, if the runtime tells.
    pub async fn created(&mut self, id: &str) -> Result<Option<Timestamp>, Error> {
        let request = ImageStatusRequest {
            image: Some(ImageSpec { image: id.into() }),
            verbose: true,
        };
        let status = self.image_status(request).await?;
        let created = text_in(&status.info, "info", "/imageSpec/created");
        Ok(created.and_then(|time| time.parse().ok()))
    }

    /// Removes an image. One that is already gone counts as removed.
    pub async fn remove(&mut self, id: &str) -> Result<(), Error> {
        let path = "/runtime.v1.ImageService/RemoveImage";
        let request = ImageRequest {
            image: Some(ImageSpec { image: id.into() }),
        };
        match self.call::<Empty>(path, request).await {
            Err(status) if status.code() != Code::NotFound => {
                Err(Error::NotRemoved(status.message().into()))
            }
            _ => Ok(()),
        }
    }

    async fn image_status(
        &mut self,
        request: ImageStatusRequest,
    ) -> Result<ImageStatusResponse, Error> {
        match self
            .call("/runtime.v1.ImageService/ImageStatus", request)
            .await
        {
            Err(status) if status.code() == Code::NotFound => Ok(ImageStatusResponse::default()),
            reply => reply.map_err(failed_to("read an image's status")),
        }
    }

    pub(crate) async fn call<R: Message + Default + 'static>(
        &mut self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> Result<R, Status> {
        if let Err(error) = self.grpc.ready().await {
            return Err(Status::unavailable(error.to_string()));
        }
        let path = PathAndQuery::from_static(path);
        let mut request = Request::new(request);
        let (header, namespace) = NAMESPACE_HEADER;
        let namespace = MetadataValue::from_static(namespace);
        request.metadata_mut().insert(header, namespace);
        let reply = self.grpc.unary(request, path, ProstCodec::default());
        Ok(reply.await?.into_inner())
    }
}

/// A verbose status has a JSON document under each key. This gives one value in one of them.
fn value_in(info: &HashMap<String, String>, key: &str, pointer: &str) -> Option<Value> {
    let document: Value = serde_json::from_str(info.get(key)?).ok()?;
    document.pointer(pointer).cloned()
}

fn text_in(info: &HashMap<String, String>, key: &str, pointer: &str) -> Option<String> {
    let value = value_in(info, key, pointer)?;
    let text = value.as_str()?;
    (!text.is_empty()).then(|| text.into())
}

pub(crate) fn failed_to(what: &'static str) -> impl Fn(Status) -> Error {
    move |status| Error::Call { what, status }
}
