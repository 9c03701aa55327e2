//! Asks the API server which nodes hold an image.
//!
//! That takes one to three short lists, however many nodes there are. It is needed only while the
//! cache is away, since the cache knows every node.

use cache_client::peers::Contact;
use kube::{Resource, api::ListParams, core::Request};
use kuik_core::{
    ImageRef,
    api::peer::{ImagePeer, ImagePeerStatus, NameHash, ZONE_LABEL},
};
use serde::Deserialize;

use crate::peers::node::{
    LocalNode,
    local::{GROUP_LABEL, PLATFORM_LABELS},
};

const PAGE: u32 = 6;

/// The nodes of this one's platform that hold `image`, those of its zone first.
pub async fn find(
    client: &kube::Client,
    local: &LocalNode,
    image: &ImageRef,
) -> kube::Result<Vec<Contact>> {
    let mut anywhere = NameHash::of(image).label();
    for key in PLATFORM_LABELS {
        if let Some(value) = local.label(key) {
            anywhere += &format!(",{key}={value}");
        }
    }
    let zone = local.zone();
    let in_zone = match &zone {
        Some(zone) => format!("{anywhere},{ZONE_LABEL}={zone}"),
        None => anywhere.clone(),
    };
    let in_group = format!("{in_zone},{GROUP_LABEL}={}", local.group());

    // Each list that is cut short is followed by a narrower one, whose nodes then come first.
    let mut selectors = vec![anywhere, in_zone, in_group];
    selectors.dedup();
    let mut contacts = Vec::<Contact>::new();
    for selector in selectors {
        let mut page = list(client, &selector).await?;
        fastrand::shuffle(&mut page.items);
        page.items
            .sort_by_key(|peer| peer.metadata.labels.zone != zone);
        let found: Vec<_> = page.items.iter().filter_map(Listed::contact).collect();
        contacts.retain(|contact| !found.contains(contact));
        contacts.splice(..0, found);
        if page.metadata.rest.is_empty() {
            break;
        }
    }
    Ok(contacts)
}

/// An ImagePeer can have thousands of labels, so the reply is read into types that skip them.
async fn list(client: &kube::Client, selector: &str) -> kube::Result<Page> {
    let params = ListParams::default().labels(selector).limit(PAGE);
    let request = Request::new(ImagePeer::url_path(&(), None)).list(&params);
    client
        .request(request.map_err(kube::Error::BuildRequest)?)
        .await
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Listed>,
    metadata: PageMetadata,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default, rename = "continue")]
    rest: String,
}

#[derive(Deserialize)]
struct Listed {
    metadata: ListedMetadata,
    #[serde(default)]
    status: serde_json::Value,
}

#[derive(Deserialize)]
struct ListedMetadata {
    name: String,
    labels: ListedLabels,
}

#[derive(Deserialize)]
struct ListedLabels {
    #[serde(rename = "topology.kubernetes.io/zone")]
    zone: Option<String>,
}

impl Listed {
    /// A node with a status that cannot be read is passed over, and spoils no list for the others.
    fn contact(&self) -> Option<Contact> {
        let status = ImagePeerStatus::deserialize(&self.status).ok()?;
        Contact::of(&self.metadata.name, &status)
    }
}
