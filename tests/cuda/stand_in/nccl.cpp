// libnccl. A collective blocks its stream until every rank has joined it, or its own communicator is aborted.

#include <nccl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "shared.h"

namespace {

struct Given {
    // All ranks must agree on it, and on whether they are capturing.
    std::string kind;
    std::vector<char> bytes;
};

struct Meeting {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Given> arriving, met;
    size_t arrived = 0, round = 0;
};

}  // namespace

struct ncclComm {
    std::shared_ptr<Meeting> meeting;
    int rank, gpu;
    bool is_aborted = false;
};

static ncclResult_t collective(const std::string& name, const void* from, void* to, size_t bytes, size_t received, ncclComm_t own, cudaStream_t stream,
                               std::function<void(const std::vector<Given>&)> finish) {
    require(own->gpu == current_gpu(), "a communicator is used on another GPU");
    require_on_gpu(from, bytes), require_on_gpu(to, received);
    enqueue(stream, [=, kind = name + std::to_string(bytes) + (is_capturing(stream) ? " captured" : "")] {
        Meeting& meeting = *own->meeting;
        std::unique_lock lock(meeting.mutex);
        if (own->is_aborted) return;
        size_t round = meeting.round;
        meeting.arriving[own->rank] = {kind, {(const char*)from, (const char*)from + bytes}};
        if (++meeting.arrived == meeting.arriving.size()) meeting.met = meeting.arriving, meeting.arrived = 0, meeting.round++, meeting.changed.notify_all();
        meeting.changed.wait(lock, [&] { return meeting.round > round || own->is_aborted; });
        if (own->is_aborted) return;
        for (auto& given : meeting.met) require(given.kind == kind, "ranks are at different collectives");
        finish(meeting.met);
    });
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t) { return "the stand-in refuses that"; }

// An id is an address, so all ranks must be in one process.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    auto meeting = new std::shared_ptr<Meeting>(new Meeting);
    pid_t maker = getpid();
    return *id = {}, memcpy(id->internal, &maker, sizeof maker), memcpy(id->internal + 120, &meeting, 8), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* own, int count, ncclUniqueId id, int rank) {
    std::shared_ptr<Meeting>* meeting;
    pid_t maker;
    if (memcpy(&maker, id.internal, sizeof maker), maker != getpid()) return ncclInvalidUsage;
    memcpy(&meeting, id.internal + 120, 8);
    std::unique_lock lock((*meeting)->mutex);
    (*meeting)->arriving.resize(count);
    return *own = new ncclComm{*meeting, rank, current_gpu()}, ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommAbort(ncclComm_t own) {
    std::unique_lock lock(own->meeting->mutex);
    return own->is_aborted = true, own->meeting->changed.notify_all(), ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t own, cudaStream_t stream) {
    if (type != ncclUint8 || from != (char*)to + own->rank * count) return ncclInvalidArgument;
    return collective("gather", from, to, count, count * own->meeting->arriving.size(), own, stream, [=](auto& all) {
        for (size_t rank = 0; rank < all.size(); rank++) memcpy((char*)to + rank * count, all[setting("STAND_IN_PLANT") == "nccl" ? 0 : rank].bytes.data(), count);
    });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation, ncclComm_t own, cudaStream_t stream) {
    if (type != ncclFloat32 || operation != ncclSum) return ncclInvalidArgument;
    return collective("sum", from, to, 4 * count, 4 * count, own, stream, [=](auto& all) {
        memset(to, 0, 4 * count);
        for (auto& given : all) {
            for (size_t at = 0; at < count; at++) ((float*)to)[at] += ((const float*)given.bytes.data())[at];
        }
    });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t own, cudaStream_t stream) {
    if (type != ncclUint8) return ncclInvalidArgument;
    return collective("broadcast", from, to, count, count, own, stream, [=](auto& all) { memcpy(to, all[root].bytes.data(), count); });
}
