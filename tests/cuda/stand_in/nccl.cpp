// A stand-in for libnccl. A collective blocks its stream until every rank has joined it, or its own
// communicator is aborted.

#include <nccl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "shared.h"

namespace {

struct Contribution {
    // All ranks must agree on it, and on whether they are capturing.
    std::string kind;
    std::vector<char> bytes;
};

struct Rendezvous {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Contribution> arriving;
    std::vector<Contribution> completed;
    size_t arrived = 0;
    size_t round = 0;
};

}  // namespace

struct ncclComm {
    std::shared_ptr<Rendezvous> rendezvous;
    int rank;
    int gpu;
    bool is_aborted = false;
};

static ncclResult_t collective(const std::string& name, const void* from, void* to, size_t bytes,
                               size_t received, ncclComm_t comm, cudaStream_t stream,
                               std::function<void(const std::vector<Contribution>&)> finish) {
    require(comm->gpu == current_gpu(), "a communicator is used on another GPU");
    require_on_gpu(from, bytes);
    require_on_gpu(to, received);
    enqueue(stream, [=, kind = name + std::to_string(bytes) +
                               (is_capturing(stream) ? " captured" : "")] {
        Rendezvous& rendezvous = *comm->rendezvous;
        std::unique_lock lock(rendezvous.mutex);
        if (comm->is_aborted) {
            return;
        }
        size_t round = rendezvous.round;
        rendezvous.arriving[comm->rank] = {kind, {(const char*)from, (const char*)from + bytes}};
        if (++rendezvous.arrived == rendezvous.arriving.size()) {
            rendezvous.completed = rendezvous.arriving;
            rendezvous.arrived = 0;
            rendezvous.round++;
            rendezvous.changed.notify_all();
        }
        rendezvous.changed.wait(lock, [&] { return rendezvous.round > round || comm->is_aborted; });
        if (comm->is_aborted) {
            return;
        }
        for (auto& contribution : rendezvous.completed) {
            require(contribution.kind == kind, "ranks are at different collectives");
        }
        finish(rendezvous.completed);
    });
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) {
    return "the stand-in refuses that";
}

// An id is an address, so all ranks must be in one process.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    auto rendezvous = new std::shared_ptr<Rendezvous>(new Rendezvous);
    pid_t creator = getpid();
    *id = {};
    memcpy(id->internal, &creator, sizeof creator);
    memcpy(id->internal + 120, &rendezvous, 8);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int count, ncclUniqueId id, int rank) {
    std::shared_ptr<Rendezvous>* rendezvous;
    pid_t creator;
    memcpy(&creator, id.internal, sizeof creator);
    if (creator != getpid()) {
        return ncclInvalidUsage;
    }
    memcpy(&rendezvous, id.internal + 120, 8);
    std::unique_lock lock((*rendezvous)->mutex);
    (*rendezvous)->arriving.resize(count);
    *comm = new ncclComm{*rendezvous, rank, current_gpu()};
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
    return *error = ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    std::unique_lock lock(comm->rendezvous->mutex);
    comm->is_aborted = true;
    comm->rendezvous->changed.notify_all();
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    if (type != ncclUint8 || from != (char*)to + comm->rank * count) {
        return ncclInvalidArgument;
    }
    return collective(
        "gather", from, to, count, count * comm->rendezvous->arriving.size(), comm, stream,
        [=](auto& all) {
            for (size_t rank = 0; rank < all.size(); rank++) {
                memcpy((char*)to + rank * count,
                       all[setting("STAND_IN_PLANT") == "nccl" ? 0 : rank].bytes.data(), count);
            }
        });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
    if (type != ncclFloat32 || operation != ncclSum) {
        return ncclInvalidArgument;
    }
    return collective("sum", from, to, 4 * count, 4 * count, comm, stream, [=](auto& all) {
        memset(to, 0, 4 * count);
        for (auto& contribution : all) {
            for (size_t i = 0; i < count; i++) {
                ((float*)to)[i] += ((const float*)contribution.bytes.data())[i];
            }
        }
    });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    if (type != ncclUint8) {
        return ncclInvalidArgument;
    }
    return collective("broadcast", from, to, count, count, comm, stream,
                      [=](auto& all) { memcpy(to, all[root].bytes.data(), count); });
}
