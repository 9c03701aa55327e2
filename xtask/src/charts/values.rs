//! Makes each chart's defaults and schema, and the page about them, from `charts/source/values.yaml`.

use std::{collections::HashMap, fmt::Write, fs};

use anyhow::Result;
use kuik_tests::api::items;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::GENERATED;
use crate::controller::Controller;

/// The groups of the source that are no controller's own.
const GLOBAL: &str = "global";
const SHARED: &str = "controller";
const UMBRELLA: &str = "kuik";
/// This group has no values, but only anchors for their schemas.
const SHAPES: &str = "shapes";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    /// The path, with dots.
    key: String,
    default: Value,
    about: String,
    allowed: Option<Vec<String>>,
    /// More keywords for its schema.
    #[serde(default)]
    schema: Map<String, Value>,
    /// Overrules [`Entry::is_required`].
    required: Option<bool>,
}

pub struct Values {
    groups: HashMap<String, Vec<Entry>>,
}

impl Entry {
    fn schema(&self) -> Value {
        let type_ = match self.default {
            Value::Bool(_) => "boolean",
            Value::Number(_) => "integer",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
            Value::String(_) | Value::Null => "string",
        };
        let mut schema = json!({"type": type_, "description": self.about});
        if self.default.is_number() {
            schema["minimum"] = json!(0);
        }
        if let Some(allowed) = &self.allowed {
            schema["enum"] = json!(allowed);
        }
        for (keyword, value) in &self.schema {
            schema[keyword] = value.clone();
        }
        schema
    }

    /// Helm drops a value that is null, and a template then reads it as false or empty. That is how a
    /// list or a map is cleared, but any other setting would change unseen.
    fn is_required(&self) -> bool {
        self.required.unwrap_or(match &self.default {
            Value::Bool(is_on) => *is_on,
            Value::Number(_) => true,
            Value::String(text) => !text.is_empty(),
            Value::Array(_) | Value::Object(_) | Value::Null => false,
        })
    }

    fn description(&self) -> String {
        let mut allowed = self.allowed.clone().unwrap_or_default();
        allowed.retain(|word| !word.is_empty());
        if allowed.is_empty() {
            return self.about.clone();
        }
        format!("{} One of {}.", self.about, allowed.join(", "))
    }
}

fn require(schema: &mut Value, name: &str) {
    let mut names = items(&schema["required"]).to_vec();
    if !names.contains(&json!(name)) {
        names.push(json!(name));
    }
    schema["required"] = json!(names);
}

impl Values {
    pub fn read() -> Result<Self> {
        let source = fs::read_to_string(kuik_tests::workspace().join("charts/source/values.yaml"))?;
        let mut source: serde_yaml::Value = serde_yaml::from_str(&source)?;
        source.apply_merge()?;
        if let Some(groups) = source.as_mapping_mut() {
            groups.remove(SHAPES);
        }
        Ok(Self {
            groups: serde_yaml::from_value(source)?,
        })
    }

    /// The keys under `global`, with commas between.
    pub fn globals(&self) -> String {
        let entries = self.group(GLOBAL).iter();
        let mut keys: Vec<_> = entries
            .filter_map(|entry| entry.key.split('.').nth(1))
            .collect();
        keys.dedup();
        keys.join(",")
    }

    fn group(&self, name: &str) -> &[Entry] {
        self.groups.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, controller: Controller, key: &str) -> bool {
        let mut own = self.group(controller.name()).iter();
        own.any(|entry| entry.key == key)
    }

    /// The values of one controller's chart or, without one, of the chart of all five.
    fn entries(&self, chart: Option<Controller>) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.group(GLOBAL).iter().collect();
        let Some(controller) = chart else {
            entries.extend(self.group(UMBRELLA));
            return entries;
        };
        entries.extend(self.group(controller.name()));
        let shared = self.group(SHARED).iter();
        entries.extend(shared.filter(|entry| !self.has(controller, &entry.key)));
        entries
    }

    /// The chart's `values.yaml`. JSON is YAML too, and keeps each default on one line.
    pub fn defaults(&self, chart: Option<Controller>) -> Result<String> {
        let mut file = format!("# {GENERATED}, from charts/source.\n");
        let mut open_maps: Vec<&str> = Vec::new();
        for entry in self.entries(chart) {
            let mut maps: Vec<&str> = entry.key.split('.').collect();
            let name = maps.pop().unwrap_or_default();
            let pairs = open_maps.iter().zip(&maps);
            let still_open = pairs.take_while(|(open, wanted)| open == wanted).count();
            if still_open == 0 {
                file += "\n";
            }
            for (depth, map) in maps.iter().enumerate().skip(still_open) {
                writeln!(file, "{}{map}:", "  ".repeat(depth))?;
            }
            let indent = "  ".repeat(maps.len());
            writeln!(file, "{indent}# {}", entry.description())?;
            writeln!(file, "{indent}{name}: {}", entry.default)?;
            open_maps = maps;
        }
        if chart.is_none() {
            file += "\n# The values of each controller's own chart go under its key.\n";
            for controller in Controller::all() {
                writeln!(file, "{}:\n  enabled: true", controller.values_key())?;
            }
        }
        Ok(file)
    }

    /// The chart's `values.schema.json`, which refuses a key that the chart does not have.
    pub fn schema(&self, chart: Option<Controller>) -> Result<String> {
        let mut root = json!({"$schema": "http://json-schema.org/draft-07/schema#"});
        for entry in self.entries(chart) {
            let mut schema = &mut root;
            for name in entry.key.split('.') {
                schema["type"] = json!("object");
                schema["additionalProperties"] = json!(false);
                if entry.is_required() {
                    require(schema, name);
                }
                schema = &mut schema["properties"][name];
            }
            *schema = entry.schema();
        }
        // A parent chart passes on all of its own.
        root["properties"][GLOBAL]["additionalProperties"] = json!(true);
        if chart.is_none() {
            for controller in Controller::all() {
                root["properties"][controller.values_key()] = json!({"type": "object"});
            }
        }
        Ok(serde_json::to_string_pretty(&root)? + "\n")
    }

    pub fn page(&self) -> Result<String> {
        let mut page = format!(
            "# Helm values\n\n{GENERATED}. In the chart of all five, a controller's values go \
             under the key in its heading.\n"
        );
        let mut sections = vec![
            ("Every chart".to_owned(), GLOBAL),
            ("The chart of all five".to_owned(), UMBRELLA),
            ("Every controller".to_owned(), SHARED),
        ];
        for controller in Controller::all() {
            sections.push((controller.values_key().into(), controller.name()));
        }
        for (title, group) in sections {
            write!(page, "\n## {title}\n\n")?;
            page += "| value | default | meaning |\n|---|---|---|\n";
            for entry in self.group(group) {
                let Entry { key, default, .. } = entry;
                writeln!(page, "| `{key}` | `{default}` | {} |", entry.description())?;
            }
        }
        Ok(page)
    }
}
