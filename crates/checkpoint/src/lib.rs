//! Finds a model's files, reads their headers, and turns each stored format into a `Weight`.

mod activations;
mod adapter;
mod checkpoint;
mod config;
mod containers;
mod declared;
mod dummy;
mod export;
mod file;
mod folder;
mod formats;
mod gguf;
mod http;
mod hub;
mod on_load;
mod patterns;
mod redact;
mod settings;
mod tensor;

pub use activations::AsDeclared;
pub use adapter::{Adapter, LowRank};
pub use checkpoint::Checkpoint;
pub use config::{Config, Field, count_json_values, decode_text, parse_json};
pub use declared::Declared;
pub use dummy::Dummy;
pub use export::{Companions, Export, Scheme};
pub use folder::{Folder, is_part_folder};
pub use http::{Origin, http_client, parse_url, proxy_for, resolve_location};
pub use hub::{HubSettings, Progress, dataset_files};
pub use on_load::{OnLoad, Quantization};
pub use redact::redact;
