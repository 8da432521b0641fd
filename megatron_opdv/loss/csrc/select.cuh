// From logits to the exact top K: `scan` on each shard, then `merge` across shards.
#pragma once

#include "common.cuh"

namespace {

constexpr int TILE = WARP * 8;  // logits that a warp takes at once
constexpr int MAX_TILES = 2048;  // also the room for candidates
constexpr int MAX_K = MAX_TILES / 2;

// A lane's eight logits of a tile. Each of the warp's two loads is contiguous.
struct Tile {
    Vector<float, 4> half[2];
    int start;

    __device__ Tile(const float* row, int width, int tile) : start(tile * TILE + threadIdx.x % WARP * 4) {
        half[0] = load_four(row, id(0), width);
        half[1] = load_four(row, id(4), width);
    }
    __device__ int id(int i) const { return start + i / 4 * (TILE / 2) + i % 4; }
    __device__ float operator[](int i) const { return half[i / 4].at[i % 4]; }
};

// Bitonic sort, best first; returns the k-th best. There is a barrier before the first read and after the last.
__device__ Key sort_keys(Key* keys, int count, int k) {
    int size = 1;
    while (size < count) size *= 2;
    for (int i = count + threadIdx.x; i < size; i += THREADS) keys[i] = NO_KEY;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int gap = run / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                int i = 2 * pair - (pair & (gap - 1));
                Key a = keys[i], b = keys[i + gap];
                if ((a < b) == ((i & run) == 0)) keys[i] = b, keys[i + gap] = a;
            }
            __syncthreads();
        }
    }
    Key kth = k <= count ? keys[k - 1] : NO_KEY;
    __syncthreads();
    return kth;
}

// Reads the row once, keeping three numbers a tile. The k-th best of the tiles' maxima is a floor under the
// top k, so only the k tiles that reach it are read again. Asked for more than two blocks a
// multiprocessor, the compiler spills registers.
__global__ void __launch_bounds__(THREADS, 2)
scan(const float* logits, int width, int first, const int64_t* token_ids, int k, float* summaries, Key* top) {
    __shared__ float peaks[MAX_TILES], masses[MAX_TILES], moments[MAX_TILES];
    __shared__ Key keys[MAX_TILES];
    __shared__ int found;
    const int64_t row_index = blockIdx.x;
    const float* row = logits + row_index * width;
    const int tiles = (width + TILE - 1) / TILE, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;

    for (int t = warp; t < tiles; t += WARPS) {
        Tile tile(row, width, t);
        float peak = NOTHING, mass = 0, moment = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) peak = fmaxf(peak, tile[i]);
        peak = over_warp(peak, Max());
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            float shifted = tile[i] - peak, e = __expf(shifted);
            mass += e, moment += e * shifted;
        }
        mass = over_warp(mass, Sum()), moment = over_warp(moment, Sum());
        if (lane == 0) peaks[t] = peak, masses[t] = mass, moments[t] = moment;
    }
    __syncthreads();  // the tiles' figures are in

    float peak = NOTHING, mass = 0, moment = 0;
    for (int t = threadIdx.x; t < tiles; t += THREADS) peak = fmaxf(peak, peaks[t]);
    peak = over_block(peak, Max());
    for (int t = threadIdx.x; t < tiles; t += THREADS) {
        float shift = peaks[t] - peak, scale = expf(shift);
        mass += scale * masses[t], moment += scale * moments[t] + scale * shift * masses[t];
    }
    mass = over_block(mass, Sum()), moment = over_block(moment, Sum());

    float rest = mass;
    if (k) {
        // With the tile's last id, this key is no better than that of the tile's best logit.
        for (int t = threadIdx.x; t < tiles; t += THREADS) keys[t] = pack(peaks[t], first + (t + 1) * TILE - 1);
        Key floor = sort_keys(keys, tiles, k);
        // If candidates overflow, those that fitted give a higher floor, and we go again. Which ones fitted
        // depends on timing; the final top k does not.
        int count;
        do {
            if (threadIdx.x == 0) found = 0;
            __syncthreads();
            for (int t = warp; t < tiles; t += WARPS) {
                if (pack(peaks[t], first + t * TILE) < floor) continue;
                Tile tile(row, width, t);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    Key key = pack(tile[i], first + tile.id(i));
                    if (tile.id(i) >= width || key < floor) continue;
                    int slot = atomicAdd(&found, 1);
                    if (slot < MAX_TILES) keys[slot] = key;
                }
            }
            __syncthreads();
            count = found;
            floor = sort_keys(keys, count < MAX_TILES ? count : MAX_TILES, k);
        } while (count > MAX_TILES);
        for (int i = threadIdx.x; i < k; i += THREADS) top[row_index * k + i] = i < count ? keys[i] : NO_KEY;

        for (int t = warp; t < tiles; t += WARPS) {
            if (pack(peaks[t], first + t * TILE) < floor) continue;
            Tile tile(row, width, t);
            float left = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (pack(tile[i], first + tile.id(i)) < floor) left += __expf(tile[i] - peaks[t]);
            left = over_warp(left, Sum());
            if (lane == 0) masses[t] = left;
        }
        __syncthreads();  // the masses now leave out the top k
        rest = 0;
        for (int t = threadIdx.x; t < tiles; t += THREADS) rest += expf(peaks[t] - peak) * masses[t];
        rest = over_block(rest, Sum());
    }

    if (threadIdx.x == 0) {
        float* summary = summaries + row_index * 4;
        int64_t token = token_ids[row_index] - first;
        summary[0] = peak + logf(mass);
        summary[1] = logf(mass) - moment / mass;
        summary[2] = token >= 0 && token < width ? row[token] : 0.0f;
        summary[3] = at_least(peak + logf(rest), NOTHING);
    }
}

// A log-sum-exp that takes its terms one by one.
struct LogSum {
    float peak = NOTHING, mass = 0;

    __device__ void add(float logit) {
        float higher = fmaxf(peak, logit);
        mass = mass * expf(peak - higher) + expf(logit - higher), peak = higher;
    }
    // Joins the lanes' sums.
    __device__ void join() {
        float highest = over_warp(peak, Max());
        mass = over_warp(mass * expf(peak - highest), Sum()), peak = highest;
    }
    __device__ float total() const { return peak + logf(mass); }
    __device__ float log_share(float logit) const { return logit - peak - logf(mass); }
};

// One warp a row. Each shard's keys are sorted, so a key's place among all is found by bisection.
__global__ void __launch_bounds__(WARP)
merge(const float* summaries, const Key* keys, int shards, int k, float* figures, int64_t* ids, float* buckets) {
    const int64_t row = blockIdx.x, rows = gridDim.x;
    LogSum whole, tail;
    for (int shard = threadIdx.x; shard < shards; shard += WARP) {
        const float* summary = summaries + (shard * rows + row) * 4;
        whole.add(summary[0]), tail.add(summary[3]);
    }
    whole.join();

    for (int i = threadIdx.x; i < shards * k; i += WARP) {
        int own = i / k, place = i % k;
        const Key key = keys[(own * rows + row) * k + place];
        for (int shard = 0; shard < shards; ++shard) {
            const Key* others = keys + (shard * rows + row) * k;
            int low = 0, high = shard == own ? 0 : k;
            while (low < high) {
                int middle = (low + high) / 2;
                // Only NO_KEY repeats. Lower shards go first, so that every place is taken once.
                if (others[middle] > key || (others[middle] == key && shard < own)) low = middle + 1;
                else high = middle;
            }
            place += low;
        }
        if (place < k) ids[row * k + place] = id_of(key), buckets[row * (k + 1) + place] = value_of(key);
        else tail.add(value_of(key));
    }
    tail.join();

    if (threadIdx.x == 0) {
        float entropy = 0, token_logit = 0;
        for (int shard = 0; shard < shards; ++shard) {
            const float* summary = summaries + (shard * rows + row) * 4;
            float log_share = whole.log_share(summary[0]);
            entropy += expf(log_share) * (summary[1] - log_share), token_logit += summary[2];
        }
        figures[row * 3] = whole.total();
        figures[row * 3 + 1] = entropy;
        figures[row * 3 + 2] = token_logit - whole.total();
        buckets[row * (k + 1) + k] = tail.total();
    }
}

}  // namespace
