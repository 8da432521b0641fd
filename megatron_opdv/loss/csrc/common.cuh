// Shared parts of the kernels. ops.py says what each computes.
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

constexpr float NOTHING = -1e30f;
constexpr Key NO_KEY = INT64_MIN;
constexpr int WARP = 32;
constexpr int THREADS = 512;
constexpr int WARPS = THREADS / WARP;

__device__ inline Key pack(float value, int id) {
    int bits = __float_as_int(value == 0.0f ? 0.0f : value);  // -0 ties with 0
    bits ^= (bits >> 31) & INT32_MAX;
    return Key(uint64_t(uint32_t(bits)) << 32 | uint32_t(INT32_MAX - id));
}

__device__ inline int id_of(Key key) { return INT32_MAX - int(key & INT32_MAX); }

__device__ inline float value_of(Key key) {
    int bits = int(key >> 32);
    return key == NO_KEY ? NOTHING : __int_as_float(bits ^ ((bits >> 31) & INT32_MAX));
}

// Unlike fmaxf, this keeps a NaN, so that a broken step is seen and skipped.
__device__ inline float at_least(float value, float floor) { return value < floor ? floor : value; }

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline void narrow(float value, float& out) { out = value; }
__device__ inline void narrow(float value, __half& out) { out = __float2half(value); }
__device__ inline void narrow(float value, __nv_bfloat16& out) { out = __float2bfloat16(value); }

// N values that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

__device__ inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Four logits from `start`, a multiple of 4; NOTHING past the end. With an odd width, rows start unaligned.
__device__ inline Vector<float, 4> load_four(const float* row, int start, int width) {
    if (is_aligned(row) && start + 4 <= width) return *reinterpret_cast<const Vector<float, 4>*>(row + start);
    Vector<float, 4> out;
#pragma unroll
    for (int i = 0; i < 4; ++i) out.at[i] = start + i < width ? row[start + i] : NOTHING;
    return out;
}

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every thread gets the result.
template <class Op>
__device__ float over_warp(float value, Op op) {
#pragma unroll
    for (int step = WARP / 2; step; step /= 2) value = op(value, __shfl_xor_sync(0xffffffffu, value, step));
    return value;
}

template <class Op>
__device__ float over_block(float value, Op op) {
    __shared__ float of_warp[WARPS];
    value = over_warp(value, op);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < WARPS; ++warp) value = op(value, of_warp[warp]);
    __syncthreads();  // before the next call overwrites of_warp
    return value;
}

}  // namespace
