//! Tells the distribution from what its nodes report.

use super::survey::Node;

pub struct Distribution {
    /// The value of `global.preset`, and the name of the component under `presets`.
    pub preset: &'static str,
    /// What the preset cannot do for the operator.
    pub advice: &'static str,
    pub mirror: MirrorSupport,
    is_shown_by: fn(&Node) -> bool,
}

/// Whether a distribution's runtime reads the files that make the proxy its mirror.
#[derive(Clone, Copy)]
pub enum MirrorSupport {
    AsShipped,
    /// It does once containerd has been told of their directory.
    WithConfigPath,
    None,
}

const BY_ITS_CONFIGURATION: &str =
    "the mirror needs a containerd that reads its certs.d, which a registries.yaml turns on";

/// The first that any node shows is taken, so Bottlerocket stands before EKS.
static DISTRIBUTIONS: [Distribution; 10] = [
    Distribution {
        preset: "bottlerocket",
        advice: "give the cache's ServiceAccount a role that may pull from ECR. The mirror \
                 cannot be used",
        mirror: MirrorSupport::None,
        is_shown_by: |node| node.info.os_image.starts_with("Bottlerocket"),
    },
    Distribution {
        preset: "eks",
        advice: "give the cache's ServiceAccount a role that may pull from ECR. Peers need \
                 discard_unpacked_layers = false",
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("-eks-"),
    },
    Distribution {
        preset: "gke",
        advice: "give the cache's ServiceAccount the right to pull from Artifact Registry. Mirror \
                 mode cannot be used, and nodes keep no layers for peers",
        mirror: MirrorSupport::None,
        is_shown_by: |node| node.info.kubelet_version.contains("-gke."),
    },
    Distribution {
        preset: "aks",
        advice: "give the cache's pod an identity that may pull from ACR",
        mirror: MirrorSupport::AsShipped,
        is_shown_by: |node| node.labels.contains_key("kubernetes.azure.com/cluster"),
    },
    Distribution {
        preset: "k3s",
        advice: BY_ITS_CONFIGURATION,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("+k3s"),
    },
    Distribution {
        preset: "rke2",
        advice: BY_ITS_CONFIGURATION,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("+rke2"),
    },
    Distribution {
        preset: "k0s",
        advice: "the mirror needs config_path in a drop-in of containerd, and the eraser needs \
                 manager.runtime.address",
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("+k0s"),
    },
    Distribution {
        preset: "talos",
        advice: "peers need discard_unpacked_layers = false in the machine's configuration",
        mirror: MirrorSupport::AsShipped,
        is_shown_by: |node| node.info.os_image.starts_with("Talos"),
    },
    Distribution {
        preset: "kind",
        advice: "the mirror needs config_path, and peers discard_unpacked_layers = false, in \
                 containerdConfigPatches",
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.provider_id.starts_with("kind://"),
    },
    Distribution {
        preset: "openshift",
        advice: "the mirror and peers cannot be used with CRI-O",
        mirror: MirrorSupport::None,
        is_shown_by: |node| node.labels.contains_key("node.openshift.io/os_id"),
    },
];

impl Distribution {
    pub fn of(nodes: &[Node]) -> Option<&'static Self> {
        let mut distributions = DISTRIBUTIONS.iter();
        distributions.find(|distribution| nodes.iter().any(distribution.is_shown_by))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_known_by_what_its_nodes_report() {
        let cases = [
            (
                "v1.33.1-eks-b9364f6",
                "Bottlerocket OS 1.42.0",
                Some("bottlerocket"),
            ),
            ("v1.33.1-eks-b9364f6", "Amazon Linux 2023", Some("eks")),
            ("v1.33.2-gke.1240000", "Container-Optimized OS", Some("gke")),
            ("v1.33.1+k3s1", "Ubuntu", Some("k3s")),
            ("v1.33.1+rke2r1", "Ubuntu", Some("rke2")),
            ("v1.33.1+k0s", "Ubuntu", Some("k0s")),
            ("v1.33.1", "Talos (v1.10.4)", Some("talos")),
            ("v1.33.1", "Ubuntu", None),
        ];
        for (kubelet, system, expected) in cases {
            let mut node = Node::default();
            node.info.kubelet_version = kubelet.into();
            node.info.os_image = system.into();
            let found = Distribution::of(&[Node::default(), node]);
            assert_eq!(found.map(|found| found.preset), expected);
        }
    }
}
