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
  for (int64_t i = 0; i < rows * pieces; ++i) row_sums[i / pieces] += piece_sums[i];
  ParallelFor(pool, rows * pieces, [&](int64_t i) {
    kernel.write_piece(call, begin(i), begin(i + 1), row_sums[i / pieces]);
  });
}

// Contiguous arrays: `batch` matrices of `rows` by `columns`, and a half vector for each.
struct MatvecCall {
  const char* vector;
  const char* matrix;
  float* out;
  int64_t batch, rows, columns;
  int64_t matrix_itemsize;

  Tile TileAt(int64_t vector_index, int64_t matrix_index, int64_t out_index, int64_t tile_rows,
              int64_t tile_columns) const {
    return {vector + vector_index * sizeof(Float16), matrix + matrix_index * matrix_itemsize,
            out + out_index, tile_rows, tile_columns, columns};
  }
};

// `out` is [batch, rows].
inline void RunAlongRows(xla::ffi::ThreadPool& pool, const MatvecKernel& kernel,
                         const MatvecCall& call) {
  const int64_t step = kMatvecRows * CeilDiv(kTaskElements, kMatvecRows * call.columns);
  const int64_t bands = CeilDiv(call.rows, step);
  ParallelFor(pool, call.batch * bands, [&](int64_t task) {
    const int64_t item = task / bands, row = task % bands * step, first = item * call.rows + row;
    kernel.along_rows(call.TileAt(item * call.columns, first * call.columns, first,
                                  std::min(step, call.rows - row), call.columns));
  });
}

// `out` is [batch, bands, columns]: the sum over each band of rows, which the caller adds up.
inline void RunDownColumns(xla::ffi::ThreadPool& pool, const MatvecKernel& kernel,
                           const MatvecCall& call, int64_t bands) {
  constexpr int64_t kColumns = 4096;  // Their sums stay in the L1 cache.
  const int64_t step = CeilDiv(call.rows, bands), strips = CeilDiv(call.columns, kColumns);
  ParallelFor(pool, call.batch * bands * strips, [&](int64_t task) {
    const int64_t band = task / strips, column = task % strips * kColumns;
    const int64_t row = std::min(band % bands * step, call.rows);
    const int64_t first = band / bands * call.rows + row;
    kernel.down_columns(call.TileAt(first, first * call.columns + column,
                                    band * call.columns + column, std::min(step, call.rows - row),
                                    std::min(kColumns, call.columns - column)));
  });
}

}  // namespace jmp_rewrite
