// Numbers, tensors and reductions.

constexpr float LOG2_E = 1.44269504f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE bool is_finite(float value) { return fabsf(value) <= 3.4e38f; }

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }

DEVICE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

DEVICE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

DEVICE float from_fp8(u32 bits) { return __uint_as_float((bits & 0x7f) << 20 | (bits & 0x80) << 24) * 0x1p120f; }

// To the nearest, and saturating. GPUs before sm_89 have no instruction for it.
DEVICE u8 to_fp8(float value) {
    float size = fminf(fabsf(value), 448.0f);
    u32 bits = __float_as_uint(size);
    u32 code = size < 0x1p-6f ? (u32)rintf(size * 512.0f) : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return code | (__float_as_uint(value) >> 24 & 0x80);
}

// The low or the high two of four FP8 numbers, exactly.
DEVICE u32 fp8_to_bf16(u32 four, int half) {
    u32 high_bytes = __byte_perm(four, 0, half ? 0x3424 : 0x1404);
    return fma_bf16((high_bytes & 0x80008000) | (high_bytes & 0x7f007f00) >> 4, 0x7b807b80, 0);
}

DEVICE float get(const View& view, u32 row, u32 column) {
    u64 at = (u64)row * view.stride + column;
    return view.is_half ? from_bf16(((const u16*)view.values)[at]) : ((const float*)view.values)[at];
}

DEVICE void put(const View& view, u32 row, u32 column, float value) {
    u64 at = (u64)row * view.stride + column;
    if (view.is_half) {
        ((u16*)view.values)[at] = pack_bf16(value, 0);
    } else {
        ((float*)view.values)[at] = value;
    }
}

template <class T>
DEVICE const T* section(const Matrix* matrix, u64 offset) {
    return (const T*)((const u8*)matrix + offset);
}

DEVICE float shuffle_xor(float value, int mask) { return __uint_as_float(shuffle_xor(__float_as_uint(value), mask)); }

DEVICE u64 shuffle_xor(u64 value, int mask) {
    u64 high = shuffle_xor((u32)(value >> 32), mask);
    return high << 32 | shuffle_xor((u32)value, mask);
}

struct Sum {
    template <class T>
    static DEVICE T of(T a, T b) { return a + b; }
};

struct Largest {
    template <class T>
    static DEVICE T of(T a, T b) { return a > b ? a : b; }
};

struct Smallest {
    template <class T>
    static DEVICE T of(T a, T b) { return a < b ? a : b; }
};

// Over LANES neighbouring lanes, or over a block of that many threads. All get the result.
template <class Join, int LANES, class T>
DEVICE T reduce(T value) {
#pragma unroll
    for (int mask = 1; mask < LANES && mask < 32; mask *= 2) value = Join::of(value, shuffle_xor(value, mask));
    if constexpr (LANES > 32) {
        __shared__ T warps[LANES / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
        __syncthreads();
        value = warps[0];
        for (int warp = 1; warp < LANES / 32; warp++) value = Join::of(value, warps[warp]);
    }
    return value;
}

// Orders as the values do, and of equal ones the lowest index is the largest. Only NaN has the key 0.
DEVICE u64 key_of(float value, u32 index) {
    u32 bits = __float_as_uint(value + 0.0f);
    return value == value ? (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index : 0;
}

DEVICE u32 index_of(u64 key) { return ~(u32)key; }

// Some columns of one row, as they are after a norm.
struct Normed {
    Norm norm;
    View view;
    u32 row, first;
    float mean, factor;

    DEVICE float operator[](u32 index) const {
        float value = get(view, row, first + index);
        if (norm.kind == NORM_NONE) return value;
        value = (value - mean) * factor * (norm.weight[index] + (norm.kind == NORM_FROM_ONE));
        return norm.bias ? value + norm.bias[index] : value;
    }
};

template <int LANES>
DEVICE Normed normed(const Norm& norm, const View& view, u32 row, u32 first, u32 count) {
    float mean = 0, squares = 0;
    if (norm.kind == NORM_LAYER) {
        for (u32 at = threadIdx.x % LANES; at < count; at += LANES) mean += get(view, row, first + at);
        mean = reduce<Sum, LANES>(mean) / count;
    }
    if (norm.kind != NORM_NONE) {
#pragma unroll 4
        for (u32 at = threadIdx.x % LANES; at < count; at += LANES) {
            float value = get(view, row, first + at) - mean;
            squares += value * value;
        }
        squares = reduce<Sum, LANES>(squares);
    }
    return {norm, view, row, first, mean, 1 / sqrtf(squares / count + norm.epsilon)};
}
