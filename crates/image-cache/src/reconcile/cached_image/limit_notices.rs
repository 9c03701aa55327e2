//! Tells workloads by an event that an image of theirs is not cached, because of their namespace's
//! limit. A tenant can read neither the CachedImage nor the cache's metrics.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use controller_kit::{Process, events::Event};
use image_usage::pods::{self, Pod};
use kube::Api;
use kuik_core::{ImageRef, api::cache::NAMESPACE_LIMIT, expiring::ExpiringMap};
use parking_lot::Mutex;

use crate::{
    demand::{Demand, Use},
    fill::Excess,
};

/// The API server keeps an event for an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(3600);
/// So many workloads and so many pods of a namespace are told of one image.
const MAX_TOLD: usize = 10;

pub struct LimitNotices {
    process: Process,
    demand: Arc<Demand>,
    /// Who has been told of which image.
    told: Mutex<ExpiringMap<(String, ImageRef), ()>>,
}

impl LimitNotices {
    pub fn new(process: Process, demand: Arc<Demand>) -> Self {
        Self {
            process,
            demand,
            told: Mutex::default(),
        }
    }

    /// Each namespace hears only of its own bytes.
    pub async fn tell(&self, image: &ImageRef, excesses: &[Excess]) -> kube::Result<()> {
        let key = Use::Image(image.clone());
        let templates = self.demand.templates.find(&key);
        let pods = self.demand.pods.find_keys(&key);
        for excess in excesses {
            let namespace = &*excess.namespace;
            let message = format!(
                "{image} is not cached, so its pods need its registry: with it, this namespace would have {} \
                 in the image cache, and it may have {}",
                ByteSize(excess.bytes),
                ByteSize(excess.limit)
            );
            let event = Event::warning(NAMESPACE_LIMIT, message);

            let own = templates
                .iter()
                .filter(|template| *template.usage.identity.namespace == *namespace);
            for template in own.take(MAX_TOLD) {
                if self.is_news(&template.name, image) {
                    event.publish(&self.process, &template.reference()).await;
                }
            }
            let api = Api::<Pod>::namespaced(self.process.client.clone(), namespace);
            for key in pods
                .iter()
                .filter(|pod| pod.namespace() == namespace)
                .take(MAX_TOLD)
            {
                if self.is_news(&format!("Pod {key}"), image)
                    && let Some(pod) = api.get_opt(key.name()).await?
                {
                    let pod = pods::reference(key, &pod.metadata.uid.unwrap_or_default());
                    event.publish(&self.process, &pod).await;
                }
            }
        }
        Ok(())
    }

    fn is_news(&self, workload: &str, image: &ImageRef) -> bool {
        let key = (workload.to_owned(), image.clone());
        self.told
            .lock()
            .insert_if_absent(key, (), Instant::now(), REPEAT_AFTER)
    }
}
