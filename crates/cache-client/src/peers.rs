//! Which nodes hold an image, read from their ImagePeers.
//!
//! The cache, its routers and the plugin all judge by [`Holder`], so they agree on what other nodes
//! would serve.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use image_usage::nodes::platform_of;
use kube::ResourceExt;
use kuik_core::{
    Platform,
    api::peer::{ImagePeer, ImagePeerStatus, NameHash, PullOrder, PullResult, ZONE_LABEL},
    conditions::{self, READY},
};
use serde::{Deserialize, Serialize};

/// A certificate of ours is a quarter of this.
const MAX_CERTIFICATE_BYTES: usize = 2048;

/// How a node is reached, and known to be that node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    /// The node's name.
    pub node: Arc<str>,
    /// Where its proxy serves other nodes.
    pub address: SocketAddr,
    /// The certificate that it must show, as PEM.
    pub certificate: Arc<str>,
}

impl Contact {
    /// Gives `None` for a node that serves nothing.
    ///
    /// A node writes its own status, so it must not be able to point others at a cloud's metadata
    /// service, which has a link-local address.
    pub fn of(node: &str, status: &ImagePeerStatus) -> Option<Self> {
        let address: SocketAddr = status.address.as_ref()?.parse().ok()?;
        let is_link_local = match address.ip().to_canonical() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let certificate = status.certificate.as_deref()?;
        if is_link_local || certificate.len() > MAX_CERTIFICATE_BYTES {
            return None;
        }
        Some(Self {
            node: node.into(),
            address,
            certificate: certificate.into(),
        })
    }
}

/// A node that serves its images to others.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    /// How it is reached.
    pub contact: Contact,
    /// Its zone, if it has one.
    pub zone: Option<Arc<str>>,
    /// Whether it can offer what it pulls from now on.
    pub keeps_layers: bool,
    platform: Platform,
    /// These are sorted.
    names: Box<[NameHash]>,
}

impl Holder {
    /// Gives `None` for a node that serves nothing.
    pub fn of(peer: &ImagePeer) -> Option<Self> {
        let status = peer.status.as_ref()?;
        let labels = peer.labels();
        let mut names: Box<[_]> = labels
            .keys()
            .filter_map(|key| NameHash::from_label(key))
            .collect();
        names.sort_unstable();
        Some(Self {
            contact: Contact::of(&peer.name_any(), status)?,
            zone: labels.get(ZONE_LABEL).map(|zone| zone.as_str().into()),
            keeps_layers: conditions::is_true(&status.conditions, READY),
            platform: platform_of(labels)?,
            names,
        })
    }

    /// Whether it says that it has a whole image under this name.
    pub fn holds(&self, name: NameHash) -> bool {
        self.names.binary_search(&name).is_ok()
    }

    /// The platform of the images that it has.
    pub fn platform(&self) -> &Platform {
        &self.platform
    }
}

/// What is kept of an ImagePeer.
#[derive(PartialEq)]
pub struct PeerEntry {
    /// This is absent for a node that serves nothing.
    pub holder: Option<Holder>,
    /// What the node has been asked to pull ahead, by image.
    pub orders: BTreeMap<String, PullOrder>,
    /// How each of those pulls has ended.
    pub results: BTreeMap<String, PullResult>,
}

impl PeerEntry {
    /// Keeps those parts of `peer`.
    pub fn of(peer: ImagePeer) -> Self {
        Self {
            holder: Holder::of(&peer),
            orders: peer.spec.pulls,
            results: peer.status.unwrap_or_default().pulls,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_cannot_point_others_at_a_link_local_address() {
        let contact = |address: &str| {
            let status = ImagePeerStatus {
                address: Some(address.into()),
                certificate: Some("pem".into()),
                ..ImagePeerStatus::default()
            };
            Contact::of("node-a", &status)
        };
        assert!(contact("10.0.0.7:7441").is_some());
        assert!(contact("[fd00::7]:7441").is_some());
        for address in [
            "169.254.0.9:80",
            "[::ffff:169.254.0.9]:80",
            "[fe80::1]:80",
            "host.example:80",
        ] {
            assert_eq!(contact(address), None, "{address}");
        }
    }
}
