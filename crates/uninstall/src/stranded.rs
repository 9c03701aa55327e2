//! Which containers would be stranded without the proxy.
//!
//! A container that has its image under the proxy's name can be restarted from the node's copy for
//! as long as its pod lives. A new name would restart it now, and make it depend on its registry. So
//! by default only those get their names back that are sure to pull again.

use clap::ValueEnum;
use controller_kit::watch::list_pages;
use image_usage::{
    images::{self, NamedImage, Place},
    pods::{Pod, PullPolicy},
};
use kube::{Api, Client, api::ListParams};
use kuik_core::rewrite::ContainerKind;

/// Which containers get their own image names back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Restore {
    /// Those that have no image yet, or pull it on every start
    Needed,
    /// Every one that has the proxy's name
    All,
}

/// A pod that must be changed before the proxy goes.
#[derive(Debug)]
pub struct StrandedPod {
    /// The pod, as it was listed.
    pub pod: Pod,
    pub(super) containers: Vec<Renaming>,
    /// Whether it has an image volume that will be pulled again, whose name cannot be changed.
    pub needs_replacing: bool,
}

#[derive(Debug)]
pub(super) struct Renaming {
    pub list: ContainerKind,
    pub name: String,
    pub proxied: String,
    pub original: String,
    /// Its count of restarts, if it runs and so will be restarted.
    pub running_since_restart: Option<u32>,
}

impl StrandedPod {
    fn of(pod: Pod, restore: Restore) -> Option<Self> {
        if !pod.is_live() {
            return None;
        }
        let mut containers = Vec::new();
        let mut needs_replacing = false;
        for named in images::named_by(&pod) {
            if named.written == named.slot.image || !is_chosen(&pod, &named, restore) {
                continue;
            }
            let Some(list) = named.slot.place.editable_list() else {
                needs_replacing |= matches!(named.slot.place, Place::Volume { .. });
                continue;
            };
            let running = named.slot.status(&pod).filter(|status| status.is_running());
            containers.push(Renaming {
                list,
                name: named.slot.name.into(),
                proxied: named.slot.image.into(),
                original: named.written,
                running_since_restart: running.map(|status| status.restart_count),
            });
        }
        let is_stranded = needs_replacing || !containers.is_empty();
        is_stranded.then_some(Self {
            pod,
            containers,
            needs_replacing,
        })
    }

    /// Whether a container of it runs, and will be restarted.
    pub fn is_restarted(&self) -> bool {
        let mut containers = self.containers.iter();
        containers.any(|container| container.running_since_restart.is_some())
    }
}

fn is_chosen(pod: &Pod, named: &NamedImage, restore: Restore) -> bool {
    let has_image = match named.slot.status(pod) {
        Some(status) => !status.image_id.is_empty() && !status.lacks_image(),
        None => pod.status.phase == "Running",
    };
    if !has_image {
        return true;
    }
    // Such a container never starts again, and a new name would end the work that it is doing.
    if pod.spec.restart_policy.as_deref() == Some("Never") {
        return false;
    }
    restore == Restore::All || named.slot.pull_policy == PullPolicy::Always
}

/// The pods of every namespace that must be changed before the proxy goes.
pub async fn find_stranded(client: &Client, restore: Restore) -> kube::Result<Vec<StrandedPod>> {
    let mut stranded = Vec::new();
    let keep = |pod| stranded.extend(StrandedPod::of(pod, restore));
    list_pages(&Api::all(client.clone()), &ListParams::default(), keep).await?;
    Ok(stranded)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(image: &str, pull_policy: &str, restart_policy: &str, status: Value) -> Pod {
        let container = json!({"name": "web", "image": image, "imagePullPolicy": pull_policy});
        let spec = json!({"containers": [container], "restartPolicy": restart_policy});
        let status = json!({"containerStatuses": [status]});
        serde_json::from_value(json!({"spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn only_a_container_that_will_pull_again_must_have_its_name_back() {
        let proxied = "localhost:7439/web:1";
        let running = json!({"name": "web", "imageID": "id", "state": {"running": {}}});
        let pulling = json!({"name": "web", "state": {"waiting": {}}});
        // The result tells whether the pod is changed, and if so whether that restarts it.
        let cases = [
            (proxied, "IfNotPresent", "Always", &running, None),
            (proxied, "IfNotPresent", "Always", &pulling, Some(false)),
            (proxied, "Always", "Always", &running, Some(true)),
            (proxied, "Always", "Never", &running, None),
            (proxied, "Always", "Never", &pulling, Some(false)),
            ("web:1", "Always", "Always", &pulling, None),
        ];
        for (image, pull_policy, restart_policy, status, expected) in cases {
            let pod = pod(image, pull_policy, restart_policy, status.clone());
            let stranded = StrandedPod::of(pod.clone(), Restore::Needed);
            assert_eq!(stranded.map(|pod| pod.is_restarted()), expected, "{pod:?}");
        }

        let settled = pod(proxied, "IfNotPresent", "Always", running);
        let stranded = StrandedPod::of(settled, Restore::All).unwrap();
        assert_eq!(stranded.containers[0].original, "web:1");
    }
}
