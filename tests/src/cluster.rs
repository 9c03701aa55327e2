use anyhow::Result;
use kuik_core::Digest;

use crate::{api::Api, image::Image};

/// What a scenario needs of a cluster that has kuik installed, whoever provides it.
#[expect(async_fn_in_trait, reason = "scenarios are not sent between threads")]
pub trait Cluster {
    /// The administrator's access.
    fn api(&self) -> &Api;

    /// The names of at least two nodes that run pods.
    fn nodes(&self) -> Vec<String>;

    /// Pushes `path:tag` to the upstream registry, and gives the name that pods know it by.
    async fn push(&self, name: &str, image: &Image) -> Result<String>;

    /// Like [`Self::push`], with a new image that the nodes can run. Gives its digest too.
    async fn push_runnable(&self, name: &str) -> Result<(String, Digest)>;

    /// Kills the upstream registry, or brings it back.
    async fn set_outage(&self, down: bool) -> Result<()>;
}
