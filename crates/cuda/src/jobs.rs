//! What the host tells kernels. Each constant and structure is declared here alone, and its C is
//! generated.

use bytemuck::{Pod, Zeroable};
use ops::Float;

/// In a GPU's memory. Zero is null.
pub type Address = u64;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*
        const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// A field's C declaration is its own type and name, unless one is given with `@` for the name.
macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty $(= $c:literal)?,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $kind,)* }
        )*
        const STRUCTURES: &[(&str, usize, &[(&str, &str)])] = &[$(
            (stringify!($name), size_of::<$name>(), &[$((stringify!($field), [$($c,)? concat!(stringify!($kind), " @")][0])),*])
        ),*];
    };
}

constants! {
    TYPE_F32 = 0; TYPE_F16 = 1; TYPE_BF16 = 2; TYPE_FP8 = 3; TYPE_I8 = 4; TYPE_I32 = 5;
    FORM_DENSE = 0; FORM_AFFINE = 1; FORM_CODEBOOK = 2; FORM_FP8 = 3;
    NORM_NONE = 0; NORM_RMS = 1; NORM_FROM_ONE = 2; NORM_LAYER = 3;
    ACTIVATION_SILU = 0; ACTIVATION_GELU = 1; ACTIVATION_GELU_TANH = 2; ACTIVATION_RELU = 3;
    ACTIVATION_SIGMOID = 4;
    ACTIVATION_CLAMPED = 5;
    ACTIVATION_RELU_SQUARED = 6;
    COMBINE_PLAIN = 0; COMBINE_ADD = 1; COMBINE_ACTIVATE = 2; COMBINE_GATE = 3; COMBINE_SOFT_CAP = 4;
    /// The second half of a gate whose two matrices cannot share a launch.
    COMBINE_MULTIPLY = 5;
    COMBINE_SCALE = 6;
    ZERO_PER_GROUP = 256;
    NO_ROW = u32::MAX;
    NO_TOKEN = u32::MAX;
    PENDING = ops::PENDING;
    /// A matrix's codes follow its header.
    HEADER_BYTES = 256;
    ROW_THREADS = 256;
    SAMPLE_THREADS = 512;
    FEW_THREADS = 256;
    FEW_TOKENS = 16;
    TILE_LINES = 128;
    TILE_TOKENS = 64;
    FINISH_OUTPUTS = 1024;
    WIDEST_TILED_HEAD = 256;
}

structures! {
    View {
        values: Address = "u8* @",
        stride: u32,
        /// Whether it holds bf16, and not f32.
        is_half: u32,
    }
    Norm {
        weight: Address = "const float* @",
        bias: Address = "const float* @",
        epsilon: f32,
        kind: u32,
    }
    /// The header of a packed weight. Its sections are found from its own address, so a copy of the
    /// whole works anywhere.
    Matrix {
        scales: u64,
        offsets: u64,
        zeros: u64,
        order: u64,
        input_scale: u64,
        bias: Address = "const float* @",
        outputs: u32,
        inputs: u32,
        column: u32,
        row_bytes: u32,
        groups: u32,
        lead: u32,
        levels: [f32; 16] = "float @[16]",
    }
    Move {
        from: View,
        to: View,
        norm: Norm,
        from_rows: Address = "const u32* @",
        to_rows: Address = "const u32* @",
        columns: u32,
        joined: u32,
        adds: u64,
        factor: Address = "const float* @",
    }
    Prepare {
        from: View,
        norm: Norm,
        matrix: Address = "const Matrix* @",
        /// For experts: each slot's row and expert, and two matrices for each expert.
        rows: Address = "const u32* @",
        experts: Address = "const u32* @",
        table: Address = "const Matrix* const* @",
        to: Address = "u8* @",
        scales: Address = "float* @",
        stride: u32,
        kind: u32,
    }
    Ending {
        out: View,
        addend: View,
        addend_rows: Address = "const u32* @",
        columns: u32,
        combine: u32,
        activation: u32,
        /// Of a soft-cap, or of a clamped gate.
        cap: f32,
        slope: f32,
        unused: u32,
    }
    /// Consecutive slots of one expert.
    Run {
        expert: u32,
        first: u32,
        rows: u32,
    }
    Product {
        ending: Ending,
        parts: [Address; 3] = "const Matrix* @[3]",
        /// For experts, in place of the parts.
        runs: Address = "const Run* @",
        table: Address = "const Matrix* const* @",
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
    Embed {
        out: View,
        table: Address = "const Matrix* @",
        ids: Address = "const u32* @",
        picked: Address = "const u32* @",
        scale: f32,
        unused: u32,
    }
    Place {
        coordinates: [u32; 3] = "u32 @[3]",
        stretch: f32,
        is_long: u32,
    }
    Angles {
        out: View,
        places: Address = "const Place* @",
        /// The plain ones, and then any long ones.
        frequencies: Address = "const float* @",
        axes: Address = "const u32* @",
        pairs: u32,
        magnitude: f32,
    }
    Exchange {
        tensor: View,
        shares: View,
        starts: Address = "const u32* @",
        rank: u32,
        gathers: u32,
    }
    Routing {
        logits: View,
        results: View,
        out: View,
        chosen: Address = "u32* @",
        weights: Address = "float* @",
        slots: Address = "u32* @",
        slot_tokens: Address = "u32* @",
        slot_experts: Address = "u32* @",
        runs: Address = "Run* @",
        tokens: u32,
        columns: u32,
        count: u32,
        active: u32,
        run_rows: u32,
        most_runs: u32,
        normalizes: u64,
        /// With these, weights are sigmoids and are chosen within groups.
        biases: Address = "const float* @",
        gains: Address = "const float* @",
        groups: u32,
        kept: u32,
    }
    /// One layer's part of a cache, and this rank's heads.
    Pages {
        first: Address = "u8* @",
        block_bytes: u64,
        key_scale: Address = "const float* @",
        value_scale: Address = "const float* @",
        heads: u32,
        first_query: u32,
        end_query: u32,
        unused: u32,
    }
    Remember {
        qkv: View,
        angles: View,
        pages: Pages,
        query_norm: Norm,
        key_norm: Norm,
        value_norm: Norm,
        slots: Address = "const u32* @",
        key_column: u32,
        value_column: u32,
        pairs: u32,
        /// How many of keys and values follow the queries.
        kinds: u32,
    }
    Span {
        /// From `first_page` on.
        blocks: Address = "const u32* @",
        first_page: u32,
        /// The slice's first row and position.
        row: u32,
        start: u32,
        sees: u32,
        first: u32,
        queries: u32,
    }
    Attend {
        qkv: View,
        out: View,
        pages: Pages,
        spans: Address = "const Span* @",
        partials: Address = "float* @",
        sinks: Address = "const float* @",
        first_head: u32,
        group: u32,
        window: u32,
        splits: u32,
        scale: f32,
        cap: f32,
    }
    /// One slice's way through a recurrent layer. A state is given by the blocks that hold this
    /// layer's cells.
    Passage {
        before: Address = "const u32* @",
        /// For each stop, its count of tokens and then its state.
        stops: Address = "const u32* @",
        stop_count: u32,
        row: u32,
    }
    Recur {
        projected: View,
        out: View,
        norm: Norm,
        convolution: Address = "const float* @",
        rates: Address = "const float* @",
        biases: Address = "const float* @",
        passages: Address = "const Passage* @",
        cache: Address = "u8* @",
        cell_stride: u64,
        block_bytes: u64,
        /// This rank's first cell, within the first of a state's blocks.
        first_cell: u32,
        cells_per_block: u32,
        state_blocks: u32,
        first_head: u32,
        key_heads: u32,
        value_heads: u32,
    }
    Edit {
        token: u32,
        bias: f32,
        is_seen: u32,
        penalty: f32,
    }
    Outcome {
        token: u32,
        logprob: f32,
        rank: u32,
        alternatives: u32,
    }
    Alternative {
        token: u32,
        logprob: f32,
    }
    Rule {
        mask: Address = "const u32* @",
        edits: Address = "const Edit* @",
        outcome: Address = "Outcome* @",
        uniform: f64,
        edit_count: u32,
        given: u32,
        temperature: f32,
        min_p: f32,
        top_k: u32,
        top_p: f32,
        repetition: f32,
        alternatives: u32,
        is_scored: u64,
    }
    Sample {
        logits: View,
        rules: Address = "const Rule* @",
        copies: Address = "float* @",
        picked: Address = "u32* @",
        vocabulary: u32,
        unused: u32,
    }
}

pub fn declarations() -> String {
    let mut text = String::from("typedef float f32;\ntypedef double f64;\n");
    text.extend(
        CONSTANTS
            .iter()
            .map(|(name, value)| format!("#define {name} {value}u\n")),
    );
    for (name, size, fields) in STRUCTURES {
        let fields: String = fields
            .iter()
            .map(|(field, c)| c.replace('@', field) + "; ")
            .collect();
        text += &format!(
            "struct {name} {{ {fields}}};\nstatic_assert(sizeof({name}) == {size}, \"\");\n"
        );
    }
    text
}

pub fn type_of(float: Float) -> u32 {
    match float {
        Float::F32 => TYPE_F32,
        Float::F16 => TYPE_F16,
        Float::Bf16 => TYPE_BF16,
        Float::E4m3 => TYPE_FP8,
    }
}

pub fn type_bytes(kind: u32) -> usize {
    match kind {
        TYPE_F32 | TYPE_I32 => 4,
        TYPE_F16 | TYPE_BF16 => 2,
        _ => 1,
    }
}

impl View {
    pub fn value_bytes(self) -> usize {
        if self.is_half == 0 { 4 } else { 2 }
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
