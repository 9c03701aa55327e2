//! Lists, for those who look once and keep no cache.

use std::fmt::Debug;

use kube::{Api, Resource, api::ListParams};
use serde::de::DeserializeOwned;

use super::Watchable;
use crate::if_found;

const PAGE_SIZE: u32 = 500;

/// Passes every object to `each`, with one page in memory at a time.
pub async fn list_pages<K: Resource + Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    params: &ListParams,
    mut each: impl FnMut(K),
) -> kube::Result<()> {
    let mut params = params.clone().limit(PAGE_SIZE);
    loop {
        let page = api.list(&params).await?;
        for mut object in page.items {
            object.meta_mut().managed_fields = None;
            each(object);
        }
        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => params.continue_token = Some(token),
            _ => return Ok(()),
        }
    }
}

/// What `keep` makes of each object, or `None` if the kind is not installed.
pub async fn list_if_installed<K: Watchable, V>(
    api: &Api<K>,
    params: &ListParams,
    keep: impl Fn(K) -> Option<V>,
) -> kube::Result<Option<Vec<V>>> {
    let mut values = Vec::new();
    let listed = list_pages(api, params, |object| values.extend(keep(object))).await;
    Ok(if_found(listed)?.map(|()| values))
}
