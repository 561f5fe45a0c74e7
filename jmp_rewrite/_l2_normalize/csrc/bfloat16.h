// Included by each instruction set, after it defines `Floats` and `Bits`.

// Rounds to nearest even, into the low half of each lane. A NaN's payload could carry into
// its exponent and sign, so NaN is not rounded: it becomes all ones.
inline Bits ToBFloat16(Floats values) {
  const Bits bits = (Bits)values;
  return ((bits + 0x7fff + ((bits >> 16) & 1)) | (Bits)(values != values)) >> 16;
}
