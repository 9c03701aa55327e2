//! What the store records of one cluster's CachedImages for one image. Nothing here does I/O.
//!
//! The JSON of these types is part of the store's format.

use std::collections::BTreeMap;

use controller_kit::write;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kuik_core::{
    ImageRef,
    api::cache::{CACHED_IMAGE_FINALIZER, CachedImage, CachedImageSpec, FORCE_UPDATE_ANNOTATION},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::store::Reason;

/// One cluster's hold on one image. The image stays in the store for as long as it has any.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    pub image: ImageRef,
    /// The CachedImages, by their names. One leaves this only when it is deleted on purpose, or is
    /// given another image.
    pub objects: BTreeMap<String, SavedObject>,
    /// Since when the image has been unused. This is absent while it is in use.
    pub last_used: Option<Time>,
    /// Why a cluster that has taken over this hold has let the image go since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released_by_heir: Option<Reason>,
}

/// Enough of a CachedImage to create it again, in a form that Helm or a GitOps tool knows as its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedObject {
    uid: Option<String>,
    generation: Option<i64>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    spec: CachedImageSpec,
}

/// A write that brings the cluster up to what the store has recorded.
#[derive(Debug)]
pub enum Restoration<'a> {
    Create(Box<CachedImage>),
    PatchSpec(&'a CachedImage, Value),
    SetLastUsed(&'a CachedImage, Option<Time>),
}

impl SavedObject {
    fn of(object: &CachedImage) -> Self {
        let mut annotations = object.annotations().clone();
        annotations.remove(FORCE_UPDATE_ANNOTATION);
        Self {
            uid: object.uid(),
            generation: object.metadata.generation,
            labels: object.labels().clone(),
            annotations,
            spec: CachedImageSpec {
                // Those who made them make them again, if they still exist.
                requests: BTreeMap::new(),
                ..object.spec.clone()
            },
        }
    }

    /// Whether `object` comes from a backup, or is a new one under the same name.
    fn is_ahead_of(&self, object: &CachedImage) -> bool {
        self.uid != object.metadata.uid || self.generation > object.metadata.generation
    }

    fn to_object(&self, name: &str) -> CachedImage {
        let mut object = CachedImage::new(name, self.spec.clone());
        object.metadata.finalizers = Some(vec![CACHED_IMAGE_FINALIZER.into()]);
        object.metadata.labels = Some(self.labels.clone());
        object.metadata.annotations = Some(self.annotations.clone());
        object
    }

    /// The patch that has `object` kept for at least as long as this says. It never shortens that.
    fn spec_patch(&self, object: &CachedImage) -> Option<Value> {
        let mut patch = Value::Null;
        if self.spec.is_retained() && !object.spec.is_retained() {
            patch["spec"]["retain"] = json!(true);
        }
        if is_earlier(&object.spec.expires_at, &self.spec.expires_at) {
            patch["spec"]["expiresAt"] = json!(self.spec.expires_at);
        }
        (!patch.is_null()).then_some(patch)
    }
}

/// A time that is absent has not come yet, and so is later than any.
fn is_earlier(time: &Option<Time>, other: &Option<Time>) -> bool {
    time.as_ref()
        .is_some_and(|time| other.as_ref().is_none_or(|other| time < other))
}

impl Hold {
    pub fn new(image: ImageRef) -> Self {
        Self {
            image,
            objects: BTreeMap::new(),
            last_used: None,
            released_by_heir: None,
        }
    }

    /// Whether the store knows a later state of this object than the cluster does.
    pub fn is_ahead_of(&self, object: &CachedImage) -> bool {
        let saved = self.objects.get(&object.name_any());
        saved.is_some_and(|saved| saved.is_ahead_of(object))
    }

    /// What the cluster lacks. `objects` are its CachedImages for the image, and `is_taken` tells
    /// whether any CachedImage has a name.
    pub fn restorations<'a>(
        &self,
        objects: &[&'a CachedImage],
        is_taken: impl Fn(&str) -> bool,
    ) -> Vec<Restoration<'a>> {
        let mut restorations = Vec::new();
        for (name, saved) in &self.objects {
            match objects.iter().find(|object| object.name_any() == *name) {
                None if is_taken(name) => {}
                None => restorations.push(Restoration::Create(saved.to_object(name).into())),
                Some(object) if is_being_deleted(object) || !saved.is_ahead_of(object) => {}
                Some(object) => restorations.extend(self.catch_up(saved, object)),
            }
        }
        restorations
    }

    fn catch_up<'a>(
        &self,
        saved: &SavedObject,
        object: &'a CachedImage,
    ) -> Option<Restoration<'a>> {
        if let Some(patch) = saved.spec_patch(object) {
            return Some(Restoration::PatchSpec(object, patch));
        }
        let is_outdated = match object
            .own_status()
            .and_then(|status| status.last_used.clone())
        {
            None => self.last_used.is_some(),
            last_used => is_earlier(&last_used, &self.last_used),
        };
        is_outdated.then(|| Restoration::SetLastUsed(object, self.last_used.clone()))
    }

    /// The hold for a cluster that needs no [restorations](Self::restorations).
    pub fn updated_from(&self, objects: &[&CachedImage]) -> Self {
        let mut next = Self::new(self.image.clone());
        for object in objects {
            let name = object.name_any();
            let saved = self.objects.get(&name);
            // Until an object has our finalizer, we would not hear that a person has deleted it.
            let has_finalizer = write::has_finalizer(*object, CACHED_IMAGE_FINALIZER);
            if is_being_deleted(object) {
                next.objects
                    .extend(saved.map(|saved| (name, saved.clone())));
            } else if has_finalizer || saved.is_some() {
                next.objects.insert(name, SavedObject::of(object));
            }
        }
        let statuses = objects.iter().filter_map(|object| object.own_status());
        let times = statuses.map(|status| status.last_used.clone());
        let latest = times.reduce(|time, other| {
            if is_earlier(&time, &other) {
                other
            } else {
                time
            }
        });
        next.last_used = latest.unwrap_or_else(|| self.last_used.clone());
        next
    }

    /// Takes over the objects of a cluster that has gone silent. Of two with one name, ours stays
    /// unless only theirs retains the image.
    pub fn inherit(&mut self, theirs: Self) {
        if self.objects.is_empty() {
            self.last_used = theirs.last_used;
        }
        for (name, mut saved) in theirs.objects {
            // Our nodes are not theirs, so nothing is pulled onto them unasked.
            saved.spec.retain = saved.spec.is_retained();
            saved.spec.pull_ahead = None;
            let ours = self.objects.get(&name);
            if ours.is_none_or(|ours| saved.spec.retain && !ours.spec.is_retained()) {
                self.objects.insert(name, saved);
            }
        }
    }
}

fn is_being_deleted(object: &CachedImage) -> bool {
    object.metadata.deletion_timestamp.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MONDAY: &str = "2026-01-05T00:00:00Z";
    const FRIDAY: &str = "2026-01-09T00:00:00Z";

    fn object(uid: &str, generation: i64, mut spec: Value, last_used: Option<&str>) -> CachedImage {
        spec["sourceImage"] = json!("app:1");
        let metadata = json!({
            "name": "web",
            "uid": uid,
            "generation": generation,
            "labels": {"team": "shop"},
            "finalizers": [CACHED_IMAGE_FINALIZER],
        });
        let object = json!({"metadata": metadata, "spec": spec, "status": {"lastUsed": last_used}});
        serde_json::from_value(object).unwrap()
    }

    fn hold_of(object: &CachedImage) -> Hold {
        Hold::new("app:1".parse().unwrap()).updated_from(&[object])
    }

    /// The one restoration that `object` needs, as the patch that it amounts to.
    fn patch_for(hold: &Hold, object: &CachedImage) -> Option<Value> {
        match hold.restorations(&[object], |_| true).pop()? {
            Restoration::PatchSpec(_, patch) => Some(patch),
            Restoration::SetLastUsed(_, time) => Some(json!({"lastUsed": time})),
            Restoration::Create(_) => panic!("it exists"),
        }
    }

    #[test]
    fn a_missing_object_comes_back_unless_its_name_has_gone_to_another_image() {
        let hold = hold_of(&object("a", 1, json!({"retain": true}), None));
        let [Restoration::Create(restored)] = &hold.restorations(&[], |_| false)[..] else {
            panic!("it is not created");
        };
        assert_eq!(restored.name_any(), "web");
        assert!(restored.spec.retain && restored.labels()["team"] == "shop");
        assert!(hold.restorations(&[], |_| true).is_empty());
    }

    #[test]
    fn an_object_from_a_backup_catches_up_and_an_edit_stands() {
        let hold = hold_of(&object("a", 3, json!({"retain": true}), Some(FRIDAY)));
        let released =
            |uid, generation| object(uid, generation, json!({"expiresAt": MONDAY}), None);
        let retain = json!({"spec": {"retain": true, "expiresAt": null}});
        assert_eq!(patch_for(&hold, &released("a", 2)), Some(retain.clone()));
        assert_eq!(patch_for(&hold, &released("b", 9)), Some(retain));
        assert_eq!(patch_for(&hold, &released("a", 4)), None);

        let retained = |last_used| object("b", 1, json!({"retain": true}), last_used);
        for last_used in [None, Some(MONDAY)] {
            let patch = patch_for(&hold, &retained(last_used));
            assert_eq!(patch, Some(json!({"lastUsed": FRIDAY})));
        }
        assert_eq!(patch_for(&hold, &retained(Some(FRIDAY))), None);
    }

    #[test]
    fn an_heir_gains_what_was_retained_and_loses_nothing_of_its_own() {
        let warmed = hold_of(&object("theirs", 1, json!({"pullAhead": {}}), None));
        let plain = hold_of(&object("ours", 1, json!({}), None));
        for (mut ours, theirs) in [(plain.clone(), warmed.clone()), (warmed.clone(), plain)] {
            let was_warmed = ours == warmed;
            ours.inherit(theirs);
            let spec = &ours.objects["web"].spec;
            assert_eq!(
                (spec.is_retained(), spec.pull_ahead.is_some()),
                (true, was_warmed)
            );
        }
    }

    /// This is what a release has stored. Every later version must read it.
    #[test]
    fn a_stored_hold_is_read() {
        let stored = r#"{"image":"docker.io/library/app:1","lastUsed":"2026-01-09T00:00:00Z",
            "objects":{"web":{"uid":"a","generation":3,"labels":{"team":"shop"},"annotations":{},
            "spec":{"sourceImage":"app:1","retain":true}}}}"#;
        let expected = hold_of(&object("a", 3, json!({"retain": true}), Some(FRIDAY)));
        assert_eq!(serde_json::from_str::<Hold>(stored).unwrap(), expected);
    }
}
