// Spreads the kernels over XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jmp_rewrite {

// Enough work to be worth waking a thread.
constexpr int64_t kTaskElements = 1 << 16;

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The caller works too, and waits only for tasks that have started, so a busy pool cannot
// deadlock it. A helper that starts late finds no task, and touches only the counters.
template <typename Task>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, const Task& task) {
  if (count == 1) return task(0);
  struct Counters {
    std::atomic<int64_t> next{0}, finished{0};
  };
  const auto counters = std::make_shared<Counters>();
  const auto work = [counters, count, task = &task] {
    for (int64_t i; (i = counters->next++) < count; ++counters->finished) (*task)(i);
  };
  for (int64_t helpers = std::min(count, pool.num_threads()) - 1; helpers > 0; --helpers) {
    pool.Schedule([work] { work(); });
  }
  work();
  while (counters->finished < count) std::this_thread::yield();
}

// The split depends on the shape alone, so results are the same on any number of threads.
inline void RunL2Normalize(xla::ffi::ThreadPool& pool, const L2NormalizeKernel& kernel,
                           const Call& call, int64_t rows) {
  const int64_t width = call.width, pieces = CeilDiv(width, kTaskElements);
  if (pieces <= rows) {
    const int64_t size = rows * width, step = CeilDiv(kTaskElements, width) * width;
    return ParallelFor(pool, CeilDiv(size, step), [&](int64_t task) {
      kernel.whole_rows(call, task * step, std::min((task + 1) * step, size));
    });
  }

  // A few very wide rows: threads share each row, and read it twice.
  const auto begin = [&](int64_t i) { return i / pieces * width + i % pieces * kTaskElements; };
  std::vector<Sums> piece_sums(rows * pieces), row_sums(rows);
  ParallelFor(pool, rows * pieces,
              [&](int64_t i) { piece_sums[i] = kernel.sum_piece(call, begin(i), begin(i + 1)); });
  for (int64_t i = 0; i < rows * pieces; ++i) {
    row_sums[i / pieces].xx += piece_sums[i].xx;
    row_sums[i / pieces].xg += piece_sums[i].xg;
  }
  ParallelFor(pool, rows * pieces, [&](int64_t i) {
    kernel.write_piece(call, begin(i), begin(i + 1), row_sums[i / pieces]);
  });
}

// Of a matrix. Reading them takes about as long as waking a thread.
constexpr int64_t kTaskBytes = 1 << 17;

// `call_for(item)` describes each of a batch of products of one shape.
template <typename CallFor>
void RunAlongRows(xla::ffi::ThreadPool& pool, const MatvecKernel& kernel, int64_t batch,
                  int64_t itemsize, const CallFor& call_for) {
  const int64_t rows = call_for(0).rows, columns = call_for(0).columns;
  const int64_t height = kMatvecRows * CeilDiv(kTaskBytes, kMatvecRows * columns * itemsize);
  const int64_t bands = CeilDiv(rows, height);
  ParallelFor(pool, batch * bands, [&](int64_t task) {
    const int64_t top = task % bands * height;
    kernel.along_rows(call_for(task / bands), {top, std::min(top + height, rows), 0, columns});
  });
}

// Each band of rows has sums of its own. The thread that ends a strip of columns adds them up, in
// an order that does not depend on the threads.
template <typename CallFor>
void RunDownColumns(xla::ffi::ThreadPool& pool, const MatvecKernel& kernel, int64_t batch,
                    int64_t itemsize, const CallFor& call_for) {
  constexpr int64_t kWidest = 4096;  // One vector's sums stay in the L1 cache.
  constexpr int64_t kMostBands = 16, kBandRows = 128;
  const int64_t count = call_for(0).count, rows = call_for(0).rows, columns = call_for(0).columns;
  const int64_t strips = CeilDiv(columns, kWidest);
  const int64_t width = kCacheLine * CeilDiv(columns, kCacheLine * strips);
  const int64_t least = std::max(CeilDiv(kTaskBytes, width * itemsize), CeilDiv(rows, kMostBands));
  const int64_t height = kBandRows * CeilDiv(least, kBandRows), bands = CeilDiv(rows, height);

  const int64_t size = count * columns;
  const std::unique_ptr<float[]> later_bands(new float[batch * (bands - 1) * size]);
  std::vector<std::atomic<int64_t>> finished(batch * strips);
  ParallelFor(pool, batch * strips * bands, [&](int64_t task) {
    const int64_t strip = task / bands, item = strip / strips, band = task % bands;
    const int64_t top = band * height, left = std::min(strip % strips * width, columns);
    const Tile tile = {top, std::min(top + height, rows), left, std::min(left + width, columns)};
    MatvecCall call = call_for(item);
    float* const out = call.out;
    float* const later = later_bands.get() + item * (bands - 1) * size;
    if (band > 0) call.out = later + (band - 1) * size;
    kernel.down_columns(call, tile);
    if (++finished[strip] < bands) return;
    for (int64_t i = 0; i < (bands - 1) * count; ++i) {
      kernel.add(out + i % count * columns + left, later + i * columns + left, tile.right - left);
    }
  });
}

}  // namespace jmp_rewrite
