//! The custom resources. Each keeps the API group of the tool that it replaces.

#![expect(clippy::duplicated_attributes, reason = "printer columns repeat their types")]

pub mod cache;

/// The schema of a list of conditions, keyed by type.
fn conditions_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut item = generator.subschema_for::<crate::conditions::Condition>();
    // The inherited descriptions are long, and the same for every kind.
    item.remove("description");
    if let Some(fields) = item.get_mut("properties").and_then(|fields| fields.as_object_mut()) {
        fields
            .values_mut()
            .filter_map(|field| field.as_object_mut())
            .for_each(|field| drop(field.remove("description")));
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
