//! The pull side of the OCI distribution protocol, as the image cache and its proxy speak it.
//!
//! A [`Server`] reads each request into a [`Pull`], and asks a [`Source`] for the answer. A
//! [`Relay`] is a source that asks another server, and a [`Chain`] tries one source after another.
//!
//! The HTTP/1.1 here is our own, over `httparse`, and takes no request with a body. hyper owns its
//! socket, so it can neither `sendfile` nor `splice`, and would copy every layer twice more.
//!
//! This crate is internal to kuik. Its interface may change in any release.

mod chain;
pub mod file;
#[cfg(test)]
mod fuzz;
mod head;
mod pull;
mod range;
mod refusal;
mod relay;
mod reply;
mod server;
mod source;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod wire;

pub use chain::Chain;
pub use oci_spec::distribution::ErrorCode;
pub use pull::{Pull, Wanted};
pub use range::Part;
pub use refusal::Refusal;
pub use relay::{Dial, Relay, Security};
pub use reply::{Body, Piece, Reply};
pub use server::Server;
pub use source::{Answer, Failure, Source, ask};
pub use wire::Wire;
