// Shared by the stand-in libraries. Environment variables describe the machine and its faults:
//
// - STAND_IN_MEMORY: each GPU's bytes, with commas
// - STAND_IN_GENERATION: as in 86
// - STAND_IN_VERSION: the driver's CUDA, as in 13000
// - STAND_IN_TAKEN: GPU:BYTES, which another process takes once the GPU's memory has been measured
// - STAND_IN_FAULT: GPU:STEPS, after which that GPU's kernels fault; a step is a launch of
//   `rope_and_cache_kv` on one row
// - STAND_IN_PLANT: OLD=>NEW, a change to the kernels' source; or blas, nccl, graph or wait, which
//   then go wrong
// - STAND_IN_TRACE: a file that gets a line for each large allocation, graph replay and GEMM
#pragma once

#include <cuda.h>

#include <functional>
#include <string>

#include "../twin/fibers.h"

std::string setting(const char* name, const char* otherwise = "");

void require(bool holds, const char* message);

void trace(const std::string& line);

// Runs work in the stream's order on its own thread, or adds it to the graph that is being
// captured.
void enqueue(CUstream stream, std::function<void()> work);

bool is_capturing(CUstream stream);

// Fails unless the bytes lie in one allocation of the current GPU's.
void require_on_gpu(const void* start, size_t bytes);

int current_gpu();
