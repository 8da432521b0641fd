// From logits to the exact top K: `scan` on each shard, then `merge` across shards.
#pragma once

#include "common.cuh"

namespace {

constexpr int TILE = WARP * 8;   // logits that a warp takes at once
constexpr int MAX_TILES = 2048;  // also the most candidates that shared memory holds
constexpr int MAX_K = MAX_TILES / 2;

// A lane's eight logits of a tile. Each of the warp's two loads is contiguous.
struct Tile {
    Vector<float, 4> half[2];
    int start;

    __device__ Tile(const float* row, int width, int tile) : start(tile * TILE + threadIdx.x % WARP * 4) {
        half[0] = load_four(row, column(0), width);
        half[1] = load_four(row, column(4), width);
    }
    // Where in the row this lane's i-th logit is.
    __device__ int column(int i) const { return start + i / 4 * (TILE / 2) + i % 4; }
    __device__ float operator[](int i) const { return half[i / 4].at[i % 4]; }
};

// Sorts `count` keys in shared memory, best first, by a bitonic sort. Returns the k-th best, or NO_KEY.
// There is a barrier before the first read and after the last.
__device__ Key sort_keys(Key* keys, int count, int k) {
    int size = 1;
    while (size < count) size *= 2;
    for (int i = count + threadIdx.x; i < size; i += THREADS) keys[i] = NO_KEY;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int gap = run / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                int i = 2 * pair - (pair & (gap - 1));
                Key a = keys[i];
                Key b = keys[i + gap];
                if ((a < b) == ((i & run) == 0)) {
                    keys[i] = b;
                    keys[i + gap] = a;
                }
            }
            __syncthreads();
        }
    }
    Key kth = k <= count ? keys[k - 1] : NO_KEY;
    __syncthreads();
    return kth;
}

// Ops.scan. It reads the row once, and keeps three numbers a tile: its maximum, its mass (the sum of
// exp(logit - maximum)) and its moment (the same sum, weighted by logit - maximum, for the entropy).
// The k-th best of the tiles' maxima is a threshold under the top k, so only the k tiles that reach it are
// read again. Asked for more than two blocks a multiprocessor, the compiler spills registers.
__global__ void __launch_bounds__(THREADS, 2)
scan(const float* logits, int width, int vocab_start, const int64_t* token_ids, int k, float* summaries,
     Key* top_keys) {
    __shared__ float maxima[MAX_TILES];
    __shared__ float masses[MAX_TILES];
    __shared__ float moments[MAX_TILES];
    __shared__ Key keys[MAX_TILES];
    __shared__ int candidates_found;
    const int64_t row_index = blockIdx.x;
    const float* row = logits + row_index * width;
    const int tiles = (width + TILE - 1) / TILE;
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;

    // Each tile's three numbers.
    for (int t = warp; t < tiles; t += WARPS) {
        Tile tile(row, width, t);
        float maximum = ABSENT_LOGIT;
        float mass = 0;
        float moment = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) maximum = fmaxf(maximum, tile[i]);
        maximum = warp_reduce(maximum, Max());
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            float shifted = tile[i] - maximum;
            float exponential = __expf(shifted);
            mass += exponential;
            moment += exponential * shifted;
        }
        mass = warp_reduce(mass, Sum());
        moment = warp_reduce(moment, Sum());
        if (lane == 0) {
            maxima[t] = maximum;
            masses[t] = mass;
            moments[t] = moment;
        }
    }
    __syncthreads();  // every tile's numbers are written

    // The same three for the whole row.
    float maximum = ABSENT_LOGIT;
    float mass = 0;
    float moment = 0;
    for (int t = threadIdx.x; t < tiles; t += THREADS) maximum = fmaxf(maximum, maxima[t]);
    maximum = block_reduce(maximum, Max());
    for (int t = threadIdx.x; t < tiles; t += THREADS) {
        float shift = maxima[t] - maximum;
        float scale = expf(shift);
        mass += scale * masses[t];
        moment += scale * moments[t] + scale * shift * masses[t];
    }
    mass = block_reduce(mass, Sum());
    moment = block_reduce(moment, Sum());

    float tail_mass = mass;
    if (k) {
        // With the tile's last id, this key is no better than that of the tile's best logit.
        for (int t = threadIdx.x; t < tiles; t += THREADS)
            keys[t] = pack_key(maxima[t], vocab_start + (t + 1) * TILE - 1);
        Key threshold = sort_keys(keys, tiles, k);

        // Collect the logits that reach the threshold. If they overflow `keys`, those that fitted give a higher
        // threshold, and we go again. Which ones fitted depends on timing; the final top k does not.
        int count;
        do {
            if (threadIdx.x == 0) candidates_found = 0;
            __syncthreads();
            for (int t = warp; t < tiles; t += WARPS) {
                if (pack_key(maxima[t], vocab_start + t * TILE) < threshold) continue;
                Tile tile(row, width, t);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    Key key = pack_key(tile[i], vocab_start + tile.column(i));
                    if (tile.column(i) >= width || key < threshold) continue;
                    int slot = atomicAdd(&candidates_found, 1);
                    if (slot < MAX_TILES) keys[slot] = key;
                }
            }
            __syncthreads();
            count = candidates_found;
            threshold = sort_keys(keys, count < MAX_TILES ? count : MAX_TILES, k);
        } while (count > MAX_TILES);
        for (int i = threadIdx.x; i < k; i += THREADS) top_keys[row_index * k + i] = i < count ? keys[i] : NO_KEY;

        // Sum the tiles that hold any of the top k again, without those.
        for (int t = warp; t < tiles; t += WARPS) {
            if (pack_key(maxima[t], vocab_start + t * TILE) < threshold) continue;
            Tile tile(row, width, t);
            float remaining = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (pack_key(tile[i], vocab_start + tile.column(i)) < threshold)
                    remaining += __expf(tile[i] - maxima[t]);
            remaining = warp_reduce(remaining, Sum());
            if (lane == 0) masses[t] = remaining;
        }
        __syncthreads();  // the masses now leave out the top k
        tail_mass = 0;
        for (int t = threadIdx.x; t < tiles; t += THREADS) tail_mass += expf(maxima[t] - maximum) * masses[t];
        tail_mass = block_reduce(tail_mass, Sum());
    }

    if (threadIdx.x == 0) {
        float* summary = summaries + row_index * 4;
        int64_t token_column = token_ids[row_index] - vocab_start;
        summary[0] = maximum + logf(mass);        // the log-sum-exp
        summary[1] = logf(mass) - moment / mass;  // the entropy
        summary[2] = token_column >= 0 && token_column < width ? row[token_column] : 0.0f;
        summary[3] = clamp_min(maximum + logf(tail_mass), ABSENT_LOGIT);
    }
}

// A log-sum-exp that takes its terms one by one.
struct LogSumExp {
    float maximum = ABSENT_LOGIT;
    float mass = 0;  // the sum of exp(term - maximum)

    __device__ void add(float logit) {
        float new_maximum = fmaxf(maximum, logit);
        mass = mass * expf(maximum - new_maximum) + expf(logit - new_maximum);
        maximum = new_maximum;
    }
    // Afterwards every lane holds the sum of all lanes' terms.
    __device__ void reduce_over_warp() {
        float warp_maximum = warp_reduce(maximum, Max());
        mass = warp_reduce(mass * expf(maximum - warp_maximum), Sum());
        maximum = warp_maximum;
    }
    __device__ float total() const { return maximum + logf(mass); }
    __device__ float log_softmax(float logit) const { return logit - maximum - logf(mass); }
};

// Ops.merge, with one warp a row. Each shard's keys are sorted, so a key's rank among all is found by bisection.
__global__ void __launch_bounds__(WARP)
merge(const float* summaries, const Key* keys, int shards, int k, float* statistics, int64_t* top_ids,
      float* buckets) {
    const int64_t row = blockIdx.x;
    const int64_t rows = gridDim.x;
    LogSumExp whole;
    LogSumExp tail;
    for (int shard = threadIdx.x; shard < shards; shard += WARP) {
        const float* summary = summaries + (shard * rows + row) * 4;
        whole.add(summary[0]);
        tail.add(summary[3]);
    }
    whole.reduce_over_warp();

    for (int i = threadIdx.x; i < shards * k; i += WARP) {
        int own_shard = i / k;
        int rank = i % k;
        const Key key = keys[(own_shard * rows + row) * k + rank];
        for (int shard = 0; shard < shards; ++shard) {
            const Key* others = keys + (shard * rows + row) * k;
            int low = 0;
            int high = shard == own_shard ? 0 : k;
            while (low < high) {
                int middle = (low + high) / 2;
                // Only NO_KEY repeats. Lower shards go first, so that every rank is taken once.
                if (others[middle] > key || (others[middle] == key && shard < own_shard)) low = middle + 1;
                else high = middle;
            }
            rank += low;
        }
        if (rank < k) {
            top_ids[row * k + rank] = id_of(key);
            buckets[row * (k + 1) + rank] = logit_of(key);
        } else {
            tail.add(logit_of(key));
        }
    }
    tail.reduce_over_warp();

    if (threadIdx.x == 0) {
        float entropy = 0;
        float token_logit = 0;
        for (int shard = 0; shard < shards; ++shard) {
            const float* summary = summaries + (shard * rows + row) * 4;
            float log_share = whole.log_softmax(summary[0]);
            entropy += expf(log_share) * (summary[1] - log_share);
            token_logit += summary[2];
        }
        statistics[row * 3] = whole.total();
        statistics[row * 3 + 1] = entropy;
        statistics[row * 3 + 2] = token_logit - whole.total();
        buckets[row * (k + 1) + k] = tail.total();
    }
}

}  // namespace
