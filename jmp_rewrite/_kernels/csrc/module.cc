// The XLA FFI handlers, and the Python module that hands them to JAX.
#include <Python.h>

#include <string>
#include <string_view>

#include "kernels.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jmp_rewrite {
namespace {

namespace ffi = xla::ffi;

// Null if this processor cannot run it.
const Kernels* KernelsFor(std::string_view wanted) {
  const auto allows = [&](auto name) { return wanted == name || wanted == "fastest"; };
#ifdef __x86_64__
  if (allows("avx512") && __builtin_cpu_supports("avx512f")) return &avx512::kKernels;
  // Every processor with both has F16C, which older Clangs cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (allows("avx2") && has_avx2) return &avx2::kKernels;
#endif
  return allows("portable") ? &portable::kKernels : nullptr;
}

ffi::Error CannotRun(std::string_view instruction_set) {
  return ffi::Error::InvalidArgument("this processor cannot run " + std::string(instruction_set));
}

Dtype DtypeOf(ffi::AnyBuffer buffer) { return static_cast<Dtype>(buffer.element_type()); }

// An ordinary store first reads the line that it overwrites. That is waste once the input and the
// result no longer fit in a last-level cache together.
bool ShouldStream(ffi::AnyBuffer out, int64_t width) {
  constexpr size_t kCache = 32 << 20;
  return out.element_type() == ffi::F32 && 2 * out.size_bytes() >= kCache &&
         width * sizeof(float) >= kCacheLine &&
         reinterpret_cast<uintptr_t>(out.untyped_data()) % kCacheLine == 0;
}

// `y` is the forward pass's result, or the backward pass's `g`.
ffi::Error Dispatch(ffi::ThreadPool& pool, bool backward, ffi::AnyBuffer x, ffi::AnyBuffer y,
                    ffi::AnyBuffer out, float epsilon, std::string_view instruction_set) {
  const auto shape = x.dimensions();
  if (shape.size() != 2 || !(y.dimensions() == shape) || !(out.dimensions() == shape)) {
    return ffi::Error::InvalidArgument("l2_normalize needs arrays of one [rows, width] shape");
  }
  if (x.element_count() == 0) return ffi::Error::Success();
  const Kernels* kernels = KernelsFor(instruction_set);
  if (!kernels) return CannotRun(instruction_set);
  const L2NormalizeKernel* kernel = kernels->l2_normalize(backward, DtypeOf(x), DtypeOf(y));
  if (!kernel || (backward && out.element_type() != x.element_type())) {
    return ffi::Error::InvalidArgument("l2_normalize has no CPU kernel for these dtypes");
  }
  const void* g = (backward ? y : x).untyped_data();
  const bool stream = ShouldStream(out, shape[1]);
  const Call call = {x.untyped_data(), g, out.untyped_data(), shape[1], epsilon, stream};
  RunL2Normalize(pool, *kernel, call, shape[0]);
  return ffi::Error::Success();
}

ffi::Error Forward(ffi::ThreadPool pool, float epsilon, std::string_view instruction_set,
                   ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> y) {
  return Dispatch(pool, false, x, *y, *y, epsilon, instruction_set);
}

ffi::Error Backward(ffi::ThreadPool pool, float epsilon, std::string_view instruction_set,
                    ffi::AnyBuffer x, ffi::AnyBuffer g, ffi::Result<ffi::AnyBuffer> dx) {
  return Dispatch(pool, true, x, g, *dx, epsilon, instruction_set);
}

// One of the consecutive layers of `size` elements in an array, or null if it has no such layers.
// The index is clamped, as a dynamic slice's is.
const char* LayerOf(ffi::AnyBuffer stack, int64_t size, int32_t index) {
  const int64_t total = stack.element_count();
  if (size <= 0 || total == 0 || total % size != 0) return nullptr;
  const int64_t start = std::clamp<int64_t>(index, 0, total / size - 1) * size;
  return static_cast<const char*>(stack.untyped_data()) +
         start * ffi::ByteWidth(stack.element_type());
}

// `vectors` is [batch, count, weights in a stored element, summed], and `out` [batch, count, kept].
// `matrices` and `scales` have any shape: XLA would copy a stack to reshape it for a loop.
ffi::Error Matvecs(ffi::ThreadPool pool, bool sums_along_rows, int64_t groups,
                   bool rounds_to_float16, std::string_view instruction_set,
                   ffi::BufferR4<ffi::F32> vectors, ffi::AnyBuffer matrices,
                   ffi::BufferR0<ffi::S32> matrix_index, ffi::AnyBuffer scales,
                   ffi::BufferR0<ffi::S32> scales_index, ffi::ResultBufferR3<ffi::F32> out) {
  const Kernels* kernels = KernelsFor(instruction_set);
  if (!kernels) return CannotRun(instruction_set);
  const MatvecKernel* kernel = kernels->matvec(DtypeOf(matrices), rounds_to_float16);
  if (!kernel || scales.element_type() != ffi::BF16) {
    return ffi::Error::InvalidArgument("matvec has no CPU kernel for these dtypes");
  }
  const int64_t itemsize = ffi::ByteWidth(matrices.element_type());
  const int64_t parts = matrices.element_type() == ffi::U8 ? 2 : 1;

  const auto v = vectors.dimensions(), o = out->dimensions();
  const int64_t batch = v[0], count = v[1], summed = v[3], kept = o[2];
  const char* matrix = LayerOf(matrices, batch * summed * kept, *matrix_index.typed_data());
  const auto* scale = reinterpret_cast<const BFloat16*>(
      LayerOf(scales, batch * groups * kept, *scales_index.typed_data()));
  if (!matrix || (itemsize == 1 && !scale) || groups < 1 || summed % groups != 0 ||
      v[2] != parts || o[0] != batch || o[1] != count) {
    return ffi::Error::InvalidArgument("matvec needs non-empty arrays whose shapes match");
  }

  const auto call_for = [&](int64_t item) {
    return MatvecCall{vectors.typed_data() + item * count * parts * summed,
                      matrix + item * summed * kept * itemsize,
                      scale ? scale + item * groups * kept : nullptr,
                      out->typed_data() + item * count * kept,
                      count,
                      sums_along_rows ? kept : summed,
                      sums_along_rows ? summed : kept,
                      summed / groups};
  };
  if (sums_along_rows) {
    RunAlongRows(pool, *kernel, batch, itemsize, call_for);
  } else {
    RunDownColumns(pool, *kernel, batch, itemsize, call_for);
  }
  return ffi::Error::Success();
}

auto BindThroughX() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<float>("epsilon")
      .Attr<std::string_view>("instruction_set")
      .Arg<ffi::AnyBuffer>();
}

XLA_FFI_DEFINE_HANDLER(kForward, Forward, BindThroughX().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kBackward, Backward,
                       BindThroughX().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kMatvecs, Matvecs,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<bool>("sums_along_rows")
                           .Attr<int64_t>("groups")
                           .Attr<bool>("rounds_to_float16")
                           .Attr<std::string_view>("instruction_set")
                           .Arg<ffi::BufferR4<ffi::F32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .Ret<ffi::BufferR3<ffi::F32>>());

int AddHandler(PyObject* module, const char* name, XLA_FFI_Handler* handler) {
  PyObject* capsule = PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
  const int status = PyModule_AddObjectRef(module, name, capsule);
  Py_XDECREF(capsule);
  return status;
}

int FillModule(PyObject* module) {
  if (AddHandler(module, "l2_normalize_forward", kForward) ||
      AddHandler(module, "l2_normalize_backward", kBackward) ||
      AddHandler(module, "matvecs", kMatvecs)) {
    return -1;
  }
  std::string names;
  for (const std::string name : {"avx512", "avx2", "portable"}) {
    if (KernelsFor(name)) names += name + " ";
  }
  return PyModule_AddStringConstant(module, "instruction_sets", names.c_str());
}

PyModuleDef_Slot slots[] = {
    {Py_mod_exec, reinterpret_cast<void*>(FillModule)},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, nullptr},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu_kernels", nullptr, 0, nullptr, slots};

}  // namespace
}  // namespace jmp_rewrite

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModuleDef_Init(&jmp_rewrite::definition); }
