//! The pull side of the OCI distribution protocol, as both the cache and the proxy speak it.

pub mod range;
pub mod reply;
pub mod route;
