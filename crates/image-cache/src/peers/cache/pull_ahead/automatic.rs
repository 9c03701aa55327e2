//! Finds the images that nodes are about to need, for `--auto-pull-ahead`.
//!
//! The changes of templates are known only to the processes that have seen them. After a restart,
//! the pods of a rollout that is under way pull for themselves.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use cache_client::route::ImageFacts;
use image_usage::owners::Owners;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;
use kuik_core::{ImageRef, api::peer::STARTUP_TAINT, expiring::ExpiringMap};
use parking_lot::Mutex;

use super::plan::NodeView;
use crate::demand::{Demand, Template, Usage, Use};

/// A workload that still has old pods this long after its change is not being rolled out.
const ROLLOUT_TIME: Duration = Duration::from_secs(3600);
/// A node counts as new for this long.
const NEW_NODE_TIME: Duration = Duration::from_secs(600);
/// The keys of the taints that a node has only until it is set up begin with one of these.
const STARTUP_TAINTS: [&str; 7] = [
    STARTUP_TAINT,
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.cilium.io/agent-not-ready",
    "karpenter.sh/unregistered",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
];

/// The nodes that are to get each image.
pub type Nodes = HashMap<ImageRef, BTreeSet<Arc<str>>>;

pub struct Forecast {
    demand: Arc<Demand>,
    /// These are kept by the workload's UID.
    changes: Mutex<ExpiringMap<Box<str>, Vec<NewImage>>>,
}

/// An image that a template has come to name.
#[derive(Clone)]
struct NewImage {
    image: ImageRef,
    template: Arc<Usage>,
}

/// The nodes on which pods of one template are about to pull an image.
pub struct Need {
    image: ImageRef,
    template: Arc<Usage>,
    nodes: BTreeSet<Arc<str>>,
}

impl Forecast {
    /// Follows the changes of templates from now on.
    pub fn listen(demand: &Arc<Demand>) -> Arc<Self> {
        let forecast = Arc::new(Self {
            demand: demand.clone(),
            changes: Mutex::default(),
        });
        let this = forecast.clone();
        demand
            .templates
            .on_change(move |old, new| this.note_change(old, new, Instant::now()));
        forecast
    }

    fn note_change(&self, old: &[Arc<Template>], new: &[Arc<Template>], now: Instant) {
        // A workload that is new has no pods yet.
        let Some(first) = old.first() else {
            return;
        };
        let uid = &first.usage.metadata.workload_uid;
        let mut changes = self.changes.lock();
        let earlier = changes.get(uid, now).cloned().unwrap_or_default();
        let is_new = |image: &ImageRef| {
            !old.iter().any(|template| template.usage.names(image))
                || earlier.iter().any(|earlier| earlier.image == *image)
        };
        let mut new_images = Vec::new();
        for template in new {
            let images = template.usage.images.iter();
            new_images.extend(
                images
                    .filter(|used| is_new(&used.image))
                    .map(|used| NewImage {
                        image: used.image.clone(),
                        template: template.usage.clone(),
                    }),
            );
        }
        if new_images.is_empty() {
            changes.remove(uid);
        } else {
            changes.insert(uid.clone(), new_images, now, ROLLOUT_TIME);
        }
    }

    /// The needs, whether or not their images can be served yet.
    pub fn needs(&self, nodes: &[NodeView], now: Timestamp) -> Vec<Need> {
        let mut needs = self.of_rollouts();
        needs.extend(self.of_new_nodes(nodes, now));
        needs
    }

    /// The nodes that are to get each image. It is left out for a template that it is not served
    /// to, and for a node on which a pod names it already.
    pub fn allowed(&self, needs: Vec<Need>) -> Nodes {
        let mut allowed = Nodes::new();
        for need in needs {
            let entries = self.demand.cached_images_of(&need.image);
            let facts = entries
                .first()
                .and_then(|entry| ImageFacts::of(&entry.object));
            if facts.and_then(|facts| facts.is_served_to(&need.template.identity)) == Some(true) {
                allowed.entry(need.image).or_default().extend(need.nodes);
            }
        }
        for (image, nodes) in &mut allowed {
            for pod in self.demand.pods.find(&Use::Image(image.clone())) {
                if let Some(node) = &pod.node {
                    nodes.remove(node);
                }
            }
        }
        allowed
    }

    /// A workload's new images are needed where its pods without them run.
    fn of_rollouts(&self) -> Vec<Need> {
        let changes = self.changes.lock();
        let new_images: Vec<_> = changes.values(Instant::now()).flatten().cloned().collect();
        drop(changes);
        if new_images.is_empty() {
            return Vec::new();
        }

        let pods = self.demand.pods.values();
        let mut pods_by_owner = HashMap::<Box<str>, Vec<&Usage>>::new();
        for pod in &pods {
            let first = &pod.metadata.workload_uid;
            let above = self.demand.templates.above(first).map(|owner| owner.uid);
            for uid in above.chain([first.clone()]) {
                pods_by_owner.entry(uid).or_default().push(pod);
            }
        }
        let need = |NewImage { image, template }| {
            let pods = pods_by_owner.get(&template.metadata.workload_uid)?;
            let old_pods = pods.iter().filter(|pod| {
                pod.identity.namespace == template.identity.namespace && !pod.names(&image)
            });
            let nodes: BTreeSet<_> = old_pods.filter_map(|pod| pod.node.clone()).collect();
            (!nodes.is_empty()).then_some(Need {
                image,
                template,
                nodes,
            })
        };
        new_images.into_iter().filter_map(need).collect()
    }

    /// A DaemonSet's images are needed on the new nodes that will get its pod once they are set up.
    fn of_new_nodes(&self, nodes: &[NodeView], now: Timestamp) -> Vec<Need> {
        let mut new_nodes: Vec<_> = nodes.iter().collect();
        new_nodes.retain(|view| now < view.node.created + NEW_NODE_TIME);
        if new_nodes.is_empty() {
            return Vec::new();
        }
        let mut needs = Vec::new();
        for template in self.demand.templates.current() {
            let Some(constraints) = &template.daemon_nodes else {
                continue;
            };
            let gets_pod = |view: &&&NodeView| {
                let taints = view.node.taints.iter().filter(|taint| !is_passing(taint));
                constraints.allow(&view.name, &view.node.labels, taints)
            };
            let chosen = new_nodes.iter().filter(gets_pod);
            let nodes: BTreeSet<_> = chosen.map(|view| view.name.as_str().into()).collect();
            needs.extend(template.usage.images.iter().map(|used| Need {
                image: used.image.clone(),
                template: template.usage.clone(),
                nodes: nodes.clone(),
            }));
        }
        needs
    }
}

fn is_passing(taint: &Taint) -> bool {
    STARTUP_TAINTS
        .iter()
        .any(|start| taint.key.starts_with(start))
}
