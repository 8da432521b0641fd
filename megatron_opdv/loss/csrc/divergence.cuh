// From the top K to the logits' gradient: the teacher's `dot`, `divergence` and `write_gradient`.
#pragma once

#include "select.cuh"

namespace {

constexpr float MAX_LOG_MASS = -1e-7f;
constexpr float MIN_LOG_TAIL = -16.1180957f;  // log(1 - exp(MAX_LOG_MASS))

// One warp an id.
template <class T>
__global__ void __launch_bounds__(THREADS)
dot(const T* hidden, const T* weight, int size, int width, int first, const int64_t* ids, int k, float* out) {
    constexpr int N = 16 / sizeof(T);
    const int64_t row = blockIdx.x;
    const T* state = hidden + row * size;
    const int lane = threadIdx.x % WARP;
    for (int j = threadIdx.x / WARP; j < k; j += WARPS) {
        const int64_t local = ids[row * k + j] - first;
        float sum = 0;
        if (local >= 0 && local < width) {
            const T* vector = weight + local * size;
            const int whole = is_aligned(state) && is_aligned(vector) ? size / N : 0;
            for (int i = lane; i < whole; i += WARP) {
                const Vector<T, N> a = reinterpret_cast<const Vector<T, N>*>(state)[i];
                const Vector<T, N> b = reinterpret_cast<const Vector<T, N>*>(vector)[i];
#pragma unroll
                for (int n = 0; n < N; ++n) sum += widen(a.at[n]) * widen(b.at[n]);
            }
            for (int i = whole * N + lane; i < size; i += WARP) sum += widen(state[i]) * widen(vector[i]);
        }
        sum = over_warp(sum, Sum());
        if (lane == 0) out[row * k + j] = sum;
    }
}

// A bucket's part of the loss, and its derivative with respect to log p.
struct Bucket {
    float term, slope;

    __device__ Bucket(float log_p, float log_q, float alpha) {
        const float p = expf(log_p), q = expf(log_q), gap = log_q - log_p, shrink = expm1f(-fabsf(gap));
        const bool below = gap <= 0;
        if (alpha == 0 || alpha == 1) {
            const float excess = (below ? p : -q) * shrink;
            slope = alpha == 1 ? -p * gap : -excess;
            term = slope + (alpha == 1 ? excess : q * gap);
        } else {
            const float log_m_over_larger = log1pf((below ? alpha : 1 - alpha) * shrink);
            slope = -(1 - alpha) * p * (log_m_over_larger + (below ? 0 : gap));
            term = slope - alpha * q * (log_m_over_larger - (below ? gap : 0));
        }
        term = at_least(term, 0);
    }
};

// One warp a row. With `teacher_lse`, a row of `teacher` has k logits; without, also the tail's.
__global__ void __launch_bounds__(WARP)
divergence(const float* student, const float* teacher, const float* teacher_lse, const float* weights, int k,
           float alpha, float* losses, float* outside, float* inside) {
    const int64_t row = blockIdx.x;
    student += row * (k + 1), teacher += row * (teacher_lse ? k : k + 1), inside += row * k;
    const float shift = teacher_lse ? teacher_lse[row] : 0.0f, weight = weights[row];

    LogSum p, q;
    for (int i = threadIdx.x; i < k; i += WARP) p.add(student[i]), q.add(teacher[i] - shift);
    p.join(), q.join();
    const float teacher_tail = teacher_lse ? logf(-expm1f(fminf(q.total(), MAX_LOG_MASS))) : teacher[k];
    p.add(student[k]), q.add(teacher_tail);

    const float free_tail = p.log_share(student[k]), log_tail = at_least(free_tail, MIN_LOG_TAIL);
    const Bucket tail(log_tail, at_least(q.log_share(teacher_tail), MIN_LOG_TAIL), alpha);
    const float tail_slope = free_tail > MIN_LOG_TAIL ? tail.slope : 0.0f;
    float loss = 0, total = 0;
    for (int i = threadIdx.x; i < k; i += WARP) {
        const Bucket bucket(p.log_share(student[i]), q.log_share(teacher[i] - shift), alpha);
        loss += bucket.term, total += bucket.slope, inside[i] = bucket.slope;
    }
    loss = over_warp(loss, Sum()) + tail.term, total = over_warp(total, Sum()) + tail_slope;
    for (int i = threadIdx.x; i < k; i += WARP)
        inside[i] = weight * (inside[i] - expf(p.log_share(student[i])) * total);
    if (threadIdx.x == 0) losses[row] = weight * loss, outside[row] = weight * (tail_slope / expf(log_tail) - total);
}

// A row's gradient goes to the start of the row. If T is narrower than float, it lands on logits of this
// round or an earlier one, which the barrier ensures have been read.
template <class T>
__global__ void __launch_bounds__(THREADS)
write_gradient(float* logits, int width, int first, const float* lse, const float* outside, const int64_t* ids,
               const float* inside, int k) {
    const int64_t row_index = blockIdx.x;
    float* row = logits + row_index * width;
    T* out = reinterpret_cast<T*>(row);
    const float shift = lse[row_index], factor = outside[row_index];
    for (int round = 0; round * WARPS * TILE < width; ++round) {
        const Tile tile(row, width, round * WARPS + threadIdx.x / WARP);
        if (sizeof(T) < sizeof(float)) __syncthreads();
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
            Vector<T, 4> four;
#pragma unroll
            for (int n = 0; n < 4; ++n) narrow(factor * __expf(tile[i + n] - shift), four.at[n]);
            if (is_aligned(row) && tile.id(i) + 4 <= width) {
                *reinterpret_cast<Vector<T, 4>*>(out + tile.id(i)) = four;
            } else {
#pragma unroll
                for (int n = 0; n < 4; ++n)
                    if (tile.id(i + n) < width) out[tile.id(i + n)] = four.at[n];
            }
        }
    }
    __syncthreads();  // the top k overwrite what other threads wrote
    for (int i = threadIdx.x; i < k; i += THREADS) {
        const int64_t local = ids[row_index * k + i] - first;
        if (local >= 0 && local < width) narrow(inside[row_index * k + i], out[local]);
    }
}

}  // namespace
