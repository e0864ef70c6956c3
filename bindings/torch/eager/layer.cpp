#include "layer.h"

#include <algorithm>

#include "norm_call.h"

namespace ridgeline::pytorch {
namespace {

using python::call_method;
using python::get;
using python::is_true;
using python::item;
using python::to_integer;

NormKind kind_of(const Rule& rule) {
  return static_cast<NormKind>(to_integer(rule["code"_name].get()));
}

bool read_number(const Module& layer, PyObject* name, double& number) {
  PyObject* value = layer.own(name);
  if (value == nullptr || !(PyFloat_Check(value) || PyLong_Check(value))) return false;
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
  if (training && is_true(rule["may_synchronise"_name].get())) return false;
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
PyObject* layout_of(const Ref& input) {
  if (is_true(call_method(input, "is_contiguous"_name).get())) return "channels-first"_name;
  const Tensor tensor = to_tensor(input.get());
  const auto sizes = tensor.sizes(), strides = tensor.strides();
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
  if (!is_dense_tensor(input) || layer.own("activation"_name) != Py_None ||
      layer.stored("bias"_name) == nullptr) {
    return false;
  }
  const NormKind kind = kind_of(rule);
  const Ref shape = get(input, "shape"_name), ranks = rule["ranks"_name];
  const Py_ssize_t rank = python::length(shape);
  PyObject* channels =
      layer.own(kind == NormKind::group ? "num_channels"_name : "num_features"_name);
  if (rank < to_integer(item(ranks, 0)) || rank > to_integer(item(ranks, 1)) ||
      channels == nullptr || !python::equal(item(shape, 1), channels)) {
    return false;
  }
  std::int64_t values = kind == NormKind::batch ? to_integer(item(shape, 0)) : 1;
  for (Py_ssize_t axis = 2; axis < rank; ++axis) values *= to_integer(item(shape, axis));
  if (values == 1) return false;

  const Ref dtype = get(input, "dtype"_name);
  PyObject* weight = layer.stored("weight"_name);
  const auto is_dtype = [&](const Ref& other) { return other.get() == dtype.get(); };
  if (weight == nullptr || std::ranges::none_of(names().floats, is_dtype)) return false;
  const bool on_gpu = is_true(get(input, "is_cuda"_name).get());
  if (!on_gpu && !is_true(get(input, "is_cpu"_name).get())) return false;
  if (weight == Py_None) return true;
  if (!is_plain_tensor(weight)) return false;
  const Ref weight_dtype = get(weight, "dtype"_name);
  return (is_dtype(weight_dtype) || weight_dtype.get() == names().float32.get()) &&
         python::equal(call_method(weight, "get_device"_name),
                       call_method(input, "get_device"_name));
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
                  .negative_slope = fusion.negative_slope}};
  const bool grouped = call.options.kind == NormKind::group;
  if (grouped) call.options.num_groups = to_integer(layer.get("num_groups"_name).get());
  const bool biased = inputs.input_bias.get() != Py_None;
  const Ref bias_axes = biased ? get(inputs.input_bias, "ndim"_name) : python::from_integer(0);
  PyObject* layout = layout_of(inputs.input);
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
