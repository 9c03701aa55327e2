//! Images made in memory. The same arguments give the same digests.

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use kuik_core::Digest;
use serde_json::{Value, json};

/// The media type of an OCI index.
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// The media type of an OCI manifest.
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// The media type of an image's configuration.
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
/// The media type of a layer that is a gzipped tar.
pub const GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
const TAR_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// A manifest or an index, with all that it refers to.
#[derive(Clone)]
pub struct Image {
    /// The digest of `manifest`.
    pub digest: Digest,
    /// What `manifest` is pushed as.
    pub media_type: &'static str,
    /// The manifest or index.
    pub manifest: Bytes,
    /// An index's manifests.
    pub children: Vec<Image>,
    /// A manifest's layers.
    pub layers: Vec<Bytes>,
    config: Option<Bytes>,
    platform: Value,
}

/// The architecture of this machine, which the harness's nodes have unless told otherwise.
pub fn host_arch() -> &'static str {
    if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    }
}

/// Bytes that do not compress.
pub fn noise(seed: &str, size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    let seed = u64::from_str_radix(&Digest::of(seed).hex()[..16], 16).unwrap_or(0);
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

/// A gzipped tar of the given files.
pub fn layer(files: &[(&str, &[u8])]) -> Bytes {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::none());
    gzip.write_all(&archive(files, 0o644))
        .and_then(|()| gzip.finish())
        .expect("it is written to memory")
        .into()
}

/// A tar of the given files, all with the same permissions.
pub fn archive(files: &[(&str, &[u8])], mode: u32) -> Bytes {
    let pack = || {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(mode);
            archive.append_data(&mut header, name, *content)?;
        }
        archive.into_inner()
    };
    pack().expect("the names are relative paths").into()
}

/// The OCI descriptor of some content.
pub fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": Digest::of(bytes), "size": bytes.len()})
}

impl Image {
    /// A small image for this machine's architecture.
    pub fn new(seed: &str) -> Self {
        Self::for_platform(seed, &format!("linux/{}", host_arch()))
    }

    /// A small image for `os/arch[/variant]`.
    pub fn for_platform(seed: &str, platform: &str) -> Self {
        Self::of_layers(
            platform,
            vec![layer(&[(
                "data",
                &noise(&format!("{seed} {platform}"), 4096),
            )])],
        )
    }

    /// An image for this machine's architecture with the given layers.
    pub fn with_layers(layers: Vec<Bytes>) -> Self {
        Self::of_layers(&format!("linux/{}", host_arch()), layers)
    }

    /// An image that a real node can run until it is stopped. Each seed gives another, and all
    /// share one large layer.
    pub fn runnable(busybox: &[u8], seed: &str) -> Self {
        let layer = archive(&[("seed", seed.as_bytes())], 0o644);
        Self::runnable_with(busybox, vec![layer])
    }

    /// The same with these layers from [`archive`] above the shared one.
    pub fn runnable_with(busybox: &[u8], mut layers: Vec<Bytes>) -> Self {
        layers.insert(0, archive(&[("busybox", busybox)], 0o755));
        let idle = [
            "/busybox",
            "sh",
            "-c",
            "trap exit TERM; /busybox sleep 999999 & wait",
        ];
        let platform = format!("linux/{}", host_arch());
        Self::assemble(
            &platform,
            layers,
            TAR_LAYER,
            Some(json!({"Entrypoint": idle})),
        )
    }

    /// An image that a real node can unpack, of layers from [`archive`].
    pub fn of_archives(layers: Vec<Bytes>) -> Self {
        Self::assemble(&format!("linux/{}", host_arch()), layers, TAR_LAYER, None)
    }

    fn of_layers(platform: &str, layers: Vec<Bytes>) -> Self {
        Self::assemble(platform, layers, GZIP_LAYER, None)
    }

    /// A layer's digest stands as its diff ID, which a runtime accepts only if the layer is not
    /// compressed.
    fn assemble(
        platform: &str,
        layers: Vec<Bytes>,
        layer_type: &str,
        process: Option<Value>,
    ) -> Self {
        let platform: Value = ["os", "architecture", "variant"]
            .into_iter()
            .zip(platform.split('/'))
            .collect();
        let described: Vec<_> = layers
            .iter()
            .map(|layer| descriptor(layer_type, layer))
            .collect();
        let mut config = platform.clone();
        let diff_ids: Vec<_> = described.iter().map(|layer| &layer["digest"]).collect();
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        if let Some(process) = process {
            config["config"] = process;
        }
        let config = Bytes::from(config.to_string());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor(CONFIG, &config),
            "layers": described,
        });
        let manifest = Bytes::from(manifest.to_string());
        Self {
            digest: Digest::of(&manifest),
            media_type: MANIFEST,
            manifest,
            children: Vec::new(),
            layers,
            config: Some(config),
            platform,
        }
    }

    /// An index of the given images.
    pub fn index(children: Vec<Self>) -> Self {
        let entry = |child: &Self| {
            let mut entry = descriptor(child.media_type, &child.manifest);
            if !child.platform.is_null() {
                entry["platform"] = child.platform.clone();
            }
            entry
        };
        let entries: Vec<_> = children.iter().map(entry).collect();
        let manifest = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries});
        let manifest = Bytes::from(manifest.to_string());
        Self {
            digest: Digest::of(&manifest),
            media_type: INDEX,
            manifest,
            children,
            layers: Vec::new(),
            config: None,
            platform: Value::Null,
        }
    }

    /// An index for `linux/amd64` and `linux/arm64/v8`.
    pub fn multi_platform(seed: &str) -> Self {
        Self::index(
            ["linux/amd64", "linux/arm64/v8"]
                .map(|platform| Self::for_platform(seed, platform))
                .into(),
        )
    }

    /// The same image with its manifest's JSON changed.
    pub fn edited(self, edit: impl FnOnce(&mut Value)) -> Self {
        let mut manifest = serde_json::from_slice(&self.manifest).unwrap_or_default();
        edit(&mut manifest);
        let manifest = Bytes::from(manifest.to_string());
        Self {
            digest: Digest::of(&manifest),
            manifest,
            ..self
        }
    }

    /// The same image, with a configuration that says when it was built.
    pub fn built_at(self, time: &str) -> Self {
        let config = self.config.as_deref().unwrap_or_default();
        let mut config: Value = serde_json::from_slice(config).unwrap_or_default();
        config["created"] = time.into();
        let config = Bytes::from(config.to_string());
        let edited = self.edited(|manifest| manifest["config"] = descriptor(CONFIG, &config));
        Self {
            config: Some(config),
            ..edited
        }
    }

    /// Every configuration and layer, the children's too.
    pub fn blobs(&self) -> Vec<Bytes> {
        self.layers
            .iter()
            .chain(&self.config)
            .cloned()
            .chain(self.children.iter().flat_map(Self::blobs))
            .collect()
    }

    /// Every manifest below this one, the deepest first.
    pub fn descendants(&self) -> Vec<&Self> {
        self.children
            .iter()
            .flat_map(|child| child.descendants().into_iter().chain([child]))
            .collect()
    }
}
