// A stand-in for libcuda. Streams are threads, device memory is host memory, and a module is the
// CPU twin of its kernels.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "shared.h"

using Work = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;

struct CUctx_st {
    int ordinal;
    size_t total;
    size_t physical_index;
    size_t used = 0;
    size_t taken = 0;
    std::mutex streams_mutex;
    std::set<CUstream> streams;
    std::atomic<long> steps{0};
    std::atomic<bool> has_faulted{false};
    std::map<char*, size_t> allocations;
    std::map<char*, size_t> pinned;
};

struct CUfunc_st {
    CUcontext context;
    const TwinKernel* kernel;
    std::string name;
    unsigned shared_bytes = 48 << 10;
};

struct CUgraph_st {
    std::vector<Work> nodes;
};

struct CUgraphExec_st {
    std::shared_ptr<std::vector<Work>> nodes;
};

struct CUevent_st {
    std::shared_ptr<std::atomic<bool>> is_reached = std::make_shared<std::atomic<bool>>(true);
};

namespace {

std::mutex& mutex = *new std::mutex;
std::vector<CUcontext>& gpus = *new std::vector<CUcontext>;
thread_local CUcontext current;

// The number after "GPU:" in a setting, or -1 if that is about another GPU.
long for_gpu(const char* name, int ordinal) {
    std::string text = setting(name);
    std::string prefix = std::to_string(ordinal) + ":";
    return text.rfind(prefix, 0) == 0 ? std::stol(text.substr(prefix.size())) : -1;
}

bool holds(const std::map<char*, size_t>& allocations, const void* start, size_t bytes) {
    Lock lock(mutex);
    auto after = allocations.upper_bound((char*)start);
    if (after == allocations.begin()) {
        return false;
    }
    auto [base, size] = *--after;
    return (char*)start + bytes <= base + size;
}

void* allocate(std::map<char*, size_t>& allocations, size_t bytes) {
    void* memory;
    require(posix_memalign(&memory, 256, bytes) == 0, "the host is out of memory");
    // New memory may hold anything. The end of a large allocation is left alone, which saves time.
    memset(memory, 0xff, std::min(bytes, size_t(256) << 20));
    allocations[(char*)memory] = bytes;
    return memory;
}

}  // namespace

struct CUstream_st {
    CUcontext context = current;
    CUgraph capture = nullptr;
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Work> queue;
    bool is_ending = false;
    bool has_launched = false;
    std::thread thread{[this] {
        current = context;
        Lock lock(mutex);
        for (;;) {
            changed.wait(lock, [&] { return is_ending || !queue.empty(); });
            if (queue.empty()) {
                return;
            }
            Work work = std::move(queue.front());
            lock.unlock();
            work();
            lock.lock();
            queue.pop_front();
            changed.notify_all();
        }
    }};
};

std::string setting(const char* name, const char* otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}

void require(bool holds, const char* message) {
    if (!holds) {
        twin_fail(message);
    }
}

void trace(const std::string& line) {
    std::ofstream(setting("STAND_IN_TRACE", "/dev/null"), std::ios::app) << line + "\n";
}

void enqueue(CUstream stream, Work work) {
    require(stream && stream->context == current, "a stream is used outside its context");
    if (stream->capture) {
        return stream->capture->nodes.push_back(work);
    }
    Lock lock(stream->mutex);
    stream->queue.push_back(work);
    stream->changed.notify_all();
}

bool is_capturing(CUstream stream) {
    return stream->capture;
}

void require_on_gpu(const void* start, size_t bytes) {
    require(!bytes || holds(current->allocations, start, bytes),
            "memory is outside the GPU's allocations");
}

int current_gpu() {
    return current->ordinal;
}

static CUresult status() {
    return !current               ? CUDA_ERROR_INVALID_CONTEXT
           : current->has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS
                                  : CUDA_SUCCESS;
}

template <class T, class U>
static CUresult set_result(T* to, U value) {
    *to = (T)value;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    return set_result(version, std::stoi(setting("STAND_IN_VERSION", "13000")));
}

CUresult cuInit(unsigned) {
    std::vector<size_t> sizes;
    std::stringstream all(setting("STAND_IN_MEMORY", "2147483648,2147483648,2147483648"));
    std::stringstream visible(setting("CUDA_VISIBLE_DEVICES", "0,1,2"));
    for (std::string size; getline(all, size, ',');) {
        sizes.push_back(std::stoul(size));
    }
    for (std::string name; getline(visible, name, ',') && std::stoul(name) < sizes.size();) {
        gpus.push_back(new CUctx_st{(int)gpus.size(), sizes[std::stoul(name)], std::stoul(name)});
    }
    return gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    return set_result(text, error == CUDA_ERROR_ILLEGAL_ADDRESS
                                ? "an illegal memory access was encountered"
                                : "the stand-in refuses that");
}

CUresult cuDeviceGetCount(int* count) {
    return set_result(count, gpus.size());
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return ordinal < (int)gpus.size() ? set_result(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
    strncpy(name, "Stand-in", len);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    return set_result(uuid, CUuuid{{(char)gpus.at(device)->physical_index}});
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    int generation = std::stoi(setting("STAND_IN_GENERATION", "89"));
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
            return set_result(value, 4);
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
            return set_result(value, 125000);
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
            return set_result(value, 32);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
            return set_result(value, generation / 10);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
            return set_result(value, generation % 10);
        default:
            return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return set_result(context, gpus.at(device));
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return set_result(&current, context);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    Lock lock(mutex);
    *free = current->total - current->used - current->taken;
    *total = current->total;
    current->taken = std::max(for_gpu("STAND_IN_TAKEN", current->ordinal), 0l);
    return status();
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    Lock lock(mutex);
    if (!bytes) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (current->used + current->taken + bytes > current->total) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    current->used += bytes;
    if (bytes > 1 << 20) {
        trace("allocate " + std::to_string(current->ordinal) + " " + std::to_string(bytes) + " " +
              std::to_string(current->used));
    }
    return set_result(address, allocate(current->allocations, bytes));
}

// As the real driver does before it frees memory.
static void synchronize_device() {
    Lock lock(current->streams_mutex);
    for (CUstream stream : current->streams) {
        cuStreamSynchronize(stream);
    }
}

CUresult cuMemFree(CUdeviceptr address) {
    synchronize_device();
    Lock lock(mutex);
    current->used -= current->allocations.at((char*)address);
    current->allocations.erase((char*)address);
    free((void*)address);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
    Lock lock(mutex);
    return flags == CU_MEMHOSTALLOC_DEVICEMAP
               ? set_result(pointer, allocate(current->pinned, bytes))
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
    return set_result(address, pointer);
}

CUresult cuMemFreeHost(void* pointer) {
    synchronize_device();
    Lock lock(mutex);
    if (!current->pinned.erase((char*)pointer)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    free(pointer);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
    require_on_gpu((void*)to, bytes);
    memcpy((void*)to, from, bytes);
    return status();
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
    require_on_gpu((void*)from, bytes);
    memcpy(to, (void*)from, bytes);
    return status();
}

static CUresult copy_async(void* to, const void* from, const void* host, size_t bytes,
                           CUstream stream) {
    require_on_gpu(host == to ? from : to, bytes);
    require(holds(current->pinned, host, bytes),
            "a copy would wait, since its memory is not pinned");
    // A stream that only copies falls behind, so that a missing wait shows.
    if (setting("STAND_IN_PLANT") == "wait" && !stream->has_launched) {
        enqueue(stream, [] { usleep(300000); });
    }
    enqueue(stream, [=] { memcpy(to, from, bytes); });
    return status();
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return copy_async((void*)to, from, from, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy_async(to, (void*)from, to, bytes, stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    Lock lock(current->streams_mutex);
    return flags == CU_STREAM_NON_BLOCKING
               ? set_result(stream, *current->streams.insert(new CUstream_st).first)
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamSynchronize(CUstream stream) {
    if (!stream) {
        return status();
    }
    Lock lock(stream->mutex);
    stream->changed.wait(lock, [&] { return stream->queue.empty(); });
    return status();
}

CUresult cuStreamDestroy(CUstream stream) {
    Lock all(current->streams_mutex);
    Lock lock(stream->mutex);
    current->streams.erase(stream);
    stream->is_ending = true;
    stream->changed.notify_all();
    lock.unlock();
    stream->thread.join();
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return flags == CU_EVENT_DISABLE_TIMING ? set_result(event, new CUevent_st)
                                            : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    require(!stream->capture, "an event is recorded in a graph");
    event->is_reached = std::make_shared<std::atomic<bool>>(false);
    enqueue(stream, [is_reached = event->is_reached] { *is_reached = true; });
    return status();
}

CUresult cuEventQuery(CUevent event) {
    // A busy poll would take a core from the kernels.
    if (!*event->is_reached) {
        usleep(200);
    }
    return status() ? status() : *event->is_reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    // The first four fill both slots, so that a kernel then reads stale weights and not a wild
    // header.
    static int waits = 0;
    if (setting("STAND_IN_PLANT") == "wait" && ++waits > 4) {
        return status();
    }
    enqueue(stream, [is_reached = event->is_reached] {
        while (!*is_reached) {
            usleep(50);
        }
    });
    return status();
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && !stream->capture
               ? set_result(&stream->capture, new CUgraph_st)
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    return set_result(graph, std::exchange(stream->capture, nullptr));
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    if (setting("STAND_IN_PLANT") == "graph") {
        graph->nodes.pop_back();
    }
    return set_result(executable,
                      new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)});
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete executable;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    trace("replay " + std::to_string(executable->nodes->size()));
    enqueue(stream, [nodes = executable->nodes] {
        for (auto& node : *nodes) {
            node();
        }
    });
    return status();
}

// The stand-in NVRTC's cubin is the path of a shared library.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    set_result(module, dlopen((const char*)image, RTLD_NOW));
    return *module ? status() : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    auto kernel = (const TwinKernel*)dlsym(module, (name + std::string("_twin")).c_str());
    return kernel ? set_result(function, new CUfunc_st{current, kernel, name})
                  : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    // The limit of sm_86, which is the lowest among supported GPUs.
    bool is_valid =
        attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 99 << 10;
    return is_valid ? set_result(&function->shared_bytes, value) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void**) {
    bool is_valid = function->context == current && x && y && z && y < 65536 && z < 65536 &&
                    shared_bytes <= function->shared_bytes;
    if (!is_valid || threads != function->kernel->threads || block_y * block_z != 1) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    stream->has_launched = true;
    std::vector<char> params((char*)arguments[0],
                             (char*)arguments[0] + function->kernel->params_bytes);
    enqueue(stream, [=] {
        if (function->name == "rope_and_cache_kv" && x == 1 &&
            current->steps++ == for_gpu("STAND_IN_FAULT", current->ordinal)) {
            current->has_faulted = true;
        }
        if (!current->has_faulted) {
            twin_launch(*function->kernel, {x, y, z}, shared_bytes, params.data());
        }
    });
    return status();
}
