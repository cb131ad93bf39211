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

struct Machine {
    TwinBlock block;
    const TwinKernel* kernel;
    const void* job;
    Fiber fibers[1024], *current;
    void *home, *lanes[32];
    void (*work)(void**);
    std::unique_ptr<char[]> stacks{new char[1024 * STACK_BYTES]};
};

thread_local Machine* machine;

// The lanes of a warp take turns, and the last hands back to the block.
void pause(State state) {
    Fiber* fiber = machine->current;
    fiber->state = state;
    bool has_next = fiber->thread.index.x % 32 < 31 && fiber[1].state == READY;
    machine->current += has_next;
    twin_switch(&fiber->stack_pointer, has_next ? fiber[1].stack_pointer : machine->home);
}

void begin() {
    machine->kernel->run(machine->job);
    if (!machine->current->copies.empty()) twin_fail("a thread ended with a copy that it never awaited");
    pause(ENDED);
}

// Until all its lanes have ended or are at a barrier.
void run_warp(Fiber* warp) {
    for (;;) {
        machine->work = nullptr;
        unsigned waiting = 0;
        for (Fiber* fiber = warp; fiber < warp + 32; fiber++) {
            if (fiber->state == READY) twin_switch(&machine->home, (machine->current = fiber)->stack_pointer);
            waiting += fiber->state == IN_WARP;
        }
        if (waiting == 0) return;
        if (waiting < 32) twin_fail("only some lanes of a warp reached an instruction that needs them all");
        machine->work(machine->lanes);
        for (Fiber* fiber = warp; fiber < warp + 32; fiber++) fiber->state = READY;
    }
}

void run_block(bool is_reversed) {
    const unsigned threads = machine->kernel->threads;
    for (unsigned index = 0; index < threads; index++) {
        void** top = (void**)(machine->stacks.get() + (index + 1) * STACK_BYTES);
        top[-1] = nullptr, top[-2] = (void*)begin;
        Fiber& fiber = machine->fibers[index];
        fiber.thread = {{index, 0, 0}}, fiber.stack_pointer = top - 8, fiber.state = READY, fiber.commits = 0;
    }
    for (unsigned waiting = threads; waiting;) {
        for (unsigned first = 0; first < threads; first += 32) run_warp(machine->fibers + (is_reversed ? threads - 32 - first : first));
        waiting = 0;
        for (Fiber* fiber = machine->fibers; fiber < machine->fibers + threads; fiber++) {
            if (fiber->state == AT_BARRIER) fiber->state = READY, waiting++;
        }
        if (waiting && waiting < threads) twin_fail("only some threads of a block reached a barrier");
    }
}

}  // namespace

const TwinThread& twin_thread() { return machine->current->thread; }

const TwinBlock& twin_block() { return machine->block; }

void twin_barrier() { pause(AT_BARRIER); }

void twin_together(void* own, void (*work)(void**)) {
    if (machine->work && machine->work != work) twin_fail("the lanes of a warp are at different instructions");
    machine->lanes[machine->current->thread.index.x % 32] = own, machine->work = work;
    pause(IN_WARP);
}

void twin_start_copy(void* to, const void* bytes) {
    memcpy(machine->current->copies.emplace_back(Copy{to, {}, machine->current->commits}).bytes, bytes, 16);
}

void twin_commit() { machine->current->commits++; }

void twin_await(unsigned open) {
    auto& copies = machine->current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->commit + open < machine->current->commits; ++copy) memcpy(copy->to, copy->bytes, 16);
    copies.erase(copies.begin(), copy);
}

void twin_fail(const char* message) {
    fprintf(stderr, "stand-in: %s\n", message);
    _Exit(70);
}

void twin_launch(const TwinKernel& kernel, TwinIndex grid, unsigned shared_bytes, const void* job) {
    static thread_local std::unique_ptr<Machine> own(new Machine);
    std::unique_ptr<unsigned char[]> shared(new unsigned char[shared_bytes]);
    machine = own.get(), machine->kernel = &kernel, machine->job = job;
    for (unsigned z = 0; z < grid.z; z++) {
        for (unsigned y = 0; y < grid.y; y++) {
            for (unsigned x = 0; x < grid.x; x++) {
                memset(shared.get(), 0xff, shared_bytes);
                machine->block = {{x, y, z}, grid, shared.get()};
                run_block((x + y + z) % 2);
            }
        }
    }
}
