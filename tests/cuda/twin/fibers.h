// The fiber runtime that emulated kernels call. The stand-in driver links it.
#pragma once

struct TwinIndex {
    unsigned x;
    unsigned y;
    unsigned z;
};

struct TwinThread {
    TwinIndex index;
};

struct TwinBlock {
    TwinIndex index;
    TwinIndex grid;
    unsigned char* shared;
};

struct TwinKernel {
    unsigned long params_bytes;
    unsigned threads;
    void (*run)(const void* params);
};

extern "C" {
// Within one fiber these never change.
__attribute__((const)) const TwinThread& twin_thread();
__attribute__((const)) const TwinBlock& twin_block();
void twin_barrier();
// Waits for all 32 lanes of the warp, then calls `work` once with every lane's data.
void twin_warp_collective(void* lane_data, void (*work)(void** lanes));
void twin_start_copy(void* to, const void* sixteen_bytes);
void twin_commit();
void twin_wait_group(unsigned pending_groups);
[[noreturn]] void twin_fail(const char* message);
void twin_launch(const TwinKernel& kernel, TwinIndex grid, unsigned shared_bytes,
                 const void* params);
}
