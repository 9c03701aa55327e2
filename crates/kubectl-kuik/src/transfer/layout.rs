//! An OCI image layout on disk, which other tools can read and write too.
//!
//! What the cache knows of an image beside its bytes goes into an annotation, as JSON whose fields
//! are only ever added to.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use kuik_core::{
    Digest, ImageRef, Repo,
    bounded::Limit,
    record::{Attached, Visibility},
    text,
    transfer::TransferHeader,
};
use oci_registry::{MAX_MANIFEST_BYTES, Manifest, OCI_INDEX};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

const MARKER: &str = "oci-layout";
const INDEX: &str = "index.json";
const MAX_INDEX: Limit = Limit::mebibytes(64);
const MAX_MANIFEST: Limit = Limit::kibibytes(MAX_MANIFEST_BYTES as u64 / 1024);

/// The annotation that names an image.
const NAME: &str = "org.opencontainers.image.ref.name";
/// containerd and Docker put the whole name here, and only the tag under [`NAME`].
const WHOLE_NAME: &str = "io.containerd.image.name";
/// The annotation that holds [`Extras`].
const EXTRAS: &str = "kuik.enix.io/cache";

pub struct Layout {
    root: PathBuf,
    /// The content of `index.json`, with whatever other tools have put there.
    index: Value,
}

/// What the cache knows of an image beside its bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Extras {
    pub visibility: Visibility,
    pub source: Option<Repo>,
    pub grants: Vec<String>,
    pub attached: Attached,
}

/// What an entry is called.
#[derive(PartialEq)]
pub enum Name {
    Whole(ImageRef),
    Tag(String),
    None,
}

/// One entry of the layout's index.
pub struct Entry {
    pub name: Name,
    pub root: Digest,
    pub media_type: Option<String>,
    /// A layout that another tool wrote has none.
    pub extras: Option<Extras>,
}

impl Layout {
    pub fn is_at(root: &Path) -> bool {
        root.join(MARKER).is_file()
    }

    pub fn open(root: &Path) -> anyhow::Result<Self> {
        ensure!(
            Self::is_at(root),
            "{} is not an OCI layout: it has no file {MARKER}",
            root.display()
        );
        let bytes = read_file(&root.join(INDEX), MAX_INDEX)?;
        let mut index: Value = serde_json::from_str(&text::decode(&bytes)?)
            .with_context(|| format!("{INDEX} is not JSON"))?;
        match index.get("manifests") {
            Some(Value::Array(_)) => {}
            // Tools that are written in Go have null for an empty list.
            Some(Value::Null) => index["manifests"] = json!([]),
            _ => bail!("{INDEX} has no list of manifests"),
        }
        Ok(Self {
            root: root.into(),
            index,
        })
    }

    /// Creates a layout in a directory that is new or empty. Any other must be a layout already.
    pub fn open_or_create(root: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(root).with_context(|| format!("cannot create {}", root.display()))?;
        if fs::read_dir(root)?.next().is_some() {
            return Self::open(root);
        }
        fs::write(root.join(MARKER), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
        let layout = Self {
            root: root.into(),
            index: json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": []}),
        };
        layout.save_index()?;
        Ok(layout)
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        self.root
            .join("blobs")
            .join(digest.algorithm())
            .join(digest.hex())
    }

    /// The size of a blob or a manifest, if the layout has it.
    pub fn size(&self, digest: &Digest) -> Option<u64> {
        let metadata = fs::metadata(self.path(digest)).ok()?;
        Some(metadata.len())
    }

    /// A file that only its owner can read, since it may hold a private image.
    pub fn temporary_file(&self) -> std::io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.root)
    }

    /// Puts a temporary file in the place of its digest, which the caller has checked.
    pub fn add_content(&self, file: NamedTempFile, digest: &Digest) -> anyhow::Result<()> {
        persist(file, &self.path(digest))
    }

    /// Names an image whose content has been written, in place of any other of that name.
    pub fn add(&mut self, header: TransferHeader) -> anyhow::Result<()> {
        let TransferHeader { record, grants } = header;
        let name = record.image.to_string();
        let root = record
            .manifests
            .get(&record.root)
            .context("the image has no root")?;
        let extras = Extras {
            visibility: record.visibility,
            source: record.source,
            grants,
            attached: record.attached,
        };
        let descriptor = json!({
            "mediaType": root.media_type,
            "digest": record.root,
            "size": root.size,
            "annotations": {NAME: name, WHOLE_NAME: name, EXTRAS: serde_json::to_string(&extras)?},
        });
        if let Some(manifests) = self.index["manifests"].as_array_mut() {
            manifests.retain(|other| other["annotations"][NAME] != name);
            manifests.push(descriptor);
        }
        self.save_index()
    }

    fn save_index(&self) -> anyhow::Result<()> {
        let mut file = self.temporary_file()?;
        file.write_all(&serde_json::to_vec_pretty(&self.index)?)?;
        persist(file, &self.root.join(INDEX))
    }

    /// Lists a manifest for this process alone.
    pub fn list(&mut self, mut descriptor: Value, name: Option<&str>) {
        descriptor["annotations"] = json!({WHOLE_NAME: name});
        if let Some(manifests) = self.index["manifests"].as_array_mut() {
            manifests.push(descriptor);
        }
    }

    pub fn entries(&self) -> anyhow::Result<Vec<Entry>> {
        let descriptors = self.index["manifests"].as_array().into_iter().flatten();
        let mut entries = Vec::new();
        for (position, descriptor) in descriptors.enumerate() {
            entries.push(
                Entry::of(descriptor).with_context(|| format!("{INDEX}: manifests[{position}]"))?,
            );
        }
        Ok(entries)
    }

    /// Reads a manifest. It is the cache that checks it against its digest, as it does every file.
    pub fn manifest(
        &self,
        digest: &Digest,
        media_type: Option<&str>,
    ) -> Result<Manifest, oci_registry::Error> {
        let bytes = read_file(&self.path(digest), MAX_MANIFEST)
            .map_err(|error| oci_registry::Error::Invalid(format!("{error:#}")))?;
        Manifest::parse(digest.clone(), media_type, bytes.into())
    }
}

impl Entry {
    pub fn describe(&self) -> String {
        match &self.name {
            Name::Whole(image) => image.to_string(),
            Name::Tag(tag) => format!("the tag {}", text::shorten(tag, 128)),
            Name::None => self.root.to_string(),
        }
    }

    fn of(descriptor: &Value) -> anyhow::Result<Self> {
        let annotation = |key: &str| descriptor["annotations"][key].as_str();
        let name = match annotation(WHOLE_NAME).or(annotation(NAME)) {
            None => Name::None,
            // A bare word is a tag, as skopeo writes it, and not an image of Docker Hub.
            Some(tag) if !tag.contains(['/', ':']) => Name::Tag(tag.into()),
            Some(name) => {
                let invalid =
                    |why| anyhow!("{:?} is not an image: {why}", text::shorten(name, 300));
                Name::Whole(name.parse::<ImageRef>().map_err(invalid)?.pulled())
            }
        };
        let root = descriptor["digest"].as_str().unwrap_or_default().parse()?;
        let extras = match annotation(EXTRAS) {
            Some(json) => serde_json::from_str(json)
                .with_context(|| format!("{EXTRAS} is invalid"))
                .map(Some)?,
            None => None,
        };
        Ok(Self {
            name,
            root,
            media_type: descriptor["mediaType"].as_str().map(Into::into),
            extras,
        })
    }
}

pub fn read_file(path: &Path, limit: Limit) -> anyhow::Result<Vec<u8>> {
    File::open(path)
        .and_then(|file| limit.read(file))
        .with_context(|| format!("cannot read {}", path.display()))
}

/// Moves a file into place once it is on disk, so that a crash leaves none that is cut short.
fn persist(file: NamedTempFile, path: &Path) -> anyhow::Result<()> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIGEST: &str = "sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";

    fn images_in(index: &str) -> anyhow::Result<Vec<Entry>> {
        let directory = tempfile::tempdir()?;
        fs::write(directory.path().join(MARKER), "{}")?;
        fs::write(directory.path().join(INDEX), index)?;
        Layout::open(directory.path())?.entries()
    }

    /// This is what a release has exported. Every later version must read it, however an editor has
    /// saved it.
    #[test]
    fn an_export_opens() {
        let extras = concat!(
            r#"{"visibility":"private","source":null,"grants":["ab"],"#,
            r#""attached":{"tags":{"t":"DIGEST"}}}"#,
        );
        let annotations = json!({
            "org.opencontainers.image.ref.name": "r.example/a:1",
            "kuik.enix.io/cache": extras.replace("DIGEST", DIGEST),
        });
        let index = json!({"manifests": [{"digest": DIGEST, "annotations": annotations}]});
        let index = serde_json::to_string_pretty(&index).unwrap();
        for saved in [
            index.clone(),
            format!("\u{feff}{}\r\n", index.replace('\n', "\r\n")),
        ] {
            let listed = images_in(&saved).unwrap().remove(0);
            assert_eq!(listed.describe(), "r.example/a:1");
            assert_eq!(listed.root.as_str(), DIGEST);
            let extras = listed.extras.unwrap();
            assert_eq!(extras.visibility, Visibility::Private);
            assert_eq!(extras.grants, ["ab"]);
            assert_eq!(extras.attached.roots().count(), 1);
        }
    }

    #[test]
    fn a_bad_name_or_a_digest_that_climbs_is_refused_with_its_place() {
        for (name, digest, why) in [
            ("r.example/A:1", DIGEST, "is not an image"),
            ("a:1", "sha256:../../x", "a digest is"),
        ] {
            let index = json!({"manifests": [{"digest": digest, "annotations": {NAME: name}}]});
            let error = format!("{:#}", images_in(&index.to_string()).err().unwrap());
            assert!(
                error.starts_with("index.json: manifests[0]") && error.contains(why),
                "{error}"
            );
        }
        assert!(images_in("[]").is_err());
        assert!(images_in(r#"{"manifests": null}"#).unwrap().is_empty());
    }
}
