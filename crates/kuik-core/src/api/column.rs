//! The columns that `kubectl get` prints for a kind.

use super::v1::CustomResourceColumnDefinition;

/// One column. It is shown without `-o wide`, unless [`Self::wide`] says otherwise.
pub(super) struct Column(pub CustomResourceColumnDefinition);

impl Column {
    /// `type_` is an OpenAPI type, or `date` for a time that kubectl prints as an age.
    pub fn new(name: &str, type_: &str, json_path: &str) -> Self {
        Self(CustomResourceColumnDefinition {
            name: name.into(),
            type_: type_.into(),
            json_path: json_path.into(),
            ..Default::default()
        })
    }

    /// One field of the condition of this type.
    pub fn condition(name: &str, type_: &str, field: &str) -> Self {
        let path = format!(".status.conditions[?(@.type==\"{type_}\")].{field}");
        Self::new(name, "string", &path)
    }

    pub fn age() -> Self {
        Self::new("Age", "date", ".metadata.creationTimestamp")
    }

    /// Shows the column with `-o wide` only.
    pub fn wide(mut self) -> Self {
        self.0.priority = Some(1);
        self
    }
}
