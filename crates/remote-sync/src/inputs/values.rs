//! Reads each target's values, and makes the package into each target's release.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use controller_kit::secrets;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client, ResourceExt};
use kuik_core::{
    Digest,
    api::{
        flux::ImagePolicy,
        sync::{
            ClusterRef, ImagePart, NamedValue, PolicyChoice, SyncSpec, ValuesKind, ValuesSource,
        },
    },
    bounded::Limit,
    failure::Failure,
    names::is_object_name,
};

use crate::{
    cluster::Connector,
    package::{Package, Release, Text, Texts, Values, Variant, is_namespace_name, is_value_name},
};

const MAX_VALUES: usize = 256;
const MAX_SOURCES: usize = 32;
const MAX_TEXT: Limit = Limit::mebibytes(1);
const LABELS_AT_ONCE: usize = 8;

pub type Variants = BTreeMap<ClusterRef, Variant>;

/// One package, as each target gets it.
#[derive(Default)]
pub struct Releases {
    pub digest: Option<Digest>,
    pub package: Option<Arc<Package>>,
    /// Targets with the same values share a release.
    pub by_target: BTreeMap<ClusterRef, Arc<Release>>,
}

impl Releases {
    /// The name of the revision. Without a target there are no values to tell it by.
    pub fn name(&self) -> Option<&str> {
        match self.by_target.values().next() {
            Some(release) => Some(&release.name),
            None => self.digest.as_ref().map(Digest::short_hex),
        }
    }

    /// Takes over those of `last` that still hold. A new one can take seconds to check.
    pub fn new(
        digest: Digest,
        package: Arc<Package>,
        variants: Variants,
        last: &Self,
    ) -> Result<Self, Failure> {
        let mut by_target: BTreeMap<ClusterRef, Arc<Release>> = BTreeMap::new();
        for (target, variant) in variants {
            let mut known = last
                .by_target
                .get(&target)
                .into_iter()
                .chain(by_target.values());
            let release = match known
                .find(|known| known.revision.digest == digest && known.variant == variant)
            {
                Some(known) => known.clone(),
                None => match Release::new(digest.clone(), package.clone(), variant) {
                    Ok(release) => Arc::new(release),
                    Err(why) => return Err(unusable(format!("{}: {why}", target.label()))),
                },
            };
            by_target.insert(target, release);
        }
        Ok(Self {
            digest: Some(digest),
            package: Some(package),
            by_target,
        })
    }
}

fn unusable(why: String) -> Failure {
    Failure::retrying("ValuesFailed", why)
}

/// How each target differs from the package. No error quotes a value.
pub async fn read(
    client: &Client,
    connector: &Connector,
    namespace: &str,
    spec: &SyncSpec,
    targets: BTreeSet<ClusterRef>,
) -> Result<Variants, Failure> {
    check(spec).map_err(Failure::invalid_spec)?;
    let has_values = !spec.values.is_empty() || !spec.values_from.is_empty();
    let shared = Arc::new(
        shared_texts(client, namespace, spec)
            .await
            .map_err(unusable)?,
    );

    let label_key = |value: &NamedValue| Some((value.name.clone(), value.target_label.clone()?));
    let label_keys = Arc::new(spec.values.iter().filter_map(label_key).collect::<Vec<_>>());

    let variant_of = async |target: ClusterRef| {
        let own = own_texts(connector, namespace, &spec.values, &target).await;
        let values = Values {
            own: own.map_err(|why| unusable(format!("{}: {why}", target.label())))?,
            shared: shared.clone(),
            label_keys: label_keys.clone(),
        };
        let variant = Variant {
            namespace: spec.target_namespace.clone(),
            values: has_values.then_some(values),
        };
        Ok((target, variant))
    };
    let reads: Vec<_> = targets.into_iter().map(&variant_of).collect();
    stream::iter(reads)
        .buffered(LABELS_AT_ONCE)
        .try_collect()
        .await
}

fn check(spec: &SyncSpec) -> Result<(), String> {
    if spec
        .target_namespace
        .as_deref()
        .is_some_and(|name| !is_namespace_name(name))
    {
        return Err("spec.targetNamespace is not the name of a namespace".into());
    }
    if spec.values.len() > MAX_VALUES || spec.values_from.len() > MAX_SOURCES {
        return Err(format!(
            "it passes the limit of {MAX_VALUES} values, or {MAX_SOURCES} valuesFrom"
        ));
    }
    for (index, value) in spec.values.iter().enumerate() {
        if !is_value_name(&value.name) {
            return Err(format!(
                "spec.values[{index}].name must be letters, digits and underscores, with no digit first"
            ));
        }
        match (&value.value, &value.target_label, &value.image_policy) {
            (Some(_), None, None) | (None, Some(_), None) | (None, None, Some(_)) => {}
            _ => {
                return Err(format!(
                    "spec.values[{index}] must have one of value, targetLabel and imagePolicy"
                ));
            }
        }
    }
    Ok(())
}

/// A label that a target lacks gives no value, so a shared one of that name applies.
async fn own_texts(
    connector: &Connector,
    namespace: &str,
    values: &[NamedValue],
    target: &ClusterRef,
) -> Result<Texts, String> {
    let mut texts = Texts::new();
    if values.iter().all(|value| value.target_label.is_none()) {
        return Ok(texts);
    }
    let labels = connector.labels(target, namespace).await?;
    for value in values {
        if let Some(text) = value.target_label.as_ref().and_then(|key| labels.get(key)) {
            texts.insert(value.name.clone(), text.as_str().into());
        }
    }
    Ok(texts)
}

async fn shared_texts(client: &Client, namespace: &str, spec: &SyncSpec) -> Result<Texts, String> {
    let mut texts = Texts::new();
    for source in &spec.values_from {
        texts.append(&mut texts_in(client, namespace, source).await?);
        check_size(&texts)?;
    }
    for value in &spec.values {
        let text = match (&value.value, &value.image_policy) {
            (Some(text), _) => text.clone(),
            (None, Some(choice)) => chosen_image(client, namespace, choice).await?,
            (None, None) => continue,
        };
        let text = Text {
            text,
            secret_version: None,
            is_from_image_policy: value.image_policy.is_some(),
        };
        texts.insert(value.name.clone(), text);
    }
    check_size(&texts)?;
    Ok(texts)
}

fn check_size(texts: &Texts) -> Result<(), String> {
    let bytes: usize = texts
        .iter()
        .map(|(name, value)| name.len() + value.text.len())
        .sum();
    if bytes as u64 > MAX_TEXT.bytes() {
        return Err(format!("its values pass the limit of {MAX_TEXT}"));
    }
    Ok(())
}

async fn texts_in(
    client: &Client,
    namespace: &str,
    source: &ValuesSource,
) -> Result<Texts, String> {
    let what = format!(
        "{:?} {}",
        source.kind,
        kuik_core::text::shorten(&source.name, 253)
    );
    if !is_object_name(&source.name) {
        return Err(format!("{what} is not a valid name"));
    }
    let cannot_read = |error| format!("cannot read {what}: {}", controller_kit::describe(&error));
    let texts = match source.kind {
        ValuesKind::ConfigMap => {
            let api = Api::namespaced(client.clone(), namespace);
            api.get_opt(&source.name)
                .await
                .map_err(cannot_read)?
                .map(texts_of_config_map)
        }
        ValuesKind::Secret => {
            let api = Api::namespaced(client.clone(), namespace);
            let secret = api.get_opt(&source.name).await.map_err(cannot_read)?;
            secret.map(texts_of_secret).transpose()?
        }
    };
    match texts {
        Some(texts) => Ok(texts),
        None if source.optional => Ok(Texts::new()),
        None => Err(format!("{what} does not exist")),
    }
}

fn texts_of_config_map(map: ConfigMap) -> Texts {
    let data = map.data.into_iter().flatten();
    data.map(|(name, text)| (name, text.as_str().into()))
        .collect()
}

fn texts_of_secret(secret: Secret) -> Result<Texts, String> {
    let name = secret.name_any();
    let version = format!(
        "{}/{}",
        secret.uid().unwrap_or_default(),
        secret.resource_version().unwrap_or_default()
    );
    let mut texts = Texts::new();
    for (key, bytes) in secret.data.into_iter().flatten() {
        // No package can refer to a key such as `keystore.p12`, so it need not be text.
        if !is_value_name(&key) {
            continue;
        }
        let text = Text {
            text: String::from_utf8(bytes.0)
                .map_err(|_| format!("{key} of Secret {name} is not text"))?,
            secret_version: Some(version.clone()),
            is_from_image_policy: false,
        };
        texts.insert(key, text);
    }
    Ok(texts)
}

async fn chosen_image(
    client: &Client,
    namespace: &str,
    choice: &PolicyChoice,
) -> Result<String, String> {
    let policy: ImagePolicy = secrets::read(client, namespace, &choice.name).await?;
    let Some(chosen) = policy.status.and_then(|status| status.latest_ref) else {
        return Err(format!(
            "ImagePolicy {} has chosen no image yet",
            choice.name
        ));
    };
    match (choice.part, chosen.digest) {
        (ImagePart::Image, Some(digest)) => Ok(format!("{}:{}@{digest}", chosen.name, chosen.tag)),
        (ImagePart::Image, None) => Ok(format!("{}:{}", chosen.name, chosen.tag)),
        (ImagePart::Name, _) => Ok(chosen.name),
        (ImagePart::Tag, _) => Ok(chosen.tag),
        (ImagePart::Digest, Some(digest)) => Ok(digest),
        (ImagePart::Digest, None) => Err(format!(
            "ImagePolicy {} has no digest; set its digestReflectionPolicy",
            choice.name
        )),
    }
}
