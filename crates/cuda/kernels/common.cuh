// Shared by all kernels: number formats, tensor access, reductions and normalization.

constexpr float LOG2_E = 1.44269504f;

DEVICE float minus_infinity() {
    return __uint_as_float(0xff800000);
}

DEVICE bool is_finite(float value) {
    return fabsf(value) <= 3.4e38f;
}

DEVICE u32 min_u32(u32 a, u32 b) {
    return a < b ? a : b;
}

DEVICE u32 ceil_div(u32 a, u32 b) {
    return (a + b - 1) / b;
}

DEVICE float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

DEVICE float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

DEVICE float from_bf16(u32 bits) {
    return __uint_as_float(bits << 16);
}

DEVICE float from_fp8(u32 bits) {
    return __uint_as_float((bits & 0x7f) << 20 | (bits & 0x80) << 24) * 0x1p120f;
}

// Rounds to nearest and saturates. GPUs before sm_89 have no instruction for it.
DEVICE u8 to_fp8(float value) {
    float magnitude = fminf(fabsf(value), 448.0f);
    u32 bits = __float_as_uint(magnitude);
    u32 code = magnitude < 0x1p-6f ? (u32)rintf(magnitude * 512.0f)
                                   : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return code | (__float_as_uint(value) >> 24 & 0x80);
}

// Converts the low or the high two of four packed FP8 values, exactly.
DEVICE u32 fp8_to_bf16(u32 four, int half) {
    u32 high_bytes = __byte_perm(four, 0, half ? 0x3424 : 0x1404);
    return fma_bf16((high_bytes & 0x80008000) | (high_bytes & 0x7f007f00) >> 4, 0x7b807b80, 0);
}

DEVICE float load_value(const View& view, u32 row, u32 column) {
    u64 offset = (u64)row * view.stride + column;
    return view.is_bf16 ? from_bf16(((const u16*)view.values)[offset])
                        : ((const float*)view.values)[offset];
}

DEVICE void store_value(const View& view, u32 row, u32 column, float value) {
    u64 offset = (u64)row * view.stride + column;
    if (view.is_bf16) {
        ((u16*)view.values)[offset] = pack_bf16(value, 0);
    } else {
        ((float*)view.values)[offset] = value;
    }
}

template <class T>
DEVICE const T* section(const WeightHeader* matrix, u64 offset) {
    return (const T*)((const u8*)matrix + offset);
}

DEVICE float shuffle_xor(float value, int mask) {
    return __uint_as_float(shuffle_xor(__float_as_uint(value), mask));
}

DEVICE u64 shuffle_xor(u64 value, int mask) {
    u64 high = shuffle_xor((u32)(value >> 32), mask);
    return high << 32 | shuffle_xor((u32)value, mask);
}

struct Sum {
    template <class T>
    static DEVICE T apply(T a, T b) {
        return a + b;
    }
};

struct Max {
    template <class T>
    static DEVICE T apply(T a, T b) {
        return a > b ? a : b;
    }
};

struct Min {
    template <class T>
    static DEVICE T apply(T a, T b) {
        return a < b ? a : b;
    }
};

// All-reduce over LANES adjacent lanes of a warp, or over a block of LANES threads.
template <class Op, int LANES, class T>
DEVICE T reduce(T value) {
#pragma unroll
    for (int mask = 1; mask < LANES && mask < 32; mask *= 2) {
        value = Op::apply(value, shuffle_xor(value, mask));
    }
    if constexpr (LANES > 32) {
        __shared__ T warps[LANES / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) {
            warps[threadIdx.x / 32] = value;
        }
        __syncthreads();
        value = warps[0];
        for (int warp = 1; warp < LANES / 32; warp++) {
            value = Op::apply(value, warps[warp]);
        }
    }
    return value;
}

// Packs a value and its index for argmax. Ties go to the lowest index, and only NaN has the key 0.
DEVICE u64 sort_key(float value, u32 index) {
    u32 bits = __float_as_uint(value + 0.0f);
    return value == value ? (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index : 0;
}

DEVICE u32 key_index(u64 key) {
    return ~(u32)key;
}

DEVICE float rope_angle(const RopeTable& rope, u32 row, u32 pair) {
    const RopePosition& position = rope.positions[row];
    float frequency = rope.frequencies[position.is_long * rope.pairs + pair];
    if (position.stretch != 1) {
        frequency *= powf(position.stretch, -(float)pair / (rope.pairs - 1));
    }
    return position.coordinates[rope.axes[pair]] * frequency;
}

// A range of one row's columns, normalized as they are read.
struct NormedRow {
    NormParams norm;
    View view;
    u32 row;
    u32 first_column;
    float mean;
    float inv_std;

    DEVICE float operator[](u32 index) const {
        float value = load_value(view, row, first_column + index);
        if (norm.kind == NORM_NONE) {
            return value;
        }
        value = (value - mean) * inv_std * (norm.weight[index] + (norm.kind == NORM_GEMMA_RMS));
        return norm.bias ? value + norm.bias[index] : value;
    }
};

template <int LANES>
DEVICE NormedRow normed_row(const NormParams& norm, const View& view, u32 row, u32 first_column,
                            u32 count) {
    float mean = 0;
    float squares = 0;
    if (norm.kind == NORM_LAYER) {
        for (u32 i = threadIdx.x % LANES; i < count; i += LANES) {
            mean += load_value(view, row, first_column + i);
        }
        mean = reduce<Sum, LANES>(mean) / count;
    }
    if (norm.kind != NORM_NONE) {
#pragma unroll 4
        for (u32 i = threadIdx.x % LANES; i < count; i += LANES) {
            float value = load_value(view, row, first_column + i) - mean;
            squares += value * value;
        }
        squares = reduce<Sum, LANES>(squares);
    }
    return {norm, view, row, first_column, mean, 1 / sqrtf(squares / count + norm.epsilon)};
}
