//! The custom resources. Each keeps the API group of the tool that it replaces.

pub mod cache;
mod column;
pub mod eraser;
pub mod failover;
pub mod flux;
pub mod peer;
pub mod pull_ahead;
pub mod rollout;
pub mod sync;
pub mod withdrawal;

use column::Column;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1;
pub use v1::CustomResourceDefinition as Definition;

/// The schema of a list of conditions, keyed by type.
fn conditions_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut item = generator.subschema_for::<crate::conditions::Condition>();
    // The inherited descriptions are long, and the same for every kind.
    item.remove("description");
    if let Some(fields) = item
        .get_mut("properties")
        .and_then(|fields| fields.as_object_mut())
    {
        for field in fields
            .values_mut()
            .filter_map(|field| field.as_object_mut())
        {
            field.remove("description");
        }
    }
    schemars::json_schema!({
        "type": "array",
        "items": item,
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    })
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// An object in the same namespace.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
pub struct NamedReference {
    /// Its name.
    pub name: String,
}

/// Serves an older version with the same schema, which needs no conversion.
fn also_served(mut definition: Definition, older: &str) -> Definition {
    let versions = &mut definition.spec.versions;
    if let Some(stored) = versions.first().cloned() {
        versions.push(v1::CustomResourceDefinitionVersion {
            deprecated: Some(true),
            deprecation_warning: Some(format!("{older} is deprecated: use {}", stored.name)),
            name: older.into(),
            storage: false,
            ..stored
        });
    }
    definition
}

/// A kind's definition. The replaced tools' schemas take an object without a spec, so ours do too.
fn definition_of<K: kube::CustomResourceExt>(columns: Vec<Column>) -> Definition {
    let mut definition = K::crd();
    if let Some(version) = definition.spec.versions.first_mut() {
        let columns = columns.into_iter().map(|column| column.0);
        version.additional_printer_columns = Some(columns.collect());
    }
    if let Some(schema) = root_schema(&mut definition) {
        schema.required = None;
    }
    definition
}

fn root_schema(definition: &mut Definition) -> Option<&mut v1::JSONSchemaProps> {
    definition
        .spec
        .versions
        .first_mut()?
        .schema
        .as_mut()?
        .open_api_v3_schema
        .as_mut()
}

fn root_field<'a>(
    definition: &'a mut Definition,
    name: &str,
) -> Option<&'a mut v1::JSONSchemaProps> {
    root_schema(definition)?.properties.as_mut()?.get_mut(name)
}
