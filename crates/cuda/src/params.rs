//! Kernel parameters and constants. They are declared only here, and their C declarations are
//! generated.

use bytemuck::{Pod, Zeroable};
use ops::{Float, Norm, NormKind};

use crate::Cuda;

/// A device pointer. Zero is null.
pub type Address = u64;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*
        const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// Declares structs for both Rust and C. `= "..."` overrides a field's C declaration, with `@`
/// standing for its name.
macro_rules! structures {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty $(= $c:literal)?,)* }
    )*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $kind,)* }
        )*
        const STRUCTURES: &[CStruct] = &[$(CStruct {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(CField {
                name: stringify!($field),
                declaration: [$($c,)? concat!(stringify!($kind), " @")][0],
            }),*],
        }),*];
    };
}

struct CStruct {
    name: &'static str,
    size: usize,
    fields: &'static [CField],
}

struct CField {
    name: &'static str,
    declaration: &'static str,
}

constants! {
    TYPE_F32 = 0;
    TYPE_F16 = 1;
    TYPE_BF16 = 2;
    TYPE_FP8 = 3;
    TYPE_I8 = 4;
    TYPE_I32 = 5;
    TYPE_E8M0 = 6;
    FORM_DENSE = 0;
    FORM_AFFINE = 1;
    FORM_CODEBOOK = 2;
    FORM_FP8 = 3;
    FORM_BINARY = 4;
    NORM_NONE = 0;
    NORM_RMS = 1;
    NORM_GEMMA_RMS = 2;
    NORM_LAYER = 3;
    ACTIVATION_SILU = 0;
    ACTIVATION_GELU = 1;
    ACTIVATION_GELU_TANH = 2;
    ACTIVATION_RELU = 3;
    ACTIVATION_SIGMOID = 4;
    ACTIVATION_SWIGLU_OAI = 5;
    ACTIVATION_RELU_SQUARED = 6;
    ACTIVATION_SILU_CLAMPED = 7;
    ACTIVATION_SWIGLU_STEP = 8;
    SCORING_SOFTMAX = 0;
    SCORING_SIGMOID = 1;
    SCORING_SQRT_SOFTPLUS = 2;
    EPILOGUE_PLAIN = 0;
    EPILOGUE_ADD = 1;
    EPILOGUE_ACTIVATE = 2;
    EPILOGUE_GATE = 3;
    EPILOGUE_SOFT_CAP = 4;
    /// The up projection of a gated layer whose two weights cannot share a launch.
    EPILOGUE_MULTIPLY = 5;
    EPILOGUE_SCALE = 6;
    ZERO_PER_GROUP = 256;
    SUPERBLOCK_INPUTS = ops::Superblock::INPUTS as u32;
    NO_ROW = u32::MAX;
    NO_TOKEN = u32::MAX;
    PENDING = ops::PENDING;
    /// A packed weight's codes start at this offset, after its header.
    HEADER_BYTES = 256;
    ROW_THREADS = 256;
    SAMPLE_THREADS = 512;
    SKINNY_THREADS = 256;
    /// Tokens per block of the skinny GEMM.
    SKINNY_M = 16;
    /// Weight rows and tokens per block of the tiled GEMM.
    TILE_N = 128;
    TILE_M = 64;
    REDUCE_BLOCK_OUTPUTS = 1024;
    MAX_FLASH_HEAD_DIM = 256;
    MAX_STREAMS = ops::MAX_STREAMS as u32;
    /// The channels in one cell of Mamba's or a convolution's state.
    CELL_CHANNELS = 16;
    MAMBA_THREADS = 4 * CELL_CHANNELS;
    CONV_THREADS = 128;
    INDEX_THREADS = 128;
    /// The entries that one warp of the lightning indexer scores.
    WARP_ENTRIES = 64;
}

structures! {
    /// A row-major matrix in device memory.
    View {
        values: Address = "u8* @",
        stride: u32,
        /// 1 for bf16, and 0 for f32.
        is_bf16: u32,
    }
    NormParams {
        weight: Address = "const float* @",
        bias: Address = "const float* @",
        epsilon: f32,
        kind: u32,
    }
    /// The header of a packed weight. Section offsets are relative to the header, so that an
    /// offloaded weight can be copied anywhere.
    WeightHeader {
        scales: u64,
        offsets: u64,
        zeros: u64,
        /// The lower level, where scales have two.
        integers: u64,
        order: u64,
        input_scale: u64,
        bias: Address = "const float* @",
        outputs: u32,
        inputs: u32,
        column: u32,
        row_bytes: u32,
        groups: u32,
        lead: u32,
        /// Of its outputs, with their bias.
        multiplier: f32,
        /// Where the high bits of the codes begin in a row.
        high_plane: u32,
        levels: [f32; 16] = "float @[16]",
    }
    CopyRowsParams {
        from: View,
        to: View,
        norm: NormParams,
        from_rows: Address = "const u32* @",
        to_rows: Address = "const u32* @",
        columns: u32,
        rows_per_output: u32,
        accumulates: u64,
        factor: Address = "const float* @",
    }
    PrepareInputParams {
        from: View,
        norm: NormParams,
        matrix: Address = "const WeightHeader* @",
        /// For MoE: each slot's source row and expert, and two weights per expert.
        rows: Address = "const u32* @",
        expert_ids: Address = "const u32* @",
        expert_weights: Address = "const WeightHeader* const* @",
        to: Address = "u8* @",
        scales: Address = "float* @",
        stride: u32,
        dtype: u32,
    }
    EpilogueParams {
        out: View,
        addend: View,
        addend_rows: Address = "const u32* @",
        columns: u32,
        kind: u32,
        activation: u32,
        /// The soft cap, or the limit of a clamped SwiGLU.
        limit: f32,
        alpha: f32,
        clamps_up: u32,
    }
    /// Consecutive slots of one expert.
    ExpertTile {
        expert: u32,
        first_slot: u32,
        rows: u32,
    }
    GemmParams {
        epilogue: EpilogueParams,
        parts: [Address; 3] = "const WeightHeader* @[3]",
        /// For a grouped GEMM, in place of `parts`.
        expert_tiles: Address = "const ExpertTile* @",
        expert_weights: Address = "const WeightHeader* const* @",
        inputs: Address = "const u16* @",
        partials: Address = "u8* @",
        token_scales: Address = "const float* @",
        stride: u32,
        rows: u32,
        part_count: u32,
        splits: u32,
        partial_stride: u32,
        partial_type: u32,
    }
    EmbedParams {
        out: View,
        table: Address = "const WeightHeader* @",
        ids: Address = "const u32* @",
        sampled_ids: Address = "const u32* @",
        scale: f32,
        padding: u32,
    }
    RopePosition {
        coordinates: [u32; 3] = "u32 @[3]",
        stretch: f32,
        is_long: u32,
    }
    /// What gives each row its rotary angles.
    RopeTable {
        positions: Address = "const RopePosition* @",
        /// The default frequencies, and then LongRoPE's long ones if there are any.
        frequencies: Address = "const float* @",
        axes: Address = "const u32* @",
        pairs: u32,
        magnitude: f32,
    }
    RopeParams {
        out: View,
        rope: RopeTable,
    }
    RotateHeadsParams {
        x: View,
        cos_sin: View,
        heads: u32,
        head_dim: u32,
        pairs: u32,
        /// -1 to undo a rotation, and otherwise 1.
        direction: f32,
    }
    GateHeadsParams {
        x: View,
        gates: View,
        columns: u32,
        head_dim: u32,
    }
    MixStreamsParams {
        x: View,
        /// Its stride is 0 if all tokens have the same.
        weights: View,
        out: View,
        width: u32,
        inputs: u32,
        outputs: u32,
        accumulates: u32,
    }
    AllGatherParams {
        tensor: View,
        shards: View,
        starts: Address = "const u32* @",
        rank: u32,
        unpacks: u32,
    }
    MoeParams {
        logits: View,
        expert_outputs: View,
        out: View,
        topk_ids: Address = "u32* @",
        topk_weights: Address = "float* @",
        slots: Address = "u32* @",
        sorted_token_ids: Address = "u32* @",
        sorted_expert_ids: Address = "u32* @",
        tiles: Address = "ExpertTile* @",
        tokens: u32,
        columns: u32,
        num_experts: u32,
        top_k: u32,
        tile_rows: u32,
        max_tiles: u32,
        renormalize: u32,
        scoring_func: u32,
        correction_bias: Address = "const float* @",
        expert_scales: Address = "const float* @",
        n_group: u32,
        topk_group: u32,
        scored_experts: u32,
        padding: u32,
    }
    /// One layer's pages in the KV cache, and this rank's heads.
    KvCacheView {
        base: Address = "u8* @",
        block_bytes: u64,
        key_scale: Address = "const float* @",
        value_scale: Address = "const float* @",
        heads: u32,
        first_query: u32,
        end_query: u32,
        padding: u32,
    }
    CacheKvParams {
        qkv: View,
        cos_sin: View,
        cache: KvCacheView,
        query_norm: NormParams,
        key_norm: NormParams,
        value_norm: NormParams,
        slot_mapping: Address = "const u32* @",
        /// What each row's queries are multiplied by, if anything.
        query_scales: Address = "const float* @",
        key_column: u32,
        value_column: u32,
        pairs: u32,
        /// 2 to cache keys and values, 1 for MLA's latent, and 0 if the layer shares another's KV.
        kv_parts: u32,
        /// The dimensions of MLA's key that come before those that are normed.
        mla_rope_dim: u32,
        padding: u32,
    }
    /// The queries of one attention block.
    QueryTile {
        /// From `first_page` on.
        block_table: Address = "const u32* @",
        first_page: u32,
        /// The slice's first row and position.
        row: u32,
        start: u32,
        bidirectional_len: u32,
        first_query: u32,
        queries: u32,
    }
    /// An indexer's choice of keys. See [`ops::Selection`].
    SelectionView {
        /// Null for dense attention.
        blocks: Address = "const float* @",
        stride: u32,
        len: u32,
        block_size: u32,
        heads_per_group: u32,
        first_sparse_position: u64,
    }
    AttentionParams {
        qkv: View,
        out: View,
        cache: KvCacheView,
        selection: SelectionView,
        tiles: Address = "const QueryTile* @",
        partials: Address = "float* @",
        sinks: Address = "const float* @",
        first_head: u32,
        queries_per_kv: u32,
        window: u32,
        splits: u32,
        scale: f32,
        soft_cap: f32,
    }
    TokenContext {
        /// From `first_page` on.
        block_table: Address = "const u32* @",
        first_page: u32,
        position: u32,
    }
    /// One layer's entries in the cache, and each row's place among them.
    EntriesView {
        tokens: Address = "const TokenContext* @",
        base: Address = "u8* @",
        block_bytes: u64,
        entry_bytes: u32,
        tokens_per_entry: u32,
    }
    CompressParams {
        x: View,
        entries: EntriesView,
        /// Its `base` is null if each token is an entry.
        window: EntriesView,
        norm: NormParams,
        rope: RopeTable,
        position_bias: Address = "const float* @",
        columns: u32,
        padding: u32,
    }
    IndexerParams {
        queries: View,
        /// Null if all heads count alike.
        weights: View,
        out: View,
        entries: EntriesView,
        /// `[rows, groups, score_stride]`.
        scores: Address = "float* @",
        score_stride: u32,
        num_heads: u32,
        groups: u32,
        top_k: u32,
        block_entries: u32,
        local_blocks: u32,
        selects_tail: u32,
        padding: u32,
    }
    /// One slice of a recurrent layer's batch. A state is the list of blocks that hold this layer's
    /// cells.
    RecurrentSlice {
        initial_state: Address = "const u32* @",
        /// For each state checkpoint, its token count and then its state.
        checkpoints: Address = "const u32* @",
        checkpoint_count: u32,
        row: u32,
        tokens: u32,
        padding: u32,
    }
    /// One layer's cells in the cache, and each slice's states.
    StateView {
        slices: Address = "const RecurrentSlice* @",
        base: Address = "u8* @",
        cell_stride: u64,
        block_bytes: u64,
        /// This rank's first cell, within the first of a state's blocks.
        first_cell: u32,
        cells_per_block: u32,
        state_blocks: u32,
        first_head: u32,
    }
    GatedDeltaNetParams {
        projected: View,
        out: View,
        states: StateView,
        norm: NormParams,
        conv_weight: Address = "const float* @",
        decay_rate: Address = "const float* @",
        dt_bias: Address = "const float* @",
        key_heads: u32,
        value_heads: u32,
        has_sigmoid_gate: u32,
        max_beta: f32,
        has_lower_bound: u32,
        lower_bound: f32,
    }
    Mamba2Params {
        projected: View,
        out: View,
        states: StateView,
        conv_weight: Address = "const float* @",
        conv_bias: Address = "const float* @",
        decay_rate: Address = "const float* @",
        dt_bias: Address = "const float* @",
        skip: Address = "const float* @",
        num_heads: u32,
        n_groups: u32,
        min_dt: f32,
        max_dt: f32,
        is_gated: u64,
    }
    MambaParams {
        x: View,
        dt: View,
        bc: View,
        out: View,
        states: StateView,
        decay_rate: Address = "const float* @",
        skip: Address = "const float* @",
        channels: u32,
        padding: u32,
    }
    Conv1dParams {
        x: View,
        out: View,
        states: StateView,
        weight: Address = "const float* @",
        bias: Address = "const float* @",
        channels: u32,
        /// The end of this rank's.
        end_channel: u32,
        chunk_tokens: u32,
        padding: u32,
    }
    /// A token's logit bias and penalties.
    LogitEdit {
        token: u32,
        bias: f32,
        is_seen: u32,
        penalty: f32,
    }
    /// The sampler's output for one row. Its top logprobs follow it in memory.
    SampledToken {
        token: u32,
        logprob: f32,
        rank: u32,
        num_top_logprobs: u32,
    }
    TopLogprob {
        token: u32,
        logprob: f32,
    }
    SamplingRow {
        mask: Address = "const u32* @",
        edits: Address = "const LogitEdit* @",
        output: Address = "SampledToken* @",
        uniform: f64,
        edit_count: u32,
        given_token: u32,
        temperature: f32,
        min_p: f32,
        top_k: u32,
        top_p: f32,
        repetition_penalty: f32,
        num_top_logprobs: u32,
        wants_logprobs: u64,
    }
    SampleParams {
        logits: View,
        rows: Address = "const SamplingRow* @",
        edited_logits: Address = "float* @",
        sampled_ids: Address = "u32* @",
        vocab_size: u32,
        padding: u32,
    }
}

/// The C source for all of the above.
pub fn declarations() -> String {
    let mut text = String::from("typedef float f32;\ntypedef double f64;\n");
    for (name, value) in CONSTANTS {
        text += &format!("#define {name} {value}u\n");
    }
    for CStruct { name, size, fields } in STRUCTURES {
        let fields: String = fields
            .iter()
            .map(|field| field.declaration.replace('@', field.name) + "; ")
            .collect();
        text += &format!(
            "struct {name} {{ {fields}}};\nstatic_assert(sizeof({name}) == {size}, \"\");\n"
        );
    }
    text
}

pub fn dtype_of(float: Float) -> u32 {
    match float {
        Float::F32 => TYPE_F32,
        Float::F16 => TYPE_F16,
        Float::Bf16 => TYPE_BF16,
        Float::E4m3 => TYPE_FP8,
        Float::E8m0 => TYPE_E8M0,
    }
}

pub fn dtype_bytes(dtype: u32) -> usize {
    match dtype {
        TYPE_F32 | TYPE_I32 => 4,
        TYPE_F16 | TYPE_BF16 => 2,
        _ => 1,
    }
}

impl NormParams {
    pub fn new(norm: Option<&Norm<Cuda>>) -> Self {
        let Some(norm) = norm else {
            return Self::default();
        };
        Self {
            weight: norm.weight.address,
            bias: norm.bias.as_ref().map_or(0, |bias| bias.address),
            epsilon: norm.epsilon,
            kind: match norm.kind {
                NormKind::Rms => NORM_RMS,
                NormKind::GemmaRms => NORM_GEMMA_RMS,
                NormKind::Layer => NORM_LAYER,
            },
        }
    }
}

impl View {
    pub fn value_bytes(self) -> usize {
        if self.is_bf16 == 0 { 4 } else { 2 }
    }

    pub fn skip_columns(self, columns: usize) -> Self {
        Self {
            values: self.values + (columns * self.value_bytes()) as u64,
            ..self
        }
    }

    pub fn skip_rows(self, rows: usize) -> Self {
        Self {
            values: self.values + (rows * self.stride as usize * self.value_bytes()) as u64,
            ..self
        }
    }
}
