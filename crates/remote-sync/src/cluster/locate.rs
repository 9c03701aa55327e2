//! Finds the place of each of a package's objects in one cluster.

use std::collections::BTreeSet;

use super::{
    api::{Cluster, Place},
    refusal::Refusal,
};
use crate::package::{Object, Release};

/// An object of the package, with its place in this cluster.
pub struct Placed<'a> {
    pub object: &'a Object,
    pub place: Place,
}

/// The objects that have a place in a cluster, and why the others have none.
#[derive(Default)]
pub struct Located<'a> {
    pub placed: Vec<Placed<'a>>,
    pub refused: Vec<(&'a Object, Refusal)>,
}

pub async fn locate_all<'a>(
    cluster: &mut Cluster,
    release: &Release,
    objects: Vec<&'a Object>,
) -> Located<'a> {
    let mut located = Located::default();
    let mut ids = BTreeSet::new();
    for object in objects {
        let refusal = match cluster.locate(&release.id(object), &object.version).await {
            Ok(Some(place)) if ids.insert(place.id.clone()) => {
                located.placed.push(Placed { object, place });
                continue;
            }
            Ok(Some(_)) => Refusal::Other("it is in the package twice".into()),
            Ok(None) => Refusal::NotServed(object.version.clone()),
            Err(error) => error.into(),
        };
        located.refused.push((object, refusal));
    }
    located
}
