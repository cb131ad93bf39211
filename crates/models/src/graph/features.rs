//! What a graph asks of a back end, beyond what all of them have.

use std::collections::BTreeSet;

use ops::{Activation, DeltaGates, Epilogue, Feature, RopeStyle, RowwiseOp, ScoringFunc};

use super::{Attention, Graph, Moe, Op, Recurrent};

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
        Op::RotateHeads { rotation, .. } if rotation.style != RopeStyle::Neox => {
            vec![Some(Feature::CompressedKv)]
        }
        Op::RotateHeads { .. } | Op::Compress(_) | Op::SelectKeys(_) => {
            vec![Some(Feature::SparseAttention)]
        }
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

fn of_attention(attention: &Attention) -> Vec<Option<Feature>> {
    let options = &attention.options;
    vec![
        attention.alibi_slopes.as_ref().map(|_| Feature::Alibi),
        attention.compressed_cache.map(|_| Feature::CompressedKv),
        options.chunk_size.map(|_| Feature::ChunkedAttention),
        options.query_scale.map(|_| Feature::QueryScale),
        options.norms_after_rope.then_some(Feature::NormsAfterRope),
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
