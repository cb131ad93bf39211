// The CPU twin of kernels/ptx.cuh, written from the PTX manual. Each GPU thread is a fiber.
//
// It takes the worst behaviour that the manual allows: a warp runs alone until a barrier, an async
// copy poisons its destination when it starts and completes only when it is awaited, and new shared
// memory holds NaN.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fibers.h"

#define DEVICE inline
#define __shared__ static thread_local
#define KERNEL(name, Params, threads)                                                       \
    static void name(const Params params);                                                  \
    extern "C" const TwinKernel name##_twin = {                                             \
        sizeof(Params), threads, [](const void* params) { name(*(const Params*)params); }}; \
    static void name(const Params params)
#define threadIdx (twin_thread().index)
#define blockIdx (twin_block().index)
#define gridDim (twin_block().grid)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) Vec128 {
    u32 word[4];
};

#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), optimize("O3"))) inline

DEVICE u32 __float_as_uint(float value) {
    return __builtin_bit_cast(u32, value);
}

DEVICE float __uint_as_float(u32 bits) {
    return __builtin_bit_cast(float, bits);
}

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
    if (selector & 0x8888) {
        twin_fail("a selector of prmt asks for a sign");
    }
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        result |= (u32)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return result;
}

DEVICE u32 atomicAdd(u32* to, u32 value) {
    return (*to += value) - value;
}

DEVICE void __syncthreads() {
    twin_barrier();
}

DEVICE u8* shared_memory() {
    return twin_block().shared;
}

DEVICE u32 shuffle_xor(u32 value, int mask) {
    struct Lane {
        u32 input;
        u32 output;
        int mask;
    } self = {value, 0, mask};
    twin_warp_collective(&self, [](void** lanes) {
        for (int lane = 0; lane < 32; lane++) {
            ((Lane*)lanes[lane])->output = ((Lane*)lanes[lane ^ ((Lane*)lanes[lane])->mask])->input;
        }
    });
    return self.output;
}

DEVICE Vec128 load_streaming(const u8* from) {
    return *(const Vec128*)from;
}

DEVICE u64 load_streaming_u64(const u8* from) {
    return *(const u64*)from;
}

DEVICE void cp_async(u8* to, const u8* from, bool is_valid = true) {
    Vec128 words = is_valid ? *(const Vec128*)from : Vec128{};
    *(Vec128*)to = {{~0u, ~0u, ~0u, ~0u}};
    twin_start_copy(to, &words);
}

DEVICE void cp_async_commit() {
    twin_commit();
}

template <int PENDING_GROUPS>
DEVICE void cp_async_wait() {
    twin_wait_group(PENDING_GROUPS);
}

template <bool TRANSPOSED>
DEVICE Vec128 ldmatrix_x4(const u8* row) {
    struct Lane {
        Vec128 row;
        Vec128 output;
    } self = {*(const Vec128*)row, {}};
    twin_warp_collective(&self, [](void** lanes) {
        auto element = [&](int matrix, int row, int column) {
            return (u32)((u16*)((Lane*)lanes[8 * matrix + row])->row.word)[column];
        };
        for (int lane = 0; lane < 32; lane++) {
            for (int matrix = 0, row = lane / 4, column = lane % 4 * 2; matrix < 4; matrix++) {
                ((Lane*)lanes[lane])->output.word[matrix] =
                    TRANSPOSED
                        ? element(matrix, column, row) | element(matrix, column + 1, row) << 16
                        : element(matrix, row, column) | element(matrix, row, column + 1) << 16;
            }
        }
    });
    return self.output;
}

DEVICE Vec128 ldmatrix(const u8* row) {
    return ldmatrix_x4<false>(row);
}

DEVICE Vec128 ldmatrix_trans(const u8* row) {
    return ldmatrix_x4<true>(row);
}

DEVICE u16 to_f16(float value) {
    return __builtin_bit_cast(u16, (_Float16)value);
}

UNCHECKED float from_f16(u16 bits) {
    return __builtin_bit_cast(_Float16, bits);
}

struct MmaLane {
    float* c;
    Vec128 a;
    u32 b[2];
};

template <bool F16>
UNCHECKED void mma_of_warp(void** lanes) {
    float a[16][16];
    float b[16][8];
    float c[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const MmaLane& self = *(MmaLane*)lanes[lane];
        for (int i = 0, group = lane / 4, column = lane % 4 * 2; i < 12; i++) {
            u32 bits = (i < 8 ? self.a.word[i / 2] : self.b[i / 2 - 4]) >> 16 * (i % 2) & 0xffff;
            float& element = i < 8 ? a[group + i / 2 % 2 * 8][column + i % 2 + i / 4 * 8]
                                   : b[column + i % 2 + (i - 8) / 2 * 8][group];
            element = F16 ? from_f16(bits) : __builtin_bit_cast(float, bits << 16);
        }
    }
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
            for (int column = 0; column < 8; column++) {
                c[row][column] += a[row][k] * b[k][column];
            }
        }
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) {
            ((MmaLane*)lanes[lane])->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        }
    }
}

DEVICE void mma_bf16(float (&c)[4], const Vec128& a, u32 b0, u32 b1) {
    MmaLane self = {c, a, {b0, b1}};
    twin_warp_collective(&self, mma_of_warp<false>);
}

DEVICE void mma_f16(float (&c)[4], const Vec128& a, u32 b0, u32 b1) {
    MmaLane self = {c, a, {b0, b1}};
    twin_warp_collective(&self, mma_of_warp<true>);
}

DEVICE u32 and_xor(u32 a, u32 mask, u32 b) {
    return (a & mask) ^ b;
}

DEVICE u32 pack_bf16(float low, float high) {
    auto round = [](float value) {
        u32 bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
    auto half = [&](int shift) {
        return (double)__uint_as_float(a >> shift << 16) * __uint_as_float(b >> shift << 16) +
               __uint_as_float(c >> shift << 16);
    };
    return pack_bf16(half(0), half(16));
}

DEVICE float fast_exp2(float power) {
    return power < -126 ? 0 : exp2f(power);
}
