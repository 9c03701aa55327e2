//! What is kept of each pod.

use std::sync::Arc;

use controller_kit::{
    pods::{ContainerStatus, Pod},
    secrets::PullIdentity,
    watch::{Cache, Key},
};
use kuik_core::{
    Digest, ImageRef,
    rewrite::{ContainerKind, Proxy},
};

use crate::{history::Journal, owner::Owner};

pub type Pods = Cache<Entry, Index>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Index {
    Image(ImageRef),
    Failing,
}

pub struct Entry {
    pub key: Key,
    pub uid: Box<str>,
    pub node: Box<str>,
    pub owner: Option<Box<Owner>>,
    /// Absent without pull secrets, so that such pods share their probes.
    pub identity: Option<Arc<PullIdentity>>,
    pub containers: Box<[Container]>,
    pub journal: Journal,
    pub has_annotations: bool,
}

#[derive(PartialEq)]
pub struct Container {
    pub kind: ContainerKind,
    pub index: usize,
    pub name: Box<str>,
    /// As its author wrote it, whatever the image cache has made of that.
    pub written: Box<str>,
    /// What the spec says, where the cache has rewritten it.
    pub rewritten: Option<Box<str>>,
    pub image: ImageRef,
    /// What the node resolved the image to, once the container has started.
    pub digest: Option<Digest>,
    pub is_failing: bool,
}

impl Entry {
    pub fn of(pod: &Pod) -> Option<Self> {
        let (key, journal) = (Key::of(pod), Journal::of(&pod.metadata));
        // An ephemeral container cannot be edited.
        let editable = pod.spec.containers().filter(|(kind, ..)| *kind != ContainerKind::Ephemeral);
        let containers = editable.filter_map(|(kind, index, container)| {
            let (written, status) = (pod.original(kind, container), pod.status_of(&container.name));
            let proxy = Proxy::named_in(&container.image).filter(|_| written != container.image);
            let previous = journal.switches(&container.name).last().map(|switch| &*switch.old_image);
            Some(Container {
                kind,
                index,
                name: container.name.as_str().into(),
                image: written.parse().ok()?,
                written: written.into(),
                rewritten: proxy.as_ref().map(|_| container.image.as_str().into()),
                digest: status
                    .filter(|status| !status.is_waiting())
                    .and_then(|status| status.image_id.split_once('@')?.1.parse().ok()),
                is_failing: status.is_some_and(|status| fails_on(status, &container.image, proxy.as_ref(), previous)),
            })
        });
        // The kubelet reads only the secrets that the pod names. Admission has copied the ServiceAccount's there.
        let identity = PullIdentity { service_account: None, ..pod.spec.pull_identity(key.namespace()) };
        pod.is_live().then_some(Self {
            uid: pod.metadata.uid.as_deref()?.into(),
            node: pod.spec.node_name.as_deref().unwrap_or_default().into(),
            owner: Owner::controller_of(&pod.metadata).map(Box::new),
            identity: (!identity.secrets.is_empty()).then(|| identity.into()),
            containers: containers.collect(),
            has_annotations: pod.metadata.annotations.is_some(),
            journal,
            key,
        })
    }

    pub fn is_failing(&self) -> bool {
        self.containers.iter().any(|container| container.is_failing)
    }

    pub fn keys(&self) -> Vec<Index> {
        let images = self.containers.iter().map(|container| Index::Image(container.image.clone()));
        images.chain(self.is_failing().then_some(Index::Failing)).collect()
    }
}

/// Whether a failure is about the image that the spec names now. After an edit, the status lags in either field.
///
/// A node without a working `proxy` would fail on every alternate too. The cache gives such a pod its image back.
fn fails_on(status: &ContainerStatus, in_spec: &str, proxy: Option<&Proxy>, previous: Option<&str>) -> bool {
    let failure = status.pull_failure().filter(|failure| !proxy.is_some_and(|it| it.is_unreachable(&failure.message)));
    let Some(failure) = failure else { return false };
    let quotes = |written: &str| {
        let spellings = [Some(written.to_owned()), written.parse::<ImageRef>().ok().map(|image| image.to_string())];
        spellings.iter().flatten().any(|spelling| failure.message.contains(&format!("\"{spelling}\"")))
    };
    let is_old =
        |previous: &str| quotes(previous) || proxy.and_then(|it| it.rewrite(previous)).is_some_and(|it| quotes(&it));
    quotes(in_spec) || (status.image.parse::<ImageRef>() == in_spec.parse() && !previous.is_some_and(is_old))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn behind_the_cache_neither_the_old_name_nor_a_dead_proxy_is_the_alternates_failure() {
        let fails = |message: &str| {
            let waiting = json!({"reason": "ErrImagePull", "message": message});
            let status = json!({"image": "localhost:7439/new:1", "state": {"waiting": waiting}});
            fails_on(
                &serde_json::from_value(status).unwrap(),
                "localhost:7439/new:1",
                Some(&Proxy::new(7439)),
                Some("old:1"),
            )
        };
        assert!(fails(r#"failed to pull "localhost:7439/new:1": 502"#));
        assert!(!fails(r#"failed to pull "localhost:7439/old:1": 502"#));
        assert!(!fails(r#"failed to pull "localhost:7439/new:1": dial tcp [::1]:7439: connect: connection refused"#));
    }

    #[test]
    fn an_old_failure_is_not_the_alternates() {
        let fails = |reported: &str, message: &str| {
            let status =
                json!({"image": reported, "state": {"waiting": {"reason": "ErrImagePull", "message": message}}});
            fails_on(&serde_json::from_value(status).unwrap(), "new:1", None, Some("old:1"))
        };
        assert!(!fails("old:1", "it timed out"));
        assert!(!fails("new:1", r#"failed to pull "docker.io/library/old:1""#));
        assert!(fails("docker.io/library/new:1", "it timed out"));
        assert!(fails("old:1", r#"Back-off pulling image "new:1""#));
    }
}
