//! Replaces `${name}` in an object's text, as Flux spells it.
//!
//! `${name:=text}` has a default, and `$${name}` stands for `${name}` itself. A string that is
//! nothing but `${name:integer}`, `${name:number}` or `${name:boolean}` takes that type. Only strings
//! change, and never keys, so a value cannot add structure to an object. A value is not searched
//! again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use super::object::MAX_OBJECT;

#[expect(clippy::unwrap_used, reason = "the pattern is a constant")]
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(concat!(
        r"\$(?<escape>\$)?\{(?<name>[A-Za-z_][A-Za-z0-9_]*)",
        r"(:(?<type>integer|number|boolean))?(:=(?<default>[^}]*))?\}",
    ))
    .unwrap()
});

pub type Texts = BTreeMap<String, Text>;

/// What one name stands for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Text {
    pub text: String,
    /// The version of the Secret that it comes from, if it does. That stands for it in hashes.
    pub secret_version: Option<String>,
    pub is_from_image_policy: bool,
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self {
            text: text.into(),
            secret_version: None,
            is_from_image_policy: false,
        }
    }
}

/// The values of one target.
#[derive(Clone, Default, PartialEq)]
pub struct Values {
    /// These win over the shared ones.
    pub own: Texts,
    pub shared: Arc<Texts>,
    /// Each name that a target's label may give, with that label's key.
    pub label_keys: Arc<Vec<(String, String)>>,
}

impl Values {
    pub fn get(&self, name: &str) -> Option<&Text> {
        self.own.get(name).or_else(|| self.shared.get(name))
    }

    /// Whether any text in `value` holds a value that comes from a Secret.
    pub fn has_secret_in(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => self.shared.values().any(|known| {
                known.secret_version.is_some()
                    && !known.text.is_empty()
                    && text.contains(&known.text)
            }),
            Value::Array(items) => items.iter().any(|item| self.has_secret_in(item)),
            Value::Object(fields) => fields.values().any(|field| self.has_secret_in(field)),
            _ => false,
        }
    }
}

pub fn is_value_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The work on one object.
pub struct Substitution<'a> {
    values: &'a Values,
    pub added_bytes: u64,
    /// The names that it refers to, whether or not they have a value.
    pub names: BTreeSet<String>,
    pub has_used_secret: bool,
}

impl<'a> Substitution<'a> {
    pub fn new(values: &'a Values) -> Self {
        Self {
            values,
            added_bytes: 0,
            names: BTreeSet::new(),
            has_used_secret: false,
        }
    }

    pub fn in_value(&mut self, value: &mut Value) -> Result<(), String> {
        match value {
            Value::String(text) => {
                match self.typed(text)? {
                    Some(typed) => *value = typed,
                    None => self.in_text(text)?,
                }
                Ok(())
            }
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.in_value(item)),
            Value::Object(fields) => fields
                .values_mut()
                .try_for_each(|field| self.in_value(field)),
            _ => Ok(()),
        }
    }

    /// The number or the boolean that `text` stands for, if all of it is one placeholder with a type.
    fn typed(&mut self, text: &str) -> Result<Option<Value>, String> {
        if !text.starts_with("${") {
            return Ok(None);
        }
        let whole = PLACEHOLDER.captures(text).filter(|found| &found[0] == text);
        let Some(found) = whole.filter(|found| found.name("type").is_some()) else {
            return Ok(None);
        };
        let written = self.look_up(&found)?.trim();
        let typed = match &found["type"] {
            "integer" => written.parse::<i64>().ok().map(Value::from),
            "number" => written.parse::<Number>().ok().map(Value::from),
            _ => written.parse::<bool>().ok().map(Value::from),
        };
        match typed {
            Some(typed) => Ok(Some(typed)),
            None => Err(format!(
                "the value of {} is no {}",
                shown(&found),
                &found["type"]
            )),
        }
    }

    pub fn in_text(&mut self, text: &mut String) -> Result<(), String> {
        if !text.contains("${") {
            return Ok(());
        }
        let mut replaced = String::new();
        let mut copied_to = 0;
        for found in PLACEHOLDER.captures_iter(text) {
            let whole = found.get_match();
            replaced += &text[copied_to..whole.start()];
            copied_to = whole.end();
            if found.name("escape").is_some() {
                replaced += &whole.as_str()[1..];
            } else if found.name("type").is_some() {
                return Err(format!(
                    "{} has a type, so it cannot be part of a text",
                    shown(&found)
                ));
            } else {
                replaced += self.look_up(&found)?;
            }
        }
        replaced += &text[copied_to..];
        *text = replaced;
        Ok(())
    }

    fn look_up<'t>(&mut self, found: &Captures<'t>) -> Result<&'t str, String>
    where
        'a: 't,
    {
        let name = &found["name"];
        self.names.insert(name.into());
        let Some(value) = self.values.get(name) else {
            let default = found.name("default").map(|default| default.as_str());
            return default.ok_or_else(|| format!("{} has no value", shown(found)));
        };
        self.added_bytes += value.text.len() as u64;
        if self.added_bytes > MAX_OBJECT.bytes() {
            return Err(format!(
                "its values pass the limit of {MAX_OBJECT} for an object"
            ));
        }
        self.has_used_secret |= value.secret_version.is_some();
        Ok(&value.text)
    }
}

/// A placeholder as messages name it.
fn shown(found: &Captures) -> String {
    format!("${{{}}}", kuik_core::text::shorten(&found["name"], 100))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn substituted(mut value: Value, text: &str) -> Result<Value, String> {
        let values = Values {
            own: [("a".into(), text.into())].into(),
            ..Values::default()
        };
        Substitution::new(&values).in_value(&mut value)?;
        Ok(value)
    }

    #[test]
    fn a_value_stays_text_whatever_it_holds() {
        for text in [
            "",
            "3",
            "true",
            "\"}, \"x\": {\"",
            "a\nb: c",
            "${a}",
            "$1",
            "\\",
        ] {
            let object = json!({"${a}": ["${a}", "<${a}${a:=unused}>", 1]});
            let expected = json!({"${a}": [text, format!("<{text}{text}>"), 1]});
            assert_eq!(substituted(object, text).unwrap(), expected);
        }
    }

    #[test]
    fn defaults_escapes_and_other_dollars_need_no_value() {
        let text = json!("${b:=x y} $${b} $b ${b.c} ${b:-x} $(b) ${");
        let expected = "x y ${b} $b ${b.c} ${b:-x} $(b) ${";
        assert_eq!(substituted(text, "").unwrap(), expected);
        assert_eq!(
            substituted(json!("${b}"), "").unwrap_err(),
            "${b} has no value"
        );
    }

    #[test]
    fn a_placeholder_with_a_type_gives_that_type_or_an_error() {
        let object = json!([
            "${a:integer}",
            "${a}",
            "${b:boolean:=true}",
            "${b:number:=0.5}"
        ]);
        assert_eq!(
            substituted(object, "3\n").unwrap(),
            json!([3, "3\n", true, 0.5])
        );
        assert_eq!(
            substituted(json!("$${a:integer}"), "").unwrap(),
            "${a:integer}"
        );

        for text in [
            "",
            "3x",
            "[1]",
            "{\"a\": 1}",
            "null",
            "1e999",
            "NaN",
            "1, 2",
        ] {
            for kind in ["integer", "number", "boolean"] {
                let error = substituted(json!(format!("${{a:{kind}}}")), text).unwrap_err();
                assert_eq!(error, format!("the value of ${{a}} is no {kind}"));
            }
        }
        let error = substituted(json!("${a:integer}m"), "3").unwrap_err();
        assert!(error.contains("part of a text"), "{error}");
    }

    #[test]
    fn values_cannot_blow_an_object_up() {
        let error = substituted(json!("${a}".repeat(100_000)), &"x".repeat(100_000));
        assert!(error.unwrap_err().contains("limit"));
    }
}
