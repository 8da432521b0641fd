// Shared parts of the kernels. ops.py says what each kernel computes, and keys.py what a Key is.
//
// A kernel runs one block a row, so rows are limited only by gridDim.x (2^31 - 1). Whole warps reach every
// shuffle and whole blocks every barrier. Floats are always added in a fixed order, so results repeat.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace {

using Key = int64_t;

constexpr float ABSENT_LOGIT = -1e30f;  // stands for no token
constexpr Key NO_KEY = INT64_MIN;       // stands for no candidate, and sorts below every key
constexpr int WARP = 32;                // threads in a warp
constexpr int THREADS = 512;            // threads in a block
constexpr int WARPS = THREADS / WARP;   // warps in a block

// A key that sorts by the logit first, and among equal logits puts the lower id higher.
__device__ inline Key pack_key(float logit, int id) {
    int bits = __float_as_int(logit == 0.0f ? 0.0f : logit);  // -0 ties with 0
    bits ^= (bits >> 31) & INT32_MAX;
    return Key(uint64_t(uint32_t(bits)) << 32 | uint32_t(INT32_MAX - id));
}

__device__ inline int id_of(Key key) { return INT32_MAX - int(key & INT32_MAX); }

__device__ inline float logit_of(Key key) {
    int bits = int(key >> 32);
    return key == NO_KEY ? ABSENT_LOGIT : __int_as_float(bits ^ ((bits >> 31) & INT32_MAX));
}

// Unlike fmaxf, this keeps a NaN, so that a broken step is seen and skipped.
__device__ inline float clamp_min(float value, float minimum) { return value < minimum ? minimum : value; }

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(__half value) { return __half2float(value); }
__device__ inline float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline void store_as(float value, float& out) { out = value; }
__device__ inline void store_as(float value, __half& out) { out = __float2half(value); }
__device__ inline void store_as(float value, __nv_bfloat16& out) { out = __float2bfloat16(value); }

// N values that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

__device__ inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Loads four logits from `start`, a multiple of 4, with ABSENT_LOGIT past the end of the row.
// With an odd width, rows start unaligned, and the logits are loaded one by one.
__device__ inline Vector<float, 4> load_four(const float* row, int start, int width) {
    if (is_aligned(row) && start + 4 <= width) return *reinterpret_cast<const Vector<float, 4>*>(row + start);
    Vector<float, 4> out;
#pragma unroll
    for (int i = 0; i < 4; ++i) out.at[i] = start + i < width ? row[start + i] : ABSENT_LOGIT;
    return out;
}

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces `value` over the lanes of a warp. Every lane gets the result.
template <class Op>
__device__ float warp_reduce(float value, Op op) {
#pragma unroll
    for (int step = WARP / 2; step; step /= 2) value = op(value, __shfl_xor_sync(0xffffffffu, value, step));
    return value;
}

// Reduces `value` over the threads of a block. Every thread gets the result.
template <class Op>
__device__ float block_reduce(float value, Op op) {
    __shared__ float warp_results[WARPS];
    value = warp_reduce(value, op);
    if (threadIdx.x % WARP == 0) warp_results[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_results[0];
    for (int warp = 1; warp < WARPS; ++warp) value = op(value, warp_results[warp]);
    __syncthreads();  // before the next call overwrites warp_results
    return value;
}

}  // namespace
