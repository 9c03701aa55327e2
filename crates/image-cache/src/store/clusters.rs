//! The files by which the store knows its clusters, and which images each of them holds.
//! [`crate::holds`] says what is in them.

use std::{
    collections::{HashMap, HashSet},
    io,
};

use kuik_core::ImageRef;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Store,
    layout::{CLUSTERS, HOLDS, ListedFile, name_hash},
};

/// The holds on the images that other clusters hold, by their [`name_hash`].
#[derive(Default, PartialEq)]
pub struct SharedImages {
    held_elsewhere: HashSet<String>,
    /// Those of them that this cluster holds too.
    held_here: HashSet<String>,
}

/// The file of one cluster's hold on one image.
pub struct HoldKey(String);

impl HoldKey {
    pub fn new(cluster: &str, image: &ImageRef) -> Self {
        Self(format!("{HOLDS}/{}-{cluster}", name_hash(image)))
    }
}

fn cluster_key(cluster: &str) -> String {
    format!("{CLUSTERS}/{cluster}")
}

impl Store {
    /// Whether several clusters can use it at once. A directory is locked by one process.
    pub fn can_be_shared(&self) -> bool {
        self.bucket().is_some()
    }

    /// Each cluster, with a version that changes whenever its file is written.
    pub async fn clusters(&self) -> io::Result<HashMap<String, String>> {
        let listed = self.backend.list(CLUSTERS).await?.into_iter();
        Ok(listed.map(|file| (file.name, file.version)).collect())
    }

    pub async fn read_cluster<T: DeserializeOwned>(&self, cluster: &str) -> io::Result<Option<T>> {
        self.read_json(&cluster_key(cluster)).await
    }

    pub async fn write_cluster(&self, cluster: &str, content: &impl Serialize) -> io::Result<()> {
        let json = serde_json::to_vec(content)?;
        self.backend.write(&cluster_key(cluster), json.into()).await
    }

    /// Its holds must be deleted first, since they are found through it.
    pub async fn delete_cluster(&self, cluster: &str) -> io::Result<()> {
        self.backend.delete(&cluster_key(cluster)).await
    }

    pub async fn read_hold<T: DeserializeOwned>(&self, key: &HoldKey) -> io::Result<Option<T>> {
        self.read_json(&key.0).await
    }

    pub async fn write_hold(&self, key: &HoldKey, content: &impl Serialize) -> io::Result<()> {
        let json = serde_json::to_vec(content)?;
        self.backend.write(&key.0, json.into()).await
    }

    pub async fn delete_hold(&self, key: &HoldKey) -> io::Result<()> {
        self.backend.delete(&key.0).await
    }

    pub async fn has_hold(&self, key: &HoldKey) -> io::Result<bool> {
        Ok(self.backend.size(&key.0).await?.is_some())
    }

    pub async fn holds_of(&self, cluster: &str) -> io::Result<Vec<HoldKey>> {
        let suffix = format!("-{cluster}");
        let add = move |keys: &mut Vec<HoldKey>, file: ListedFile| {
            if file.name.ends_with(&suffix) {
                keys.push(HoldKey(format!("{HOLDS}/{}", file.name)));
            }
        };
        self.backend.fold(HOLDS, Vec::new(), add).await
    }

    /// The clusters that hold an image now, in order.
    pub async fn holders_of(&self, image: &ImageRef) -> io::Result<Vec<String>> {
        let mut holders = Vec::new();
        for cluster in self.clusters().await?.into_keys() {
            if self.has_hold(&HoldKey::new(&cluster, image)).await? {
                holders.push(cluster);
            }
        }
        holders.sort();
        Ok(holders)
    }

    /// Those of them other than `own`.
    pub async fn other_holders(&self, own: &str, image: &ImageRef) -> io::Result<Vec<String>> {
        let mut holders = self.holders_of(image).await?;
        holders.retain(|cluster| cluster != own);
        if !holders.is_empty() {
            let mut shared = self.shared_images.write();
            shared.held_elsewhere.insert(name_hash(image));
        }
        Ok(holders)
    }

    /// Lists which images the clusters other than `own` hold.
    pub async fn read_shared_images(&self, own: &str) -> io::Result<()> {
        let own = own.to_owned();
        let add = move |shared: &mut SharedImages, file: ListedFile| {
            match file.name.split_once('-') {
                Some((image, cluster)) if cluster == own => shared.held_here.insert(image.into()),
                Some((image, _)) => shared.held_elsewhere.insert(image.into()),
                None => false,
            };
        };
        let mut shared = self
            .backend
            .fold(HOLDS, SharedImages::default(), add)
            .await?;
        shared.held_here = &shared.held_here & &shared.held_elsewhere;
        if *self.shared_images.read() != shared {
            *self.shared_images.write() = shared;
            for stored in self.images() {
                self.index.mark_as_changed(&stored.image);
            }
        }
        Ok(())
    }

    pub fn has_shared_images(&self) -> bool {
        !self.shared_images.read().held_elsewhere.is_empty()
    }

    /// Whether another cluster held an image when that was last looked at.
    pub fn is_held_elsewhere(&self, image: &ImageRef) -> bool {
        let shared = &self.shared_images.read().held_elsewhere;
        !shared.is_empty() && shared.contains(&name_hash(image))
    }

    /// Like [`Self::is_held_elsewhere`], if this cluster did not hold it too.
    pub fn is_only_held_elsewhere(&self, image: &ImageRef) -> bool {
        self.is_held_elsewhere(image)
            && !self
                .shared_images
                .read()
                .held_here
                .contains(&name_hash(image))
    }
}
