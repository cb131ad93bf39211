//! What a checkpoint is and what fits, decided before a weight is read: the model is loaded onto a
//! device that only counts bytes.

mod counter;
mod fit;
mod survey;

pub use counter::Counts;
pub use fit::{Hardware, Memory, Plan, RankPlan, Wishes};
pub use survey::{Entry, Survey};
