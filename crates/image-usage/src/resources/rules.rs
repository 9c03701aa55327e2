//! Which kinds name images, and in which fields.

use jsonpath_rust::{
    parser::{model::JpQuery, parse_json_path},
    query::js_path_process,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use kuik_core::{
    bounded::Limit,
    names::is_object_name,
    text::{shorten, some_of},
    yaml,
};
use serde::Deserialize;
use serde_json::Value;

/// The ConfigMap with a cluster's own rules.
pub const RULES_NAME: &str = "kuik-image-rules";
/// Its namespace, which every cluster has, and which belongs to none of the controllers.
pub const RULES_NAMESPACE: &str = "kube-public";

const MAX_RULES: usize = 200;
/// A rule may have this many kinds, and as many paths to images.
const MAX_ENTRIES: usize = 16;
const MAX_PATH_BYTES: usize = 256;

/// The rules that are shipped, and those that a user has added.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub(super) rules: Vec<Rule>,
    problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Rule {
    pub group: String,
    pub kinds: Vec<String>,
    #[serde(default)]
    pub images: Vec<Path>,
    pub pull_secrets: Option<Path>,
    pub service_account_name: Option<Path>,
    pub pod_labels: Option<Path>,
}

/// A JSONPath, as in RFC 9535.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Path {
    text: String,
    query: JpQuery,
}

impl TryFrom<String> for Path {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Each descent multiplies the work by the size of the resource.
        if text.len() > MAX_PATH_BYTES || text.matches("..").count() > 1 {
            return Err(format!(
                "a path may have {MAX_PATH_BYTES} bytes, and one `..`"
            ));
        }
        match parse_json_path(&text) {
            Ok(query) => Ok(Self { text, query }),
            Err(_) => Err(format!("{text:?} is not a JSONPath such as $.spec.image")),
        }
    }
}

impl Path {
    /// The path without its root, such as `spec.image`.
    pub fn label(&self) -> &str {
        self.text.trim_start_matches(['$', '.'])
    }

    pub fn values_in<'a>(&self, resource: &'a Value) -> impl Iterator<Item = &'a Value> + use<'a> {
        // Only a function's result is an error, and the grammar allows none at the top.
        let found = js_path_process(&self.query, resource).unwrap_or_default();
        found.into_iter().map(|found| found.val)
    }

    pub fn texts_in<'a>(&self, resource: &'a Value) -> impl Iterator<Item = &'a str> + use<'a> {
        self.values_in(resource).filter_map(Value::as_str)
    }
}

impl Rule {
    fn parse(value: Value) -> Result<Self, String> {
        let (rule, _) = yaml::typed::<Self>(value)?;
        // The group of a custom resource has a dot. Without this, a rule could name Secrets.
        if !is_object_name(&rule.group) || !rule.group.contains('.') {
            let group = shorten(&rule.group, 100);
            return Err(format!(
                "group: {group:?} is not that of a custom resource, such as example.com"
            ));
        }
        if !(1..=MAX_ENTRIES).contains(&rule.kinds.len()) || rule.images.len() > MAX_ENTRIES {
            return Err(format!(
                "it needs 1 to {MAX_ENTRIES} kinds, and may have {MAX_ENTRIES} paths in images"
            ));
        }
        Ok(rule)
    }

    fn applies_to(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kinds.iter().any(|own| own == kind)
    }
}

impl Rules {
    /// The largest file of rules. A ConfigMap can hold no more.
    pub const MAX_FILE: Limit = Limit::mebibytes(1);

    /// Those for the Prometheus operator, CloudNativePG, Argo Rollouts, Tekton and Knative.
    pub fn shipped() -> Self {
        let mut rules = Self {
            rules: Vec::new(),
            problems: Vec::new(),
        };
        rules.add("the shipped rules", include_bytes!("shipped_rules.yaml"));
        rules
    }

    /// The shipped rules, and those in each key of the cluster's ConfigMap.
    pub async fn read(client: &Client) -> kube::Result<Self> {
        let api = Api::<ConfigMap>::namespaced(client.clone(), RULES_NAMESPACE);
        let map = api.get_opt(RULES_NAME).await?.unwrap_or_default();
        let origin = |key: &str| format!("ConfigMap {RULES_NAMESPACE}/{RULES_NAME}, key {key}");
        let mut rules = Self::shipped();
        for (key, text) in map.data.iter().flatten() {
            rules.add(&origin(key), text.as_bytes());
        }
        // kubectl puts a file there if it is not in UTF-8.
        for (key, bytes) in map.binary_data.iter().flatten() {
            rules.add(&origin(key), &bytes.0);
        }
        Ok(rules)
    }

    /// Fails if any rule is invalid, for a caller that would otherwise leave images out in silence.
    pub fn all_valid(self) -> anyhow::Result<Self> {
        if self.problems.is_empty() {
            return Ok(self);
        }
        let problems = some_of(&self.problems, 3);
        anyhow::bail!("a rule for images is invalid: {problems}")
    }

    /// Adds the rules of a YAML file, whose documents are rules or lists of them. One that is
    /// invalid joins the [problems](Self::problems), and the others count.
    pub fn add(&mut self, origin: &str, file: &[u8]) {
        let values = match items_of(file) {
            Ok(values) => values,
            Err(why) => return self.problems.push(format!("{origin}: {why}")),
        };
        for (index, value) in values.into_iter().enumerate() {
            if self.rules.len() + self.problems.len() >= MAX_RULES {
                let problem = format!("{origin}: there are more than {MAX_RULES} rules");
                return self.problems.push(problem);
            }
            match Rule::parse(value) {
                Ok(rule) => self.rules.push(rule),
                Err(why) => {
                    let number = index + 1;
                    self.problems
                        .push(format!("{origin}, rule {number}: {why}"));
                }
            }
        }
    }

    /// A sentence for each rule or file that is invalid.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// Whether a rule names this kind.
    pub fn knows(&self, group: &str, kind: &str) -> bool {
        self.of_kind(group, kind).next().is_some()
    }

    pub(super) fn of_kind(&self, group: &str, kind: &str) -> impl Iterator<Item = &Rule> {
        let rules = self.rules.iter();
        rules.filter(move |rule| rule.applies_to(group, kind))
    }

    /// While a rule is mistyped, what it was before the edit must go on counting.
    pub(super) fn keep_while_invalid(&mut self, earlier: &Self) {
        if self.problems.is_empty() {
            return;
        }
        let mut rules = earlier.rules.clone();
        self.rules.retain(|rule| !rules.contains(rule));
        rules.append(&mut self.rules);
        self.rules = rules;
    }
}

fn items_of(file: &[u8]) -> anyhow::Result<Vec<Value>> {
    Rules::MAX_FILE.check(file)?;
    let mut items = Vec::new();
    for document in yaml::documents(file)? {
        match document.value {
            Value::Array(list) => items.extend(list),
            single => items.push(single),
        }
    }
    Ok(items)
}
