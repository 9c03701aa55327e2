//! Writes to an object that was read from a cache.
//!
//! A cache can lag, so each write is conditional on the version that was read. If the object has
//! changed since, the write fails with a conflict, and the queue gives the key another pass.

use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    core::ObjectMeta,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Process, if_found, watch::Watchable};

/// Patch parameters under this process's field manager.
pub fn params(process: &Process) -> PatchParams {
    PatchParams {
        field_manager: Some(process.name.into()),
        ..Default::default()
    }
}

/// Replaces the status, unless it is already `new` or the object has changed. Gives the object if
/// it was written.
pub async fn status<K: Watchable, S: Serialize>(
    process: &Process,
    api: &Api<K>,
    object: &K,
    old: Option<&S>,
    new: &S,
) -> kube::Result<Option<K>> {
    let Some(patch) = status_patch(object.meta(), old, new) else {
        return Ok(None);
    };
    api.patch_status(&object.name_any(), &params(process), &Patch::Merge(patch))
        .await
        .map(Some)
}

/// The merge patch that [`status`] sends, or `None` if there is nothing to write.
pub fn status_patch<S: Serialize>(
    metadata: &ObjectMeta,
    old: Option<&S>,
    new: &S,
) -> Option<Value> {
    // The two are compared as JSON, where times have the precision that they are stored with.
    let old = json!(old);
    let new = json!(new);
    if old == new {
        return None;
    }
    Some(json!({
        "metadata": {"resourceVersion": metadata.resource_version},
        "status": difference(&old, new),
    }))
}

/// A merge patch that gives `new` whatever is stored, and removes what only `old` has.
pub fn difference(old: &Value, mut new: Value) -> Value {
    if let (Some(old), Some(new)) = (old.as_object(), new.as_object_mut()) {
        for (key, old) in old {
            let value = new.entry(key).or_insert(Value::Null);
            *value = difference(old, value.take());
        }
    }
    new
}

/// Applies a merge patch, only if the object has not changed since it was read.
pub async fn merge<K: Watchable>(
    process: &Process,
    api: &Api<K>,
    object: &K,
    mut patch: Value,
) -> kube::Result<K> {
    patch["metadata"]["resourceVersion"] = json!(object.resource_version());
    api.patch(&object.name_any(), &params(process), &Patch::Merge(patch))
        .await
}

/// Replaces the finalizers, only if the object has not changed since it was read.
pub async fn finalizers<K: Watchable>(
    process: &Process,
    api: &Api<K>,
    object: &K,
    finalizers: Vec<String>,
) -> kube::Result<K> {
    let patch = json!({"metadata": {"finalizers": finalizers}});
    merge(process, api, object, patch).await
}

/// Patches fields that an installer manages, and leaves them to it. They would otherwise be ours, and its
/// next server-side apply would end in a conflict.
pub async fn without_owning<K: Watchable>(
    api: &Api<K>,
    name: &str,
    patch: &Patch<Value>,
) -> kube::Result<()> {
    const MANAGER: &str = "kuik-in-passing";
    const TRIES: usize = 5;

    let params = PatchParams {
        field_manager: Some(MANAGER.into()),
        ..Default::default()
    };
    let mut object = api.patch(name, &params, patch).await?;
    for _ in 0..TRIES {
        let mut managers = object.managed_fields().to_vec();
        managers.retain(|entry| entry.manager.as_deref() != Some(MANAGER));
        let metadata =
            json!({"resourceVersion": object.resource_version(), "managedFields": managers});
        match api
            .patch(name, &params, &Patch::Merge(json!({"metadata": metadata})))
            .await
        {
            Err(error) if crate::has_code(&error, 409) => object = api.get(name).await?,
            outcome => return outcome.map(drop),
        }
    }
    // The patch itself stands, and the installer can still force its way.
    Ok(())
}

/// Deletes the object, only if it has not changed since it was read.
pub async fn delete<K: Watchable>(api: &Api<K>, object: &K) -> kube::Result<()> {
    if_found(api.delete(&object.name_any(), &if_unchanged(object)).await)?;
    Ok(())
}

/// The parameters of such a deletion.
pub fn if_unchanged(object: &impl Resource) -> DeleteParams {
    DeleteParams::background().preconditions(Preconditions {
        resource_version: object.resource_version(),
        uid: object.uid(),
    })
}

/// Whether the object has this finalizer.
pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|name| name == finalizer)
}

/// The object's finalizers with `finalizer` added, or `None` if it is there already.
///
/// Write them before the first status. People act on a status, and the API server lets a deletion
/// that has begun pass a finalizer that is added meanwhile.
pub fn with_finalizer(object: &impl Resource, finalizer: &str) -> Option<Vec<String>> {
    if has_finalizer(object, finalizer) {
        return None;
    }
    let mut finalizers = object.finalizers().to_vec();
    finalizers.push(finalizer.into());
    Some(finalizers)
}

/// The object's finalizers with `finalizer` removed, or `None` if it is not there.
pub fn without_finalizer(object: &impl Resource, finalizer: &str) -> Option<Vec<String>> {
    let mut finalizers = object.finalizers().to_vec();
    finalizers.retain(|name| name != finalizer);
    (finalizers.len() < object.finalizers().len()).then_some(finalizers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_that_are_gone_are_removed_at_every_depth() {
        let patch = difference(
            &json!({"a": 1, "b": {"c": 1, "d": [1]}, "e": {"f": 1}}),
            json!({"a": 1, "b": {"d": []}}),
        );
        assert_eq!(patch, json!({"a": 1, "b": {"c": null, "d": []}, "e": null}));
    }
}
