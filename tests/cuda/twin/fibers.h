// What a kernel's twin needs of the stand-in driver.
#pragma once

struct TwinIndex {
    unsigned x, y, z;
};

struct TwinThread {
    TwinIndex index;
};

struct TwinBlock {
    TwinIndex index, grid;
    unsigned char* shared;
};

struct TwinKernel {
    unsigned long job_bytes;
    unsigned threads;
    void (*run)(const void* job);
};

extern "C" {
// Within one fiber these never change.
__attribute__((const)) const TwinThread& twin_thread();
__attribute__((const)) const TwinBlock& twin_block();
void twin_barrier();
// Waits for all 32 lanes, and has the last call `work` on what each gave.
void twin_together(void* own, void (*work)(void** lanes));
void twin_start_copy(void* to, const void* sixteen_bytes);
void twin_commit();
void twin_await(unsigned open);
[[noreturn]] void twin_fail(const char* message);
void twin_launch(const TwinKernel& kernel, TwinIndex grid, unsigned shared_bytes, const void* job);
}
