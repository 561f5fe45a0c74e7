// A half vector times a matrix, summed in float32. It is included as l2_normalize.h is.

// The matrix is `Half`, or float32 that is rounded to `Half` as it is read.
template <typename Half, typename Stored>
struct Matvec {
  static ALWAYS_INLINE Floats LoadRounded(const Stored* from, int64_t room) {
    const Floats values = LoadWithin(from, room);
    if constexpr (std::is_same_v<Stored, Half>) return values;
    if constexpr (std::is_same_v<Half, BFloat16>) return (Floats)(ToBFloat16(values) << 16);
    Half halves[kLanes];
    Store(halves, values);
    return Load(halves);
  }

  // Calls `step(column, room, ahead)` for each vector of a row. Only the last can lack room.
  // `ahead` is the column to fetch, and runs on into the next group of rows.
  template <typename Step>
  static ALWAYS_INLINE void ForEachVector(const Tile& tile, const Step& step) {
    constexpr int64_t kAhead = 256;
    const int64_t columns = tile.columns, wrap = kMatvecRows * tile.stride - columns;
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      step(column, kLanes, column + kAhead + (column + kAhead < columns ? 0 : wrap));
    }
    if (column < columns) step(column, columns - column, column + kAhead + wrap);
  }

  template <int kRows>
  static ALWAYS_INLINE void DotRows(const Tile& tile, int64_t first) {
    const auto* vector = static_cast<const Half*>(tile.vector);
    const auto* matrix = static_cast<const Stored*>(tile.matrix) + first * tile.stride;
    const int64_t stride = tile.stride;
    Floats sums[kRows] = {};
    ForEachVector(tile, [&](int64_t column, int64_t room, int64_t ahead) INLINED {
      const Floats factors = LoadWithin(vector + column, room);
      UNROLL for (int row = 0; row < kRows; ++row) {
        Prefetch(matrix, row * stride + ahead);
        sums[row] += factors * LoadRounded(matrix + row * stride + column, room);
      }
    });
    UNROLL for (int row = 0; row < kRows; ++row) tile.out[first + row] = SumLanes(sums[row]);
  }

  template <int kRows>
  static ALWAYS_INLINE void AddRows(const Tile& tile, int64_t first) {
    const auto* vector = static_cast<const Half*>(tile.vector) + first;
    float factors[kRows + kLanes];
    UNROLL for (int row = 0; row < kRows; row += kLanes) {
      Store(factors + row, LoadWithin(vector + row, kRows - row));
    }
    const auto* matrix = static_cast<const Stored*>(tile.matrix) + first * tile.stride;
    const int64_t stride = tile.stride;
    float* const out = tile.out;
    ForEachVector(tile, [&](int64_t column, int64_t room, int64_t ahead) INLINED {
      Floats sums = LoadWithin(out + column, room);
      UNROLL for (int row = 0; row < kRows; ++row) {
        Prefetch(matrix, row * stride + ahead);
        sums += factors[row] * LoadRounded(matrix + row * stride + column, room);
      }
      StoreWithin(out + column, room, sums);
    });
  }

  static void AlongRows(Tile tile) {
    int64_t row = 0;
    for (; row + kMatvecRows <= tile.rows; row += kMatvecRows) DotRows<kMatvecRows>(tile, row);
    for (; row < tile.rows; ++row) DotRows<1>(tile, row);
  }

  static void DownColumns(Tile tile) {
    std::memset(tile.out, 0, tile.columns * sizeof(float));
    int64_t row = 0;
    for (; row + kMatvecRows <= tile.rows; row += kMatvecRows) AddRows<kMatvecRows>(tile, row);
    for (; row < tile.rows; ++row) AddRows<1>(tile, row);
  }

  static constexpr MatvecKernel kKernel = {AlongRows, DownColumns};
};

const MatvecKernel* FindMatvec(Dtype vector, Dtype matrix) {
  constexpr Dtype f32 = Dtype::kFloat32, bf16 = Dtype::kBFloat16, f16 = Dtype::kFloat16;
  if (vector == bf16 && matrix == bf16) return &Matvec<BFloat16, BFloat16>::kKernel;
  if (vector == bf16 && matrix == f32) return &Matvec<BFloat16, float>::kKernel;
  if (vector == f16 && matrix == f16) return &Matvec<Float16, Float16>::kKernel;
  if (vector == f16 && matrix == f32) return &Matvec<Float16, float>::kKernel;
  return nullptr;
}
