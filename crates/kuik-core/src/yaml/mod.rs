//! Users' YAML and JSON, read as kubectl reads it: by YAML 1.1, where `0644` is 420 and a bare
//! `yes` is true.
//!
//! No error quotes a value, since a file may hold Secrets.
//!
//! The values are built over `granit-parser`, and not by `serde-saphyr`. Version 2.2 of that keeps the
//! keys `on` and `010`, which kubectl makes `true` and `8`. It also takes `oFF` for a boolean, and `1e3`
//! for a float where kubectl gives an integer. None of that can be mended after parsing, which has lost
//! what was quoted.
//!
//! ```
//! use kuik_core::yaml;
//! use serde_json::json;
//!
//! let documents = yaml::documents(b"# A comment\r\n---\r\nmode: 0644\r\nsuspend: yes\r\n")?;
//! assert_eq!(documents[0].value, json!({"mode": 420, "suspend": true}));
//! # Ok::<(), yaml::InvalidYaml>(())
//! ```

mod json;
mod reader;
mod scalar;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::text;

/// How deep lists and maps may nest.
pub const MAX_DEPTH: usize = 100;
/// How many values one document may have once its aliases are expanded.
pub const MAX_NODES: usize = 500_000;
/// How many of those may be maps and lists, which take ten times the memory of the others.
pub const MAX_COLLECTIONS: usize = 100_000;
/// How many bytes anchors and aliases may copy in one file.
pub const MAX_ALIAS_BYTES: usize = 8 << 20;

/// One document that is not empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    /// Its position among the documents that are not empty, from 1.
    pub number: usize,
    /// The line that it starts on, from 1.
    pub line: usize,
    /// What it says.
    pub value: Value,
}

/// A file that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("document {document}, line {line}: {why}")]
pub struct InvalidYaml {
    /// The document's position, from 1.
    pub document: usize,
    /// The line in the file, from 1.
    pub line: usize,
    /// What is wrong there.
    pub why: String,
}

/// Reads every document of a file.
pub fn documents(bytes: &[u8]) -> Result<Vec<Document>, InvalidYaml> {
    let mut documents = Vec::new();
    for_each_document(bytes, |document| {
        documents.push(document);
        Ok::<_, InvalidYaml>(())
    })?;
    Ok(documents)
}

/// Hands over each document of a file before it reads the next, so that only one is in memory.
pub fn for_each_document<E: From<InvalidYaml>>(
    bytes: &[u8],
    visit: impl FnMut(Document) -> Result<(), E>,
) -> Result<(), E> {
    let text = text::decode(bytes).map_err(|error| InvalidYaml {
        document: 1,
        line: error.line,
        why: error.to_string(),
    })?;
    if json::is_stream(&text) {
        return json::for_each_document(&text, visit);
    }
    // Files that were joined keep their byte order marks.
    if text.contains("\n\u{feff}") {
        return reader::for_each_document(&text.replace("\n\u{feff}", "\n"), visit);
    }
    reader::for_each_document(&text, visit)
}

/// How much of a document has been read.
#[derive(Default)]
struct Extent {
    nodes: usize,
    collections: usize,
    depth: usize,
}

impl Extent {
    fn check(&self) -> Result<(), String> {
        if self.depth > MAX_DEPTH {
            return Err(format!("it nests deeper than the limit of {MAX_DEPTH}"));
        }
        if self.nodes > MAX_NODES || self.collections > MAX_COLLECTIONS {
            return Err(format!(
                "with its aliases expanded, it passes the limit of {MAX_NODES} values, \
                 or {MAX_COLLECTIONS} maps and lists"
            ));
        }
        Ok(())
    }
}

/// Reads a value into a type. An error names the field. The second result is the paths of fields
/// that `T` lacks.
pub fn typed<T: DeserializeOwned>(value: Value) -> Result<(T, Vec<String>), String> {
    let mut unknown = Vec::new();
    // The library writes `.?` for each `Option` on the way to a field.
    let mut note = |path: serde_ignored::Path| unknown.push(path.to_string().replace(".?", ""));
    let deserializer = serde_ignored::Deserializer::new(without_nulls(value), &mut note);
    let typed = serde_path_to_error::deserialize(deserializer).map_err(describe)?;
    Ok((typed, unknown))
}

fn describe(error: serde_path_to_error::Error<serde_json::Error>) -> String {
    let why = error.inner().to_string();
    let mut message = format!("{}: {}", error.path(), text::shorten(&why, 300));
    if why.ends_with("expected a string") {
        message += "; put it in quotes";
    }
    message
}

/// A key with nothing after it counts as absent, as it does for the API server.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => map
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests;
