//! A node's runtime on a Unix socket: the image and container calls of CRI v1, answered as
//! containerd answers them.

#![expect(
    missing_docs,
    reason = "the messages and their fields are those of the CRI specification"
)]

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use futures::future::BoxFuture;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kuik_core::{Digest, ImageRef};
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use serde_json::json;
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, body::Body, server::Grpc};

use super::containerd;
use crate::sandbox::Sandbox;

#[derive(Clone, Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "2")]
    pub repo_tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub repo_digests: Vec<String>,
    #[prost(uint64, tag = "4")]
    pub size: u64,
    #[prost(string, tag = "6")]
    pub username: String,
    #[prost(bool, tag = "8")]
    pub pinned: bool,
}

#[derive(Clone, Message)]
pub struct Container {
    #[prost(string, tag = "2")]
    pub pod_sandbox_id: String,
    #[prost(string, tag = "5")]
    pub image_ref: String,
    /// 1 is running, and 2 has exited.
    #[prost(int32, tag = "6")]
    pub state: i32,
}

#[derive(Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

/// `ImageStatusRequest` and `RemoveImageRequest`.
#[derive(Message)]
struct ImageRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

#[derive(Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

/// `ListImagesResponse`, `ImageStatusResponse` and `StatusResponse`, which are alike on the wire.
#[derive(Message)]
struct Images {
    #[prost(message, repeated, tag = "1")]
    images: Vec<Image>,
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

#[derive(Message)]
struct Containers {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Container>,
}

/// Runs before an image is removed. It can change the node, or refuse.
pub type Hook = Box<dyn FnMut(&mut RuntimeState, &str) -> Result<(), Status> + Send>;

/// Pulls an image by its name.
pub type Puller = Arc<dyn Fn(String) -> BoxFuture<'static, Result<()>> + Send + Sync>;

#[derive(Default)]
pub struct RuntimeState {
    /// The images, by their ID.
    pub images: BTreeMap<String, Image>,
    pub containers: Vec<Container>,
    /// When each image was built, by ID.
    pub created: HashMap<String, String>,
    /// What the verbose status names.
    pub sandbox_image: Option<String>,
    /// Whether the verbose status says that layers are deleted once they are unpacked.
    pub discards_layers: bool,
    /// Whether a pull leaves files in the content store. Only peers read those.
    pub keeps_content: bool,
    pub puller: Option<Puller>,
    pub before_removal: Option<Hook>,
    /// How often the images have been listed, which each agent does once.
    pub lists: usize,
}

impl RuntimeState {
    /// Adds an image of one MiB with these tags, and gives it.
    pub fn add(&mut self, tags: &[&str]) -> &mut Image {
        let id = Digest::of(format!("{tags:?} {}", self.images.len())).to_string();
        let repo_digests = tags
            .iter()
            .take(1)
            .map(|tag| format!("{}@{}", ImageRef::split(tag).0, Digest::of(&id)))
            .collect();
        let repo_tags = tags.iter().map(ToString::to_string).collect();
        self.images.entry(id.clone()).or_insert(Image {
            id,
            repo_tags,
            repo_digests,
            size: 1 << 20,
            ..Image::default()
        })
    }

    /// The first tag of each image, or `<none>`, in order.
    pub fn tags(&self) -> Vec<String> {
        let mut tags: Vec<_> = self
            .images
            .values()
            .map(|image| {
                image
                    .repo_tags
                    .first()
                    .map_or("<none>", String::as_str)
                    .to_owned()
            })
            .collect();
        tags.sort();
        tags
    }

    /// Gives the image with this digest a name, which any other image loses.
    pub(super) fn name(&mut self, image: &ImageRef, digest: &str) {
        let id = Digest::of(digest).to_string();
        let name = image.pulled().to_string();
        for other in self.images.values_mut() {
            other.repo_tags.retain(|tag| *tag != name);
        }
        let stored = self.images.entry(id.clone()).or_insert(Image {
            id,
            size: 1 << 20,
            ..Image::default()
        });
        if image.digest().is_none() {
            stored.repo_tags.push(name);
        }
        stored
            .repo_digests
            .push(format!("{}@{digest}", image.repo()));
    }

    fn find(&self, name: &str) -> Option<&Image> {
        let is_called = |image: &&Image| {
            image
                .repo_tags
                .iter()
                .chain(&image.repo_digests)
                .any(|known| known == name)
        };
        self.images
            .get(name)
            .or_else(|| self.images.values().find(is_called))
    }

    /// Like containerd, it removes every name of the image, even if a container uses it.
    fn remove(&mut self, name: &str) -> Result<(), Status> {
        if let Some(mut hook) = self.before_removal.take() {
            let outcome = hook(self, name);
            self.before_removal = Some(hook);
            outcome?;
        }
        if let Some(image) = self.find(name) {
            let id = image.id.clone();
            self.images.remove(&id);
        }
        Ok(())
    }
}

pub struct Runtime {
    pub socket: PathBuf,
    /// The directory of its content store.
    pub content: PathBuf,
    state: Arc<Mutex<RuntimeState>>,
    _server: AbortOnDropHandle<()>,
}

impl Runtime {
    pub fn start(sandbox: &Sandbox) -> Result<Self> {
        let socket = sandbox.path("cri.sock");
        let content = sandbox.path("content");
        std::fs::create_dir_all(content.join("blobs/sha256"))?;
        let state = Arc::<Mutex<RuntimeState>>::default();
        let listener = UnixListener::bind(&socket)?;
        let shared = state.clone();
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let state = shared.clone();
                let service = service_fn(move |request| handle(state.clone(), request));
                tokio::spawn(
                    http2::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(Self {
            socket,
            content,
            state,
            _server: AbortOnDropHandle::new(server),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, RuntimeState> {
        self.state.lock()
    }

    pub(super) fn holds(&self, image: &ImageRef) -> bool {
        self.state().find(&image.pulled().to_string()).is_some()
    }

    /// Starts a container if the node has its image, and gives the image as a kubelet reports it.
    pub(super) fn start_container(&self, pod_uid: &str, image: &ImageRef) -> Option<String> {
        let mut state = self.state();
        let stored = state.find(&image.pulled().to_string())?.clone();
        state.containers.push(Container {
            pod_sandbox_id: pod_uid.into(),
            image_ref: stored.id,
            state: 1,
        });
        stored
            .repo_digests
            .into_iter()
            .rfind(|name| name.starts_with(&format!("{}@", image.repo())))
    }
}

async fn handle(
    state: Arc<Mutex<RuntimeState>>,
    request: http::Request<Incoming>,
) -> Result<http::Response<Body>, Infallible> {
    let name = |request: &ImageRequest| {
        request
            .image
            .as_ref()
            .map(|spec| spec.image.clone())
            .unwrap_or_default()
    };
    Ok(match request.uri().path() {
        "/runtime.v1.ImageService/ListImages" => {
            state.lock().lists += 1;
            unary(request, |()| {
                Ok(Images {
                    images: state.lock().images.values().cloned().collect(),
                    info: HashMap::new(),
                })
            })
            .await
        }
        "/runtime.v1.ImageService/ImageStatus" => {
            let answer = |request: ImageRequest| {
                let state = state.lock();
                let mut info = HashMap::new();
                if request.verbose
                    && let Some(time) = state.created.get(&name(&request))
                {
                    let details = json!({"imageSpec": {"created": time}});
                    info.insert("info".into(), details.to_string());
                }
                Ok(Images {
                    images: state.find(&name(&request)).cloned().into_iter().collect(),
                    info,
                })
            };
            unary(request, answer).await
        }
        "/runtime.v1.ImageService/PullImage" => {
            let puller = state.lock().puller.clone();
            let pull = tower::service_fn(|request: tonic::Request<ImageRequest>| {
                let pulling = puller.as_ref().map(|pull| pull(name(request.get_ref())));
                async move {
                    let pulling = pulling.ok_or_else(|| Status::unimplemented("it cannot pull"))?;
                    match pulling.await {
                        Ok(()) => Ok(tonic::Response::new(())),
                        Err(error) => Err(Status::unknown(format!("{error:#}"))),
                    }
                }
            });
            let mut grpc = Grpc::new(tonic_prost::ProstCodec::default());
            grpc.unary(pull, request).await
        }
        path if path.starts_with(containerd::SERVICE) => containerd::handle(&state, request).await,
        "/runtime.v1.ImageService/RemoveImage" => {
            unary(request, |request| state.lock().remove(&name(&request))).await
        }
        "/runtime.v1.RuntimeService/ListContainers" => {
            unary(request, |()| {
                Ok(Containers {
                    containers: state.lock().containers.clone(),
                })
            })
            .await
        }
        "/runtime.v1.RuntimeService/Status" => {
            let discards_layers = state.lock().discards_layers;
            let config = json!({
                "sandboxImage": state.lock().sandbox_image,
                "containerd": {"discardUnpackedLayers": discards_layers},
            });
            unary(request, |asked: StatusRequest| {
                let mut info = HashMap::new();
                if asked.verbose {
                    info.insert("config".into(), config.to_string());
                }
                Ok(Images {
                    images: Vec::new(),
                    info,
                })
            })
            .await
        }
        _ => Status::unimplemented("the harness has no such call").into_http(),
    })
}

pub(super) async fn unary<Q, R>(
    request: http::Request<Incoming>,
    answer: impl Fn(Q) -> Result<R, Status>,
) -> http::Response<Body>
where
    Q: Message + Default + 'static,
    R: Message + 'static,
{
    let service = tower::service_fn(|request: tonic::Request<Q>| {
        std::future::ready(answer(request.into_inner()).map(tonic::Response::new))
    });
    Grpc::new(tonic_prost::ProstCodec::default())
        .unary(service, request)
        .await
}
