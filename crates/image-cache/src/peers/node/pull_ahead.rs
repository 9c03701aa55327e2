//! Carries out the cache's orders to pull ahead, one at a time.
//!
//! The runtime pulls under the proxy's name, so it needs no login of its own. The image then gets
//! every other name that a pod may know it by, since the kubelet pulls a name that it lacks.
//!
//! A private image does not get its own name, under which any pod of the node could start it. A pod
//! then has its login checked by the registry, and finds the layers in place.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use controller_kit::queue::backoff;
use kuik_core::{
    ImageRef,
    api::peer::{PullOrder, PullResult},
    rewrite::Proxy,
    text::shorten,
};
use node_runtime::cri::Runtime;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{Headroom, LocalNode};

/// How soon an image is missed that the kubelet has collected.
const RECHECK: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(600);
const MAX_ERROR_LEN: usize = 400;

pub struct Puller {
    local: Arc<LocalNode>,
    proxy: Proxy,
    headroom: Headroom,
    /// Tells that the orders have changed, or whether a pod pulls.
    changed: Arc<Notify>,
    /// The pulls that were made for each image and digest.
    attempts: HashMap<(String, String), Attempts>,
}

struct Attempts {
    count: u32,
    /// A pull that has worked counts too. A node that is short of room would otherwise pull and
    /// collect the same image without end.
    next_at: Instant,
    last_error: Option<String>,
}

impl Puller {
    pub fn new(local: Arc<LocalNode>, proxy: Proxy, headroom: Headroom) -> Self {
        Self {
            local,
            proxy,
            headroom,
            changed: Arc::default(),
            attempts: HashMap::new(),
        }
    }

    /// Never returns.
    pub async fn run(mut self) {
        self.headroom.notify_of_pulls(self.changed.clone());
        let notifier = self.changed.clone();
        self.local.peers.on_change(move |_, old, new| {
            if old.map(|old| &old.spec) != new.map(|new| &new.spec) {
                notifier.notify_one();
            }
        });
        self.local.peers.synced().await;
        loop {
            let peer = self.local.peer();
            self.pass().await;
            // A pull may have taken the notice of a change for itself.
            if self.local.peer().as_ref().map(|peer| &peer.spec)
                != peer.as_ref().map(|peer| &peer.spec)
            {
                continue;
            }
            let now = Instant::now();
            let retries = self.attempts.values().map(|attempts| attempts.next_at);
            let wake_at = retries
                .filter(|time| *time > now)
                .fold(now + RECHECK, Instant::min);
            // Either a change or the time begins the next pass.
            let _ = timeout_at(wake_at, self.changed.notified()).await;
        }
    }

    async fn pass(&mut self) {
        let Some(peer) = self.local.peer() else {
            return;
        };
        let orders = &peer.spec.pulls;
        self.attempts.retain(|(image, digest), _| {
            let order = orders.get(image);
            order.is_some_and(|order| order.digest == *digest)
        });

        // What was last reported stands until this pass has come to it.
        let reported = peer.status.as_ref().map(|status| status.pulls.clone());
        let known = self.local.pull_results.lock().clone();
        let mut results = known.or(reported).unwrap_or_default();
        results.retain(|image, _| orders.contains_key(image));
        self.report(&results);
        let mut in_turn: Vec<_> = orders.iter().collect();
        in_turn.sort_by_key(|(_, order)| order.automatic);
        for (image, order) in in_turn {
            let outcome = self.execute(image, order).await;
            let in_words = |error| shorten(&format!("{error:#}"), MAX_ERROR_LEN).into();
            let result = PullResult {
                digest: order.digest.clone(),
                error: outcome.err().map(in_words),
            };
            results.insert(image.clone(), result);
            self.report(&results);
        }
    }

    fn report(&self, results: &BTreeMap<String, PullResult>) {
        let earlier = self.local.pull_results.lock().replace(results.clone());
        if earlier.as_ref() != Some(results) {
            self.local.images_changed.notify_one();
            self.local.report_due.notify_one();
        }
    }

    async fn execute(&mut self, written: &str, order: &PullOrder) -> anyhow::Result<()> {
        let image: ImageRef = written.parse()?;
        let names = proxied_names(&self.proxy, &image);
        let (pulled_name, other_names) = names
            .split_first()
            .context("it has no valid name through the proxy")?;

        let mut runtime = Runtime::connect(&self.local.socket).await?;
        let earlier = runtime.target_of(pulled_name).await?;
        let mut target = earlier.clone();
        if target.as_ref().map(|target| &target.digest) != Some(&order.digest) {
            self.pull_if_due(written, order, pulled_name).await?;
            target = runtime.target_of(pulled_name).await?;
        }
        let target = target.context("the runtime has not kept it")?;
        ensure!(
            target.digest == order.digest,
            "the pull has brought {}",
            target.digest
        );

        for name in other_names {
            if runtime.target_of(name).await?.as_ref() != Some(&target) {
                runtime.set_name(name, &target).await?;
            }
        }
        // An image that came to the node under its own name by other means is left as it is.
        let original = image.to_string();
        let held = runtime.target_of(&original).await?;
        let is_ours_to_set = held.is_none() || held == earlier;
        if !order.unconfirmed && !order.private && is_ours_to_set && held.as_ref() != Some(&target)
        {
            runtime.set_name(&original, &target).await?;
        }
        Ok(())
    }

    async fn pull_if_due(
        &mut self,
        image: &str,
        order: &PullOrder,
        name: &str,
    ) -> anyhow::Result<()> {
        let key = (image.to_owned(), order.digest.clone());
        let mut count = 1;
        if let Some(attempts) = self.attempts.get(&key) {
            ensure!(
                attempts.next_at <= Instant::now(),
                "{}",
                attempts.last_error.as_deref().unwrap_or(
                    "the node has lost it since it was pulled, and pulls it again after a pause"
                )
            );
            count = attempts.count.saturating_add(1);
        }
        let pull = Runtime::pull(&self.local.socket, name);
        let outcome = if order.automatic {
            let size = order.size.try_into().unwrap_or(0);
            self.headroom.check(size).await?;
            self.unless_overtaken(image, pull).await?
        } else {
            pull.await
        };
        let attempts = Attempts {
            count,
            next_at: Instant::now() + backoff(count, FIRST_RETRY, LONGEST_RETRY),
            last_error: outcome.as_ref().err().map(ToString::to_string),
        };
        self.attempts.insert(key, attempts);
        Ok(outcome?)
    }

    /// Ends an automatic pull when a pod begins one, or when its order is gone.
    async fn unless_overtaken<T>(
        &self,
        image: &str,
        pull: impl Future<Output = T>,
    ) -> anyhow::Result<T> {
        let mut pull = pin!(pull);
        loop {
            tokio::select! {
                outcome = &mut pull => return Ok(outcome),
                () = self.changed.notified() => {}
            }
            self.headroom.ensure_no_pod_pulls()?;
            let peer = self.local.peer();
            let is_ordered = peer.is_some_and(|peer| peer.spec.pulls.contains_key(image));
            ensure!(is_ordered, "it is no longer wanted");
        }
    }
}

/// The image's names through the proxy. A rewritten name keeps the spelling of the pod's author,
/// and Docker Hub has several.
fn proxied_names(proxy: &Proxy, image: &ImageRef) -> Vec<String> {
    let full = image.to_string();
    let mut spellings = vec![full.clone()];
    if let Some(path) = full.strip_prefix("docker.io/") {
        spellings.push(path.into());
        if let Some(short) = path.strip_prefix("library/") {
            spellings.extend([short.into(), format!("docker.io/{short}")]);
        }
    }
    spellings.retain(|spelling| spelling.parse().as_ref() == Ok(image));
    let rewritten = spellings.iter().map(|spelling| proxy.rewrite(spelling));
    rewritten.flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_gets_every_name_that_admission_can_give_it_and_none_of_another_image() {
        let names = |image: &str| proxied_names(&Proxy::new(7439), &image.parse().unwrap());
        assert_eq!(
            names("nginx:1.27"),
            [
                "localhost:7439/docker.io/library/nginx:1.27",
                "localhost:7439/library/nginx:1.27",
                "localhost:7439/nginx:1.27",
                "localhost:7439/docker.io/nginx:1.27",
            ]
        );
        assert_eq!(
            names("r.example:5000/app:1"),
            ["localhost:7439/r.example-5000/app:1"]
        );
        assert_eq!(
            names("docker.io/r.example/app:1"),
            ["localhost:7439/docker.io/r.example/app:1"]
        );
    }
}
