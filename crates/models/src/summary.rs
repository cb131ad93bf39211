//! The line that describes a model in `plan`, `check` and the log.

use std::fmt;

use ops::{Heads, KvSource};

use crate::Architecture;
use crate::graph::Op;

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let graph = &self.graph;
        write!(
            f,
            "{}, {} layers of {}",
            self.family,
            self.num_layers(),
            self.hidden_size()
        )?;
        if let Some(attention) = graph.attentions().next() {
            let Heads { query, kv, dim } = attention.heads;
            match attention.kv_source {
                KvSource::Mla => write!(f, ", {query} heads on a latent of {dim}")?,
                _ => write!(f, ", {query} heads of {dim} ({kv} KV)")?,
            }
        }
        let recurrent = self.recurrent_states().count();
        if recurrent > 0 {
            write!(f, ", {recurrent} layers are recurrent")?;
        }
        let sharing = graph
            .attentions()
            .filter(|attention| attention.kv_source == KvSource::Shared)
            .count();
        if sharing > 0 {
            write!(f, ", {sharing} layers share KV")?;
        }
        for node in &graph.nodes {
            if let Op::Moe(moe) = &node.op {
                write!(f, ", {} of {} experts", moe.top_k, moe.experts.count)?;
                break;
            }
        }
        let windows = Vec::from_iter(
            graph
                .attentions()
                .filter(|attention| attention.options.chunk_size.is_none())
                .filter_map(|attention| attention.sliding_window),
        );
        if let Some(window) = windows.first() {
            write!(f, ", a window of {window} in {}", layers(windows.len()))?;
        }
        let chunk_sizes = Vec::from_iter(
            graph
                .attentions()
                .filter_map(|attention| attention.options.chunk_size),
        );
        if let Some(size) = chunk_sizes.first() {
            write!(f, ", chunks of {size} in {}", layers(chunk_sizes.len()))?;
        }
        let sparse = graph
            .attentions()
            .filter(|attention| attention.options.selection.is_some())
            .count();
        if sparse > 0 {
            write!(f, ", sparse attention in {}", layers(sparse))?;
        }
        if let Some(vision) = &self.vision {
            let layers = vision.graph.layers.len();
            write!(
                f,
                ", a vision tower of {layers} layers of {}",
                vision.hidden_size()
            )?;
        }
        if self.draft_head.is_some() {
            write!(f, ", a draft head")?;
        }
        Ok(())
    }
}

fn layers(count: usize) -> String {
    format!("{count} {}", if count == 1 { "layer" } else { "layers" })
}
