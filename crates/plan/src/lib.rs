//! Model inspection and memory planning, before any weight is read. In place of vLLM's profiling
//! run, the model is loaded onto a device that only counts bytes.

mod check;
pub mod device;
mod diagnostics;
mod draft_head;
mod expert_parallel;
mod generation_config;
mod inventory;
mod memory_plan;
mod model;
mod multimodal;
mod overrides;
mod planner;
pub mod pooling;
mod profile;
mod quantization;
mod resolved_config;
mod shapes;
mod suppression;
mod text_processor;
mod unused_tensors;
pub mod validation;

pub use check::{Check, describe};
pub use diagnostics::{Diagnostics, Severity};
pub use generation_config::GenerationDefaults;
pub use inventory::{InventoryEntry, TensorInventory};
pub use memory_plan::{Hardware, Memory, Plan, RankPlan};
pub use model::{Model, tokenizer_folder};
pub use multimodal::MultimodalProcessor;
pub use planner::{DraftPlan, Host, PlanReport, Planner, plan, plan_before_exit};
pub use profile::MemoryProfile;
pub use resolved_config::{CacheConfig, ResolvedConfig};
pub use shapes::Shapes;
pub use suppression::{BadWord, Suppression};
pub use text_processor::TextProcessor;
