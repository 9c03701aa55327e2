//! Tells a pod the error that the mirror has hidden.
//!
//! When every host fails, containerd 2 reports a 404 in preference to a network, TLS or token error. The
//! proxy answers 404 for an image that it leaves alone, and no other answer would let the registry's
//! error through. So an outage or a wrong password reads "not found". After such a failed pull, the
//! proxy asks the registry itself.

use std::time::{Duration, Instant};

use controller_kit::{Process, events::Event};
use image_usage::pods;
use kuik_core::{
    ImageRef,
    expiring::ExpiringMap,
    rewrite::{PULL_ERROR_HIDDEN, PULL_REFUSAL_HIDDEN},
};
use oci_registry::{Client, Finding, Retry};
use tokio::time::sleep;

use super::pods::NodePods;

const INTERVAL: Duration = Duration::from_secs(2);
/// The registry is asked about one image of one pod at most this often.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Never returns.
pub async fn keep_telling(process: &Process, node_pods: &NodePods, registry: &Client) {
    let mut asked = ExpiringMap::default();
    loop {
        sleep(INTERVAL).await;
        for key in node_pods.keys() {
            let Some(pod) = node_pods.get(&key) else {
                continue;
            };
            for image in &pod.not_found {
                let question = (pod.uid.clone(), image.clone());
                if asked.insert_if_absent(question, (), Instant::now(), REPEAT_AFTER)
                    && let Some(event) = Box::pin(hidden_error(registry, image)).await
                {
                    event
                        .publish(process, &pods::reference(&key, &pod.uid))
                        .await;
                }
            }
        }
    }
}

/// Gives `None` if the registry has the image, or really lacks it.
async fn hidden_error(registry: &Client, image: &ImageRef) -> Option<Event> {
    let remote = registry.remote(image.repo(), Vec::new());
    let remote = remote
        .with_retry(Retry::NEVER)
        .with_stall_timeout(STALL_TIMEOUT);
    let Finding::Unknown(error) = remote.find(&image.reference()).await else {
        return None;
    };
    let start =
        format!("\"not found\" for {image} may be the mirror's answer, and not its registry's");
    if error.is_refusal() {
        let advice =
            "that wants a login, so check the pod's pull secret as well as the image's name";
        return Some(Event::warning(
            PULL_REFUSAL_HIDDEN,
            format!("{start}: {advice}"),
        ));
    }
    Some(Event::warning(
        PULL_ERROR_HIDDEN,
        format!("{start}: {error}"),
    ))
}
