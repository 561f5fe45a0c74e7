// The XLA FFI handlers, and the Python module that hands them to JAX.
#include <Python.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace l2_normalize {
namespace {

namespace ffi = xla::ffi;

struct InstructionSet {
  std::string name;
  const Kernel* (*find_kernel)(bool backward, Dtype x, Dtype y);
};

// Those that this processor can run, fastest first.
const std::vector<InstructionSet>& InstructionSets() {
  static const auto* const sets = [] {
    auto* sets = new std::vector<InstructionSet>;  // Never freed: XLA's threads outlive exit().
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) sets->push_back({"avx512", Avx512Kernel});
    // Every processor with both has F16C, which older Clangs cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      sets->push_back({"avx2", Avx2Kernel});
    }
#endif
    sets->push_back({"portable", PortableKernel});
    return sets;
  }();
  return *sets;
}

std::optional<Dtype> DtypeOf(ffi::AnyBuffer buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Dtype::kFloat32;
    case ffi::BF16: return Dtype::kBFloat16;
    case ffi::F16: return Dtype::kFloat16;
    default: return std::nullopt;
  }
}

// An ordinary store first reads the line that it overwrites. That is waste once the input and the
// result no longer fit in a last-level cache together.
bool ShouldStream(ffi::AnyBuffer out, int64_t width) {
  constexpr size_t kLine = 64, kCache = 32 << 20;
  return out.element_type() == ffi::F32 && 2 * out.size_bytes() >= kCache &&
         width * sizeof(float) % kLine == 0 &&
         reinterpret_cast<uintptr_t>(out.untyped_data()) % kLine == 0;
}

// `y` is the forward pass's result, or the backward pass's `g`.
ffi::Error Dispatch(ffi::ThreadPool& pool, bool backward, ffi::AnyBuffer x, ffi::AnyBuffer y,
                    ffi::AnyBuffer out, float epsilon, std::string_view instruction_set) {
  const auto shape = x.dimensions();
  if (shape.size() != 2 || !(y.dimensions() == shape) || !(out.dimensions() == shape)) {
    return ffi::Error::InvalidArgument("l2_normalize needs arrays of one [rows, width] shape");
  }
  if (x.element_count() == 0) return ffi::Error::Success();
  for (const InstructionSet& set : InstructionSets()) {
    if (instruction_set != "fastest" && instruction_set != set.name) continue;
    const auto x_dtype = DtypeOf(x), y_dtype = DtypeOf(y);
    const Kernel* kernel =
        x_dtype && y_dtype ? set.find_kernel(backward, *x_dtype, *y_dtype) : nullptr;
    if (!kernel || (backward && out.element_type() != x.element_type())) {
      return ffi::Error::InvalidArgument("l2_normalize has no CPU kernel for these dtypes");
    }
    const void* g = backward ? y.untyped_data() : nullptr;
    const bool stream = ShouldStream(out, shape[1]);
    const Call call = {x.untyped_data(), g, out.untyped_data(), shape[1], epsilon, stream};
    Run(pool, *kernel, call, shape[0]);
    return ffi::Error::Success();
  }
  return ffi::Error::InvalidArgument("this processor cannot run " + std::string(instruction_set));
}

ffi::Error Forward(ffi::ThreadPool pool, float epsilon, std::string_view instruction_set,
                   ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> y) {
  return Dispatch(pool, false, x, *y, *y, epsilon, instruction_set);
}

ffi::Error Backward(ffi::ThreadPool pool, float epsilon, std::string_view instruction_set,
                    ffi::AnyBuffer x, ffi::AnyBuffer g, ffi::Result<ffi::AnyBuffer> dx) {
  return Dispatch(pool, true, x, g, *dx, epsilon, instruction_set);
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

int AddHandler(PyObject* module, const char* name, XLA_FFI_Handler* handler) {
  PyObject* capsule = PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
  const int status = PyModule_AddObjectRef(module, name, capsule);
  Py_XDECREF(capsule);
  return status;
}

int FillModule(PyObject* module) {
  if (AddHandler(module, "forward", kForward) || AddHandler(module, "backward", kBackward)) {
    return -1;
  }
  std::string names;
  for (const InstructionSet& set : InstructionSets()) names += set.name + " ";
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
}  // namespace l2_normalize

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModuleDef_Init(&l2_normalize::definition); }
