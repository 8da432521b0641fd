// From the top K to the logits' gradient: the teacher's `dot`, `divergence` and `write_gradient`.
#pragma once

#include "select.cuh"

namespace {

constexpr float MAX_LOG_MASS = -1e-7f;        // of the top K, so that the tail is never empty
constexpr float MIN_LOG_TAIL = -16.1180957f;  // log(1 - exp(MAX_LOG_MASS))

// Ops.dot, with one warp an id.
template <class T>
__global__ void __launch_bounds__(THREADS)
dot(const T* hidden, const T* weight, int hidden_size, int width, int vocab_start, const int64_t* ids, int k,
    float* logits) {
    constexpr int N = 16 / sizeof(T);  // values in one load
    const int64_t row = blockIdx.x;
    const T* state = hidden + row * hidden_size;
    const int lane = threadIdx.x % WARP;
    for (int j = threadIdx.x / WARP; j < k; j += WARPS) {
        const int64_t local_id = ids[row * k + j] - vocab_start;
        float sum = 0;
        if (local_id >= 0 && local_id < width) {
            const T* weight_row = weight + local_id * hidden_size;
            const int vector_loads = is_aligned(state) && is_aligned(weight_row) ? hidden_size / N : 0;
            for (int i = lane; i < vector_loads; i += WARP) {
                const Vector<T, N> a = reinterpret_cast<const Vector<T, N>*>(state)[i];
                const Vector<T, N> b = reinterpret_cast<const Vector<T, N>*>(weight_row)[i];
#pragma unroll
                for (int n = 0; n < N; ++n) sum += to_float(a.at[n]) * to_float(b.at[n]);
            }
            for (int i = vector_loads * N + lane; i < hidden_size; i += WARP)
                sum += to_float(state[i]) * to_float(weight_row[i]);
        }
        sum = warp_reduce(sum, Sum());
        if (lane == 0) logits[row * k + j] = sum;
    }
}

// One bucket of the divergence, as in `_bucket_terms` of ops.py. p is the student's probability, q the teacher's.
struct Bucket {
    float term;   // its part of the loss
    float slope;  // the derivative of the loss with respect to log p

    __device__ Bucket(float log_p, float log_q, float alpha) {
        const float p = expf(log_p);
        const float q = expf(log_q);
        const float log_ratio = log_q - log_p;
        const float relative_gap = expm1f(-fabsf(log_ratio));  // the smaller of p and q over the larger, minus 1
        const bool p_is_larger = log_ratio <= 0;
        if (alpha == 0 || alpha == 1) {
            const float q_minus_p = (p_is_larger ? p : -q) * relative_gap;
            slope = alpha == 1 ? -p * log_ratio : -q_minus_p;
            term = slope + (alpha == 1 ? q_minus_p : q * log_ratio);
        } else {
            // m is the mixture, (1 - alpha) * p + alpha * q.
            const float log_m_over_larger = log1pf((p_is_larger ? alpha : 1 - alpha) * relative_gap);
            slope = -(1 - alpha) * p * (log_m_over_larger + (p_is_larger ? 0 : log_ratio));
            term = slope - alpha * q * (log_m_over_larger - (p_is_larger ? log_ratio : 0));
        }
        term = clamp_min(term, 0);
    }
};

// Ops.divergence, with one warp a row. With `teacher_lse`, a row of `teacher` has k logits; without, also the tail's.
__global__ void __launch_bounds__(WARP)
divergence(const float* student, const float* teacher, const float* teacher_lse, const float* weights, int k,
           float alpha, float* losses, float* tail_scale, float* top_gradients) {
    const int64_t row = blockIdx.x;
    student += row * (k + 1);
    teacher += row * (teacher_lse ? k : k + 1);
    top_gradients += row * k;
    const float teacher_shift = teacher_lse ? teacher_lse[row] : 0.0f;
    const float weight = weights[row];

    // The normalisers of the student's buckets and of the teacher's.
    LogSumExp p;
    LogSumExp q;
    for (int i = threadIdx.x; i < k; i += WARP) {
        p.add(student[i]);
        q.add(teacher[i] - teacher_shift);
    }
    p.reduce_over_warp();
    q.reduce_over_warp();
    const float teacher_tail = teacher_lse ? logf(-expm1f(fminf(q.total(), MAX_LOG_MASS))) : teacher[k];
    p.add(student[k]);
    q.add(teacher_tail);

    // A clamped tail passes no gradient on.
    const float unclamped_log_tail = p.log_softmax(student[k]);
    const float log_tail = clamp_min(unclamped_log_tail, MIN_LOG_TAIL);
    const Bucket tail(log_tail, clamp_min(q.log_softmax(teacher_tail), MIN_LOG_TAIL), alpha);
    const float tail_slope = unclamped_log_tail > MIN_LOG_TAIL ? tail.slope : 0.0f;

    float loss = 0;
    float slope_sum = 0;
    for (int i = threadIdx.x; i < k; i += WARP) {
        const Bucket bucket(p.log_softmax(student[i]), q.log_softmax(teacher[i] - teacher_shift), alpha);
        loss += bucket.term;
        slope_sum += bucket.slope;
        top_gradients[i] = bucket.slope;
    }
    loss = warp_reduce(loss, Sum()) + tail.term;
    slope_sum = warp_reduce(slope_sum, Sum()) + tail_slope;

    // Back through the softmax.
    for (int i = threadIdx.x; i < k; i += WARP)
        top_gradients[i] = weight * (top_gradients[i] - expf(p.log_softmax(student[i])) * slope_sum);
    if (threadIdx.x == 0) {
        losses[row] = weight * loss;
        tail_scale[row] = weight * (tail_slope / expf(log_tail) - slope_sum);
    }
}

// Ops.write_gradient. A row's gradient goes to the start of the row. If T is narrower than float, it lands on
// logits of this round or an earlier one, which the barrier ensures have been read.
template <class T>
__global__ void __launch_bounds__(THREADS)
write_gradient(float* logits, int width, int vocab_start, const float* lse, const float* tail_scale,
               const int64_t* ids, const float* top_gradients, int k) {
    const int64_t row_index = blockIdx.x;
    float* row = logits + row_index * width;
    T* out = reinterpret_cast<T*>(row);
    const float shift = lse[row_index];
    const float scale = tail_scale[row_index];
    for (int round = 0; round * WARPS * TILE < width; ++round) {
        const Tile tile(row, width, round * WARPS + threadIdx.x / WARP);
        if (sizeof(T) < sizeof(float)) __syncthreads();
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
            Vector<T, 4> four;
#pragma unroll
            for (int n = 0; n < 4; ++n) store_as(scale * __expf(tile[i + n] - shift), four.at[n]);
            if (is_aligned(row) && tile.column(i) + 4 <= width) {
                *reinterpret_cast<Vector<T, 4>*>(out + tile.column(i)) = four;
            } else {
#pragma unroll
                for (int n = 0; n < 4; ++n)
                    if (tile.column(i + n) < width) out[tile.column(i + n)] = four.at[n];
            }
        }
    }
    __syncthreads();  // the top k overwrite what other threads wrote
    for (int i = threadIdx.x; i < k; i += THREADS) {
        const int64_t local_id = ids[row_index * k + i] - vocab_start;
        if (local_id >= 0 && local_id < width) store_as(top_gradients[row_index * k + i], out[local_id]);
    }
}

}  // namespace
