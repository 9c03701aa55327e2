//! The parts that every kuik controller needs. A binary wires together the ones that it uses.
//!
//! A controller keeps what it needs of the cluster in [watch caches](watch). A change there puts a
//! key on a [queue]. While the process holds its [lease], each key gets a pass, which reads the
//! caches, decides, and [writes](write) what differs.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use controller_kit::{
//!     Controller, Process,
//!     flags::ControllerFlags,
//!     queue::{Action, Passes, Queue},
//!     watch::{Cache, Key},
//! };
//! use k8s_openapi::api::core::v1::ConfigMap;
//!
//! struct Greeter {
//!     process: Process,
//!     maps: Cache<ConfigMap>,
//!     queue: Queue<Key>,
//! }
//!
//! impl Controller for Greeter {
//!     async fn synced(&self) {
//!         self.maps.synced().await;
//!     }
//!
//!     async fn lead(self: &Arc<Self>) {
//!         let passes = Passes { queue: "greeter", at_once: 8 };
//!         let greet = async |key: Key| {
//!             println!("hello, {key}");
//!             Ok(Action::await_change())
//!         };
//!         self.queue.work(&self.process, passes, || self.maps.keys(), greet).await;
//!     }
//! }
//!
//! #[derive(clap::Parser)]
//! struct Flags {
//!     #[command(flatten)]
//!     common: ControllerFlags,
//! }
//!
//! let flags: Flags = controller_kit::flags::parse();
//! controller_kit::run_controller("greeter", &flags.common, async |process| {
//!     let maps = Cache::default();
//!     let queue = Queue::default();
//!     let on_change = queue.clone();
//!     maps.on_change(move |key, _, _| on_change.push(key.clone()));
//!     maps.watch(&process, Some);
//!     Ok(Arc::new(Greeter { process, maps, queue }))
//! })?;
//! # anyhow::Ok(())
//! ```

mod admin;
mod controller;
mod deadline;
mod error;
pub mod events;
pub mod flags;
mod health;
mod keyed_semaphore;
mod kubeconfig;
pub mod lease;
pub mod memo;
pub mod metrics;
mod pass_limit;
mod process;
pub mod queue;
mod runtime;
pub mod secrets;
pub mod server;
mod telemetry;
pub mod testing;
pub mod watch;
mod weak_map;
pub mod write;

pub use controller::{Controller, run_controller};
pub use error::{describe, explain, has_code, if_found, is_rejection};
pub use health::{Gate, Health};
pub use keyed_semaphore::{KeyedSemaphore, Permit};
pub use kubeconfig::{client, client_with_deadline, config_of, load_config, load_own_config};
pub use pass_limit::PassLimit;
pub use process::Process;
pub use runtime::{API_REQUESTS_AT_ONCE, exit_code, run};
pub use weak_map::WeakMap;
