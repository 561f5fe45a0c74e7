// What the kernels share. Each instruction set includes this file inside its own namespace, after
// bfloat16.h and its own `Load`, `Store`, `Stream`, `EndStream`, `SumLanes` and `Sqrt`.

constexpr int64_t kLanes = sizeof(Floats) / sizeof(float);

#define INLINED __attribute__((always_inline))
#define ALWAYS_INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

// All ones in the first `count` lanes.
ALWAYS_INLINE Bits FirstLanes(int64_t count) {
  static constexpr int32_t kMask[32] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                        -1, -1, -1, -1, -1, -1, -1, -1};
  Bits mask;
  std::memcpy(&mask, kMask + 16 - count, sizeof(mask));
  return mask;
}

ALWAYS_INLINE Floats KeepFirst(int64_t count, Floats values) {
  return (Floats)((Bits)values & FirstLanes(count));
}

// With less than a vector of `room`, these two go through a padded copy.
template <typename T>
ALWAYS_INLINE auto LoadWithin(const T* from, int64_t room) {
  if (__builtin_expect(room >= kLanes, true)) return Load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, room * sizeof(T));
  return Load(padded);
}

template <typename T>
ALWAYS_INLINE void StoreWithin(T* to, int64_t room, Floats values) {
  if (__builtin_expect(room >= kLanes, true)) return Store(to, values);
  T padded[kLanes];
  Store(padded, values);
  std::memcpy(to, padded, room * sizeof(T));
}

// The element may lie beyond the array.
template <typename T>
ALWAYS_INLINE void Prefetch(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// For what is read later than the L1 cache would keep it.
template <typename T>
ALWAYS_INLINE void PrefetchToL2(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}
