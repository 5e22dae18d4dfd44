// The Python module. Each operation returns None for a call that it does not serve, and
// NotImplemented for a valid one that torch's own op would finish sooner.
#include <c10/core/InferenceMode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../cpu/kernels.h"
#include "../cuda/kernels.h"
#include "../kernel/gpu_tiling.h"
#include "../math/philox.h"
#include "../math/polynomials.h"
#include "../ops/activation_gradient.h"
#include "../ops/elementwise.h"
#include "../ops/norm.h"
#include "../ops/seed.h"
#include "../ops/softmax.h"
#include "arguments.h"
#include "fastcall.h"
#include "replay.h"

namespace fused_act {
namespace {

using py::handle;

template <class Run>
py::object serve(const Arguments& arguments, Run run) {
  if (!arguments.accepted()) return py::none();
  at::Tensor output;
  {
    const py::gil_scoped_release release;
    output = run();
  }
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(output)));
}

py::object left_to_torch() { return py::reinterpret_borrow<py::object>(Py_NotImplemented); }

bool is_alone(const Formula& formula, const Elementwise::Inputs& inputs) {
  const auto is_absent = [](const at::Tensor& operand) { return !operand.defined(); };
  return formula.features() == 0 && std::all_of(inputs.begin() + 1, inputs.end(), is_absent);
}

// The fields of fused_act._core.chain.Chain.
void read_chain(Arguments& arguments, handle chain, Formula& formula, Elementwise::Inputs& inputs) {
  enum { kBias, kBiasDim, kResidual, kGate, kGain, kClamp, kDropout, kTraining, kSigmoid, kSkip };
  const auto field = tuple_items<kSkip + 1>(chain);
  const at::Tensor& x = inputs[Elementwise::kMain];
  if (!field[kBias].is_none()) {
    formula.channel_dim = arguments.dim(x, field[kBiasDim]);
    inputs[Elementwise::kItsBias] = arguments.along(x, formula.channel_dim, field[kBias]);
  }
  inputs[Elementwise::kItsResidual] = arguments.like(x, field[kResidual]);
  inputs[Elementwise::kItsGate] = arguments.like(x, field[kGate]);
  inputs[Elementwise::kItsSkip] = arguments.like(x, field[kSkip]);
  formula.gain = arguments.number(field[kGain]);
  if (!field[kClamp].is_none()) formula.clamp = arguments.number(field[kClamp]);
  const double dropout = arguments.number(field[kDropout]);
  arguments.require(formula.clamp.value_or(0) >= 0 && dropout >= 0 && dropout <= 1);
  formula.dropout = arguments.flag(field[kTraining]) ? dropout : 0;
  formula.sigmoid_gate = arguments.flag(field[kSigmoid]);
}

// They lie along dimension 1, like any bias. A single value serves every element.
void place_learned(Arguments& arguments, Formula& formula, const Elementwise::Inputs& inputs) {
  const at::Tensor& x = inputs[Elementwise::kMain];
  const bool has_bias = inputs[Elementwise::kItsBias].defined();
  if (!has_bias && inputs[Elementwise::kItsA].numel() != 1) formula.channel_dim = 1;
  const int64_t dim = formula.channel_dim;
  for (const at::Tensor& values : {inputs[Elementwise::kItsA], inputs[Elementwise::kItsB]}) {
    if (!values.defined()) continue;
    arguments.require(dim < x.dim() && values.dim() == 1 && values.device() == x.device() &&
                      values.size(0) == (dim < 0 ? 1 : x.size(dim)) && (dim == 1 || dim < 0));
  }
}

py::object activate(handle backend, handle activation, handle input, handle inplace, handle chain) {
  Arguments arguments;
  Elementwise::Inputs inputs = {arguments.input(input)};
  if (!arguments.accepted()) return py::none();
  const at::Tensor& x = inputs[Elementwise::kMain];
  Formula formula = arguments.formula(activation, &inputs[Elementwise::kItsA]);
  if (!chain.is_none()) read_chain(arguments, chain, formula, inputs);
  if (formula.traits().learned && arguments.accepted()) place_learned(arguments, formula, inputs);
  const bool overwrite = arguments.flag(inplace);
  const Kernels* kernels = arguments.kernels_or_plain(backend, x);
  if (arguments.torch_is_sooner(backend, kernels, x) && is_alone(formula, inputs))
    return left_to_torch();
  return serve(arguments, [&] {
    if (overwrite) return apply_in_place(kernels, formula, inputs);
    return run_recorded(Elementwise(kernels, formula, inputs), inputs);
  });
}

py::object glu(handle backend, handle activation, handle input, handle given_dim) {
  Arguments arguments;
  const at::Tensor x = arguments.input(input);
  const Formula formula = arguments.formula(activation);
  const int64_t dim = arguments.dim(x, given_dim);
  arguments.require(arguments.accepted() && x.dim() > 0 && x.size(dim) % 2 == 0);
  const Kernels* kernels = arguments.kernels_or_plain(backend, x);
  if (arguments.torch_is_sooner(backend, kernels, x) && formula.is<Sigmoid>())
    return left_to_torch();
  return serve(arguments, [&] { return apply_to_halves(kernels, formula, x, dim); });
}

py::object softmax(handle backend, handle form, handle input, handle given_dim, handle widened) {
  Arguments arguments;
  const at::Tensor x = arguments.input(input);
  const bool widens = arguments.flag(widened);
  const int64_t dim = arguments.dim(x, given_dim);
  const Kernels* kernels = arguments.kernels(backend, x);
  if (arguments.torch_is_sooner(backend, kernels, x)) return left_to_torch();
  const auto its_form = SoftmaxForm(PyLong_AsLong(form.ptr()));
  return serve(arguments, [&] { return apply_softmax(*kernels, its_form, x, dim, widens); });
}

// A norm's parameter or statistic.
at::Tensor norm_table(Arguments& arguments, const at::Tensor& x, handle value) {
  at::Tensor tensor = arguments.along(x, 1, value);
  if (!tensor.defined()) return tensor;
  arguments.require(tensor.dtype() == x.dtype() ||
                    (x.itemsize() == 2 && tensor.dtype() == at::kFloat));
  return tensor;
}

py::object group_norm_act(handle backend, handle activation, handle input, handle groups,
                          handle weight, handle bias, handle eps) {
  Arguments arguments;
  const at::Tensor x = arguments.input(input);
  if (!arguments.require(arguments.accepted() && x.dim() >= 2 && x.numel() > 0 &&
                         PyLong_CheckExact(groups.ptr())))
    return py::none();
  const Formula formula = arguments.formula(activation);
  const NormSettings settings = {true, 0, arguments.number(eps), groups.cast<int64_t>()};
  arguments.require(settings.groups > 0 && x.size(1) % settings.groups == 0 &&
                    x.numel() > settings.groups);
  // Each sample must be one stretch of memory.
  arguments.require(x.size(0) == 1 || Layout(x).strides()[0] == x.numel() / x.size(0));
  const at::Tensor scale = norm_table(arguments, x, weight), shift = norm_table(arguments, x, bias);
  const Kernels* kernels = arguments.kernels_or_plain(backend, x);
  return serve(arguments,
               [&] { return norm_act(kernels, formula, settings, x, {}, {}, scale, shift, {}); });
}

py::object batch_norm_act(handle backend, handle activation, handle input, handle running_mean,
                          handle running_var, handle weight, handle bias, handle training,
                          handle momentum, handle eps, handle residual) {
  Arguments arguments;
  const at::Tensor x = arguments.input(input);
  if (!arguments.require(arguments.accepted() && x.dim() >= 2)) return py::none();
  const Formula formula = arguments.formula(activation);
  const NormSettings settings = {arguments.flag(training), arguments.number(momentum),
                                 arguments.number(eps)};
  const auto statistic = [&](handle value) {
    at::Tensor tensor = norm_table(arguments, x, value);
    if (tensor.defined()) {
      arguments.require(!tensor.requires_grad() && !tensor.is_neg() && !tensor._is_zerotensor() &&
                        (tensor.stride(0) > 0 || !settings.training));
    }
    return tensor;
  };
  const at::Tensor mean = statistic(running_mean), variance = statistic(running_var);
  const at::Tensor scale = norm_table(arguments, x, weight), shift = norm_table(arguments, x, bias);
  const at::Tensor added = arguments.like(x, residual);
  arguments.require(mean.defined() == variance.defined());
  arguments.require(settings.training
                        ? settings.eps > 0 && (x.numel() != x.size(1) || x.numel() == 0)
                        : settings.eps >= 0 && mean.defined());
  const Kernels* kernels = arguments.kernels_or_plain(backend, x);
  return serve(arguments, [&] {
    return norm_act(kernels, formula, settings, x, mean, variance, scale, shift, added);
  });
}

// Whether a chain keeps its tensors for backward, and not just bits or its output.
py::object saves_operands(handle activation, handle gated, handle has_tail) {
  Arguments arguments;
  const Formula formula = arguments.formula(activation);
  const Features saving = formula.saving(arguments.flag(gated), arguments.flag(has_tail), false);
  return py::bool_(!(saving & (kFromMasks | kFromOutput)));
}

py::object all_eager(PythonArguments values) {
  Arguments arguments;
  for (const handle value : values) arguments.eager_tensor(value);
  return py::bool_(arguments.accepted());
}

// Whether nothing but its one Python object can reach this eager tensor's memory, and a write
// to it would be allowed.
py::object is_unshared(handle value) {
  Arguments arguments;
  if (!arguments.input(value).defined() || !arguments.accepted()) return py::bool_(false);
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  const bool is_view = tensor.is_view();
  const at::Tensor& base = is_view ? static_cast<const at::Tensor&>(tensor._base()) : tensor;
  const bool is_held_once = tensor.use_count() == 1 && base.use_count() == 1 &&
                            tensor.storage().use_count() == 1u + is_view;
  const bool is_writable = tensor.storage().resizable() && tensor.is_non_overlapping_and_dense() &&
                           !(base.is_leaf() && base.requires_grad()) &&
                           (!tensor.is_inference() || c10::InferenceMode::is_enabled());
  return py::bool_(is_held_once && is_writable);
}

// Token ids say little about the size of what a model makes of them, so integers are never small.
py::object is_small(handle value, handle elements) {
  if (!THPVariable_CheckExact(value.ptr())) return py::bool_(false);
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  return py::bool_(tensor.is_floating_point() && tensor.numel() < elements.cast<int64_t>());
}

template <class S>
py::dict polynomials() {
  const auto terms = [](const auto& polynomial) {
    return py::tuple(
        py::cast(std::vector<double>(std::begin(polynomial.terms), std::end(polynomial.terms))));
  };
  return py::dict(py::arg("expm1") = terms(expm1_polynomial(S())),
                  py::arg("sine") = terms(sine_polynomial(S())),
                  py::arg("atanh") = terms(atanh_polynomial(S())),
                  py::arg("gaussian") = terms(gaussian_polynomial(S())),
                  py::arg("normal_tail") = terms(normal_tail_polynomial(S())));
}

// What the Triton kernels share with the C++ ones.
void export_constants(py::module_& m) {
  py::dict kernels, features;
  for (const ActivationTraits& traits : kActivationTraits) kernels[traits.name] = int(traits.shape);
  m.attr("KERNELS") = kernels;
#define FA_EXPORT(name) features[#name] = Features(k##name)
  FA_EXPORT(WithBias), FA_EXPORT(WithNorm), FA_EXPORT(WithResidual), FA_EXPORT(WithGate);
  FA_EXPORT(WithSigmoidGate), FA_EXPORT(WithGain), FA_EXPORT(WithClamp), FA_EXPORT(WithDropout);
  FA_EXPORT(WithPassed), FA_EXPORT(WithPositive), FA_EXPORT(FromMasks), FA_EXPORT(FromOutput);
  FA_EXPORT(WantInput), FA_EXPORT(WantResidual), FA_EXPORT(WantGate), FA_EXPORT(WantSums);
  FA_EXPORT(ThroughStatistics), FA_EXPORT(OfGate), FA_EXPORT(WantGrad);
  FA_EXPORT(WithSkip), FA_EXPORT(KeptFromMask), FA_EXPORT(WithLearned), FA_EXPORT(SumsApart);
#undef FA_EXPORT
  m.attr("FEATURES") = features;
  m.attr("FLOAT32_POLYNOMIALS") = polynomials<float>();
  m.attr("FLOAT64_POLYNOMIALS") = polynomials<double>();
  m.attr("TAIL_KNEE") = kTailKnee;
  m.attr("STEP_COLUMNS") = kStepColumns;
  m.attr("BYTES_IN_FLIGHT") = kBytesInFlight;
  m.attr("PHILOX_KEY") = kPhiloxKey;
  m.attr("OFFSET_WEIGHT") = Seed::kOffsetWeight;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  static PyMethodDef fast_methods[] = {fast_method<activate>("activate"),
                                       fast_method<glu>("glu"),
                                       fast_method<softmax>("softmax"),
                                       fast_method<batch_norm_act>("batch_norm_act"),
                                       fast_method<group_norm_act>("group_norm_act"),
                                       fast_method<saves_operands>("saves_operands"),
                                       fast_method<all_eager>("is_eager"),
                                       fast_method<is_unshared>("is_unshared"),
                                       fast_method<is_small>("is_small"),
                                       {}};
  if (PyModule_AddFunctions(m.ptr(), fast_methods) != 0) throw py::error_already_set();
  m.attr("KERNEL_IDS") = kernel_ids = py::dict().release();
  py::class_<KernelDerivative>(m, "KernelDerivative")
      .def("backward", &KernelDerivative::backward, py::call_guard<py::gil_scoped_release>())
      .def("double_backward", &KernelDerivative::double_backward,
           py::call_guard<py::gil_scoped_release>());

  m.def("masks_saved", [](int activation, bool clamps) {
    Formula formula = {{activation}};
    if (clamps) formula.clamp = 0;
    return std::pair<bool, bool>(formula.saving_masks() & kWithPassed,
                                 formula.saving_masks() & kWithPositive);
  });
  m.def("serves", [](int backend, c10::Device device) {
    return find_kernels(Backend(backend), device) != nullptr;
  });
  m.def("draw_seed", torch::wrap_pybind_function_no_gil(draw_seed_tensor));
  m.def("instruction_set", [] { return cpu::kernels().instruction_set(); });
  m.def("cpu_kernels", [] {
    py::dict addresses;
    for (const cpu::CpuKernels& kernels : cpu::usable_kernels()) {
      addresses[kernels.instruction_set()] =
          reinterpret_cast<uintptr_t>(static_cast<const Kernels*>(&kernels));
    }
    return addresses;
  });
  m.def("substitute_cpu_kernels", [](uintptr_t address) {
    substitute_cpu_kernels(reinterpret_cast<const Kernels*>(address));
  });
#ifdef FA_WITH_CUDA
  m.attr("WITH_CUDA") = true;
  m.def("cuda_kernels", [] { return reinterpret_cast<uintptr_t>(&cuda::kernels()); });
#else
  m.attr("WITH_CUDA") = false;
#endif
  export_constants(m);
  export_replays(m);
}

}  // namespace fused_act
