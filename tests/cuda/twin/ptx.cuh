// The CPU's twin of kernels/ptx.cuh, written from the PTX manual's definitions. A thread is a fiber.
//
// It is as unkind as the manual allows: a warp runs alone until it meets a barrier, an asynchronous copy spoils its
// destination when it starts and fills it only when it is awaited, and new shared memory holds NaN.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fibers.h"

#define DEVICE inline
#define __shared__ static thread_local
#define KERNEL(name, Job, threads)                                                                                     \
    static void name(const Job job);                                                                                   \
    extern "C" const TwinKernel name##_twin = {sizeof(Job), threads, [](const void* job) { name(*(const Job*)job); }}; \
    static void name(const Job job)
#define threadIdx (twin_thread().index)
#define blockIdx (twin_block().index)
#define gridDim (twin_block().grid)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) Words {
    u32 at[4];
};

#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), optimize("O3"))) inline

DEVICE u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }

DEVICE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
    if (selector & 0x8888) twin_fail("a selector of prmt asks for a sign");
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int at = 0; at < 4; at++) result |= (u32)(bytes >> 8 * (selector >> 4 * at & 7) & 0xff) << 8 * at;
    return result;
}

DEVICE u32 atomicAdd(u32* to, u32 value) { return (*to += value) - value; }

DEVICE void __syncthreads() { twin_barrier(); }

DEVICE u8* shared_memory() { return twin_block().shared; }

DEVICE u32 shuffle_xor(u32 value, int mask) {
    struct Lane { u32 given, got; int mask; } own = {value, 0, mask};
    twin_together(&own, [](void** lanes) {
        for (int lane = 0; lane < 32; lane++) ((Lane*)lanes[lane])->got = ((Lane*)lanes[lane ^ ((Lane*)lanes[lane])->mask])->given;
    });
    return own.got;
}

DEVICE Words load_once(const u8* from) { return *(const Words*)from; }

DEVICE void copy_async(u8* to, const u8* from, bool is_read = true) {
    Words words = is_read ? *(const Words*)from : Words{};
    *(Words*)to = {{~0u, ~0u, ~0u, ~0u}};
    twin_start_copy(to, &words);
}

DEVICE void commit_copies() { twin_commit(); }

template <int OPEN>
DEVICE void await_copies() { twin_await(OPEN); }

template <bool TRANSPOSED>
DEVICE Words load_four(const u8* row) {
    struct Lane { Words row, got; } own = {*(const Words*)row, {}};
    twin_together(&own, [](void** lanes) {
        auto element = [&](int matrix, int row, int column) { return (u32)((u16*)((Lane*)lanes[8 * matrix + row])->row.at)[column]; };
        for (int lane = 0; lane < 32; lane++) {
            for (int matrix = 0, row = lane / 4, column = lane % 4 * 2; matrix < 4; matrix++) {
                ((Lane*)lanes[lane])->got.at[matrix] = TRANSPOSED ? element(matrix, column, row) | element(matrix, column + 1, row) << 16
                                                                  : element(matrix, row, column) | element(matrix, row, column + 1) << 16;
            }
        }
    });
    return own.got;
}

DEVICE Words load_matrices(const u8* row) { return load_four<false>(row); }

DEVICE Words load_transposed(const u8* row) { return load_four<true>(row); }

DEVICE u16 to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

UNCHECKED float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

struct MmaLane {
    float* c;
    Words a;
    u32 b[2];
};

template <bool F16>
UNCHECKED void mma_of_warp(void** lanes) {
    float a[16][16], b[16][8], c[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const MmaLane& own = *(MmaLane*)lanes[lane];
        for (int at = 0, group = lane / 4, column = lane % 4 * 2; at < 12; at++) {
            u32 bits = (at < 8 ? own.a.at[at / 2] : own.b[at / 2 - 4]) >> 16 * (at % 2) & 0xffff;
            float& element = at < 8 ? a[group + at / 2 % 2 * 8][column + at % 2 + at / 4 * 8] : b[column + at % 2 + (at - 8) / 2 * 8][group];
            element = F16 ? from_f16(bits) : __builtin_bit_cast(float, bits << 16);
        }
    }
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
            for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
        }
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int at = 0; at < 4; at++) ((MmaLane*)lanes[lane])->c[at] += c[lane / 4 + at / 2 * 8][lane % 4 * 2 + at % 2];
    }
}

DEVICE void mma_bf16(float (&c)[4], const Words& a, u32 b0, u32 b1) {
    MmaLane own = {c, a, {b0, b1}};
    twin_together(&own, mma_of_warp<false>);
}

DEVICE void mma_f16(float (&c)[4], const Words& a, u32 b0, u32 b1) {
    MmaLane own = {c, a, {b0, b1}};
    twin_together(&own, mma_of_warp<true>);
}

DEVICE u32 pack_bf16(float low, float high) {
    auto round = [](float value) { u32 bits = __float_as_uint(value); return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
    return round(low) | round(high) << 16;
}

DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
    auto half = [&](int shift) { return (double)__uint_as_float(a >> shift << 16) * __uint_as_float(b >> shift << 16) + __uint_as_float(c >> shift << 16); };
    return pack_bf16(half(0), half(16));
}

DEVICE float fast_exp2(float power) { return power < -126 ? 0 : exp2f(power); }
