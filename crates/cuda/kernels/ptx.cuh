// All inline PTX and other GPU-only code. The tests replace this file with a CPU twin.

#define DEVICE __device__ __forceinline__
// One block per SM keeps ptxas from spilling registers to raise occupancy.
#define KERNEL(name, Params, threads) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const Params params)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) Vec128 {
    u32 word[4];
};

DEVICE u8* shared_memory() {
    extern __shared__ Vec128 words[];
    return (u8*)words;
}

DEVICE u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

DEVICE u32 shuffle_xor(u32 value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

// For data that is read once, which should not evict activations from L1.
DEVICE Vec128 load_streaming(const u8* from) {
    Vec128 w;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
        : "l"(from));
    return w;
}

DEVICE u64 load_streaming_u64(const u8* from) {
    u64 w;
    asm("ld.global.nc.L1::no_allocate.u64 %0, [%1];" : "=l"(w) : "l"(from));
    return w;
}

// Starts a 16-byte copy to shared memory. Writes zeros unless `is_valid`.
DEVICE void cp_async(u8* to, const u8* from, bool is_valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(is_valid ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING_GROUPS of this thread's committed groups are in flight.
template <int PENDING_GROUPS>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// Four 8 x 8 matrices of 16-bit numbers. Lanes 8i to 8i + 7 give the rows of the ith.
DEVICE Vec128 ldmatrix(const u8* row) {
    Vec128 w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
                 : "r"(shared_address(row))
                 : "memory");
    return w;
}

DEVICE Vec128 ldmatrix_trans(const u8* row) {
    Vec128 w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
                 : "r"(shared_address(row))
                 : "memory");
    return w;
}

// c (16 x 8) += a (16 x 16) * b (16 x 8), over a warp.
#define MMA(type)                                                                           \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
                 ".f32 "                                                                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                           \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), \
                   "r"(b1))

DEVICE void mma_bf16(float (&c)[4], const Vec128& a, u32 b0, u32 b1) {
    MMA("bf16");
}

DEVICE void mma_f16(float (&c)[4], const Vec128& a, u32 b0, u32 b1) {
    MMA("f16");
}

// (a & mask) ^ b. With two constants, the compiler would make two instructions of it.
DEVICE u32 and_xor(u32 a, u32 mask, u32 b) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, %4;"
        : "=r"(bits)
        : "r"(a), "r"(mask), "r"(b), "n"((0xf0 & 0xcc) ^ 0xaa));
    return bits;
}

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE float fast_exp2(float power) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
    return value;
}
