//! Serves the empty image that `kubectl kuik doctor` has each node pull.
//!
//! It is made in memory, so that the check needs no registry and leaves nothing in the store.

use std::sync::LazyLock;

use bytes::Bytes;
use kuik_core::{Digest, Reference, probe};
use oci_serve::{Body, Pull, Refusal, Reply};
use serde_json::{Value, json};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
/// Two blocks of zeros end a tar archive, and are all that an empty one has.
const EMPTY_LAYER: &[u8] = &[0; 1024];

static IMAGES: LazyLock<[ProbeImage; probe::ARCHITECTURES.len()]> =
    LazyLock::new(|| probe::ARCHITECTURES.map(ProbeImage::new));

struct ProbeImage {
    architecture: &'static str,
    manifest: Bytes,
    config: Bytes,
}

impl ProbeImage {
    fn new(architecture: &'static str) -> Self {
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": [Digest::of(EMPTY_LAYER)]},
        });
        let config = Bytes::from(config.to_string());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar", EMPTY_LAYER)],
        });
        Self {
            architecture,
            manifest: manifest.to_string().into(),
            config,
        }
    }
}

fn descriptor(media_type: &str, content: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": Digest::of(content), "size": content.len()})
}

pub fn is_asked_for(pull: &Pull) -> bool {
    let mut repos = pull.candidate_repos.iter();
    repos.any(|repo| repo.registry() == probe::REGISTRY)
}

pub fn manifest(pull: &Pull, reference: &Reference) -> Result<Reply, Refusal> {
    let image = IMAGES.iter().find(|image| match reference {
        Reference::Tag(tag) => **tag == *image.architecture,
        Reference::Digest(digest) => *digest == Digest::of(&image.manifest),
    });
    let manifest = image.ok_or_else(|| pull.unknown())?.manifest.clone();
    let digest = Digest::of(&manifest);
    Ok(Reply::manifest(&digest, MANIFEST_TYPE, manifest))
}

pub fn blob(pull: &Pull, digest: &Digest) -> Result<Reply, Refusal> {
    let configs = IMAGES.iter().map(|image| image.config.clone());
    let mut blobs = configs.chain([Bytes::from_static(EMPTY_LAYER)]);
    let blob = blobs.find(|blob| Digest::of(blob) == *digest);
    let blob = blob.ok_or_else(|| pull.unknown())?;
    let size = blob.len() as u64;
    Ok(Reply::blob(digest, Some(size), Body::Bytes(blob)))
}
