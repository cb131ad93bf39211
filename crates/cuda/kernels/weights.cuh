// One format of weights, which FORM, BITS, INPUT, GROUP, SCALE, ZERO, OFFSET, RUNS_ON and ALIGNED describe.
//
// Rows are plain. A product may take its terms in any order, so a lane reads 16 consecutive bytes of a row, a run, and
// the same inputs of each token. Four runs make a slab, and eight weights a unit, which feeds two tensor-core steps.

constexpr u32 RUN = 128 / BITS, SLAB = 4 * RUN, UNITS = RUN / 8;
// With one scale a row, the sum is scaled and not each weight.
constexpr bool SCALES_SUM = FORM != FORM_DENSE && GROUP == 0 && !OFFSET;
constexpr u32 UNITS_A_SCALE = RUNS_ON ? 1 : GROUP % RUN == 0 ? UNITS : GROUP % 16 == 0 ? 2 : 1;

// Bits as they are stored, so that a load need not arrive until they are used.
struct Scaling {
    u32 scale, zero, offset;
};

DEVICE u32 scale_bits(const u8* scales, u32 at) {
    return SCALE == TYPE_F32 ? ((const u32*)scales)[at] : SCALE == TYPE_FP8 ? scales[at] : ((const u16*)scales)[at];
}

DEVICE float scale_value(u32 bits) {
    return SCALE == TYPE_F32 ? __uint_as_float(bits) : SCALE == TYPE_F16 ? from_f16(bits) : SCALE == TYPE_BF16 ? from_bf16(bits) : from_fp8(bits);
}

struct Row {
    const Matrix* matrix;
    const u8 *codes, *scales, *zeros, *offsets;
    u32 lead, last_group;

    // An output past the last repeats it.
    DEVICE Row(const Matrix* matrix, u32 output) : matrix(matrix) {
        u64 row = least(output, matrix->outputs - 1), groups = row * matrix->groups;
        u32 width = SCALE == TYPE_F32 ? 4 : SCALE == TYPE_FP8 ? 1 : 2;
        codes = section<u8>(matrix, HEADER_BYTES + row * matrix->row_bytes);
        scales = section<u8>(matrix, matrix->scales + groups * width);
        offsets = section<u8>(matrix, matrix->offsets + groups * width);
        zeros = section<u8>(matrix, matrix->zeros + groups);
        lead = RUNS_ON ? (matrix->lead + row * matrix->inputs) % (GROUP + !GROUP) : 0;
        last_group = matrix->groups - 1;
    }

    DEVICE Scaling scaling(u32 input) const {
        if (FORM == FORM_DENSE) return {};
        u32 group = GROUP ? least((input + lead) / (GROUP + !GROUP), last_group) : 0;
        return {scale_bits(scales, group), ZERO == ZERO_PER_GROUP ? zeros[group] : (u32)ZERO, OFFSET ? scale_bits(offsets, group) : 0};
    }

    DEVICE float sum_scale() const { return SCALES_SUM ? scale_value(scale_bits(scales, 0)) : 1; }

    // One weight, short of `sum_scale`.
    DEVICE float operator[](u32 input) const {
        if (FORM == FORM_DENSE) return INPUT == TYPE_F16 ? from_f16(((const u16*)codes)[input]) : from_bf16(((const u16*)codes)[input]);
        Scaling own = scaling(input);
        u32 nibble = FORM == FORM_CODEBOOK ? input % 8 : input % 8 / 2 + input % 2 * 4;
        u32 code = BITS == 8 ? codes[input] : ((const u32*)codes)[input / 8] >> 4 * nibble & 15;
        float value = FORM == FORM_FP8        ? from_fp8(code)
                      : FORM == FORM_CODEBOOK ? matrix->levels[code % 16]
                                              : (float)(BITS == 8 ? code ^ 0x80 : code) - own.zero;
        return SCALES_SUM ? value : value * scale_value(own.scale) + (OFFSET ? scale_value(own.offset) : 0);
    }
};

struct RunScalings {
    Scaling of[UNITS / UNITS_A_SCALE];

    DEVICE void load(const Row& row, u32 first_input) {
#pragma unroll
        for (u32 at = 0; at < UNITS / UNITS_A_SCALE; at++) of[at] = row.scaling(first_input + 8 * UNITS_A_SCALE * at);
    }
};

// The low and the high bytes of a codebook's levels in bf16, to be looked up by permuting bytes.
struct Codebook {
    u32 bytes[2][4];

    DEVICE Codebook(const Matrix* matrix) {
#pragma unroll
        for (int at = 0; at < 4; at++) {
            const float* levels = matrix->levels + 4 * at;
            u32 first = pack_bf16(levels[0], levels[1]), second = pack_bf16(levels[2], levels[3]);
            bytes[0][at] = __byte_perm(first, second, 0x6420), bytes[1][at] = __byte_perm(first, second, 0x7531);
        }
    }

    DEVICE u32 look_up(int half, u32 codes) const {
        u32 below = __byte_perm(bytes[half][0], bytes[half][1], codes & 0x7777);
        u32 above = __byte_perm(bytes[half][2], bytes[half][3], codes & 0x7777);
        return __byte_perm(below, above, 0x3210 | (codes & 0x8888) >> 1);
    }
};

// One unit of a run as four pairs of 16-bit numbers.
DEVICE Words dequantize(const Row& row, const Codebook& codebook, const Words& run, const RunScalings& scalings, u32 first_input, u32 unit) {
    if (FORM == FORM_DENSE) return run;
    Words pairs;
    const Scaling& own = scalings.of[unit / UNITS_A_SCALE];
    float scale = scale_value(own.scale), offset = OFFSET ? scale_value(own.offset) : 0;
#pragma unroll
    for (u32 at = 0; at < 4; at++) {
        u32 &pair = pairs.at[at], codes = run.at[(BITS == 8 ? 2 * unit + at / 2 : unit) % 4];
        if (!ALIGNED) {
            // A group may end within the unit.
            pair = pack_bf16(row[first_input + 8 * unit + 2 * at], row[first_input + 8 * unit + 2 * at + 1]);
            continue;
        }
        if (FORM == FORM_FP8) {
            pair = fp8_to_bf16(codes, at % 2);
        } else if (FORM == FORM_CODEBOOK) {
            u32 four = codes >> 16 * (at / 2);
            pair = __byte_perm(codebook.look_up(0, four), codebook.look_up(1, four), at % 2 ? 0x7362 : 0x5140);
        } else if (BITS == 4) {
            // In bf16 these bits are 128 + code, 1, and -(128 + zero).
            pair = fma_bf16((codes >> 4 * at & 0x000f000f) | 0x43004300, 0x3f803f80, own.zero * 0x10001 + 0xc300c300);
        } else {
            // The same in f32, next to 2^23. The difference has at most eight bits, so its high half is all of it.
            float zero = __uint_as_float(0x4b000000 | own.zero);
            float low = __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4b000000, 0x7440 + at % 2 * 2)) - zero;
            float high = __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4b000000, 0x7441 + at % 2 * 2)) - zero;
            pair = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
        }
        if (!SCALES_SUM) pair = fma_bf16(pair, pack_bf16(scale, scale), pack_bf16(offset, offset));
    }
    return pairs;
}

// Adds the products of one unit of two rows in each lane, and of one token.
DEVICE void multiply(float (&sums)[4], const Words& upper, const Words& lower, const Words& inputs) {
#pragma unroll
    for (int at = 0; at < 4; at += 2) {
        Words weights = {{upper.at[at], lower.at[at], upper.at[at + 1], lower.at[at + 1]}};
        if (INPUT == TYPE_F16) {
            mma_f16(sums, weights, inputs.at[at], inputs.at[at + 1]);
        } else {
            mma_bf16(sums, weights, inputs.at[at], inputs.at[at + 1]);
        }
    }
}
