//! What one resource has applied to one target: a ConfigMap in the controller's namespace.
//!
//! An object is listed before it is first applied, so a crash cannot leave one that nobody would
//! prune. The key `format` is `1`, and `objects` has a line for each object:
//! `group/version/kind/namespace/name/start of its UID`. The other keys are optional:
//!
//! - `checked` is the revision that has passed its dry run.
//! - `hooks` is `install` or `upgrade`, if that revision runs the hooks for either.
//! - `jobs` has a line `namespace/name/fingerprint` for each Job that is not made again once it is
//!   gone.
//! - `spared` has a line `kind/name` for each Namespace or definition that is never deleted.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use controller_kit::{
    if_found,
    watch::{Cache, Key},
};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api,
    api::{DeleteParams, PostParams},
};
use kuik_core::{
    api::sync::{ClusterRef, OWNER_ANNOTATION},
    names,
};
use serde_json::{Value, json};

use super::ownership::parse_owner;
use crate::package::{Id, Occasion};

pub const LABEL: &str = "sync.kuik.dev/inventory";
const TARGET_ANNOTATION: &str = "sync.kuik.dev/target";
const FORMAT: &str = "1";
const OCCASIONS: [(&str, Occasion); 2] = [
    ("install", Occasion::Install),
    ("upgrade", Occasion::Upgrade),
];

/// What is known of one applied object, beside its [`Id`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InventoryEntry {
    pub version: String,
    /// The start of its UID, which is empty until an apply has been answered.
    pub uid: String,
    /// For a Job with a TTL, the fingerprint of the version that has run.
    pub ran_as: Option<String>,
    /// Whether this Namespace or definition holds an object that was let go, and must stay.
    pub is_spared: bool,
}

pub type Entries = BTreeMap<Id, InventoryEntry>;

/// Enough of an object's UID to tell one cluster's object from another's.
pub fn short_uid(object: &Value) -> String {
    let uid = object["metadata"]["uid"].as_str().unwrap_or_default();
    uid.chars()
        .filter(char::is_ascii_alphanumeric)
        .take(12)
        .collect()
}

/// Whose inventory a ConfigMap is, and for which target.
#[derive(PartialEq)]
pub struct Subject {
    pub owner: Key,
    pub target: ClusterRef,
}

/// The subject of every inventory, indexed by the owner.
pub type Inventories = Cache<Subject, Key>;

impl Subject {
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let annotations = metadata.annotations.as_ref()?;
        Some(Self {
            owner: parse_owner(annotations.get(OWNER_ANNOTATION)?)?,
            target: serde_json::from_str(annotations.get(TARGET_ANNOTATION)?).ok()?,
        })
    }

    pub fn cache() -> Inventories {
        Cache::indexed(|subject: &Self| vec![subject.owner.clone()])
    }
}

pub struct Inventory {
    pub entries: Entries,
    pub checked_revision: Option<String>,
    /// What that revision was to the target when it came.
    pub occasion: Option<Occasion>,
    api: Api<ConfigMap>,
    name: String,
    /// The ConfigMap as it was last read or written. It has no version until it is created.
    stored: ConfigMap,
}

impl Inventory {
    /// Reads an inventory from the API server. One that does not exist is empty.
    pub async fn load(api: Api<ConfigMap>, owner: &Key, target: &ClusterRef) -> Result<Self> {
        let name = config_map_name(owner, target);
        let Some(stored) = api.get_opt(&name).await? else {
            let stored = serde_json::from_value(json!({
                "metadata": {
                    "name": name,
                    "labels": {LABEL: "true"},
                    "annotations": {
                        OWNER_ANNOTATION: owner.to_string(),
                        TARGET_ANNOTATION: json!(target).to_string(),
                    },
                },
            }))?;
            return Ok(Self {
                entries: Entries::new(),
                checked_revision: None,
                occasion: None,
                api,
                name,
                stored,
            });
        };
        let data = stored.data.clone().unwrap_or_default();
        let entries =
            decode(&data).with_context(|| format!("the inventory {name} cannot be read"))?;
        let is_stored = |name: &str| data.get("hooks").is_some_and(|stored| stored == name);
        let occasion = OCCASIONS.into_iter().find(|(name, _)| is_stored(name));
        Ok(Self {
            entries,
            occasion: occasion.map(|(_, occasion)| occasion),
            checked_revision: data.get("checked").cloned(),
            api,
            name,
            stored,
        })
    }

    /// Writes the inventory, if it has changed.
    pub async fn save(&mut self) -> Result<()> {
        let mut data = encode(&self.entries);
        if let Some(revision) = &self.checked_revision {
            data.insert("checked".into(), revision.clone());
        }
        for (name, occasion) in OCCASIONS {
            if self.occasion == Some(occasion) {
                data.insert("hooks".into(), name.into());
            }
        }
        let next = ConfigMap {
            data: Some(data),
            ..self.stored.clone()
        };
        if next == self.stored {
            return Ok(());
        }
        let params = PostParams::default();
        self.stored = match next.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &params, &next).await?,
            None => self.api.create(&params, &next).await?,
        };
        Ok(())
    }

    pub async fn delete(self) -> Result<()> {
        if_found(self.api.delete(&self.name, &DeleteParams::default()).await)?;
        Ok(())
    }
}

fn config_map_name(owner: &Key, target: &ClusterRef) -> String {
    let prefix = format!("inventory-{}", owner.name());
    let identity = format!(
        "{owner} {} {}/{}",
        target.kind, target.namespace, target.name
    );
    names::with_hash(&prefix, &identity, names::MAX_LABEL_LEN)
}

fn encode(entries: &Entries) -> BTreeMap<String, String> {
    let mut objects = String::new();
    let mut jobs = String::new();
    let mut spared = String::new();
    for (id, entry) in entries {
        let Id {
            group,
            kind,
            namespace,
            name,
        } = id;
        let InventoryEntry {
            version,
            uid,
            ran_as,
            is_spared,
        } = entry;
        objects += &format!("{group}/{version}/{kind}/{namespace}/{name}/{uid}\n");
        if let Some(fingerprint) = ran_as {
            jobs += &format!("{namespace}/{name}/{fingerprint}\n");
        }
        if *is_spared {
            spared += &format!("{kind}/{name}\n");
        }
    }
    let mut data = BTreeMap::from([
        ("format".into(), FORMAT.into()),
        ("objects".into(), objects),
    ]);
    for (key, lines) in [("jobs", jobs), ("spared", spared)] {
        if !lines.is_empty() {
            data.insert(key.into(), lines);
        }
    }
    data
}

fn decode(data: &BTreeMap<String, String>) -> Result<Entries> {
    const MALFORMED: &str = "a line is malformed";

    ensure!(
        data.get("format").is_some_and(|format| format == FORMAT),
        "its format is not {FORMAT}; upgrade kuik"
    );
    let pairs = |key: &str| {
        let lines = data.get(key).into_iter().flat_map(|text| text.lines());
        lines.filter_map(|line| line.rsplit_once('/'))
    };
    let fingerprints: BTreeMap<&str, &str> = pairs("jobs").collect();
    let spared: BTreeSet<(&str, &str)> = pairs("spared").collect();

    let mut entries = Entries::new();
    for line in data.get("objects").context(MALFORMED)?.lines() {
        let fields: Vec<&str> = line.split('/').collect();
        let [group, version, kind, namespace, name, uid] = fields[..] else {
            anyhow::bail!(MALFORMED);
        };
        let id = Id {
            group: group.into(),
            kind: kind.into(),
            namespace: namespace.into(),
            name: name.into(),
        };
        let mut ran_as = None;
        if id.is("batch", "Job") {
            ran_as = fingerprints
                .get(&*format!("{namespace}/{name}"))
                .map(ToString::to_string);
        }
        entries.insert(
            id,
            InventoryEntry {
                version: version.into(),
                uid: uid.into(),
                ran_as,
                is_spared: spared.contains(&(kind, name)),
            },
        );
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is what a release has stored. Every later version must read it.
    #[test]
    fn format_1_opens() {
        let objects = "/v1/Namespace//shop/\n\
                       rbac.authorization.k8s.io/v1/Role/shop/system:reader/0a1b2c3d4e5f\n";
        let mut data = BTreeMap::from([
            ("format".into(), "1".into()),
            ("objects".into(), objects.into()),
        ]);
        let entries = decode(&data).unwrap();
        assert_eq!(
            entries.keys().map(Id::to_string).collect::<Vec<_>>(),
            ["Namespace shop", "Role shop/system:reader"]
        );
        assert_eq!(encode(&entries), data);
        data.insert("format".into(), "2".into());
        assert!(decode(&data).is_err());
    }
}
