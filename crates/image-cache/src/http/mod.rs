//! The pull side of the OCI distribution protocol, as both the cache and the proxy speak it.
//!
//! The HTTP/1.1 here is our own, over `httparse`, and takes no request with a body. hyper owns its socket, so it can
//! neither `sendfile` nor `splice`, and every byte of a layer would be copied twice more.

pub mod range;
pub mod reply;
pub mod route;
pub mod server;
pub mod wire;
