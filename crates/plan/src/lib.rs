//! What a checkpoint is and what fits, decided before a weight is read: the model is loaded onto a
//! device that only counts bytes.

mod check;
pub mod device;
mod diagnostics;
mod fit;
mod generation_config;
mod inventory;
mod model;
mod multimodal;
mod overrides;
mod planner;
pub mod pooling;
mod profile;
mod quantization;
mod suppression;
mod text_processor;
mod unused_tensors;
pub mod validation;

pub use check::{Check, describe};
pub use diagnostics::{Diagnostics, Severity};
pub use fit::{CacheConfig, Hardware, Memory, Plan, RankPlan};
pub use generation_config::GenerationDefaults;
pub use inventory::{InventoryEntry, TensorInventory};
pub use model::{Model, tokenizer_folder};
pub use multimodal::MultimodalProcessor;
pub use planner::{DraftPlan, Host, PlanReport, Planner, plan};
pub use profile::MemoryProfile;
pub use suppression::{BadWord, Suppression};
pub use text_processor::TextProcessor;
