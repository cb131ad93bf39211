//! What fits, decided before a weight is read: the model is loaded onto a device that only counts bytes.

mod counter;
mod fit;

pub use fit::{Hardware, Memory, Plan, RankPlan, Wishes};
