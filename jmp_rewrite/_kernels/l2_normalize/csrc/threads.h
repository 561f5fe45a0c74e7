// Spreads a kernel over XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace l2_normalize {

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
inline void Run(xla::ffi::ThreadPool& pool, const Kernel& kernel, const Call& call, int64_t rows) {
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
  for (int64_t i = 0; i < rows * pieces; ++i) row_sums[i / pieces] += piece_sums[i];
  ParallelFor(pool, rows * pieces, [&](int64_t i) {
    kernel.write_piece(call, begin(i), begin(i + 1), row_sums[i / pieces]);
  });
}

}  // namespace l2_normalize
