//! The images that a package's pods will pull, for the pre-flight.

use std::collections::BTreeMap;

use image_usage::{images, pods::PodSpec, resources::Rules};
use kuik_core::{ImageRef, api::cache::Request, text::shorten};

use super::{marks::Applying, object::Object, release::Release};

const MAX_IMAGES: usize = 500;

pub type Images = BTreeMap<ImageRef, Pull>;

/// How the first pod that names an image will pull it.
#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    /// Where that pod has its credentials, on a target.
    pub request: Request,
    /// Whether those credentials come with the package, and so are not there before it is applied.
    pub brings_credentials: bool,
}

impl Release {
    pub fn images(&self, rules: &Rules) -> Result<Images, String> {
        let mut found = Images::new();
        for object in self.objects() {
            if object.id.defined_group().is_none() && self.applying(object) != Applying::Never {
                self.add_images_of(rules, object, &mut found)?;
            }
            if found.len() > MAX_IMAGES {
                return Err(format!(
                    "the package passes the pre-flight's limit of {MAX_IMAGES} images"
                ));
            }
        }
        Ok(found)
    }

    fn add_images_of(
        &self,
        rules: &Rules,
        object: &Object,
        found: &mut Images,
    ) -> Result<(), String> {
        let id = self.id(object);
        let namespace = id.namespace_or_default();
        for pod in rules.pods_in(&self.value(object)) {
            for named in images::named_by(&pod) {
                if !named.may_be_pulled() {
                    continue;
                }
                let image = named.parse().map_err(|why| {
                    if self.is_confidential(object) {
                        return format!("{id}: one of its images is not valid");
                    }
                    let written = shorten(&named.written, 300);
                    format!("{id}: {written:?} is not an image: {why}")
                })?;
                found
                    .entry(image)
                    .or_insert_with(|| self.pull_of(&pod.spec, namespace));
            }
        }
        Ok(())
    }

    fn pull_of(&self, spec: &PodSpec, namespace: &str) -> Pull {
        let identity = spec.pull_identity(namespace);
        let brings_secret = identity
            .secrets
            .iter()
            .any(|name| self.find("Secret", namespace, name).is_some());
        let brings_account_with_secrets = identity
            .service_account
            .as_deref()
            .and_then(|name| self.find("ServiceAccount", namespace, name))
            .is_some_and(|account| account.json.contains("\"imagePullSecrets\""));
        Pull {
            request: Request {
                namespace: namespace.into(),
                pull_secret_names: identity.secrets.iter().map(ToString::to_string).collect(),
                service_account_name: identity.service_account.as_deref().map(Into::into),
                until: None,
                pull_ahead: None,
            },
            brings_credentials: brings_secret || brings_account_with_secrets,
        }
    }

    fn find(&self, kind: &str, namespace: &str, name: &str) -> Option<&Object> {
        let mut of_kind = self
            .objects()
            .iter()
            .filter(|object| object.id.kind == kind);
        of_kind.find(|object| {
            let id = self.id(object);
            id.namespace_or_default() == namespace && id.name == name
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn images(yaml: &str) -> Result<Vec<(String, bool)>, String> {
        Ok(Release::of_yaml(yaml)
            .images(&Rules::shipped())?
            .into_iter()
            .map(|(image, pull)| (image.to_string(), pull.brings_credentials))
            .collect())
    }

    #[test]
    fn the_images_of_operators_and_volumes_count() {
        let yaml = "
{apiVersion: monitoring.coreos.com/v1, kind: Prometheus, metadata: {name: a}, spec: {image: r.example/a}}
---
{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, metadata: {name: b}, spec: {imageName: r.example/b}}
---
apiVersion: v1
kind: Pod
metadata: {name: c}
spec: {containers: [], volumes: [{name: model, image: {reference: r.example/c}}, {name: tmp}]}";
        let found: Vec<_> = images(yaml)
            .unwrap()
            .into_iter()
            .map(|(image, _)| image)
            .collect();
        assert_eq!(
            found,
            ["a", "b", "c"].map(|name| format!("r.example/{name}:latest"))
        );
    }

    #[test]
    fn pod_specs_are_found_at_any_depth_of_any_kind() {
        let yaml = "
apiVersion: example.com/v1
kind: Rollout
metadata: {name: a}
spec:
  steps:
    - spec:
        initContainers: [{image: r.example/init}]
        imagePullSecrets: ~
        containers: [{image: r.example/local, imagePullPolicy: Never}, {name: patch}]
---
apiVersion: v1
kind: Pod
metadata: {name: b}
spec: {imagePullSecrets: [{name: s}], containers: [{image: r.example/own}]}
---
{apiVersion: v1, kind: Secret, metadata: {name: s, namespace: default}}";
        assert_eq!(
            images(yaml).unwrap(),
            [
                ("r.example/init:latest".into(), false),
                ("r.example/own:latest".into(), true)
            ]
        );
        let invalid = images(
            "{apiVersion: v1, kind: Pod, metadata: {name: b}, spec: {containers: [{image: A B}]}}",
        );
        assert!(
            invalid
                .unwrap_err()
                .starts_with("Pod b: \"A B\" is not an image")
        );
    }
}
