//! One pass over a pod that cannot pull: find an alternate that qualifies, and move the pod to it.

pub mod back;
mod backoff;
pub mod metrics;
pub mod running;
pub mod workload;

use std::{sync::Arc, time::Duration};

use controller_kit::{
    Process, describe, events::Event, is_rejection, queue::Action, watch::Key, write,
};
use image_usage::{
    nodes::Platforms,
    owners::Owner,
    pods::{self, Pod},
};
use jiff::Timestamp;
use kube::{Api, api::Patch};
use kuik_core::{
    api::failover::{SWITCHES_ANNOTATION, Strategy, Switch, Target},
    equivalence::Alternate,
    rewrite::MOVE_REFUSED,
};
use serde_json::{Value, json};

use self::{metrics::SwitchCounter, running::Running, workload::Templates};
use crate::{
    history::{self, Journal},
    probe::{
        Needs, Prober,
        refusal::{self, Original, Refusal},
    },
    source::{Source, Sources},
    status::{
        report::{Blocked, Reports},
        switch_log::SwitchLog,
    },
    usage::{
        pods::{Container, PodEntry, Pods},
        templates::TemplateImages,
    },
};

pub struct Switcher {
    pub process: Process,
    pub first_backoff: Duration,
    pub pods: Pods,
    pub sources: Sources,
    pub platforms: Platforms,
    pub owners: TemplateImages,
    pub running: Running,
    pub prober: Arc<Prober>,
    pub templates: Templates,
    pub switch_log: Arc<SwitchLog>,
    pub reports: Arc<Reports>,
    pub counter: SwitchCounter,
}

/// A container that cannot pull, and the source that decides for its repository.
#[derive(Clone, Copy)]
struct Failing<'a> {
    source: &'a Source,
    pod: &'a PodEntry,
    container: &'a Container,
}

enum Outcome {
    Switched,
    Waiting(Duration),
    /// No alternate qualifies, for this reason.
    Blocked(String),
    /// The API server will not have the pod changed, for this reason.
    Refused(String),
}

impl Switcher {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(pod) = self.pods.get(key) else {
            self.reports.set_blocked(key, None);
            return Ok(Action::await_change());
        };

        let mut delays = Vec::new();
        let mut blocked = None;
        for container in &pod.containers {
            if !container.is_failing() {
                continue;
            }
            let Some(source) = self
                .sources
                .deciding(key.namespace(), container.image.repo())
            else {
                continue;
            };
            let failing = Failing {
                source: &source,
                pod: &pod,
                container,
            };
            let (reason, why) = match self.handle(failing).await? {
                // The pod has changed, which brings a pass for its other containers.
                Outcome::Switched => break,
                Outcome::Waiting(delay) => {
                    delays.push(delay);
                    continue;
                }
                Outcome::Blocked(why) => ("NoAlternate", why),
                Outcome::Refused(why) => (MOVE_REFUSED, why),
            };
            delays.push(self.prober.interval);
            blocked.get_or_insert(Blocked {
                source: source.key.clone(),
                reason,
                message: format!("{} cannot be moved: {why}", container.written),
            });
        }

        let has_changed = self.reports.set_blocked(key, blocked.as_ref());
        if has_changed && let Some(blocked) = blocked {
            self.publish(&pod, Event::warning(blocked.reason, blocked.message))
                .await;
        }
        Ok(Action::requeue_if_some(delays.into_iter().min()))
    }

    async fn handle(&self, failing: Failing<'_>) -> anyhow::Result<Outcome> {
        let Failing {
            source,
            pod,
            container,
        } = failing;
        if self.is_left_to_the_cache(failing).await {
            return Ok(Outcome::Waiting(self.prober.interval));
        }

        if container.is_refused_by_policy() && pod.journal.switches(&container.name).is_empty() {
            let why = "the node's signature policy refuses it, which another name would get round";
            return Ok(Outcome::Blocked(why.into()));
        }

        let owner = pod.top_owner(&self.owners);
        let target = history::target(&owner, pod.key.namespace(), &container.name);
        let now = Timestamp::now();
        let history = self.history(failing, &target, now);
        let alternates = match source.list(container.image.repo()) {
            Some(list) => list.alternates(&container.written, container.image.repo()),
            None => Vec::new(),
        };
        let options = backoff::options(alternates, &history, self.first_backoff, now);
        if options.alternates.is_empty() {
            return Ok(match options.more_at {
                Some(time) => Outcome::Waiting(now.duration_until(time).unsigned_abs()),
                None => Outcome::Blocked("its name is too long for every alternate".into()),
            });
        }

        let chosen = match self
            .choose(failing, &options.alternates, &owner, &history)
            .await
        {
            Ok(chosen) => chosen,
            Err(why) => return Ok(Outcome::Blocked(why)),
        };
        let switch = history::switch(
            target,
            &container.written,
            &chosen.written,
            Timestamp::now(),
        );
        if source.spec.strategy == Strategy::Workload && !options.is_cooling {
            self.switch_template(failing, &owner, &switch).await?;
        }
        // The pod is patched in either case. That frees a StatefulSet, which replaces no pod while
        // one is not ready.
        if let Err(error) = self.switch_pod(failing, &switch).await {
            return match error.downcast_ref() {
                Some(refusal) if is_rejection(refusal) && !is_failed_test(refusal) => {
                    Ok(Outcome::Refused(describe(refusal)))
                }
                _ => Err(error),
            };
        }
        self.warn_of_other_content(failing, chosen, &owner, &history)
            .await;
        Ok(Outcome::Switched)
    }

    /// A pod may get other content than its original's where the source allows that, and where its
    /// siblings run the same.
    async fn warn_of_other_content(
        &self,
        failing: Failing<'_>,
        chosen: &Alternate,
        owner: &Owner,
        history: &[Switch],
    ) {
        let Failing {
            source,
            pod,
            container,
        } = failing;
        let mut known = self.running.last_known(source, &container.image, history);
        if known.is_empty() {
            known = self
                .running
                .find(source, pod, &container.image, owner, history);
        }
        let Some(original) = known.first().filter(|_| !source.spec.skip_probe) else {
            return;
        };
        let platform = self.platforms.get(&Key::global(&pod.node));
        let needs = Needs {
            source,
            platform: platform.as_deref(),
            running: &known,
            identity: &pod.identity,
        };
        if let Some(digest) = self.prober.other_content(&chosen.image, &needs).await {
            let message = format!(
                "{} has the digest {digest}, and {} was last known to have {}",
                chosen.written, original.image, original.digest
            );
            self.publish(pod, Event::warning("OtherContent", message))
                .await;
        }
    }

    /// Whether the pull failed through the cache's proxy, while the registry itself answers.
    ///
    /// Even a refusal is no reason to leave that registry, because the node may have a login of its
    /// own. The cache gives such a pod its original name. If that fails too, the failure is ours.
    async fn is_left_to_the_cache(&self, failing: Failing<'_>) -> bool {
        let Failing { pod, container, .. } = failing;
        if container.rewritten.is_none() {
            return false;
        }
        let max_age = self.prober.usual_max_age();
        let answer = self
            .prober
            .probe(&container.image, &pod.identity, max_age)
            .await;
        matches!(answer, Ok(_) | Err(Refusal::Credentials(..)))
    }

    /// The target's recent switches, with those that only the pod's own journal has.
    fn history(&self, failing: Failing<'_>, target: &Target, now: Timestamp) -> Vec<Switch> {
        let listed = self.switch_log.switches_of(failing.source, target);
        let mut own = history::recent(failing.pod.journal.switches(&failing.container.name), now);
        own.retain(|own| {
            !listed
                .iter()
                .any(|listed| history::is_same_move(listed, own))
        });
        history::recent(listed.iter().chain(&own), now)
    }

    /// The first alternate that qualifies, or else what each one answered.
    async fn choose<'a>(
        &self,
        failing: Failing<'_>,
        alternates: &'a [Alternate],
        owner: &Owner,
        history: &[Switch],
    ) -> Result<&'a Alternate, String> {
        let Failing {
            source,
            pod,
            container,
        } = failing;
        let platform = self.platforms.get(&Key::global(&pod.node));
        let running = self
            .running
            .find(source, pod, &container.image, owner, history);
        let needs = Needs {
            source,
            platform: platform.as_deref(),
            running: &running,
            identity: &pod.identity,
        };

        let max_age = self.prober.usual_max_age();
        let mut refusals = Vec::new();
        for alternate in alternates {
            let verdict = if source.spec.skip_probe {
                self.prober.judge_unasked(&alternate.image, &needs)
            } else {
                let judgement = self.prober.judge(&alternate.image, &needs, max_age).await;
                judgement.verdict
            };
            match verdict {
                Ok(()) => return Ok(alternate),
                Err(refusal) => refusals.push((alternate.written.clone(), refusal)),
            }
        }
        let original = if running.is_empty() && container.image.digest().is_none() {
            Original::Unproven
        } else {
            Original::Exists
        };
        Err(refusal::explain(&refusals, original))
    }

    /// Changes the owner's template, if it can change and still names the image that fails.
    async fn switch_template(
        &self,
        failing: Failing<'_>,
        owner: &Owner,
        switch: &Switch,
    ) -> anyhow::Result<()> {
        let Failing {
            source,
            pod,
            container,
        } = failing;
        let Some(workload) = self.templates.read(owner, pod.key.namespace()).await? else {
            return Ok(());
        };
        let Some(image) = workload.image_of(&container.name) else {
            return Ok(());
        };
        if image.parse().as_ref() != Ok(&container.image) {
            return Ok(());
        }

        let switch = Switch {
            old_image: image.into(),
            ..switch.clone()
        };
        let journal = workload.journal().with(source.key.to_string(), &switch);
        match self.templates.switch(&workload, &switch, &journal).await {
            Ok(()) => self.switch_log.record(source, &switch),
            Err(error) if is_rejection(&error) => {
                let why = describe(&error);
                tracing::warn!("the template was refused, so only the pod is switched: {why}");
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn switch_pod(&self, failing: Failing<'_>, switch: &Switch) -> anyhow::Result<()> {
        let Failing {
            source,
            pod,
            container,
        } = failing;
        let journal = pod.journal.clone().with(source.key.to_string(), switch);
        let patch = Patch::<()>::Json(serde_json::from_value(pod_patch(
            failing, switch, &journal,
        ))?);
        let api = Api::<Pod>::namespaced(self.process.client.clone(), pod.key.namespace());
        let written = api
            .patch(pod.key.name(), &write::params(&self.process), &patch)
            .await?;

        self.switch_log.record_once(source, switch);
        self.counter.count_pod();
        if let Some(entry) = PodEntry::of(&written, Some(pod)) {
            self.pods.wrote(written, |_| entry);
        }
        let message = format!(
            "container {} now pulls {} in place of {}",
            container.name, switch.new_image, switch.old_image
        );
        self.publish(pod, Event::normal("ImageSwitched", message))
            .await;
        Ok(())
    }

    async fn publish(&self, pod: &PodEntry, event: Event) {
        event
            .publish(&self.process, &pods::reference(&pod.key, &pod.uid))
            .await;
    }
}

/// The API server gives no cause if the test of a JSON patch fails, as it does once the pod has changed.
/// An admission policy answers with the same code, and names one.
fn is_failed_test(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    status.code == 422
        && status
            .details
            .as_ref()
            .is_none_or(|details| details.causes.is_empty())
}

/// A JSON patch that is conditional on the image alone, so that the kubelet's status updates do not
/// get in its way.
///
/// The alternate is written plainly. For a rewritten pod, the cache's webhook then rewrites it in
/// the same request.
fn pod_patch(failing: Failing<'_>, switch: &Switch, journal: &Journal) -> Value {
    let Failing { pod, container, .. } = failing;
    let image_path = format!("/spec/{}/{}/image", container.kind.field(), container.index);
    let current_image = container.rewritten.as_deref().unwrap_or(&switch.old_image);
    let mut operations = vec![
        json!({"op": "test", "path": "/metadata/uid", "value": pod.uid}),
        json!({"op": "test", "path": image_path, "value": current_image}),
        json!({"op": "replace", "path": image_path, "value": switch.new_image}),
    ];
    if !pod.has_annotations {
        operations.push(json!({"op": "test", "path": "/metadata/annotations", "value": null}));
        operations.push(json!({"op": "add", "path": "/metadata/annotations", "value": {}}));
    }
    let key = SWITCHES_ANNOTATION.replace('/', "~1");
    let journal_path = format!("/metadata/annotations/{key}");
    operations.push(json!({"op": "add", "path": journal_path, "value": journal.annotation()}));
    operations.into()
}
