// Runs a grid's blocks one after another, with a fiber for each thread. For x86-64.

#include "fibers.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

extern "C" void twin_switch(void** from, void* to);
asm(R"(
    .text
twin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace {

// Not a power of two, so that the stacks' tops lie in different sets of the cache.
constexpr size_t STACK_BYTES = (96 << 10) + 320;

struct Copy {
    void* to;
    char bytes[16];
    unsigned commit;
};

enum State { READY, IN_WARP, AT_BARRIER, ENDED };

struct Fiber {
    TwinThread thread;
    void* stack_pointer;
    State state;
    unsigned commits;
    std::vector<Copy> copies;
};

struct Scheduler {
    TwinBlock block;
    const TwinKernel* kernel;
    const void* params;
    Fiber fibers[1024];
    Fiber* current;
    void* scheduler_stack;
    void* lanes[32];
    void (*work)(void**);
    std::unique_ptr<char[]> stacks{new char[1024 * STACK_BYTES]};
};

thread_local Scheduler* scheduler;

// Switches to the warp's next lane. The last lane switches back to the scheduler.
void yield_fiber(State state) {
    Fiber* fiber = scheduler->current;
    fiber->state = state;
    bool has_next = fiber->thread.index.x % 32 < 31 && fiber[1].state == READY;
    if (has_next) {
        scheduler->current++;
    }
    twin_switch(&fiber->stack_pointer,
                has_next ? fiber[1].stack_pointer : scheduler->scheduler_stack);
}

void fiber_main() {
    scheduler->kernel->run(scheduler->params);
    if (!scheduler->current->copies.empty()) {
        twin_fail("a thread ended with a copy that it never awaited");
    }
    yield_fiber(ENDED);
}

// Runs a warp until each lane has ended or is at a barrier.
void run_warp(Fiber* warp) {
    for (;;) {
        scheduler->work = nullptr;
        unsigned waiting = 0;
        for (Fiber* fiber = warp; fiber < warp + 32; fiber++) {
            if (fiber->state == READY) {
                scheduler->current = fiber;
                twin_switch(&scheduler->scheduler_stack, fiber->stack_pointer);
            }
            if (fiber->state == IN_WARP) {
                waiting++;
            }
        }
        if (waiting == 0) {
            return;
        }
        if (waiting < 32) {
            twin_fail("only some lanes of a warp reached an instruction that needs them all");
        }
        scheduler->work(scheduler->lanes);
        for (Fiber* fiber = warp; fiber < warp + 32; fiber++) {
            fiber->state = READY;
        }
    }
}

void run_block(bool is_reversed) {
    const unsigned threads = scheduler->kernel->threads;
    for (unsigned index = 0; index < threads; index++) {
        void** top = (void**)(scheduler->stacks.get() + (index + 1) * STACK_BYTES);
        top[-1] = nullptr;
        top[-2] = (void*)fiber_main;
        Fiber& fiber = scheduler->fibers[index];
        fiber.thread = {{index, 0, 0}};
        fiber.stack_pointer = top - 8;
        fiber.state = READY;
        fiber.commits = 0;
    }
    for (unsigned waiting = threads; waiting;) {
        for (unsigned first = 0; first < threads; first += 32) {
            run_warp(scheduler->fibers + (is_reversed ? threads - 32 - first : first));
        }
        waiting = 0;
        for (Fiber* fiber = scheduler->fibers; fiber < scheduler->fibers + threads; fiber++) {
            if (fiber->state == AT_BARRIER) {
                fiber->state = READY;
                waiting++;
            }
        }
        if (waiting && waiting < threads) {
            twin_fail("only some threads of a block reached a barrier");
        }
    }
}

}  // namespace

const TwinThread& twin_thread() {
    return scheduler->current->thread;
}

const TwinBlock& twin_block() {
    return scheduler->block;
}

void twin_barrier() {
    yield_fiber(AT_BARRIER);
}

void twin_warp_collective(void* lane_data, void (*work)(void**)) {
    if (scheduler->work && scheduler->work != work) {
        twin_fail("the lanes of a warp are at different instructions");
    }
    scheduler->lanes[scheduler->current->thread.index.x % 32] = lane_data;
    scheduler->work = work;
    yield_fiber(IN_WARP);
}

void twin_start_copy(void* to, const void* bytes) {
    memcpy(scheduler->current->copies.emplace_back(Copy{to, {}, scheduler->current->commits}).bytes,
           bytes, 16);
}

void twin_commit() {
    scheduler->current->commits++;
}

void twin_wait_group(unsigned pending_groups) {
    auto& copies = scheduler->current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->commit + pending_groups < scheduler->current->commits;
         ++copy) {
        memcpy(copy->to, copy->bytes, 16);
    }
    copies.erase(copies.begin(), copy);
}

void twin_fail(const char* message) {
    fprintf(stderr, "stand-in: %s\n", message);
    _Exit(70);
}

void twin_launch(const TwinKernel& kernel, TwinIndex grid, unsigned shared_bytes,
                 const void* params) {
    static thread_local std::unique_ptr<Scheduler> storage(new Scheduler);
    std::unique_ptr<unsigned char[]> shared(new unsigned char[shared_bytes]);
    scheduler = storage.get();
    scheduler->kernel = &kernel;
    scheduler->params = params;
    for (unsigned z = 0; z < grid.z; z++) {
        for (unsigned y = 0; y < grid.y; y++) {
            for (unsigned x = 0; x < grid.x; x++) {
                memset(shared.get(), 0xff, shared_bytes);
                scheduler->block = {{x, y, z}, grid, shared.get()};
                run_block((x + y + z) % 2);
            }
        }
    }
}
