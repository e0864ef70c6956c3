#include "layer.h"

#include <algorithm>
#include <numeric>

#include "norm_call.h"

namespace ridgeline::pytorch {
namespace {

using python::get;
using python::to_integer;

NormKind kind_of(const Rule& rule) { return static_cast<NormKind>(rule->code); }

// Negative if the layer has none.
std::int64_t channels_of(const Module& layer, const Rule& rule) {
  PyObject* count =
      layer.own(kind_of(rule) == NormKind::group ? "num_channels"_name : "num_features"_name);
  return count != nullptr && PyLong_Check(count) ? to_integer(count) : -1;
}

bool read_number(const Module& layer, PyObject* name, double& number) {
  PyObject* value = layer.own(name);
  if (value == nullptr || !python::is_number(value)) return false;
  number = python::to_real(value);
  return true;
}

bool read_tensor(const Module& layer, PyObject* name, Ref& tensor) {
  PyObject* value = layer.stored(name);
  if (value != nullptr) tensor = Ref::to(value);
  return value != nullptr;
}

// As `_statistics_in_use` in _norm/layer.py.
bool read_statistics(const Module& layer, const Rule& rule, NormCall& call) {
  NormOptions& options = call.options;
  const bool training = layer.is_set("training"_name);
  const bool tracks = layer.is_set("track_running_stats"_name);
  const bool batch = options.kind == NormKind::batch;
  if (training && rule->may_synchronise) return false;
  if (batch && training && !tracks) return true;
  if (!read_tensor(layer, "running_mean"_name, call.running[kMean]) ||
      !read_tensor(layer, "running_var"_name, call.running[kVariance])) {
    return false;
  }
  options.use_input_stats = training || (batch ? call.running[kMean].get() == Py_None : !tracks);
  if (batch && !training) return true;
  return read_number(layer, "momentum"_name, options.momentum) &&
         (!batch || read_tensor(layer, "num_batches_tracked"_name, call.running[kBatches]));
}

// Null unless it is one of the two usual ones.
PyObject* layout_of(TensorRef input) {
  if (input.is_contiguous()) return "channels-first"_name;
  const auto sizes = input.sizes(), strides = input.strides();
  if (sizes.size() < 3 || strides[1] != 1) return nullptr;
  std::int64_t faster = 0;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (axis == 1 || sizes[axis] == 1) continue;
    if (strides[axis] < faster) return nullptr;
    faster = strides[axis];
  }
  return "channels-last"_name;
}

}  // namespace

bool surely_fits(const Module& layer, const Rule& rule, PyObject* input) {
  PyObject* weight = layer.stored("weight"_name);
  if (!is_plain_tensor(input) || layer.own("activation"_name) != Py_None || weight == nullptr ||
      layer.stored("bias"_name) == nullptr || layer.own("_ridgeline_was_in_mode"_name) != nullptr) {
    return false;
  }
  const Borrowed x(input);
  if (!x.is_dense() || x->numel() == 0) return false;
  const auto sizes = x->sizes();
  if (sizes.size() < std::max<std::size_t>(rule->least_rank, 2) || sizes.size() > rule->most_rank ||
      sizes[1] != channels_of(layer, rule)) {
    return false;
  }
  const std::int64_t samples = kind_of(rule) == NormKind::batch ? sizes[0] : 1;
  const auto dtype = x->dtype();
  if (std::reduce(sizes.begin() + 2, sizes.end(), samples, std::multiplies<>()) == 1 || !dtype ||
      *dtype > DType::float64 || !x->device()) {
    return false;
  }
  if (weight == Py_None || !is_plain_tensor(weight)) return weight == Py_None;
  const Borrowed w(weight);
  return (w->dtype() == dtype || w->dtype() == DType::float32) && w->device() == x->device();
}

bool is_surely_no_statistic(PyObject* tensor, const Module& layer, const Rule& rule) {
  if (tensor == Py_None || kind_of(rule) == NormKind::group) return true;
  if (!is_plain_tensor(tensor)) return false;
  const Borrowed x(tensor);
  const std::int64_t channels = channels_of(layer, rule);
  return x.is_dense() && channels >= 0 && x->numel() > channels &&
         std::ranges::count(x->strides(), 0) == 0;
}

Ref try_layer(const Module& layer, const Rule& rule, const LayerInputs& inputs,
              const Fusion& fusion, PyObject* reason) {
  if (!is_plain_tensor(inputs.input.get())) return {};
  NormCall call{
      .operands = {inputs.input, {}, {}, inputs.residual, inputs.input_bias, fusion.slope},
      .running = {python::none(), python::none(), python::none()},
      .options = {.kind = kind_of(rule),
                  .momentum = 0,
                  .activation = fusion.activation,
                  .negative_slope = fusion.negative_slope},
      .owns_input = inputs.owns_input};
  const bool grouped = call.options.kind == NormKind::group;
  if (grouped) call.options.num_groups = to_integer(layer.get("num_groups"_name).get());
  const bool biased = inputs.input_bias.get() != Py_None;
  const Ref bias_axes = biased ? get(inputs.input_bias, "ndim"_name) : python::from_integer(0);
  PyObject* layout = layout_of(*Borrowed(inputs.input.get()));
  if (layout == nullptr || !read_number(layer, "eps"_name, call.options.eps) ||
      !read_tensor(layer, "weight"_name, call.operands[kWeight]) ||
      !read_tensor(layer, "bias"_name, call.operands[kBias]) ||
      !(grouped || read_statistics(layer, rule, call)) ||
      (call.options.kind == NormKind::batch && to_integer(bias_axes.get()) == 2)) {
    return {};
  }
  Ref output = try_norm(call);
  PyObject* seen = output ? layer.own("_ridgeline_calls"_name) : nullptr;
  if (seen != nullptr) {
    const Ref record = python::pack(python::from_integer(static_cast<int>(fusion.activation)),
                                    python::from_bool(inputs.residual.get() != Py_None), bias_axes,
                                    layout, reason);
    python::checked(PySet_Add(seen, record.get()));
  }
  return output;
}

}  // namespace ridgeline::pytorch
