//! One pass over a Repository, which sums up its images and deletes them when it is deleted.

use std::sync::Arc;

use controller_kit::{Process, events::Event, queue::Action, watch::Key, write};
use jiff::Timestamp;
use kube::{Api, Resource, ResourceExt};
use kuik_core::{
    api::cache::{REPOSITORY_FINALIZER, Repository, RepositoryStatus, UP_TO_DATE, phase},
    conditions::{self, Conditions},
    text::some_of,
};

use crate::demand::{CachedImageEntry, Demand, RepositoryEntry, Use};

const INVALID_SPEC: &str = "InvalidSpec";
/// Kubernetes sets this finalizer for `kubectl delete --cascade=orphan`.
const ORPHAN_FINALIZER: &str = "orphan";

pub async fn reconcile(process: &Process, demand: &Demand, key: &Key) -> anyhow::Result<Action> {
    let Some(entry) = demand.repositories.get(key) else {
        return Ok(Action::await_change());
    };
    let images = images_of(demand, &entry);
    let status = status(&entry, &images, Timestamp::now());

    let api = Api::all(process.client.clone());
    let mut object = entry.object.clone();
    if !entry.is_being_deleted()
        && let Some(finalizers) = write::with_finalizer(&object, REPOSITORY_FINALIZER)
    {
        object = write::finalizers(process, &api, &object, finalizers).await?;
    }

    let old_status = entry.object.status.as_ref();
    if let Some(written) = write::status(process, &api, &object, old_status, &status).await? {
        let old_phase = old_status.and_then(|old| old.phase.as_ref());
        if old_phase != status.phase.as_ref()
            && let Some(event) = event(&status)
        {
            event.publish(process, &object.object_ref(&())).await;
        }
        demand
            .repositories
            .wrote(written.clone(), |object| demand.repository_entry(object));
        object = written;
    }

    if entry.is_being_deleted() {
        if !images.is_empty() {
            delete_images(process, &object, &images).await?;
        } else if let Some(finalizers) = write::without_finalizer(&object, REPOSITORY_FINALIZER) {
            write::finalizers(process, &api, &object, finalizers).await?;
        }
    }
    Ok(Action::await_change())
}

/// The CachedImages of its repository. While it is being deleted, only those that it owns count.
fn images_of(demand: &Demand, entry: &RepositoryEntry) -> Vec<Arc<CachedImageEntry>> {
    let Some(repo) = &entry.repo else {
        return Vec::new();
    };
    let mut images = demand.cached_images.find(&Use::Repo(repo.clone()));
    if entry.is_being_deleted() {
        images.retain(|image| {
            let mut owners = image.object.owner_references().iter();
            owners.any(|owner| Some(&owner.uid) == entry.object.metadata.uid.as_ref())
        });
    }
    images
}

/// Kubernetes would delete them only once their owner is gone, which our finalizer holds up.
async fn delete_images(
    process: &Process,
    owner: &Repository,
    images: &[Arc<CachedImageEntry>],
) -> kube::Result<()> {
    if write::has_finalizer(owner, ORPHAN_FINALIZER) {
        return Ok(());
    }
    let api = Api::all(process.client.clone());
    for image in images {
        if !image.is_being_deleted() {
            write::delete(&api, &image.object).await?;
        }
    }
    Ok(())
}

fn status(
    entry: &RepositoryEntry,
    images: &[Arc<CachedImageEntry>],
    now: Timestamp,
) -> RepositoryStatus {
    let generation = entry.object.metadata.generation;
    let old = entry.object.status.clone().unwrap_or_default();
    let names_in = |phases: &[&str]| -> Vec<String> {
        images
            .iter()
            .filter(|image| phases.contains(&image.phase()) && !image.object.is_abandoned())
            .map(|image| image.object.name_any())
            .collect()
    };
    let failed = names_in(&[phase::ERR_IMAGE_PULL]);
    let pulling = names_in(&[phase::SYNCHRONIZING, phase::PULLING]);

    let conditions = Conditions::after(&old.conditions, generation, now);
    let (phase, conditions) = if entry.is_being_deleted() {
        let message = "waiting for its CachedImages to be deleted";
        (
            phase::TERMINATING,
            conditions.progressing(phase::TERMINATING, message),
        )
    } else if let Some(problem) = &entry.problem {
        let message = problem.to_string();
        (INVALID_SPEC, conditions.stalled(INVALID_SPEC, &message))
    } else if !failed.is_empty() {
        let message = format!(
            "not cached: {}; describe those CachedImages for the cause",
            some_of(failed, 3)
        );
        (
            phase::ERR_IMAGE_PULL,
            conditions.retrying(phase::ERR_IMAGE_PULL, &message),
        )
    } else if !pulling.is_empty() {
        let message = format!("caching {}", some_of(pulling, 3));
        (
            phase::PULLING,
            conditions.progressing(phase::PULLING, &message),
        )
    } else {
        let message = if images.iter().any(|image| image.object.is_abandoned()) {
            "every image that is wanted is cached"
        } else {
            "every image is cached"
        };
        (phase::READY, conditions.ready(UP_TO_DATE, message))
    };

    let last_update = images
        .iter()
        .filter(|image| entry.update_interval(image).is_some())
        .filter_map(|image| image.object.status.as_ref()?.last_sync.clone())
        .max();
    RepositoryStatus {
        phase: Some(phase.into()),
        images: images.len() as i64,
        last_update: last_update.or(old.last_update.clone()),
        observed_generation: generation,
        conditions: conditions.build(),
    }
}

/// The event for a new phase. The images have their own events for pulls and failures.
fn event(status: &RepositoryStatus) -> Option<Event> {
    let ready = conditions::find(&status.conditions, conditions::READY)?;
    match ready.reason.as_str() {
        UP_TO_DATE if status.images > 0 => Some(Event::normal(UP_TO_DATE, &ready.message)),
        phase::TERMINATING => Some(Event::normal(phase::TERMINATING, &ready.message)),
        INVALID_SPEC => Some(Event::warning(INVALID_SPEC, &ready.message)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn image_in(phase: &str) -> Arc<CachedImageEntry> {
        let object =
            json!({"metadata": {}, "spec": {"sourceImage": "a"}, "status": {"phase": phase}});
        Arc::new(CachedImageEntry::new(
            serde_json::from_value(object).unwrap(),
        ))
    }

    #[test]
    fn the_worst_image_gives_the_phase() {
        let spec = serde_json::from_value(json!({"name": "a"})).unwrap();
        let entry = RepositoryEntry::new(Repository::new("r", spec), None);
        let mut images = Vec::new();
        for worst in ["Ready", "Pulling", "ErrImagePull"] {
            images.push(image_in(worst));
            let status = status(&entry, &images, Timestamp::UNIX_EPOCH);
            assert_eq!(status.phase.unwrap(), worst);
        }
    }
}
