//! Finds a model's files, reads their headers, and turns each stored format into a `Weight`.

mod activations;
mod adapter;
mod checkpoint;
mod config;
mod containers;
mod declared;
mod dummy;
mod encoding;
mod export;
mod file;
mod fim;
mod folder;
mod formats;
mod gguf;
mod http;
mod hub;
mod json;
mod mistral;
mod mlx;
mod on_load;
mod patterns;
mod redact;
mod renames;
mod settings;
mod tensor;
mod tokenizer;

pub use activations::AsDeclared;
pub use adapter::{Adapter, LowRank};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use declared::Declared;
pub use dummy::Dummy;
pub use encoding::decode_text;
pub use export::{Companions, Export, Scheme};
pub use fim::FimToken;
pub use folder::{Folder, Formats, is_part_folder};
pub use http::{HttpOrigin, HttpUrl, http_client, proxy_for};
pub use hub::{HubSettings, Progress, dataset_files, expand_home};
pub use json::{count_json_values, parse_counted_json, parse_json};
pub use mistral::Layout;
pub use on_load::{OnLoad, Quantization};
pub use redact::redact;
pub use tokenizer::{
    EXTRA_TOKEN_KEYS, MistralChat, SPECIAL_TOKEN_KEYS, TokenizerMode, TokenizerSource,
    is_vocabulary_file,
};
