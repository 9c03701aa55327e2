//! Everything that is done to one target cluster: connect, check, apply, prune, and judge health.
//!
//! Nothing here knows of waves or intervals. What it must know of other targets and resources, it
//! asks through [`OtherOwners`] and [`Claimants`].

mod adopt;
mod api;
mod apply;
mod check;
mod claims;
mod compare;
mod connect;
mod desired;
mod expressions;
mod health;
pub mod inventory;
mod kubeconfig;
mod locate;
mod mend;
mod ownership;
mod permissions;
mod pods;
mod prune;
pub mod reference;
mod refusal;
mod repeats;
mod replace;
mod write;

pub use self::{
    api::Cluster,
    apply::{Session, Unhealthy},
    check::prerequisites,
    claims::{Claim, Claimants, Evidence, Guard, Purpose, Wanted},
    compare::Fingerprint,
    connect::{Connect, Connector},
    desired::body as desired_body,
    expressions::Expressions,
    locate::{Placed, locate_all},
    ownership::{OtherOwners, conflict_phrase, is_prunable},
    permissions::Permissions,
    prune::{Pruned, forget, prune},
    refusal::Refusal,
    write::{Answer, Known, Mode, WriteOptions, Writer},
};
