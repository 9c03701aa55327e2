//! Builds each role from its parts. Only `main` imports this, and only this reads the flags.

pub mod controller;
mod gauges;
mod open_store;
mod protection;
pub mod proxy;
mod proxy_peers;
pub mod router;
