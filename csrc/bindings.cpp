// The extension's whole surface. It takes addresses, sizes and a stream, and includes no torch
// header, so one binary serves every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "common/context.h"
#include "common/loading.h"
#include "common/plan.h"
#include "common/upload.h"
#include "hgemm/hgemm.h"
#include "moe/route.h"
#include "moe/steps.h"
#include "quant/quantize.h"
#ifdef GEMM_DISPATCH_WITH_CUBLAS
#include "cublas/cublas_gemm.h"
#endif
#ifdef GEMM_DISPATCH_WITH_AMPERE
#include "cutlass/grouped.h"
#include "gemv/gemv.h"
#include "mma/mma.h"
#include "prenorm/prenorm.h"
#endif
#ifdef GEMM_DISPATCH_WITH_HOPPER
#include "hopper/hopper.h"
#endif

namespace py = pybind11;

namespace gemm_dispatch {
namespace {

using Pair = std::array<int64_t, 2>;
using Triple = std::array<int64_t, 3>;

template <class Pointer = void*>
Pointer from_address(uintptr_t address) {
  return reinterpret_cast<Pointer>(address);
}

Strides strides(Triple t) { return {t[0], t[1], t[2]}; }

// A `group_size` of 0 is a whole row.
Quantization make_quantization(Format format, int group_size, Triple scales, Triple extra,
                               DType scales_dtype, bool has_power_scales) {
  if (group_size == 0) group_size = kWholeRow, scales[2] = extra[2] = 0;
  return {format, group_size, strides(scales), strides(extra), scales_dtype, has_power_scales};
}

GemmShape make_shape(int device, DType dtype, int groups, int rows, int n, int k, Triple x,
                     Triple w, Triple out, std::optional<Triple> bias, int alignment,
                     Grouping grouping, bool counts_are_int64, int64_t counts_stride,
                     Quantization x_quantization, Quantization w_quantization, bool streams_weights,
                     bool has_settled_counts, bool zeroes_tail, int spared_percent) {
  return {device,
          dtype,
          groups,
          rows,
          n,
          k,
          strides(x),
          strides(w),
          strides(out),
          strides(bias.value_or(Triple{})),
          bias.has_value(),
          alignment,
          grouping,
          counts_are_int64,
          counts_stride,
          x_quantization,
          w_quantization,
          streams_weights,
          has_settled_counts,
          zeroes_tail,
          spared_percent};
}

moe::ChoicesShape make_choices(int tokens, int top_k, int experts, Pair ids, Pair weights,
                               bool ids_are_int64, DType weights_dtype, bool has_map,
                               bool map_is_int64, int64_t map_size, int64_t map_stride) {
  return {tokens,        top_k,         experts, ids[0],       ids[1],   weights[0], weights[1],
          ids_are_int64, weights_dtype, has_map, map_is_int64, map_size, map_stride};
}

size_t offset_of_operand(const std::string& name) {
  static const std::map<std::string, size_t> offsets{
      {"x", offsetof(GemmOperands, x)},
      {"w", offsetof(GemmOperands, w)},
      {"bias", offsetof(GemmOperands, bias)},
      {"counts", offsetof(GemmOperands, counts)},
      {"out", offsetof(GemmOperands, out)},
      {"x_scales", offsetof(GemmOperands, x_scales)},
      {"w_scales", offsetof(GemmOperands, w_scales)},
      {"w_extra", offsetof(GemmOperands, w_extra)},
      {"out_scales", offsetof(GemmOperands, out_scales)},
      {"squares", offsetof(GemmOperands, squares)},
      {"progress", offsetof(GemmOperands, progress)},
      {"row_tokens", offsetof(GemmOperands, routing.row_tokens)},
      {"row_weights", offsetof(GemmOperands, routing.row_weights)},
      {"topk_ids", offsetof(GemmOperands, routing.ids)},
      {"topk_weights", offsetof(GemmOperands, routing.weights)},
      {"expert_map", offsetof(GemmOperands, routing.map)}};
  if (const auto found = offsets.find(name); found != offsets.end()) return found->second;
  throw std::invalid_argument("a plan has no operand " + name);
}

// Takes addresses, the first of them a stream's.
using Launcher = std::function<void(const uintptr_t*)>;
constexpr size_t kMostAddresses = 16;

// A py::cpp_function would do, but each takes as long to make as a launch takes to run.
py::object as_callable(int device, size_t addresses, Launcher launch) {
  struct Bound {
    int device;
    size_t addresses;
    Launcher launch;
  };
  static const py::handle run =
      py::cpp_function([](py::args arguments) {
        const Bound& bound = *arguments[0].cast<py::capsule>().get_pointer<Bound>();
        if (arguments.size() != 1 + bound.addresses) throw py::type_error("wrong address count");
        std::array<uintptr_t, kMostAddresses> given;
        for (size_t i = 0; i < bound.addresses; ++i)
          given.at(i) = arguments[1 + i].cast<uintptr_t>();
        const py::gil_scoped_release unlocked;  // a launch blocks when the queue is full
        bind_thread_to(bound.device);
        bound.launch(given.data());
      }).release();
  const py::capsule bound(new Bound{device, addresses, std::move(launch)},
                          [](void* owned) { delete static_cast<Bound*>(owned); });
  return py::reinterpret_steal<py::object>(PyMethod_New(run.ptr(), bound.ptr()));
}

// A function of a stream, the scratch, and the addresses of the operands in `names`. The others are
// null. Names are looked up here, since keywords would cost every launch a microsecond.
py::object launcher(py::object owner, int device, const std::vector<std::string>& names) {
  std::vector<size_t> offsets{offsetof(GemmOperands, scratch)};
  for (const std::string& name : names) offsets.push_back(offset_of_operand(name));
  const Plan* plan = owner.cast<const Plan*>();
  return as_callable(device, 1 + offsets.size(), [owner, plan, offsets](const uintptr_t* given) {
    GemmOperands operands{};
    for (size_t i = 0; i < offsets.size(); ++i)
      std::memcpy(reinterpret_cast<char*>(&operands) + offsets[i], &given[1 + i], sizeof(void*));
    plan->launch(operands, from_address<cudaStream_t>(given[0]));
  });
}

// Exposes a function whose first argument is a shape, to run on that shape's device.
template <class Result, class... Options>
auto on_shape_device(Result (*function)(const GemmShape&, Options...)) {
  return [function](const GemmShape& shape, Options... options) {
    bind_thread_to(shape.device);
    return function(shape, options...);
  };
}

// Whether only another build, card or driver can cure it.
bool is_lasting(cudaError_t status) {
#ifndef __ILUVATAR__
  if (status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilerNotFound ||
      status == cudaErrorJitCompilationDisabled) {
    return true;
  }
#endif
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
         status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice;
}

// Exposes why `load` can never succeed on a device, or "" if it does. A passing failure raises.
auto why_not_loaded(void (*load)()) {
  return [load](int device) -> std::string {
    try {
      bind_thread_to(device);
      load();
      return "";
    } catch (const CudaError& error) {
      if (!is_lasting(error.status)) throw;
      return cudaGetErrorString(error.status);
    }
  };
}

// Takes the function that empties torch's cache, and the exception for a full card.
void use_allocator(py::function release, py::object out_of_memory) {
  static py::handle release_cache, error_type;  // never freed: they outlive the interpreter
  release_cache = release.release(), error_type = out_of_memory.release();
  release_cached_memory = [] {
    const py::gil_scoped_acquire locked;
    release_cache();
  };
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const CudaError& error) {
      if (error.status != cudaErrorMemoryAllocation) throw;
      py::set_error(error_type, error.what());
    }
  });
}

void bind_common(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("int32", DType::kInt32)
      .value("uint8", DType::kE8m0);
  py::enum_<Format>(module, "Format")
      .value("fp8_block", Format::kFp8Block)
      .value("fp8", Format::kFp8)
      .value("int8", Format::kInt8)
      .value("bf12", Format::kBf12)
      .value("int4", Format::kInt4)
      .value("int4_zp", Format::kInt4Zp)
      .value("mxfp4", Format::kMxfp4)
      .value("nvfp4", Format::kNvfp4)
      .value("int4_fp8", Format::kInt4Fp8)
      .value("mxfp4_fp8", Format::kMxfp4Fp8);
  py::class_<Quantization>(module, "Quantization")
      .def(py::init<>())
      .def(py::init(&make_quantization));
  py::enum_<Grouping>(module, "Grouping")
      .value("uniform", Grouping::kUniform)
      .value("counts", Grouping::kCounts)
      .value("offsets", Grouping::kOffsets)
      .value("masked", Grouping::kMasked);
  py::class_<GemmShape>(module, "GemmShape").def(py::init(&make_shape));

  py::class_<Plan>(module, "Plan")
      .def_property_readonly("scratch_bytes", &Plan::scratch_bytes)
      .def("launcher", &launcher);

  module.def("upload_counts", [](uintptr_t host, int size, uintptr_t destination, int device,
                                 uintptr_t stream) {
    bind_thread_to(device);
    upload_counts(from_address<const int64_t*>(host), size, from_address<int64_t*>(destination),
                  from_address<cudaStream_t>(stream));
  });
  module.def("use_allocator", &use_allocator);
  module.def("why_not_runnable", why_not_loaded(&load_common));
}

template <class... Arrays, size_t... kAt>
Launcher launcher_of(Step<Arrays...> step, std::index_sequence<kAt...>) {
  return [step = std::move(step)](const uintptr_t* given) {
    step(from_address<cudaStream_t>(given[0]), from_address<Arrays>(given[1 + kAt])...);
  };
}

// Exposes a planner that takes the device first. Its step takes a stream, then addresses.
template <class... Arrays, class... Options>
void bind_step(py::module_& module, const char* name, Step<Arrays...> (*plan)(Options...)) {
  module.def(name, [plan](int device, Options... options) {
    bind_thread_to(device);
    return as_callable(
        device, 1 + sizeof...(Arrays),
        launcher_of<Arrays...>(plan(options...), std::index_sequence_for<Arrays...>()));
  });
}

void bind_layer(py::module_& module) {
  py::enum_<moe::Function>(module, "Function")
      .value("silu", moe::Function::kSilu)
      .value("silu_then_clamp", moe::Function::kSiluThenClamp)
      .value("situ", moe::Function::kSitu)
      .value("gelu", moe::Function::kGelu)
      .value("gelu_tanh", moe::Function::kGeluTanh)
      .value("relu2", moe::Function::kRelu2);
  py::enum_<moe::Gating>(module, "Gating")
      .value("halves", moe::Gating::kHalves)
      .value("interleaved", moe::Gating::kInterleaved)
      .value("none", moe::Gating::kNone);
  py::class_<moe::Activation>(module, "Activation")
      .def(py::init<moe::Function, moe::Gating, double, float, float, float>());
  py::enum_<moe::Scoring>(module, "Scoring")
      .value("softmax", moe::Scoring::kSoftmax)
      .value("sigmoid", moe::Scoring::kSigmoid)
      .value("sqrtsoftplus", moe::Scoring::kSqrtSoftplus);
  py::class_<moe::ChoicesShape>(module, "ChoicesShape").def(py::init(&make_choices));
  py::class_<TokenLayout>(module, "TokenLayout").def(py::init<int64_t, int64_t, bool>());
  py::class_<moe::HeadStart>(module, "HeadStart").def(py::init<int64_t, int, int, int, int>());

  module.def("sort_scratch_bytes", &moe::sort_scratch_bytes);
  bind_step(module, "plan_sort", &moe::plan_sort);
  bind_step(module, "plan_gather", &moe::plan_gather);
  bind_step(module, "plan_activate", &moe::plan_activate);
  bind_step(module, "plan_combine", &moe::plan_combine);
  bind_step(module, "plan_quantize", &quant::plan_quantize);
  module.def("route", &moe::route, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  bind_common(module);
#ifndef __ILUVATAR__  // CoreX builds leave out moe/, quant/ and cuBLASLt
  bind_layer(module);
#endif
  module.def("plan_hgemm", on_shape_device(&hgemm::plan));
#ifdef GEMM_DISPATCH_WITH_CUBLAS
  module.def("why_no_cublas", &cublas::why_missing);
  module.def("plan_cublas", on_shape_device(&cublas::plan));
#endif
#if defined(GEMM_DISPATCH_WITH_CUBLAS) && !defined(__ILUVATAR__)
  module.def("cublas_lt_algorithms", on_shape_device(&cublas::lt_algorithms));
  module.def("plan_cublas_lt", on_shape_device(&cublas::plan_lt));
#endif
#ifdef GEMM_DISPATCH_WITH_AMPERE
  module.def("why_no_cutlass", why_not_loaded(&cutlass_grouped::load));
  module.def("why_no_gemv", why_not_loaded(&gemv::load));
  module.def("why_no_mma", why_not_loaded(&mma::load));
  module.def("plan_cutlass", on_shape_device(&cutlass_grouped::plan));
  module.def("plan_gemv", on_shape_device(&gemv::plan));
  module.def("plan_gemv_pairs", on_shape_device(&gemv::plan_pairs));
  module.def("plan_gemv_weighted_sum", on_shape_device(&gemv::plan_weighted_sum));
  module.def("plan_gemv_visits", on_shape_device(&gemv::plan_visits));
  module.def("plan_gemv_visited_sum", on_shape_device(&gemv::plan_visited_sum));
  module.def("plan_gemv_prenorm", on_shape_device(&prenorm::plan));
  module.def("plan_mma", on_shape_device(&mma::plan));
  module.def("plan_mma_gathered", on_shape_device(&mma::plan_gathered));
#endif
#ifdef GEMM_DISPATCH_WITH_HOPPER
  py::enum_<hopper::MainloopKind>(module, "HopperMainloop")
      .value("kWgmma", hopper::MainloopKind::kWgmma)
      .value("kFp8", hopper::MainloopKind::kFp8)
      .value("kInt8", hopper::MainloopKind::kInt8)
      .value("kNibble", hopper::MainloopKind::kNibble)
      .value("kZeroPoint", hopper::MainloopKind::kZeroPoint)
      .value("kWideFp8", hopper::MainloopKind::kWideFp8)
      .value("kRowFp8", hopper::MainloopKind::kRowFp8)
      .value("kNibbleFp8", hopper::MainloopKind::kNibbleFp8)
      .value("kBf12", hopper::MainloopKind::kBf12);
  py::class_<hopper::Variant>(module, "HopperVariant")
      .def(py::init([](hopper::MainloopKind mainloop, int rows, int cols, int multicast,
                       int k_split, bool on_demand, bool is_copied) {
        return hopper::Variant{mainloop, rows, cols, {multicast, k_split}, on_demand, is_copied};
      }));
  module.def("why_no_hopper", why_not_loaded(&hopper::load));
  module.def("plan_hopper", on_shape_device(&hopper::plan));
  module.def("plan_hopper_gathered", on_shape_device(&hopper::plan_gathered));
  module.def("plan_hopper_prenorm", on_shape_device(&hopper::plan_prenorm));
  module.def("plan_hopper_pairs", on_shape_device(&hopper::plan_pairs));
  module.def("plan_hopper_weighted_sum", on_shape_device(&hopper::plan_weighted_sum));
  bind_step(module, "plan_hopper_trailing_combine", &hopper::plan_trailing_combine);
#endif
}

}  // namespace gemm_dispatch
