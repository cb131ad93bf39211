// Weight dequantization, for the format that FORM, BITS, INPUT, GROUP, SCALE, ZERO, OFFSET, RUNS_ON
// and ALIGNED describe.
//
// Weights are row-major and not swizzled. A dot product may add its terms in any order, so each
// lane reads a chunk of 16 consecutive bytes of a row, and the matching inputs of each token. Four
// chunks make a K tile. A fragment is eight weights, which feed two MMA instructions.

constexpr u32 CHUNK_K = 128 / BITS;
constexpr u32 TILE_K = 4 * CHUNK_K;
constexpr u32 FRAGMENTS = CHUNK_K / 8;
// Per-channel scales are applied once to the accumulator, not to each weight.
constexpr bool SCALES_ACCUMULATOR = FORM != FORM_DENSE && GROUP == 0 && !OFFSET;
constexpr u32 FRAGMENTS_PER_SCALE = RUNS_ON                ? 1
                                    : GROUP % CHUNK_K == 0 ? FRAGMENTS
                                    : GROUP % 16 == 0      ? 2
                                                           : 1;

// A group's raw bits. They are converted on use, so that the load's latency stays hidden.
struct QuantParams {
    u32 scale;
    u32 zero;
    u32 offset;
};

DEVICE u32 scale_bits(const u8* scales, u32 i) {
    return SCALE == TYPE_F32   ? ((const u32*)scales)[i]
           : SCALE == TYPE_FP8 ? scales[i]
                               : ((const u16*)scales)[i];
}

DEVICE float scale_value(u32 bits) {
    return SCALE == TYPE_F32    ? __uint_as_float(bits)
           : SCALE == TYPE_F16  ? from_f16(bits)
           : SCALE == TYPE_BF16 ? from_bf16(bits)
                                : from_fp8(bits);
}

struct WeightRow {
    const WeightHeader* matrix;
    const u8* codes;
    const u8* scales;
    const u8* zeros;
    const u8* offsets;
    u32 lead;
    u32 last_group;

    // An output beyond the last is clamped to it.
    DEVICE WeightRow(const WeightHeader* matrix, u32 output) : matrix(matrix) {
        u64 row = min_u32(output, matrix->outputs - 1);
        u64 groups = row * matrix->groups;
        u32 width = SCALE == TYPE_F32 ? 4 : SCALE == TYPE_FP8 ? 1 : 2;
        codes = section<u8>(matrix, HEADER_BYTES + row * matrix->row_bytes);
        scales = section<u8>(matrix, matrix->scales + groups * width);
        offsets = section<u8>(matrix, matrix->offsets + groups * width);
        zeros = section<u8>(matrix, matrix->zeros + groups);
        lead = RUNS_ON ? (matrix->lead + row * matrix->inputs) % (GROUP + !GROUP) : 0;
        last_group = matrix->groups - 1;
    }

    DEVICE QuantParams quant_params(u32 input) const {
        if (FORM == FORM_DENSE) {
            return {};
        }
        u32 group = GROUP ? min_u32((input + lead) / (GROUP + !GROUP), last_group) : 0;
        return {scale_bits(scales, group), ZERO == ZERO_PER_GROUP ? zeros[group] : (u32)ZERO,
                OFFSET ? scale_bits(offsets, group) : 0};
    }

    DEVICE float channel_scale() const {
        return SCALES_ACCUMULATOR ? scale_value(scale_bits(scales, 0)) : 1;
    }

    // One dequantized weight, without `channel_scale`.
    DEVICE float operator[](u32 input) const {
        if (FORM == FORM_DENSE) {
            return INPUT == TYPE_F16 ? from_f16(((const u16*)codes)[input])
                                     : from_bf16(((const u16*)codes)[input]);
        }
        QuantParams group_quant = quant_params(input);
        u32 nibble = FORM == FORM_CODEBOOK ? input % 8 : input % 8 / 2 + input % 2 * 4;
        u32 code = BITS == 8 ? codes[input] : ((const u32*)codes)[input / 8] >> 4 * nibble & 15;
        float value = FORM == FORM_FP8 ? from_fp8(code)
                      : FORM == FORM_CODEBOOK
                          ? matrix->levels[code % 16]
                          : (float)(BITS == 8 ? code ^ 0x80 : code) - group_quant.zero;
        return SCALES_ACCUMULATOR ? value
                                  : value * scale_value(group_quant.scale) +
                                        (OFFSET ? scale_value(group_quant.offset) : 0);
    }
};

struct ChunkQuantParams {
    QuantParams groups[FRAGMENTS / FRAGMENTS_PER_SCALE];

    DEVICE void load(const WeightRow& row, u32 first_input) {
#pragma unroll
        for (u32 i = 0; i < FRAGMENTS / FRAGMENTS_PER_SCALE; i++) {
            groups[i] = row.quant_params(first_input + 8 * FRAGMENTS_PER_SCALE * i);
        }
    }
};

// The low and the high bytes of a codebook's levels in bf16, to be looked up by permuting bytes.
struct Codebook {
    u32 bytes[2][4];

    DEVICE Codebook(const WeightHeader* matrix) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float* levels = matrix->levels + 4 * i;
            u32 first = pack_bf16(levels[0], levels[1]);
            u32 second = pack_bf16(levels[2], levels[3]);
            bytes[0][i] = __byte_perm(first, second, 0x6420);
            bytes[1][i] = __byte_perm(first, second, 0x7531);
        }
    }

    DEVICE u32 look_up(int half, u32 codes) const {
        u32 below = __byte_perm(bytes[half][0], bytes[half][1], codes & 0x7777);
        u32 above = __byte_perm(bytes[half][2], bytes[half][3], codes & 0x7777);
        return __byte_perm(below, above, 0x3210 | (codes & 0x8888) >> 1);
    }
};

// Dequantizes one fragment of a chunk to four pairs of 16-bit floats.
DEVICE Vec128 dequantize(const WeightRow& row, const Codebook& codebook, const Vec128& chunk,
                         const ChunkQuantParams& quant, u32 first_input, u32 fragment) {
    if (FORM == FORM_DENSE) {
        return chunk;
    }
    Vec128 pairs;
    const QuantParams& group_quant = quant.groups[fragment / FRAGMENTS_PER_SCALE];
    float scale = scale_value(group_quant.scale);
    float offset = OFFSET ? scale_value(group_quant.offset) : 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        u32& pair = pairs.word[i];
        u32 codes = chunk.word[(BITS == 8 ? 2 * fragment + i / 2 : fragment) % 4];
        if (!ALIGNED) {
            // A group may end within the fragment.
            pair = pack_bf16(row[first_input + 8 * fragment + 2 * i],
                             row[first_input + 8 * fragment + 2 * i + 1]);
            continue;
        }
        if (FORM == FORM_FP8) {
            pair = fp8_to_bf16(codes, i % 2);
        } else if (FORM == FORM_CODEBOOK) {
            u32 four = codes >> 16 * (i / 2);
            pair = __byte_perm(codebook.look_up(0, four), codebook.look_up(1, four),
                               i % 2 ? 0x7362 : 0x5140);
        } else if (BITS == 4) {
            // In bf16 these bits are 128 + code, 1, and -(128 + zero).
            pair = fma_bf16((codes >> 4 * i & 0x000f000f) | 0x43004300, 0x3f803f80,
                            group_quant.zero * 0x10001 + 0xc300c300);
        } else {
            // The same in f32, next to 2^23. The difference has at most eight bits, so its high
            // half is all of it.
            float zero = __uint_as_float(0x4b000000 | group_quant.zero);
            float low =
                __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4b000000, 0x7440 + i % 2 * 2)) -
                zero;
            float high =
                __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4b000000, 0x7441 + i % 2 * 2)) -
                zero;
            pair = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        }
        if (!SCALES_ACCUMULATOR) {
            pair = fma_bf16(pair, pack_bf16(scale, scale), pack_bf16(offset, offset));
        }
    }
    return pairs;
}

// Accumulates one fragment. Each lane supplies two weight rows and one token.
DEVICE void mma_fragment(float (&acc)[4], const Vec128& upper, const Vec128& lower,
                         const Vec128& inputs) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        Vec128 weights = {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}};
        if (INPUT == TYPE_F16) {
            mma_f16(acc, weights, inputs.word[i], inputs.word[i + 1]);
        } else {
            mma_bf16(acc, weights, inputs.word[i], inputs.word[i + 1]);
        }
    }
}
