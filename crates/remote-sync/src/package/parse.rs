//! Finds the Kubernetes objects in a package's files. No error quotes a value.

use std::collections::HashMap;

use kuik_core::{
    bounded::Limit,
    text,
    yaml::{self, InvalidYaml},
};
use serde_json::Value;

use super::{
    files::Files,
    hooks::Hook,
    kustomization::{self, is_kustomization},
    object::{Id, Object},
};

const MAX_OBJECTS: usize = 5000;
/// YAML's aliases can make the objects much larger than their files.
pub const MAX_JSON: Limit = Limit::mebibytes(64);

pub struct Package {
    /// The objects, sorted by their stage.
    pub objects: Vec<Object>,
    /// The kind and the name of each hook that is for no install and no upgrade.
    pub passed_over: Vec<String>,
}

impl Package {
    pub fn parse(files: Files) -> Result<Self, String> {
        // Patches are not whole objects, so this check comes first to give the true cause.
        kustomization::refuse_active(&files)?;

        let mut collector = Collector::default();
        // Each file is freed as soon as it has been read.
        for (path, content) in files.content {
            collector.add_file(&path, &content)?;
        }
        Ok(collector.finish())
    }

    /// Says which hooks are never applied, if there are any.
    pub fn note(&self) -> Option<String> {
        if self.passed_over.is_empty() {
            return None;
        }
        Some(format!(
            "hooks for a deletion, a rollback, a failure or a test are passed over: {}",
            text::some_of(&self.passed_over, 5)
        ))
    }
}

#[cfg(test)]
impl Package {
    pub fn of_yaml(yaml: &str) -> Self {
        let mut files = Files::default();
        files.add_file("a.yaml", yaml.as_bytes()).unwrap();
        Self::parse(files).unwrap()
    }
}

enum FileError {
    Yaml(InvalidYaml),
    Object(String),
}

impl From<InvalidYaml> for FileError {
    fn from(error: InvalidYaml) -> Self {
        Self::Yaml(error)
    }
}

#[derive(Default)]
pub(super) struct Collector {
    objects: Vec<Object>,
    passed_over: Vec<String>,
    /// The file, document and line that each object came from.
    origins: HashMap<Id, String>,
    json_bytes: u64,
}

impl Collector {
    pub fn finish(mut self) -> Package {
        self.objects.sort_by_key(|object| object.id.stage());
        Package {
            objects: self.objects,
            passed_over: self.passed_over,
        }
    }

    fn add_file(&mut self, path: &str, content: &[u8]) -> Result<(), String> {
        // Packages carry dashboards and other JSON, which kpt never applied.
        let is_json = path.to_lowercase().ends_with(".json");
        if is_json && !text::decode(content).is_ok_and(|text| text.contains("\"apiVersion\"")) {
            return Ok(());
        }
        let outcome = yaml::for_each_document(content, |document| {
            let is_other_json = is_json && document.value.get("apiVersion").is_none();
            if is_other_json || is_kustomization(path, &document.value) {
                return Ok(());
            }
            let origin = format!(
                "{path}: document {}, line {}",
                document.number, document.line
            );
            self.add_value(document.value, &origin)
                .map_err(FileError::Object)
        });
        outcome.map_err(|error| match error {
            FileError::Yaml(error) => format!("{path}: {error}"),
            FileError::Object(why) => why,
        })
    }

    /// Adds the items of a list, at any depth, or else the value itself.
    pub fn add_value(&mut self, mut value: Value, origin: &str) -> Result<(), String> {
        let kind = value["kind"].as_str().unwrap_or_default();
        let is_list = kind == "List" || (kind.ends_with("List") && value["items"].is_array());
        if !is_list {
            if is_local_config(&value) {
                return Ok(());
            }
            // Such a hook may have no name, or that of another object.
            if Hook::of(&value).is_ok_and(|hook| hook.is_some_and(|hook| hook.is_never_due())) {
                let name = value["metadata"]["name"]
                    .as_str()
                    .unwrap_or("without a name");
                let described = text::shorten(&format!("{kind} {name}"), 100).into();
                self.passed_over.push(described);
                return self.check_limits();
            }
            let object = Object::new(value).map_err(|why| format!("{origin}: {why}"))?;
            return self.add_object(object, origin);
        }
        match value.get_mut("items").map(Value::take) {
            Some(Value::Array(items)) => items
                .into_iter()
                .try_for_each(|item| self.add_value(item, origin)),
            Some(Value::Null) => Ok(()),
            // To read it as empty would have its objects pruned.
            _ => Err(format!(
                "{origin}: it is a List, and has no list under items"
            )),
        }
    }

    fn add_object(&mut self, object: Object, origin: &str) -> Result<(), String> {
        let id = Id {
            namespace: object.id.namespace_or_default().into(),
            ..object.id.clone()
        };
        if let Some(other) = self.origins.insert(id, origin.into()) {
            return Err(format!(
                "{} is there twice: {other}, and {origin}",
                object.id
            ));
        }
        self.json_bytes += object.json.len() as u64;
        self.objects.push(object);
        self.check_limits()
    }

    fn check_limits(&self) -> Result<(), String> {
        let count = self.objects.len() + self.passed_over.len();
        if count > MAX_OBJECTS || self.json_bytes > MAX_JSON.bytes() {
            return Err(format!(
                "the package passes the limit of {MAX_OBJECTS} objects, or {MAX_JSON} of them"
            ));
        }
        Ok(())
    }
}

/// Whether the object is marked as input for kpt's own functions, which is never applied.
fn is_local_config(value: &Value) -> bool {
    let mark = &value["metadata"]["annotations"]["config.kubernetes.io/local-config"];
    // As in kpt, any setting but "false" counts.
    !mark.is_null() && mark != "false" && mark != false
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(entries: &[(&str, &str)]) -> Result<Vec<Value>, String> {
        let mut files = Files::default();
        for (path, text) in entries {
            files.add_file(path, text.as_bytes()).unwrap();
        }
        let package = Package::parse(files)?;
        Ok(package.objects.iter().map(Object::to_value).collect())
    }

    const MAP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";

    /// The objects were recorded from kubectl 1.34.
    #[test]
    fn yaml_is_read_as_kubectl_reads_it() {
        let cases = include_str!("../../testdata/kubectl-yaml.jsonl").lines();
        assert_eq!(cases.clone().count(), 12);
        for case in cases.map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            assert_eq!(
                json!(parse(&[("a.yaml", case["yaml"].as_str().unwrap())]).unwrap()),
                case["objects"],
                "{}",
                case["name"]
            );
        }
    }

    #[test]
    fn only_objects_are_kept_definitions_first_and_without_a_servers_fields() {
        let exported = r#"{
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": "z", "uid": "1", "managedFields": []},
            "status": {}
        }"#;
        let annotated = "name: b, annotations: {config.kubernetes.io/local-config: 'true'}";
        let local = &MAP.replace("name: a", annotated);
        let objects = parse(&[
            ("a.yaml", MAP),
            ("b.yaml", local),
            ("dashboard.json", "[1]"),
            ("kustomization.yaml", "resources: [a.yaml]"),
            ("z.json", exported),
        ]);
        let objects = objects.unwrap();
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "z"}});
        assert_eq!(objects.len(), 2);
        assert_eq!(objects[0], namespace);
    }

    #[test]
    fn an_error_names_its_files() {
        let in_default = MAP.replace("name: a", "name: a, namespace: default");
        for (path, text, error) in [
            (
                "values.yaml",
                "# comment\nreplicas: 3",
                "values.yaml: document 1, line 2: it is not a Kubernetes object",
            ),
            (
                "b.yaml",
                &*in_default,
                "ConfigMap default/a is there twice: a.yaml: document 1, line 1, and b.yaml",
            ),
            (
                "kustomization.yaml",
                "namePrefix: x-",
                "kustomization.yaml needs `kustomize build` for its namePrefix",
            ),
            (
                "kustomization.yaml",
                "resources: [https://example.com/a.yaml]",
                "kustomization.yaml needs `kustomize build`",
            ),
            (
                "b.yaml",
                &MAP.replace("name: a", "name: ../x"),
                "b.yaml: document 1, line 1: it has no metadata.name",
            ),
            (
                "b.json",
                r#"{"apiVersion": "v1"}"#,
                "b.json: document 1, line 1: it is not a Kubernetes object",
            ),
            (
                "b.yaml",
                &format!("{{kind: List, items: {MAP}}}"),
                "b.yaml: document 1, line 1: it is a List, and has no list",
            ),
            (
                "b.yaml",
                &format!("{{kind: List, item: [{MAP}]}}"),
                "b.yaml: document 1, line 1: it is a List, and has no list",
            ),
            (
                "b.yaml",
                &MAP.replace(
                    "name: a",
                    &format!("name: b, x: [{}]", "{},".repeat(25_000)),
                ),
                "b.yaml: document 1, line 1: it passes the limit",
            ),
            ("b.yaml", "- 1", "b.yaml: document 1, line 1: it is not"),
        ] {
            let found = parse(&[("a.yaml", MAP), (path, text)]).unwrap_err();
            assert!(found.starts_with(error), "{found}");
        }
    }
}
