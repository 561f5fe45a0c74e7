// What each instruction set provides to the FFI handlers.
#pragma once

// Included here, ahead of any target pragma, so that no inline function that the linker
// shares between files is compiled for a newer processor.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace jmp_rewrite {

constexpr int64_t kCacheLine = 64;  // Bytes.

enum class Dtype { kFloat32, kBFloat16, kFloat16 };
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Of l2-normalize.
struct Call {
  const void* x;
  const void* g;  // Null in the forward pass.
  void* out;      // Overlaps neither input.
  int64_t width;
  float epsilon;
  bool stream;  // Write past the cache. `out` then starts a cache line, and a row is no shorter.
};

struct Sums {
  double xx = 0;
  double xg = 0;

  void operator+=(const Sums& other) {
    xx += other.xx;
    xg += other.xg;
  }
};

// One direction at one pair of dtypes. `begin` and `end` index the flattened array.
struct L2NormalizeKernel {
  void (*whole_rows)(Call call, int64_t begin, int64_t end);
  // The two passes over a piece of a row that threads share.
  Sums (*sum_piece)(Call call, int64_t begin, int64_t end);
  void (*write_piece)(Call call, int64_t begin, int64_t end, Sums row);
};

constexpr int kMatvecRows = 8;  // Of a matrix, which are read side by side.

// A rectangle of a matrix, with its part of the vector and of the result.
struct Tile {
  const void* vector;
  const void* matrix;
  float* out;
  int64_t rows, columns;
  int64_t stride;  // Elements from one row to the next.
};

struct MatvecKernel {
  void (*along_rows)(Tile tile);    // out = matrix @ vector
  void (*down_columns)(Tile tile);  // out = vector @ matrix
};

// Each returns null for an unsupported pair of dtypes. `y` is also the dtype of `g`.
struct Kernels {
  const L2NormalizeKernel* (*l2_normalize)(bool backward, Dtype x, Dtype y);
  const MatvecKernel* (*matvec)(Dtype vector, Dtype matrix);
};

Kernels PortableKernels();
#ifdef __x86_64__
Kernels Avx2Kernels();
Kernels Avx512Kernels();
#endif

}  // namespace jmp_rewrite
