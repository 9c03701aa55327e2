//! Label selectors as kubectl's `-l` takes them.
//!
//! ```
//! use kuik_core::selector::Selector;
//!
//! let selector: Selector = "env in (prod, staging), !canary".parse()?;
//! assert!(selector.matches(&[("env".into(), "prod".into())].into()));
//! # Ok::<(), kuik_core::selector::InvalidSelector>(())
//! ```

use std::{collections::BTreeMap, str::FromStr};

use k8s_openapi::api::core::v1::NodeSelectorRequirement;

use crate::{names, text::shorten};

const MAX_SELECTOR_LEN: usize = 8192;
/// Where one operator starts another, the longer comes first.
const OPERATORS: [&str; 7] = ["==", "!=", "=", ">", "<", "notin", "in"];

/// Requirements that must all hold. An empty selector matches everything.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    requirements: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    operator: Operator,
}

#[derive(Clone, Debug, PartialEq)]
enum Operator {
    Exists,
    DoesNotExist,
    In(Vec<String>),
    NotIn(Vec<String>),
    GreaterThan(i64),
    LessThan(i64),
}

/// Text that is not a selector.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a label requirement, such as key, !key, key=value, key!=value or key in (a,b)"
)]
pub struct InvalidSelector(String);

impl FromStr for Selector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, InvalidSelector> {
        let invalid = |part: &str| InvalidSelector(shorten(part, 100).into());
        if text.len() > MAX_SELECTOR_LEN {
            return Err(invalid(text));
        }
        let mut requirements = Vec::new();
        for part in split_requirements(text) {
            requirements.push(Requirement::parse(part.trim()).ok_or_else(|| invalid(part))?);
        }
        Ok(Self { requirements })
    }
}

/// Whether labels meet one of the `matchExpressions` of a node selector. One that is invalid is met
/// by none.
pub fn meets_expression(
    labels: &BTreeMap<String, String>,
    expression: &NodeSelectorRequirement,
) -> bool {
    let values = expression.values.clone().unwrap_or_default();
    let bound = values.first().and_then(|value| value.parse().ok());
    let operator = match (expression.operator.as_str(), bound) {
        ("Exists", _) => Operator::Exists,
        ("DoesNotExist", _) => Operator::DoesNotExist,
        ("In", _) => Operator::In(values),
        ("NotIn", _) => Operator::NotIn(values),
        ("Gt", Some(bound)) => Operator::GreaterThan(bound),
        ("Lt", Some(bound)) => Operator::LessThan(bound),
        _ => return false,
    };
    Requirement::new(&expression.key, operator)
        .is_some_and(|requirement| requirement.holds_for(labels))
}

/// Splits at each comma that is not inside the parentheses of a set.
fn split_requirements(text: &str) -> Vec<&str> {
    if text.trim().is_empty() {
        return Vec::new();
    }
    let mut is_in_set = false;
    let is_separator = |character| {
        match character {
            '(' => is_in_set = true,
            ')' => is_in_set = false,
            _ => {}
        }
        character == ',' && !is_in_set
    };
    text.split(is_separator).collect()
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        if let Some(key) = text.strip_prefix('!') {
            return Self::new(key.trim(), Operator::DoesNotExist);
        }
        let ends_key = |c: char| c.is_whitespace() || "=!<>(".contains(c);
        let (key, rest) = text.split_at(text.find(ends_key).unwrap_or(text.len()));
        Self::new(key, Operator::parse(rest.trim())?)
    }

    fn new(key: &str, operator: Operator) -> Option<Self> {
        is_key(key).then(|| Self {
            key: key.into(),
            operator,
        })
    }

    fn holds_for(&self, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&self.key);
        let number = || value?.parse::<i64>().ok();
        match &self.operator {
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::In(values) => value.is_some_and(|value| values.contains(value)),
            Operator::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Operator::GreaterThan(bound) => number().is_some_and(|number| number > *bound),
            Operator::LessThan(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl Operator {
    /// Reads what follows a key.
    fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return Some(Self::Exists);
        }
        let operator = OPERATORS
            .into_iter()
            .find(|operator| text.starts_with(operator))?;
        let operand = text[operator.len()..].trim();
        match operator {
            "=" | "==" => Some(Self::In(vec![parse_value(operand)?])),
            "!=" => Some(Self::NotIn(vec![parse_value(operand)?])),
            "in" => Some(Self::In(parse_set(operand)?)),
            "notin" => Some(Self::NotIn(parse_set(operand)?)),
            ">" => Some(Self::GreaterThan(operand.parse().ok()?)),
            "<" => Some(Self::LessThan(operand.parse().ok()?)),
            _ => None,
        }
    }
}

fn parse_set(text: &str) -> Option<Vec<String>> {
    let values = text.strip_prefix('(')?.strip_suffix(')')?;
    values.split(',').map(parse_value).collect()
}

fn parse_value(text: &str) -> Option<String> {
    let value = text.trim();
    (value.is_empty() || is_word(value)).then(|| value.into())
}

fn is_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => names::is_object_name(prefix) && is_word(name),
        None => is_word(key),
    }
}

fn is_word(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= names::MAX_LABEL_LEN
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

impl Selector {
    /// Whether an object with these labels is selected.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.requirements
            .iter()
            .all(|requirement| requirement.holds_for(labels))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_selects_as_in_kubernetes() {
        let labels = [("example.com/pool", "gpu"), ("size", "8"), ("blank", "")]
            .map(|(k, v)| (k.into(), v.into()))
            .into();
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for yes in [
            "",
            "size",
            "! zone",
            "blank=",
            "size == 8",
            "zone!=a",
            "example.com/pool in (cpu, gpu),size>7",
            "zone notin(a)",
        ] {
            assert!(matches(yes), "{yes}");
        }
        for no in [
            "zone",
            "!size",
            "size!=8",
            "size,zone",
            "size notin (7,8)",
            "size<8",
            "zone in (a)",
        ] {
            assert!(!matches(no), "{no}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in [
            "a,", "=b", "a b", "a in b", "a in (b", "a=b=c", "!a=b", "a>b", "A.com/b", "a/b/c",
        ] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
