//! What the other controllers and the plugin may know of the image cache, without depending on it.
//! The cache uses the same code, so that they all agree.

pub mod cached_images;
pub mod pause;
pub mod peers;
pub mod registries;
pub mod route;
pub mod transfer;
