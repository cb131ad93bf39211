// The scales, zero points and offsets of a weight row, for the format that GROUP, SCALE, ZERO,
// OFFSET, INTEGER_BITS and RUNS_ON describe.
//
// In two levels, a group has an integer scale of INTEGER_BITS, and after it any integer offset.
// These multiply the f16 scale and offset of its superblock. A chunk then takes two loads: one or
// two bytes of integers, and the superblock's floats.

constexpr bool TWO_LEVELS = INTEGER_BITS > 0;
// Per-channel scales are applied once to the accumulator, not to each weight.
constexpr bool SCALES_ACCUMULATOR = FORM != FORM_DENSE && GROUP == 0 && !OFFSET;
// GROUP, where it must not be zero.
constexpr u32 GROUP_K = GROUP ? GROUP : 1;
constexpr u32 SCALE_BYTES = SCALE == TYPE_F32 ? 4 : SCALE == TYPE_FP8 || SCALE == TYPE_E8M0 ? 1 : 2;
constexpr u32 GROUP_INTEGER_BITS = INTEGER_BITS * (1 + OFFSET);
constexpr u32 CHUNK_INTEGER_BYTES = CHUNK_K / GROUP_K * GROUP_INTEGER_BITS / 8;
constexpr u32 SUPER_BYTES = 2 * (1 + OFFSET);
static_assert(!TWO_LEVELS || (SCALE == TYPE_F16 && CHUNK_INTEGER_BYTES <= 2), "");

template <u32 BYTES>
DEVICE u32 load_unsigned(const u8* values, u32 i) {
    return BYTES == 4 ? ((const u32*)values)[i] : BYTES == 2 ? ((const u16*)values)[i] : values[i];
}

DEVICE float scale_value(u32 bits) {
    return SCALE == TYPE_F32    ? __uint_as_float(bits)
           : SCALE == TYPE_F16  ? from_f16(bits)
           : SCALE == TYPE_BF16 ? from_bf16(bits)
           : SCALE == TYPE_E8M0 ? __uint_as_float(Max::apply(bits << 23, 1u << 22))
                                : from_fp8(bits);
}

// The raw bits of a group, or in two levels of a chunk. They are converted on use, so that the
// load's latency stays hidden.
struct QuantParams {
    // In two levels, the superblock's scale and its offset are the halves of `scale_bits`.
    u32 scale_bits;
    u32 offset_bits;
    u32 zero;
    u32 integers;

    // Field 0 of a group is its scale, and field 1 its offset. Scales alone are signed.
    DEVICE float integer(u32 input, u32 field) const {
        u32 bits =
            integers >> (input % CHUNK_K / GROUP_K * GROUP_INTEGER_BITS + field * INTEGER_BITS);
        return OFFSET ? (int)(bits % (1 << INTEGER_BITS)) : (signed char)bits;
    }

    DEVICE float scale(u32 input) const {
        return TWO_LEVELS ? from_f16(scale_bits) * integer(input, 0) : scale_value(scale_bits);
    }

    DEVICE float offset(u32 input) const {
        return !OFFSET      ? 0
               : TWO_LEVELS ? from_f16(scale_bits >> 16) * integer(input, 1)
                            : scale_value(offset_bits);
    }
};

struct RowScales {
    const u8* scales;
    const u8* offsets;
    const u8* zeros;
    const u8* integers;
    u32 lead;
    u32 last_input;

    DEVICE RowScales(const WeightHeader* matrix, u64 row) {
        u64 groups = row * matrix->groups;
        u64 scale_bytes = TWO_LEVELS ? row * (matrix->inputs / SUPERBLOCK_INPUTS) * SUPER_BYTES
                                     : groups * SCALE_BYTES;
        scales = section<u8>(matrix, matrix->scales + scale_bytes);
        offsets = section<u8>(matrix, matrix->offsets + scale_bytes);
        zeros = section<u8>(matrix, matrix->zeros + groups);
        integers = section<u8>(matrix, matrix->integers + groups * (GROUP_INTEGER_BITS / 8));
        lead = RUNS_ON ? (matrix->lead + row * matrix->inputs) % GROUP_K : 0;
        last_input = matrix->inputs - 1;
    }

    // An input beyond the last is clamped to it.
    DEVICE QuantParams at(u32 input) const {
        if (FORM == FORM_DENSE) {
            return {};
        }
        input = min_u32(input, last_input);
        if (TWO_LEVELS) {
            return {load_unsigned<SUPER_BYTES>(scales, input / SUPERBLOCK_INPUTS), 0, ZERO,
                    load_unsigned<CHUNK_INTEGER_BYTES>(integers, input / CHUNK_K)};
        }
        u32 group = GROUP ? (input + lead) / GROUP_K : 0;
        return {load_unsigned<SCALE_BYTES>(scales, group),
                OFFSET ? load_unsigned<SCALE_BYTES>(offsets, group) : 0,
                ZERO == ZERO_PER_GROUP ? zeros[group] : (u32)ZERO, 0};
    }
};

constexpr u32 FRAGMENTS_PER_LOAD = RUNS_ON                              ? 1
                                   : TWO_LEVELS || GROUP % CHUNK_K == 0 ? FRAGMENTS
                                   : GROUP % 16 == 0                    ? 2
                                                                        : 1;

struct ChunkQuantParams {
    QuantParams loaded[FRAGMENTS / FRAGMENTS_PER_LOAD];

    DEVICE void load(const RowScales& row, u32 first_input) {
#pragma unroll
        for (u32 i = 0; i < FRAGMENTS / FRAGMENTS_PER_LOAD; i++) {
            loaded[i] = row.at(first_input + 8 * FRAGMENTS_PER_LOAD * i);
        }
    }

    DEVICE const QuantParams& of(u32 fragment) const {
        return loaded[fragment / FRAGMENTS_PER_LOAD];
    }
};
