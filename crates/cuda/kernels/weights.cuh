// Weight dequantization, to the 16-bit floats that INPUT names.

struct WeightRow {
    const WeightHeader* matrix;
    RowCodes codes;
    RowScales scales;

    // An output beyond the last is clamped to it.
    static DEVICE u64 clamped(const WeightHeader* matrix, u32 output) {
        return min_u32(output, matrix->outputs - 1);
    }

    DEVICE WeightRow(const WeightHeader* matrix, u32 output)
        : matrix(matrix),
          codes{section<u8>(matrix, HEADER_BYTES + clamped(matrix, output) * matrix->row_bytes),
                matrix->high_plane},
          scales(matrix, clamped(matrix, output)) {}

    DEVICE float channel_scale() const {
        return SCALES_ACCUMULATOR ? scales.at(0).scale(0) : 1;
    }

    // One dequantized weight, without `channel_scale`.
    DEVICE float operator[](u32 input) const {
        u32 code = codes[input];
        if (FORM == FORM_DENSE) {
            return INPUT == TYPE_F16 ? from_f16(code) : from_bf16(code);
        }
        QuantParams quant = scales.at(input);
        float value = FORM == FORM_FP8        ? from_fp8(code)
                      : FORM == FORM_CODEBOOK ? matrix->levels[code % 16]
                      : FORM == FORM_BINARY ? 2.0f * code - 1
                                            : (float)(BITS == 8 ? code ^ 0x80 : code) - quant.zero;
        return SCALES_ACCUMULATOR ? value : value * quant.scale(input) + quant.offset(input);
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
DEVICE Vec128 dequantize(const WeightRow& row, const Codebook& codebook, const Chunk& chunk,
                         const ChunkQuantParams& quant, u32 first_input, u32 fragment) {
    Vec128 pairs;
    const QuantParams& group_quant = quant.of(fragment);
    float scale = group_quant.scale(8 * fragment);
    float offset = group_quant.offset(8 * fragment);
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        u32& pair = pairs.word[i];
        u32 codes = chunk.word[(4 * fragment + i) * 2 * BITS / 32];
        if (FORM == FORM_DENSE) {
            pair = codes;
            continue;
        }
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
        } else if (FORM == FORM_BINARY) {
            // A set bit clears the sign of -1.
            pair = insert_pair<1, 15>(chunk.word, 4 * fragment + i, 0xbf80bf80);
        } else if (BITS < 8) {
            // In bf16 these bits are 128 + code, 1, and -(128 + zero).
            pair = fma_bf16(chunk.pair(4 * fragment + i, 0x43004300), 0x3f803f80,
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
