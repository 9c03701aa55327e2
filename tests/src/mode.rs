//! The ways in which the cache gets pods their images.

use anyhow::Result;
use cache_client::route::{RewritePolicy, Settings};

use crate::{Local, cache::REWRITE_ALWAYS, node::Client};

/// One choice of rewriting, and of the mirror.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// The default.
    OnFailure,
    /// `--rewrite-policy=Always`.
    Always,
    /// The component `runtime-mirror`.
    MirrorAndOnFailure,
    /// The component `mirror`, under which no pod is ever renamed.
    Mirror,
}

impl Mode {
    /// Every mode.
    pub const ALL: [Self; 4] = [
        Self::OnFailure,
        Self::Always,
        Self::MirrorAndOnFailure,
        Self::Mirror,
    ];

    /// Whether runtimes ask their proxy first.
    pub fn has_mirror(self) -> bool {
        matches!(self, Self::MirrorAndOnFailure | Self::Mirror)
    }

    /// The controller's flags for it.
    pub fn flags(self) -> &'static [&'static str] {
        match self {
            Self::OnFailure => &[],
            Self::Always => &[REWRITE_ALWAYS],
            Self::MirrorAndOnFailure => &["--runtime-mirror"],
            Self::Mirror => &["--runtime-mirror", "--rewrite-images=false"],
        }
    }

    /// Has the simulated nodes pull as containerd does in this mode.
    pub fn set_up_nodes(self, local: &Local) -> Result<()> {
        for node in local.nodes.names() {
            *local.nodes.get(&node)?.client.lock() = if self.has_mirror() {
                Client::ContainerdWithMirror
            } else {
                Client::Containerd
            };
        }
        Ok(())
    }

    /// Whether the cache has published this mode.
    pub fn is_that_of(self, settings: &Settings) -> bool {
        let published = match settings.rewrite_policy {
            _ if !settings.rewrite_images => Self::Mirror,
            RewritePolicy::Always => Self::Always,
            RewritePolicy::OnFailure if settings.has_mirror() => Self::MirrorAndOnFailure,
            RewritePolicy::OnFailure => Self::OnFailure,
        };
        published == self
    }
}
