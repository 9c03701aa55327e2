//! One OCI image for each controller, built without a container engine.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use kuik_core::Digest;
use kuik_tests::image::{CONFIG, GZIP_LAYER, MANIFEST, descriptor, host_arch};
use serde_json::{Value, json};

use crate::{
    cargo::{self, Profile},
    controller::Controller,
    tools,
};

pub struct Built {
    pub name: String,
    pub layout: PathBuf,
    pub digest: Digest,
}

pub fn run(controllers: &[Controller], registry: Option<&str>, tag: &str) -> Result<()> {
    // This comes first, since the build takes minutes.
    if registry.is_some() {
        tools::ensure_any_version("crane")?;
    }
    let directory = kuik_tests::target().join("images");
    for image in build(controllers, Profile::Release, tag, &directory)? {
        println!("{} {} {}", image.name, image.digest, image.layout.display());
        if let Some(registry) = registry {
            push(&image, registry, tag)?;
        }
    }
    Ok(())
}

/// Writes an OCI layout for each controller into `directory`.
pub fn build(
    controllers: &[Controller],
    profile: Profile,
    tag: &str,
    directory: &Path,
) -> Result<Vec<Built>> {
    ensure!(
        cfg!(target_os = "linux"),
        "images are built on Linux; elsewhere, use deploy/Dockerfile"
    );
    let mut command = profile.build();
    for controller in controllers {
        command.arg(format!("--bin={}", controller.binary()));
    }
    cargo::run(&mut command)?;

    let mut built = Vec::new();
    for controller in controllers {
        let name = controller.binary();
        let binary = fs::read(profile.directory().join(&name))?;
        let layout = directory.join(&name);
        let digest = write_layout(&layout, &name, tag, &binary, profile)?;
        built.push(Built {
            name,
            layout,
            digest,
        });
    }
    Ok(built)
}

/// The limit of an image that we ship is 15 MB. Without link-time optimization, the same code is
/// two fifths larger.
fn max_megabytes(profile: Profile) -> usize {
    match profile {
        Profile::Release => 15,
        Profile::E2e => 20,
    }
}

fn push(image: &Built, registry: &str, tag: &str) -> Result<()> {
    let mut crane = Command::new(kuik_tests::tools::find("crane")?);
    cargo::run(
        crane
            .arg("push")
            .arg(&image.layout)
            .arg(format!("{registry}/{}:{tag}", image.name)),
    )
}

/// Mozilla's authorities as PEM. They come from a pinned crate, and not from the building machine.
fn root_certificates() -> String {
    // PEM has 64 characters to a line, which encode 48 bytes.
    const BYTES_PER_LINE: usize = 48;

    let mut pem = String::new();
    for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        pem += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(BYTES_PER_LINE) {
            pem += &BASE64_STANDARD.encode(line);
            pem += "\n";
        }
        pem += "-----END CERTIFICATE-----\n";
    }
    pem
}

/// The image's whole file system, as a tar archive that depends on neither the time nor the user.
fn file_system(name: &str, binary: &[u8]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut append = |path: &str, kind: tar::EntryType, mode: u32, content: &[u8]| {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, content)
    };
    for directory in ["etc/", "etc/ssl/", "etc/ssl/certs/"] {
        append(directory, tar::EntryType::Directory, 0o755, &[])?;
    }
    let file = tar::EntryType::Regular;
    let roots = root_certificates();
    let license = fs::read(kuik_tests::workspace().join("LICENSE"))?;
    append(
        "etc/ssl/certs/ca-certificates.crt",
        file,
        0o644,
        roots.as_bytes(),
    )?;
    append("LICENSE", file, 0o644, &license)?;
    append(name, file, 0o755, binary)?;
    Ok(archive.into_inner()?)
}

/// Replaces `layout` with an OCI layout of one image, and gives that image's digest.
pub fn write_layout(
    layout: &Path,
    name: &str,
    tag: &str,
    binary: &[u8],
    profile: Profile,
) -> Result<Digest> {
    let archive = file_system(name, binary)?;
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&archive)?;
    let layer = gzip.finish()?;
    let limit = max_megabytes(profile);
    ensure!(
        layer.len() <= limit * 1_000_000,
        "{name} is {} bytes compressed, over the limit of {limit} MB",
        layer.len()
    );

    if layout.exists() {
        fs::remove_dir_all(layout)?;
    }
    let config = json!({
        "os": "linux",
        "architecture": host_arch(),
        "config": {
            "User": "65532:65532",
            "Entrypoint": [format!("/{name}")],
            "Labels": {
                "org.opencontainers.image.title": name,
                "org.opencontainers.image.version": tag,
                "org.opencontainers.image.licenses": "Apache-2.0",
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [Digest::of(&archive)]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": add_blob(layout, CONFIG, config.to_string().as_bytes())?,
        "layers": [add_blob(layout, GZIP_LAYER, &layer)?],
    });
    let manifest = manifest.to_string();
    let index = json!({
        "schemaVersion": 2,
        "manifests": [add_blob(layout, MANIFEST, manifest.as_bytes())?],
    });
    fs::write(layout.join("index.json"), index.to_string())?;
    fs::write(
        layout.join("oci-layout"),
        r#"{"imageLayoutVersion":"1.0.0"}"#,
    )?;
    Ok(Digest::of(manifest))
}

/// Writes a blob into a layout, and gives its descriptor.
fn add_blob(layout: &Path, media_type: &str, bytes: &[u8]) -> Result<Value> {
    let directory = layout.join("blobs/sha256");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join(Digest::of(bytes).hex()), bytes)?;
    Ok(descriptor(media_type, bytes))
}

#[cfg(test)]
mod tests {
    use kuik_tests::{registry::Registry, sandbox::Sandbox};

    use super::*;

    /// Whether an ELF program names a loader, which it needs for any shared library.
    fn has_interpreter(elf: &[u8]) -> bool {
        const PT_INTERP: usize = 3;

        let little_endian = |offset: usize, size: usize| {
            let mut bytes = [0; size_of::<usize>()];
            bytes[..size].copy_from_slice(&elf[offset..offset + size]);
            usize::from_le_bytes(bytes)
        };
        // The ELF header says where the program headers are. Each of those starts with its type.
        let first = little_endian(0x20, 8);
        let size = little_endian(0x36, 2);
        let count = little_endian(0x38, 2);
        (0..count).any(|index| little_endian(first + index * size, 4) == PT_INTERP)
    }

    /// A release takes minutes to link, so this has the profile that the real nodes need anyway.
    #[tokio::test]
    #[ignore = "it needs a registry and an optimized build: run cargo xtask test"]
    async fn an_image_holds_a_static_binary_that_runs() -> Result<()> {
        let sandbox = Sandbox::new()?;
        let registry = Registry::start(&sandbox).await?;
        assert!(has_interpreter(&fs::read("/bin/sh")?));
        for image in build(
            Controller::all(),
            Profile::E2e,
            "test",
            &sandbox.path("images"),
        )? {
            let name = format!("{}/{}:test", registry.host, image.name);
            let root = sandbox.path("root");
            push(&image, &registry.host, "test")?;
            assert_eq!(
                sandbox.run("crane", &["digest", &name]).await?,
                image.digest.as_str()
            );
            let config: Value =
                serde_json::from_str(&sandbox.run("crane", &["config", &name]).await?)?;
            assert_eq!(config["config"]["User"], "65532:65532");

            let exported = sandbox.path("exported.tar");
            sandbox
                .run("crane", &["export", &name, &exported.to_string_lossy()])
                .await?;
            tar::Archive::new(fs::File::open(exported)?).unpack(&root)?;
            assert!(
                fs::read_to_string(root.join("etc/ssl/certs/ca-certificates.crt"))?
                    .matches("BEGIN")
                    .count()
                    > 50
            );
            let binary = fs::read(root.join(&image.name))?;
            assert!(!has_interpreter(&binary));
            let version = Command::new(root.join(&image.name))
                .arg("--version")
                .env_clear()
                .output()?;
            assert!(String::from_utf8(version.stdout)?.starts_with(&image.name));
            assert_eq!(
                write_layout(
                    &sandbox.path("again"),
                    &image.name,
                    "test",
                    &binary,
                    Profile::E2e
                )?,
                image.digest
            );
        }
        Ok(())
    }
}
