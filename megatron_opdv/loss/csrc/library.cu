// The C functions that kernels.py calls. Tensors are contiguous and on the current device.
// Each function queues one kernel on `stream`, and returns null or the text of the launch's error.
#include "divergence.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

template <class... Parameters, class... Arguments>
const char* launch(void (*kernel)(Parameters...), int rows, int threads, cudaStream_t stream,
                   Arguments... arguments) {
    if (rows == 0) return nullptr;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(rows), config.blockDim = dim3(threads), config.stream = stream;
    cudaError_t status = cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

enum { FLOAT32, FLOAT16, BFLOAT16 };

}  // namespace

EXPORT int opdv_can_scan(int width, int k) { return width > 0 && width <= MAX_TILES * TILE && k <= MAX_K; }

EXPORT const char* opdv_scan(cudaStream_t stream, int rows, const float* logits, int width, int first,
                             const int64_t* token_ids, int k, float* summaries, Key* top) {
    return launch(scan, rows, THREADS, stream, logits, width, first, token_ids, k, summaries, top);
}

EXPORT const char* opdv_merge(cudaStream_t stream, int rows, const float* summaries, const Key* keys, int shards,
                              int k, float* figures, int64_t* ids, float* buckets) {
    return launch(merge, rows, WARP, stream, summaries, keys, shards, k, figures, ids, buckets);
}

EXPORT const char* opdv_dot(cudaStream_t stream, int rows, int type, const void* hidden, const void* weight,
                            int size, int width, int first, const int64_t* ids, int k, float* out) {
    auto run = [&](auto kernel) {
        return launch(kernel, rows, THREADS, stream, hidden, weight, size, width, first, ids, k, out);
    };
    return type == FLOAT32 ? run(dot<float>) : type == FLOAT16 ? run(dot<__half>) : run(dot<__nv_bfloat16>);
}

EXPORT const char* opdv_divergence(cudaStream_t stream, int rows, const float* student, const float* teacher,
                                   const float* teacher_lse, const float* weights, int k, float alpha,
                                   float* losses, float* outside, float* inside) {
    return launch(divergence, rows, WARP, stream, student, teacher, teacher_lse, weights, k, alpha, losses,
                  outside, inside);
}

EXPORT const char* opdv_write_gradient(cudaStream_t stream, int rows, int type, float* logits, int width,
                                       int first, const float* lse, const float* outside, const int64_t* ids,
                                       const float* inside, int k) {
    auto kernel = type == FLOAT32   ? write_gradient<float>
                  : type == FLOAT16 ? write_gradient<__half>
                                    : write_gradient<__nv_bfloat16>;
    return launch(kernel, rows, THREADS, stream, logits, width, first, lse, outside, ids, inside, k);
}
