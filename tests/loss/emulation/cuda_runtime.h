// Just enough of CUDA to run the kernels' source on a CPU, under the sanitizers.
//
// Blocks run one after another, and each thread is a fiber. A warp runs as far as it can before the next one
// starts, and odd blocks run their warps and lanes backwards, so that a missing barrier shows as a wrong
// result. A barrier or shuffle that only some threads reach aborts.
#pragma once

#include <math.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <functional>

#define __global__
#define __device__
#define __shared__ static __attribute__((section("shared_memory")))
#define __launch_bounds__(...)
#define __expf expf
#define __syncthreads() emulation::wait(emulation::BARRIER, __LINE__)

struct dim3 {
    unsigned x;
    dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

extern "C" [[gnu::visibility("hidden")]] char __start_shared_memory[], __stop_shared_memory[];

namespace emulation {

enum State { READY, SHUFFLE, BARRIER, DONE };
struct Fiber {
    void* jump[5];
    bool started;
    State state;
    int line, partner;
    float sent, received;
};
inline Fiber fibers[1024];
inline void* scheduler[5];
inline std::function<void()> kernel;

inline void require(bool condition, const char* message) {
    if (condition) return;
    fprintf(stderr, "emulation: %s\n", message);
    abort();
}

// swapcontext costs a system call; these builtins cost nanoseconds.
[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] inline void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] inline void swap(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

inline void wait(State state, int line) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state;
    self.line = line;
    swap(self.jump, scheduler);
}

// A fiber's whole life: it runs the current kernel once for each block.
inline void run_fiber() {
    for (;;) {
        kernel();
        wait(DONE, 0);
    }
}

[[gnu::noipa]] inline void start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = 1 << 18;
    context.uc_stack.ss_sp = mmap(nullptr, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    makecontext(&context, run_fiber, 0);
    setcontext(&context);
}

[[gnu::noipa]] inline void resume(Fiber& fiber) {
    if (__builtin_setjmp(scheduler)) return;
    if (fiber.started) jump(fiber.jump);
    fiber.started = true;
    start();
}

inline void run_warp(int warp, bool backwards) {
    Fiber* lanes = fibers + warp * 32;
    do {
        for (int i = 0; i < 32; ++i) {
            threadIdx.x = warp * 32 + (backwards ? 31 - i : i);
            resume(fibers[threadIdx.x]);
        }
        for (int i = 0; i < 32; ++i) {
            require(lanes[i].state == lanes[0].state && lanes[i].line == lanes[0].line, "a warp diverged");
            lanes[i].received = lanes[lanes[i].partner].sent;
        }
    } while (lanes[0].state == SHUFFLE);
}

// A block starts with rubbish in shared memory, not with what the last one left there.
[[gnu::noipa, gnu::no_sanitize("address", "undefined")]] inline void spoil_shared_memory() {
    for (volatile char* byte = __start_shared_memory; byte != __stop_shared_memory; ++byte) *byte = 0x7f;
}

inline void run_block(int warps, bool backwards) {
    if (warps > 1) spoil_shared_memory();  // the one-warp kernels have none
    do {
        for (int i = 0; i < warps; ++i) run_warp(backwards ? warps - 1 - i : i, backwards);
        for (int i = 0; i < warps; ++i) require(fibers[i * 32].line == fibers[0].line, "a block diverged");
    } while (fibers[0].state != DONE);
}

}  // namespace emulation

inline float __shfl_xor_sync(unsigned mask, float value, int step) {
    emulation::require(mask == 0xffffffffu, "only whole warps are emulated");
    emulation::Fiber& self = emulation::fibers[threadIdx.x];
    self.sent = value;
    self.partner = (threadIdx.x % 32) ^ step;
    emulation::wait(emulation::SHUFFLE, step);
    return self.received;
}

inline int atomicAdd(int* address, int value) { return (*address += value) - value; }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
};

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Parameters... arguments) {
    const unsigned threads = config->blockDim.x;
    if (!config->gridDim.x || !threads || threads > 1024 || threads % 32) return cudaErrorInvalidConfiguration;
    emulation::kernel = [=] { kernel(arguments...); };
    gridDim = config->gridDim;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) emulation::run_block(threads / 32, blockIdx.x % 2);
    return cudaSuccess;
}
