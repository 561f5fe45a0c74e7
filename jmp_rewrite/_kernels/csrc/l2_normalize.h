// The maths of l2-normalize, written once. Each instruction set includes it after vectors.h.

// Float32 sums move into a double this often, so that error does not grow with the width.
constexpr int64_t kBlock = 1024;
// Narrow rows share one vector square root, in batches small enough to stay in the L1 cache.
constexpr int64_t kBatchElements = 1024;

// y = x * scale, and dx = scale * (g - x * projection).
template <typename T>
struct Factors {
  T scale, projection;
};
using Row = Factors<float>;

// Each lane is one row.
ALWAYS_INLINE Factors<Floats> RowFactors(Floats xx, Floats xg, float epsilon) {
  const auto floored = xx < epsilon;  // False for NaN, which so reaches the whole row.
  const Floats scale = 1.0f / Sqrt(floored ? Floats{} + epsilon : xx);
  return {scale, floored ? Floats{} : xg * scale * scale};
}

// All ones in the first `count` lanes.
ALWAYS_INLINE Bits FirstLanes(int64_t count) {
  static constexpr int32_t kMask[32] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                        -1, -1, -1, -1, -1, -1, -1, -1};
  return LoadBits(kMask + 16 - count);
}

struct Pair {
  Floats first, second;
};

// One thread's view of a call: it touches no element before `start`, or from `limit` on. Within
// those, a row's last vector runs on into the next row, which is written later.
template <bool kBackward, typename X, typename G, typename Out>
struct Range {
  const X* x;
  const G* g;
  Out* out;
  int64_t start, limit;

  ALWAYS_INLINE Range(const Call& call, int64_t start, int64_t limit)
      : x(static_cast<const X*>(call.x)),
        g(static_cast<const G*>(call.g)),
        out(static_cast<Out*>(call.out)),
        start(start),
        limit(limit) {}

  // Where all arrays are bfloat16, a pair is the even and the odd elements. That needs no shuffle.
  static constexpr bool kInterleaved = std::is_same_v<X, BFloat16> && std::is_same_v<G, X> &&
                                       std::is_same_v<Out, X>;

  template <typename T>
  static ALWAYS_INLINE Pair LoadPair(const T* from) {
    if (!kInterleaved) return {Load(from), Load(from + kLanes)};
    return {(Floats)(LoadBits(from) << 16), (Floats)(LoadBits(from) & 0xffff0000)};
  }

  static ALWAYS_INLINE void StorePair(Out* to, Floats first, Floats second) {
    if (kInterleaved) {
      // A NaN computed from bfloat16 inputs has no payload in its low half, so rounding keeps it.
      const Bits bits = RoundToBFloat16(first) >> 16 | (RoundToBFloat16(second) & 0xffff0000);
      std::memcpy(to, &bits, sizeof(bits));
    } else {
      Store(to, first);
      Store(to + kLanes, second);
    }
  }

  ALWAYS_INLINE void SumBlock(int64_t i, int64_t end, float& xx_sum, float& xg_sum) const {
    Floats xx = {}, xg = {};
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      const Pair xs = LoadPair(x + i), gs = LoadPair(g + i);
      xx += xs.first * xs.first + xs.second * xs.second;
      xg += xs.first * gs.first + xs.second * gs.second;
    }
    for (; i < end; i += kLanes) {
      const Bits in_row = FirstLanes(end - i < kLanes ? end - i : kLanes);
      const Floats values = (Floats)((Bits)LoadWithin(x + i, limit - i) & in_row);
      xx += values * values;
      if (kBackward) xg += values * (Floats)((Bits)LoadWithin(g + i, limit - i) & in_row);
    }
    xx_sum = SumLanes(xx);
    xg_sum = kBackward ? SumLanes(xg) : 0;
  }

  ALWAYS_INLINE Sums Sum(int64_t begin, int64_t end) const {
    Sums total;
    for (int64_t i = begin; i < end; i += kBlock) {
      float xx, xg;
      SumBlock(i, std::min(i + kBlock, end), xx, xg);
      total = {total.xx + xx, total.xg + xg};
    }
    return total;
  }

  // Writing reads from the cache only, so it keeps memory busy by fetching the inputs ahead.
  template <int kElements>
  ALWAYS_INLINE void Fetch(int64_t i) const {
    UNROLL for (int j = 0; j < kElements; j += kCacheLine / sizeof(X)) Prefetch<kL1>(x, i + j);
    if (!kBackward) return;
    UNROLL for (int j = 0; j < kElements; j += kCacheLine / sizeof(G)) Prefetch<kL1>(g, i + j);
  }

  template <typename T>
  static ALWAYS_INLINE Floats Result(Floats x, Floats g, Factors<T> row) {
    return (kBackward ? g - x * row.projection : x) * row.scale;
  }

  ALWAYS_INLINE Floats ResultAt(int64_t i, int64_t room, Row row) const {
    return Result(LoadWithin(x + i, room), kBackward ? LoadWithin(g + i, room) : Floats{}, row);
  }

  // Only aligned vectors can be streamed, so one that two rows share goes with the second.
  ALWAYS_INLINE void WritePastCache(int64_t i, int64_t end, Row previous, Row row,
                                    int64_t ahead) const {
    if (const int64_t shared = i & (kLanes - 1)) {
      const int64_t aligned = i - shared;
      if (i == start) {
        const int64_t room = std::min(aligned + kLanes, end) - i;
        StoreWithin(out + i, room, ResultAt(i, room, row));
      } else {
        Fetch<kLanes>(aligned + ahead);
        Stream(out + aligned, FirstLanes(shared) ? ResultAt(aligned, kLanes, previous)
                                                 : ResultAt(aligned, kLanes, row));
      }
      i = aligned + kLanes;
    }
    for (; i + kLanes <= end; i += kLanes) {
      Fetch<kLanes>(i + ahead);
      Stream(out + i, ResultAt(i, kLanes, row));
    }
    if (end == limit && i < end) StoreWithin(out + i, end - i, ResultAt(i, end - i, row));
  }

  ALWAYS_INLINE void WriteRow(bool stream, int64_t i, int64_t end, Row previous, Row row,
                              int64_t ahead) const {
    if constexpr (std::is_same_v<Out, float>) {
      if (stream) return WritePastCache(i, end, previous, row, ahead);
    }
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      Fetch<2 * kLanes>(i + ahead);
      const Pair xs = LoadPair(x + i), gs = LoadPair(g + i);
      StorePair(out + i, Result(xs.first, gs.first, row), Result(xs.second, gs.second, row));
    }
    for (; i < end; i += kLanes) {
      Fetch<kLanes>(i + ahead);
      StoreWithin(out + i, limit - i, ResultAt(i, limit - i, row));
    }
  }

  // Rows far narrower than a vector go one to a lane. Returns where the full groups end.
  template <int kWidth>
  ALWAYS_INLINE int64_t TinyRows(int64_t i, float epsilon) const {
    for (; i + kWidth * kLanes <= limit; i += kWidth * kLanes) {
      float xs[kWidth * kLanes], gs[kWidth * kLanes];
      Floats xx = {}, xg = {};
      UNROLL for (int j = 0; j < kWidth * kLanes; j += kLanes) {
        Store(xs + j, Load(x + i + j));
        Store(gs + j, Load(g + i + j));
      }
      UNROLL for (int column = 0; column < kWidth; ++column) {
        Floats x_column = {}, g_column = {};
        UNROLL for (int row = 0; row < kLanes; ++row) {
          x_column[row] = xs[row * kWidth + column];
          g_column[row] = gs[row * kWidth + column];
        }
        xx += x_column * x_column;
        xg += x_column * g_column;
      }
      const Factors<Floats> rows = RowFactors(xx, xg, epsilon);
      UNROLL for (int j = 0; j < kWidth * kLanes; j += kLanes) {
        Floats scale = {}, projection = {};
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          scale[lane] = rows.scale[(j + lane) / kWidth];
          projection[lane] = rows.projection[(j + lane) / kWidth];
        }
        Store(out + i + j, Result(Load(xs + j), Load(gs + j), Factors<Floats>{scale, projection}));
      }
    }
    return i;
  }

  static void WholeRows(Call call, int64_t begin, int64_t end) {
    const Range range(call, begin, end);
    const int64_t width = call.width;
    if (width == 1) begin = range.template TinyRows<1>(begin, call.epsilon);
    if (width == 2) begin = range.template TinyRows<2>(begin, call.epsilon);
    if (width == 3) begin = range.template TinyRows<3>(begin, call.epsilon);
    if (width == 4) begin = range.template TinyRows<4>(begin, call.epsilon);
    const int64_t batch = std::clamp(kBatchElements / width, int64_t{1}, int64_t{kLanes}) * width;
    float xx[kLanes] = {}, xg[kLanes] = {}, scale[kLanes], projection[kLanes];
    Row previous = {};
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t last = std::min(first + batch, end);
      for (int64_t i = first, row = 0; i < last; i += width, ++row) {
        if (width <= kBlock) {
          range.SumBlock(i, i + width, xx[row], xg[row]);
        } else {
          const Sums sums = Range(call, begin, end).Sum(i, i + width);
          xx[row] = sums.xx;
          xg[row] = sums.xg;
        }
      }
      const Factors<Floats> factors = RowFactors(Load(xx), Load(xg), call.epsilon);
      Store(scale, factors.scale);
      Store(projection, factors.projection);
      const int64_t ahead = std::min(batch, end - last);
      for (int64_t i = first, row = 0; i < last; i += width, ++row) {
        const Row current = {scale[row], projection[row]};
        range.WriteRow(call.stream, i, i + width, previous, current, ahead);
        previous = current;
      }
    }
    if (call.stream) EndStream();
  }

  static Sums SumPiece(Call call, int64_t begin, int64_t end) {
    return Range(call, begin, end).Sum(begin, end);
  }

  static void WritePiece(Call call, int64_t begin, int64_t end, Sums row) {
    const auto rows = RowFactors(Floats{float(row.xx)}, Floats{float(row.xg)}, call.epsilon);
    const Row only = {rows.scale[0], rows.projection[0]};
    Range(call, begin, end).WriteRow(call.stream, begin, end, only, only, 0);
    if (call.stream) EndStream();
  }

  static constexpr L2NormalizeKernel kKernel = {WholeRows, SumPiece, WritePiece};
};

template <typename X, typename Y>
const L2NormalizeKernel* KernelFor(bool backward) {
  return backward ? &Range<true, X, Y, X>::kKernel : &Range<false, X, X, Y>::kKernel;
}

const L2NormalizeKernel* FindL2Normalize(bool backward, Dtype x, Dtype y) {
  constexpr Dtype f32 = XLA_FFI_DataType_F32, f16 = XLA_FFI_DataType_F16;
  constexpr Dtype bf16 = XLA_FFI_DataType_BF16;
  if (x == f32 && y == f32) return KernelFor<float, float>(backward);
  if (x == f32 && y == bf16) return KernelFor<float, BFloat16>(backward);
  if (x == f32 && y == f16) return KernelFor<float, Float16>(backward);
  if (x == bf16 && y == f32) return KernelFor<BFloat16, float>(backward);
  if (x == bf16 && y == bf16) return KernelFor<BFloat16, BFloat16>(backward);
  if (x == f16 && y == f32) return KernelFor<Float16, float>(backward);
  if (x == f16 && y == f16) return KernelFor<Float16, Float16>(backward);
  return nullptr;
}
