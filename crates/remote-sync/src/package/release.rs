//! A package as one target gets it.
//!
//! Targets share the package's text. An object is given its values only while it is being used, so
//! a target with values of its own costs little more memory than one without.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use kuik_core::{Digest, api::sync::TargetStatus};
use serde_json::{Value, json};

use super::{
    marks::{self, Applying},
    namespace::move_object,
    object::{Id, Object},
    parse::Package,
    values::{Substitution, Text, Values},
};

/// On the pods of a hook. A Job cannot change its pods, so this has it made anew for each revision.
const REVISION_ANNOTATION: &str = "sync.kuik.dev/revision";

/// How one target's objects differ from the package's.
#[derive(Clone, Default, PartialEq)]
pub struct Variant {
    pub namespace: Option<String>,
    /// Without values, `${name}` is left as it is.
    pub values: Option<Values>,
}

/// Two releases with the same revision have the same objects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Revision {
    pub digest: Digest,
    /// A hash of the namespace and of the values that are used, unless the variant is empty.
    pub values: Option<String>,
}

impl Revision {
    /// Whether this is what a status says was last applied in full.
    pub fn is_reported_in(&self, status: &TargetStatus) -> bool {
        let values = status.history.first().and_then(|last| last.values.as_ref());
        status.digest.as_deref() == Some(self.digest.as_str()) && values == self.values.as_ref()
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.values {
            Some(values) => write!(f, "{}+{values}", self.digest),
            None => self.digest.fmt(f),
        }
    }
}

/// One target's revision, with the name that it shares with those of the other targets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedRevision {
    pub name: String,
    pub revision: Revision,
}

pub struct Release {
    /// What people approve and roll back. It stands for the package and for every value but the
    /// target's labels, so it is the same for all targets.
    pub name: String,
    pub revision: Revision,
    pub package: Arc<Package>,
    pub variant: Variant,
    /// The most that values add to one object.
    pub most_added_bytes: usize,
    /// The objects, as they are written, that a Secret's value goes into.
    with_secret_values: BTreeSet<Id>,
    /// The objects, as they are written, whose values give them a mark.
    marked_by_values: BTreeMap<Id, Applying>,
    /// The names that the package refers to.
    value_names: BTreeSet<String>,
}

impl Release {
    /// Fails if a value is missing, or makes a name invalid. After that no method can fail.
    pub fn new(digest: Digest, package: Arc<Package>, variant: Variant) -> Result<Self, String> {
        let mut release = Self {
            name: digest.short_hex().into(),
            revision: Revision {
                digest,
                values: None,
            },
            package: package.clone(),
            variant,
            most_added_bytes: 0,
            with_secret_values: BTreeSet::new(),
            marked_by_values: BTreeMap::new(),
            value_names: BTreeSet::new(),
        };
        for object in &package.objects {
            let checked = release.check(object);
            checked.map_err(|why| format!("{}: {why}", object.id))?;
        }
        if release.variant != Variant::default() {
            release.revision.values = Some(release.variant.hash(&release.value_names));
            let shared = release.variant.shared_hash(&release.value_names);
            release.name = format!("{}-{shared}", release.name);
        }
        Ok(release)
    }

    fn check(&mut self, object: &Object) -> Result<(), String> {
        if let Some(values) = self.values_for(object) {
            let mut substitution = Substitution::new(values);
            // Names are shown in statuses and kept in inventories.
            substitution.in_text(&mut format!("{} {}", object.id.namespace, object.id.name))?;
            if substitution.has_used_secret {
                return Err("a Secret's value cannot be part of its name".into());
            }
            let mut value = object.to_value();
            substitution.in_value(&mut value)?;

            let Substitution {
                added_bytes,
                mut names,
                has_used_secret,
                ..
            } = substitution;
            let added_bytes = added_bytes as usize;
            self.value_names.append(&mut names);
            let applying = marks::applying(&value);
            if applying != Applying::Always {
                self.marked_by_values.insert(object.id.clone(), applying);
            }
            if has_used_secret {
                self.with_secret_values.insert(object.id.clone());
            }
            self.most_added_bytes = self.most_added_bytes.max(added_bytes);
        }
        Ok(self.id(object).check_names()?)
    }

    fn values_for(&self, object: &Object) -> Option<&Values> {
        if !object.takes_values {
            return None;
        }
        self.variant.values.as_ref()
    }

    pub fn objects(&self) -> &[Object] {
        &self.package.objects
    }

    pub fn named_revision(&self) -> NamedRevision {
        NamedRevision {
            name: self.name.clone(),
            revision: self.revision.clone(),
        }
    }

    /// Whether the package refers to the value of this name.
    pub fn refers_to(&self, name: &str) -> bool {
        self.value_names.contains(name)
    }

    /// What it has from ImagePolicies.
    pub fn chosen_images(&self) -> Vec<String> {
        let value_of = |name: &String| self.variant.values.as_ref()?.get(name);
        let values = self.value_names.iter().filter_map(value_of);
        let chosen = values.filter(|value| value.is_from_image_policy);
        chosen.map(|value| value.text.clone()).collect()
    }

    pub fn applying(&self, object: &Object) -> Applying {
        let marked = self.marked_by_values.get(&object.id);
        marked.copied().unwrap_or(object.applying)
    }

    /// What the object is called on the target. It may have a namespace though its kind has none.
    pub fn id(&self, object: &Object) -> Id {
        let mut id = self.id_before_moving(object);
        match &self.variant.namespace {
            Some(namespace) if id.is_namespace() => id.name.clone_from(namespace),
            Some(namespace) => id.namespace.clone_from(namespace),
            None => {}
        }
        id
    }

    fn id_before_moving(&self, object: &Object) -> Id {
        let mut id = object.id.clone();
        if let Some(values) = self.values_for(object) {
            // `new` has done the same without an error.
            let mut substitution = Substitution::new(values);
            let _ = substitution.in_text(&mut id.namespace);
            let _ = substitution.in_text(&mut id.name);
        }
        id
    }

    /// The object as the target is to get it.
    pub fn value(&self, object: &Object) -> Value {
        let mut value = object.to_value();
        if let Some(values) = self.values_for(object) {
            // `new` has done the same without an error.
            let _ = Substitution::new(values).in_value(&mut value);
        }
        if let Some(namespace) = &self.variant.namespace {
            let is_in_package =
                |kind: &str, namespace: &str, name: &str| self.has_written(kind, namespace, name);
            move_object(&mut value, &object.id, namespace, is_in_package);
        }
        if object.is_hook_job() {
            stamp_pods(&mut value, &self.revision);
        }
        value
    }

    /// An object that is written without a namespace is taken for one of any.
    fn has_written(&self, kind: &str, namespace: &str, name: &str) -> bool {
        let of_kind = self
            .objects()
            .iter()
            .filter(|object| object.id.is("", kind));
        of_kind
            .map(|object| self.id_before_moving(object))
            .any(|id| id.name == name && (id.namespace.is_empty() || id.namespace == namespace))
    }

    /// What tells one version of a Job from the next. Other kinds have none.
    pub fn job_fingerprint(&self, object: &Object) -> Option<String> {
        if !object.id.is("batch", "Job") {
            return None;
        }
        let digest = Digest::of(self.value(object).to_string());
        Some(digest.short_hex().into())
    }

    /// Whether nothing that the object holds may be shown.
    pub fn is_confidential(&self, object: &Object) -> bool {
        object.id.kind == "Secret" || self.with_secret_values.contains(&object.id)
    }
}

/// A Job that is not shaped like one is left for the API server to refuse.
fn stamp_pods(job: &mut Value, revision: &Revision) {
    let path = [
        "spec",
        "template",
        "metadata",
        "annotations",
        REVISION_ANNOTATION,
    ];
    let mut place = job;
    for key in path {
        if !place.is_object() && !place.is_null() {
            return;
        }
        place = &mut place[key];
    }
    *place = revision.to_string().into();
}

impl Variant {
    /// Statuses and inventories hold this hash, so its form must not change.
    fn hash(&self, names: &BTreeSet<String>) -> String {
        let entry = |name: &String| Some(stand_in(name, self.values.as_ref()?.get(name)?));
        let values: Vec<_> = names.iter().filter_map(entry).collect();
        let all = json!([self.namespace, self.values.is_some(), values]);
        Digest::of(all.to_string()).short_hex().into()
    }

    /// A hash of all that does not depend on the target.
    fn shared_hash(&self, names: &BTreeSet<String>) -> String {
        let mut parts = vec![json!(self.namespace), json!(self.values.is_some())];
        if let Some(values) = &self.values {
            let entry = |name: &String| Some(stand_in(name, values.shared.get(name)?));
            parts.extend(names.iter().filter_map(entry));
            let mut label_keys = values.label_keys.to_vec();
            label_keys.retain(|(name, _)| names.contains(name));
            parts.push(json!(label_keys));
        }
        Digest::of(json!(parts).to_string()).hex()[..8].into()
    }
}

/// What stands for a value in a hash. One of a short password could be reversed by trying them all.
fn stand_in(name: &str, value: &Text) -> Value {
    json!([name, value.secret_version.as_ref().unwrap_or(&value.text)])
}

#[cfg(test)]
impl Release {
    /// The release of one YAML file, as it is written.
    pub fn of_yaml(yaml: &str) -> Self {
        let package = Arc::new(Package::of_yaml(yaml));
        Self::new(Digest::of(yaml), package, Variant::default()).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YAML: &str = "
{apiVersion: v1, kind: Namespace, metadata: {name: web}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: '${app}', namespace: web}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: web}
subjects:
  - {kind: ServiceAccount, name: '${app}', namespace: web}
  - {kind: ServiceAccount, name: prometheus, namespace: monitoring}";

    fn release(namespace: Option<&str>, values: &[(&str, Text)]) -> Result<Release, String> {
        let shared = values
            .iter()
            .map(|(name, text)| (name.to_string(), text.clone()));
        let variant = Variant {
            namespace: namespace.map(Into::into),
            values: Some(Values {
                shared: Arc::new(shared.collect()),
                ..Values::default()
            }),
        };
        Release::new(Digest::of(YAML), Arc::new(Package::of_yaml(YAML)), variant)
    }

    #[test]
    fn objects_move_with_the_references_to_them() {
        let release = release(Some("shop"), &[("app", "api".into())]).unwrap();
        let ids: Vec<_> = release
            .objects()
            .iter()
            .map(|object| release.id(object).to_string())
            .collect();
        assert_eq!(ids[..2], ["Namespace shop", "ServiceAccount shop/api"]);
        let binding = release.value(&release.objects()[2]);
        assert_eq!(binding["metadata"], json!({"name": "web"}));
        assert_eq!(binding["subjects"][0]["namespace"], "shop");
        assert_eq!(binding["subjects"][1]["namespace"], "monitoring");
    }

    #[test]
    fn a_name_takes_no_missing_invalid_or_secret_value() {
        let secret = Text {
            secret_version: Some("1".into()),
            ..Text::from("hunter2")
        };
        for (values, cause) in [
            (vec![], "${app} has no value"),
            (vec![("app", "../pods".into())], "not valid text for a name"),
            (vec![("app", secret)], "a Secret's value"),
        ] {
            let error = release(None, &values).err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn targets_whose_labels_differ_share_the_name_of_a_revision() {
        let with_label = |label: &str| {
            let values = Values {
                own: [("app".into(), label.into())].into(),
                ..Values::default()
            };
            let variant = Variant {
                namespace: None,
                values: Some(values),
            };
            Release::new(Digest::of(YAML), Arc::new(Package::of_yaml(YAML)), variant).unwrap()
        };
        let (first, second) = (with_label("a"), with_label("b"));
        assert_eq!(first.name, second.name);
        assert_ne!(first.revision, second.revision);

        let name = |app: &str| release(None, &[("app", app.into())]).unwrap().name;
        assert_ne!(name("a"), name("b"));
    }

    #[test]
    fn only_a_value_that_is_used_makes_a_new_revision() {
        let revision = |app: &str, other: &str| {
            let values = [("app", app.into()), ("other", other.into())];
            release(None, &values).unwrap().revision
        };
        assert_eq!(revision("a", "1"), revision("a", "2"));
        assert_ne!(revision("a", "1"), revision("b", "1"));
        assert_eq!(Release::of_yaml(YAML).revision.values, None);
    }
}
