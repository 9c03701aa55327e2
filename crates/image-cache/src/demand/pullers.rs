//! Which of a node's pods a pull may be for.
//!
//! A request names no pod, and a node is no identity. So a private image is served only if every
//! pod that may be behind the request is one that may have it.
//!
//! The pods are listed for each such pull, and are not taken from a watch. A watch that lags would
//! lack the very pod that is pulling, and ours leaves out those that opt out of the cache.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cache_client::route::Name;
use controller_kit::{
    describe,
    memo::Memo,
    watch::{Key, list_pages},
};
use image_usage::{
    images::{self, Place, Slot},
    pods::{Pod, PullPolicy},
};
use kube::{Api, ResourceExt, api::ListParams};
use kuik_core::{ImageRef, Reference, Repo, rewrite::Proxy};
use oci_serve::Pull;
use registry_access::pull_secrets::PullIdentity;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::usage::has_started;

/// How long the later requests of a pull go by one list.
const REUSE: Duration = Duration::from_secs(2);
/// An outage that restarts many pods also slows the API server. This and `--tag-timeout` together
/// stay within the 30 s that a runtime may give a reply.
const LIST_DEADLINE: Duration = Duration::from_secs(15);
const LISTS_AT_ONCE: usize = 8;

/// One place of one pod that names the repository.
#[derive(Debug)]
pub struct Puller {
    pub pod: Key,
    pub uid: String,
    pub identity: Arc<PullIdentity>,
    pub reference: Reference,
    /// Whether it waits for its image.
    is_waiting: bool,
    name: Name,
    has_failed: bool,
}

/// The pods of one node that name one repository.
#[derive(Debug, Default)]
pub struct Pullers {
    all: Vec<Puller>,
    /// Whether any pod of the node waits for an image after an edit. Its kubelet may still be
    /// pulling the name that it had before.
    has_edited_pod: bool,
}

/// How old a list may be.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// It is made after the call, as the first request of a pull needs.
    New,
    Recent,
}

#[derive(Clone)]
struct Listing {
    started: Instant,
    /// The error is a clause for people.
    pullers: Result<Arc<Pullers>, String>,
}

/// Lists the pods of a node. Calls that come together share a list.
pub struct NodePods {
    api: Api<Pod>,
    proxy: Proxy,
    listings: Memo<(Arc<str>, Repo), Listing>,
    slots: Semaphore,
}

impl Pullers {
    /// Adds the places of a pod that name `repo`. A terminating pod counts, since its pull goes on.
    pub fn add(&mut self, pod: &Pod, repo: &Repo, proxy: &Proxy) {
        if pod.has_finished() {
            return;
        }
        let is_edited = pod.metadata.generation > Some(1);
        let lacks_image = |slot: Slot| {
            let status = slot.status(pod);
            slot.container_name().is_some() && status.is_none_or(|status| status.is_waiting())
        };
        let is_starting = images::slots(pod).any(lacks_image);
        self.has_edited_pod |= is_edited && is_starting;

        let key = Key::of(pod);
        let identity = Arc::new(pod.spec.pull_identity(key.namespace()));
        for slot in images::slots(pod) {
            let Ok(image) = slot.image.parse::<ImageRef>() else {
                continue;
            };
            let name = if proxy.repositories_behind(slot.image).contains(repo) {
                Name::Proxy
            } else if image.repo() == repo {
                Name::Original
            } else {
                continue;
            };
            let is_pulled_again = slot.pull_policy == PullPolicy::Always && lacks_image(slot);
            let (is_waiting, has_failed) = match slot.place {
                Place::Container { .. } => (
                    !has_started(pod, slot, repo) || is_pulled_again,
                    has_failed(pod, slot),
                ),
                // The failed pull of a volume is reported on the containers that mount it.
                Place::Volume { .. } => (
                    is_starting,
                    images::slots(pod).any(|other| has_failed(pod, other)),
                ),
                Place::Annotation => continue,
            };
            self.all.push(Puller {
                pod: key.clone(),
                uid: pod.uid().unwrap_or_default(),
                identity: identity.clone(),
                reference: image.reference(),
                is_waiting,
                name,
                has_failed,
            });
        }
    }

    /// Those that have the repository under this name.
    pub fn under(&self, name: Name) -> impl Iterator<Item = &Puller> {
        self.all.iter().filter(move |puller| puller.name == name)
    }

    /// Those that may be behind a request under this name.
    ///
    /// They are those that wait for an image. If none does, it may be a container that is being
    /// restarted, since its status shows that only later.
    pub fn behind(&self, name: Name) -> impl Iterator<Item = &Puller> {
        let is_any_waiting = self.is_any_waiting(name);
        self.under(name)
            .filter(move |puller| puller.is_waiting == is_any_waiting)
    }

    /// Whose credentials must all be good for a request under this name. It is nobody's if there may
    /// be a pod behind it that no longer shows the name.
    pub fn identities(&self, name: Name) -> BTreeSet<Arc<PullIdentity>> {
        if !self.is_any_waiting(name) && self.has_edited_pod {
            return BTreeSet::new();
        }
        let pullers = self.behind(name);
        pullers.map(|puller| puller.identity.clone()).collect()
    }

    pub fn is_any_waiting(&self, name: Name) -> bool {
        self.under(name).any(|puller| puller.is_waiting)
    }

    /// Whether the node reports a failed pull under this name.
    pub fn has_any_failed(&self, name: Name) -> bool {
        self.under(name).any(|puller| puller.has_failed)
    }
}

/// The name under which a node makes this pull.
pub fn name_of(pull: &Pull) -> Name {
    if pull.is_mirrored {
        Name::Original
    } else {
        Name::Proxy
    }
}

fn has_failed(pod: &Pod, slot: Slot) -> bool {
    let status = slot.status(pod);
    status.is_some_and(|status| status.pull_failure().is_some())
}

impl NodePods {
    pub fn new(client: kube::Client, proxy: Proxy) -> Self {
        Self {
            api: Api::all(client),
            proxy,
            listings: Memo::new(LIST_DEADLINE + REUSE),
            slots: Semaphore::new(LISTS_AT_ONCE),
        }
    }

    /// The pods of `node` that name `repo`. The error is a clause for people.
    pub async fn pullers(
        &self,
        node: &Arc<str>,
        repo: &Repo,
        freshness: Freshness,
    ) -> Result<Arc<Pullers>, String> {
        let called = Instant::now();
        let max_age = |listing: &Listing| match freshness {
            _ if listing.started >= called => Duration::MAX,
            Freshness::Recent => REUSE,
            Freshness::New => Duration::ZERO,
        };
        let list = async |_last| {
            let started = Instant::now();
            let listed = timeout(LIST_DEADLINE, Box::pin(self.list(node, repo))).await;
            let pullers = match listed {
                Ok(Ok(pullers)) => Ok(Arc::new(pullers)),
                Ok(Err(error)) => Err(format!("its pods cannot be listed: {}", describe(&error))),
                Err(_) => Err("the API server does not answer".into()),
            };
            Listing { started, pullers }
        };
        let key = (node.clone(), repo.clone());
        self.listings.get(key, max_age, list).await.pullers
    }

    async fn list(&self, node: &str, repo: &Repo) -> kube::Result<Pullers> {
        let _slot = self.slots.acquire().await;
        // Only the API server's own cache has the pods by node. etcd would be read whole.
        let on_node = ListParams::default()
            .fields(&format!("spec.nodeName={node}"))
            .match_any();
        let mut pullers = Pullers::default();
        let add = |pod| pullers.add(&pod, repo, &self.proxy);
        list_pages(&self.api, &on_node, add).await?;
        Ok(pullers)
    }
}

#[cfg(test)]
mod tests {
    use controller_kit::testing::{self, Reply};
    use futures::future::join_all;
    use serde_json::{Value, json};

    use super::*;

    const PROXIED: &str = "localhost:7439/r.example/app:1";

    fn waiting(namespace: &str, image: &str) -> Value {
        json!({
            "metadata": {"namespace": namespace, "name": "web", "generation": 1},
            "spec": {"containers": [{"name": "c", "image": image}]},
        })
    }

    /// Its spec names `image`, and its node reports that it runs `reported`.
    fn running(namespace: &str, image: &str, reported: &str) -> Value {
        let mut pod = waiting(namespace, image);
        let status =
            json!({"name": "c", "image": reported, "imageID": "id", "state": {"running": {}}});
        pod["status"] = json!({"containerStatuses": [status]});
        pod
    }

    fn suspects(pods: &[Value]) -> Vec<String> {
        let mut pullers = Pullers::default();
        for pod in pods {
            let pod = serde_json::from_value(pod.clone()).unwrap();
            pullers.add(&pod, &"r.example/app".parse().unwrap(), &Proxy::new(7439));
        }
        let identities = pullers.identities(Name::Proxy).into_iter();
        identities.map(|id| id.namespace.to_string()).collect()
    }

    #[test]
    fn a_pod_that_waits_cannot_hide_behind_one_that_runs() {
        let owner = running("owner", PROXIED, PROXIED);
        assert_eq!(suspects(std::slice::from_ref(&owner)), ["owner"]);
        for stranger in [
            waiting("stranger", PROXIED),
            waiting("stranger", "localhost:7439/r.example/app:2"),
            waiting("stranger", "127.0.0.1:07439/r.example/app:1"),
            running("stranger", PROXIED, "r.example/other:1"),
        ] {
            assert_eq!(suspects(&[owner.clone(), stranger]), ["stranger"]);
        }
    }

    #[test]
    fn a_pod_that_has_dropped_the_name_in_an_edit_leaves_nobody_to_vouch_for_the_pull() {
        let mut edited = waiting("stranger", "r.example/other:1");
        edited["metadata"]["generation"] = json!(2);
        assert!(suspects(&[running("owner", PROXIED, PROXIED), edited]).is_empty());
    }

    #[test]
    fn a_pod_with_the_original_name_says_nothing_of_a_pull_through_the_proxy() {
        assert!(suspects(&[waiting("owner", "r.example/app:1")]).is_empty());
    }

    /// Lists the pods of one node for so many repositories at once.
    async fn list_at_once(repos: usize, reply: fn() -> Reply) -> Vec<Result<(), String>> {
        let process = testing::process(move |_| reply());
        let node_pods = NodePods::new(process.client, Proxy::new(7439));
        let list = async |number| {
            let repo = format!("r.example/app-{number}").parse().unwrap();
            let node = "node-a".into();
            let pullers = node_pods.pullers(&node, &repo, Freshness::New).await;
            pullers.map(drop)
        };
        join_all((0..repos).map(list)).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_api_server_is_waited_for_and_a_silent_one_is_not() {
        let slow = || Reply::Late(Duration::from_secs(2), json!({"metadata": {}, "items": []}));
        assert_eq!(list_at_once(50, slow).await, vec![Ok(()); 50]);

        let started = Instant::now();
        let silence = Err("the API server does not answer".into());
        assert_eq!(list_at_once(1, || Reply::Hang).await, [silence]);
        assert!(started.elapsed() < Duration::from_secs(20));
    }
}
