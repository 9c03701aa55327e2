//! The ways to start the watch that feeds a cache.
//!
//! Each takes a function `keep`, which turns an object into what is cached, or into `None` if it is
//! of no interest.

use std::{fmt::Debug, hash::Hash};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    core::{DeserializeGuard, ObjectMeta, PartialObjectMeta},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

use super::{
    Watchable,
    cache::Cache,
    feed::{Feed, Need},
};
use crate::{Health, Process};

/// This bounds the memory that one page of a list takes while it is parsed.
const PAGE_SIZE: u32 = 200;

fn list_and_watch<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static>(
    api: &Api<K>,
    config: &watcher::Config,
) -> BoxStream<'static, watcher::Result<Event<K>>> {
    watcher::watcher(api.clone(), config.clone().page_size(PAGE_SIZE)).boxed()
}

fn guarded<K>(event: Event<K>) -> Event<DeserializeGuard<K>> {
    let guard = |object| DeserializeGuard(Ok(object));
    match event {
        Event::Init => Event::Init,
        Event::InitApply(object) => Event::InitApply(guard(object)),
        Event::InitDone => Event::InitDone,
        Event::Apply(object) => Event::Apply(guard(object)),
        Event::Delete(object) => Event::Delete(guard(object)),
    }
}

impl<V: Send + Sync + 'static, I: Eq + Hash + Send + Sync + 'static> Cache<V, I> {
    /// Keeps the cache in step with every object of kind `K`.
    pub fn watch<K: Watchable>(
        &self,
        process: &Process,
        keep: impl Fn(K) -> Option<V> + Send + 'static,
    ) {
        let api = Api::all(process.client.clone());
        self.watch_only(process, api, watcher::Config::default(), keep);
    }

    /// Like [`Self::watch`], for a namespace or a selection.
    pub fn watch_only<K: Watchable>(
        &self,
        process: &Process,
        api: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        keep: impl Fn(K) -> Option<V> + Send + 'static,
    ) {
        process.spawn(&K::plural(&()), self.watching(process, api, config, keep));
    }

    /// The task behind [`Self::watch_only`], for a caller that starts it later. Readiness waits
    /// for it from now on.
    pub fn watching<K: Watchable, F: Fn(K) -> Option<V> + Send + 'static>(
        &self,
        process: &Process,
        api: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        keep: F,
    ) -> impl Future<Output = ()> + Send + use<K, F, V, I> {
        let feed = Feed::new::<K>(self.clone(), &(), &process.health, Need::Required);
        feed.run(move || list_and_watch(&api, &config), keep)
    }

    /// Like [`Self::watch`], but starts only once `prerequisite` has ended. This is for a `keep`
    /// that reads other caches.
    pub fn watch_after<K: Watchable>(
        &self,
        process: &Process,
        prerequisite: impl Future<Output = ()> + Send + 'static,
        keep: impl Fn(K) -> Option<V> + Send + 'static,
    ) {
        let api = Api::all(process.client.clone());
        let watch = self.watching(process, api, watcher::Config::default(), keep);
        process.spawn(&K::plural(&()), async move {
            prerequisite.await;
            watch.await;
        });
    }

    /// Like [`Self::watch`], for a kind of another controller. While that is not installed, the
    /// cache is empty.
    pub fn watch_if_installed<K: Watchable>(
        &self,
        process: &Process,
        keep: impl Fn(K) -> Option<V> + Send + 'static,
    ) {
        let api = Api::<DeserializeGuard<K>>::all(process.client.clone());
        let events = move || list_and_watch(&api, &watcher::Config::default());
        let feed = Feed::new::<K>(self.clone(), &(), &process.health, Need::IfInstalled);
        process.spawn(&K::plural(&()), feed.run(events, keep));
    }

    /// Like [`Self::watch`], but the API server sends nothing of an object except its metadata.
    pub fn watch_metadata<K: Watchable>(
        &self,
        process: &Process,
        keep: impl Fn(ObjectMeta) -> Option<V> + Send + 'static,
    ) {
        // An `Api` of guarded objects would ask for them whole, so the guard is put on afterwards.
        let api = Api::<PartialObjectMeta<K>>::all(process.client.clone());
        let events = move || list_and_watch(&api, &watcher::Config::default()).map_ok(guarded);
        let keep = move |object: PartialObjectMeta<K>| keep(object.metadata);

        let feed = Feed::new::<K>(self.clone(), &(), &process.health, Need::Required);
        process.spawn(&K::plural(&()), feed.run(events, keep));
    }

    /// The task that feeds the cache from a kind which the process's role need not allow, and which
    /// may be known only at run time. Readiness does not wait for it.
    ///
    /// `K` must deserialize from every object, since one that does not fails its whole list.
    pub async fn watching_if_allowed<K>(
        self,
        client: Client,
        kind: K::DynamicType,
        keep: impl Fn(K) -> Option<V>,
    ) where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api = Api::<K>::all_with(client, &kind);
        let events = move || list_and_watch(&api, &watcher::Config::default()).map_ok(guarded);
        let feed = Feed::new::<K>(self, &kind, &Health::default(), Need::IfAllowed);
        feed.run(events, keep).await;
    }
}
