//! What a graph asks of a back end, beyond what all of them have.

use std::collections::BTreeSet;

use ops::{Activation, DeltaGates, Epilogue, Feature, RopeStyle, RowwiseOp, ScoringFunc};

use super::{Attention, Compressor, Graph, Ids, Moe, Op, Recurrent};

impl Graph {
    pub fn features(&self) -> BTreeSet<Feature> {
        self.nodes
            .iter()
            .flat_map(|node| of_op(&node.op))
            .flatten()
            .collect()
    }
}

fn of_op(op: &Op) -> Vec<Option<Feature>> {
    match op {
        Op::Embed {
            ids: Ids::TokensBelow { .. },
            ..
        } => vec![Some(Feature::PartialEmbeddings)],
        Op::EmbedNgrams { .. } => vec![Some(Feature::NgramEmbeddings)],
        Op::Linear(gemm) => {
            let mut scales = gemm
                .segments()
                .iter()
                .map(|segment| segment.weight.linear.scale);
            vec![
                of_epilogue(gemm.epilogue),
                scales
                    .any(|scale| scale != 1.0)
                    .then_some(Feature::ScaledProjections),
            ]
        }
        Op::Rowwise(op) => vec![Some(match **op {
            RowwiseOp::GateHeads => Feature::HeadGates,
            RowwiseOp::Clamp(_) => Feature::ClipQkv,
            RowwiseOp::Xielu { .. } => Feature::Xielu,
            RowwiseOp::ScaleColumns(_) | RowwiseOp::GaussianTopk { .. } | RowwiseOp::MatchRms => {
                Feature::AltUp
            }
            RowwiseOp::HyperConnection { .. } => Feature::HyperConnections,
            RowwiseOp::StreamAgreement { .. } => Feature::NgramEmbeddings,
        })],
        Op::MixStreams(_) => vec![Some(Feature::StreamMix)],
        Op::RotateHeads { rotation, .. } => {
            vec![
                Some(Feature::SparseAttention),
                of_rope_style(rotation.style),
            ]
        }
        Op::Compress(compressor) => of_compressor(compressor),
        Op::SelectKeys(_) => vec![Some(Feature::SparseAttention)],
        Op::Attention { attention, .. } => of_attention(attention),
        Op::Recurrent { mixer, .. } => vec![of_recurrent(mixer)],
        Op::Moe(moe) => of_moe(moe),
        Op::Embed { .. }
        | Op::ScatterMmEmbeddings
        | Op::Norm { .. }
        | Op::NormColumns(_)
        | Op::Add
        | Op::Scale(_)
        | Op::SelectRows
        | Op::SelectColumns { .. } => Vec::new(),
    }
}

fn of_epilogue(epilogue: Epilogue) -> Option<Feature> {
    let (Epilogue::Activate(activation) | Epilogue::Gate(activation) | Epilogue::Scale(activation)) =
        epilogue
    else {
        return None;
    };
    match activation {
        Activation::Identity => Some(Feature::AltUp),
        Activation::Softplus => Some(Feature::SoftplusGates),
        Activation::SiluClamped { .. } | Activation::SwigluStep { .. } => {
            Some(Feature::ClampedSwiglu)
        }
        _ => None,
    }
}

fn of_rope_style(style: RopeStyle) -> Option<Feature> {
    match style {
        RopeStyle::Neox => None,
        RopeStyle::TrailingInterleaved => Some(Feature::CompressedKv),
    }
}

fn of_compressor(compressor: &Compressor) -> Vec<Option<Feature>> {
    let overlaps = compressor
        .pooling
        .as_ref()
        .is_some_and(|pooling| pooling.overlaps);
    vec![
        Some(Feature::SparseAttention),
        overlaps.then_some(Feature::CompressedKv),
        of_rope_style(compressor.rope_style),
    ]
}

fn of_attention(attention: &Attention) -> Vec<Option<Feature>> {
    let options = &attention.options;
    vec![
        attention.alibi_slopes.as_ref().map(|_| Feature::Alibi),
        attention.compressed_cache.map(|_| Feature::CompressedKv),
        options.chunk_size.map(|_| Feature::ChunkedAttention),
        options.query_scale.map(|_| Feature::QueryScale),
        options.norms_after_rope.then_some(Feature::NormsAfterRope),
        of_rope_style(options.rope_style),
        options.v_head_dim.map(|_| Feature::NarrowValues),
        options.selection.map(|_| Feature::SparseAttention),
    ]
}

fn of_recurrent(mixer: &Recurrent) -> Option<Feature> {
    match mixer {
        Recurrent::GatedDeltaNet { heads, .. } if heads.decays_by_channel => {
            Some(Feature::KimiDeltaAttention)
        }
        Recurrent::GatedDeltaNet { gates, .. } => {
            (*gates != DeltaGates::default()).then_some(Feature::DeltaNetOptions)
        }
        Recurrent::Mamba { .. } => Some(Feature::Mamba),
        Recurrent::Mamba2 { .. } => Some(Feature::Mamba2),
        Recurrent::ShortConv { .. } => Some(Feature::ShortConv),
        Recurrent::CausalConv1d { .. } => Some(Feature::CausalConv1d),
    }
}

fn of_moe(moe: &Moe) -> Vec<Option<Feature>> {
    let routing = &moe.routing;
    let is_plain = match routing.scoring_func {
        ScoringFunc::Softmax => routing.correction_bias.is_none() && routing.groups.is_none(),
        ScoringFunc::Sigmoid => routing.correction_bias.is_some(),
        ScoringFunc::SqrtSoftplus => false,
    };
    vec![
        of_epilogue(moe.experts.epilogue()),
        (!is_plain).then_some(Feature::RoutingOptions),
        routing.hash_table.as_ref().map(|_| Feature::HashRouting),
        routing
            .weights_input
            .then_some(Feature::RouterWeightOnInput),
    ]
}
