// The C functions that kernels.py calls. Tensors are contiguous and on the current device.
// Each function queues one kernel on `stream`, and returns null or the text of the launch's error.
#include "divergence.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// Queues `kernel` with one block of `threads` for each row.
template <class... Parameters, class... Arguments>
const char* launch(void (*kernel)(Parameters...), int rows, int threads, cudaStream_t stream,
                   Arguments... arguments) {
    if (rows == 0) return nullptr;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(rows);
    config.blockDim = dim3(threads);
    config.stream = stream;
    cudaError_t status = cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// The values of `type`, as in kernels.py.
enum { FLOAT32, FLOAT16, BFLOAT16 };

}  // namespace

// Whether the tiles of a row, and the candidates for its top k, fit in the shared memory of `scan`.
EXPORT int opdv_can_scan(int width, int k) { return width > 0 && width <= MAX_TILES * TILE && k <= MAX_K; }

EXPORT const char* opdv_scan(cudaStream_t stream, int rows, const float* logits, int width, int vocab_start,
                             const int64_t* token_ids, int k, float* summaries, Key* top_keys) {
    return launch(scan, rows, THREADS, stream, logits, width, vocab_start, token_ids, k, summaries, top_keys);
}

EXPORT const char* opdv_merge(cudaStream_t stream, int rows, const float* summaries, const Key* keys, int shards,
                              int k, float* statistics, int64_t* top_ids, float* buckets) {
    return launch(merge, rows, WARP, stream, summaries, keys, shards, k, statistics, top_ids, buckets);
}

EXPORT const char* opdv_dot(cudaStream_t stream, int rows, int type, const void* hidden, const void* weight,
                            int hidden_size, int width, int vocab_start, const int64_t* ids, int k, float* logits) {
    auto run = [&](auto kernel) {
        return launch(kernel, rows, THREADS, stream, hidden, weight, hidden_size, width, vocab_start, ids, k, logits);
    };
    if (type == FLOAT32) return run(dot<float>);
    if (type == FLOAT16) return run(dot<__half>);
    return run(dot<__nv_bfloat16>);
}

EXPORT const char* opdv_divergence(cudaStream_t stream, int rows, const float* student, const float* teacher,
                                   const float* teacher_lse, const float* weights, int k, float alpha,
                                   float* losses, float* tail_scale, float* top_gradients) {
    return launch(divergence, rows, WARP, stream, student, teacher, teacher_lse, weights, k, alpha, losses,
                  tail_scale, top_gradients);
}

EXPORT const char* opdv_write_gradient(cudaStream_t stream, int rows, int type, float* logits, int width,
                                       int vocab_start, const float* lse, const float* tail_scale,
                                       const int64_t* ids, const float* top_gradients, int k) {
    auto run = [&](auto kernel) {
        return launch(kernel, rows, THREADS, stream, logits, width, vocab_start, lse, tail_scale, ids,
                      top_gradients, k);
    };
    if (type == FLOAT32) return run(write_gradient<float>);
    if (type == FLOAT16) return run(write_gradient<__half>);
    return run(write_gradient<__nv_bfloat16>);
}
