#include "weight_batch.h"

#include <unordered_map>

namespace ridgeline::pytorch {
namespace {

using python::call_method;
using python::get;
using python::is_true;
using python::to_integer;

int device_of(const Ref& tensor) {
  return static_cast<int>(to_integer(call_method(tensor, "get_device"_name).get()));
}

// Null unless it is a plain Parameter.
Ref parameter_of(PyObject* source, PyObject* field) {
  const Ref parameters = get(source, "parameters"_name);
  if (!PyDict_Check(parameters.get())) return {};
  PyObject* found = python::entry(parameters.get(), get(source, field).get());
  const bool plain = found != nullptr && python::type_of(found) == names().parameter.get();
  return plain ? Ref::to(found) : Ref();
}

// Autograd would call a tensor's hooks with None if its layer turned out to be unused. And an
// inference tensor has no version, by which a write would show.
bool may_join(const Ref& tensor, bool grad) {
  return tensor && !(grad && has_gradient_hooks(tensor.get())) &&
         !is_true(call_method(tensor, "is_inference"_name).get());
}

// Changes with any write that autograd sees, and when the tensor gets other memory.
struct Stamp {
  std::int64_t version, address;
  bool needs_grad;

  static Stamp of(const Ref& tensor, bool grad) {
    return {version_of(tensor.get()), to_integer(call_method(tensor, "data_ptr"_name).get()),
            grad && is_true(get(tensor, "requires_grad"_name).get())};
  }
  bool operator==(const Stamp&) const = default;
};

void* stream_of(int device) { return device < 0 ? nullptr : current_stream(device); }

// A batch is computed when the first of its layers asks, and each weight is handed out once.
class Scope {
 public:
  explicit Scope(PyObject* batching)
      : batching_(batching), sources_(get(batching, "sources"_name)), outer_(current_) {
    for (Py_ssize_t i = 0; i < python::length(sources_); ++i) {
      members_[PyList_GetItem(sources_.get(), i)];
    }
    current_ = this;
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { current_ = outer_; }

  static Scope* current() { return current_; }

  Ref take(PyObject* source) {
    const bool grad = aoti_torch_grad_mode_is_enabled();
    if (records_graph_) {
      const bool always = get(source, "in_graph"_name).get() != Py_False;
      python::set(source, "in_graph"_name, python::from_bool(grad && always));
    }
    const auto found = members_.find(source);
    // The hooks differ inside a checkpoint, whose recomputation will find no batch.
    if (found == members_.end() || (grad && !python::equal(saved_tensor_hooks(), saving_hooks_))) {
      return {};
    }
    Member& member = found->second;
    if (member.waiting) compute_from(source, grad);
    const Member taken = std::exchange(member, {.waiting = false});
    const bool fresh = taken.weight && parameter_of(source, "v_name"_name).get() == taken.v.get() &&
                       parameter_of(source, "g_name"_name).get() == taken.g.get() &&
                       grad == taken.grad && Stamp::of(taken.v, grad) == taken.v_stamp &&
                       Stamp::of(taken.g, grad) == taken.g_stamp &&
                       stream_of(taken.device) == taken.stream;
    return fresh ? taken.weight : Ref();
  }

 private:
  struct Member {
    bool waiting = true, grad = false;
    Ref weight{}, v{}, g{};
    Stamp v_stamp{}, g_stamp{};
    int device = -1;
    void* stream = nullptr;
  };

  // `first`, and then those that still wait, as far as the limits allow.
  std::vector<PyObject*> gather(PyObject* first, int device, bool grad) {
    std::int64_t room = to_integer(get(batching_, "max_bytes"_name).get());
    const std::int64_t most = to_integer(get(batching_, "max_weights"_name).get());
    std::vector<PyObject*> batch;
    for (Py_ssize_t i = -1; i < python::length(sources_) && std::ssize(batch) < most; ++i) {
      PyObject* source = i < 0 ? first : PyList_GetItem(sources_.get(), i);
      Member& member = members_.at(source);
      if (!member.waiting) continue;
      const Ref v = parameter_of(source, "v_name"_name), g = parameter_of(source, "g_name"_name);
      if (!may_join(v, grad) || !may_join(g, grad) || device_of(v) != device) continue;
      room -= to_integer(get(v, "nbytes"_name).get());
      if (room < 0) break;
      member = {.waiting = false, .grad = grad, .v = v, .g = g, .device = device};
      batch.push_back(source);
    }
    return batch;
  }

  void compute_from(PyObject* first, bool grad) {
    const Ref like = parameter_of(first, "v_name"_name);
    if (!like || !is_true(call_method(batching_, "may_compute"_name, like).get())) return;
    const std::vector<PyObject*> batch = gather(first, device_of(like), grad);
    if (batch.size() < 2) return;
    const auto list = [&](const auto& of) { return python::from_vector(batch, of); };
    const Ref weights = call_method(batching_, "compute"_name,
                                    list([&](PyObject* each) { return members_.at(each).v; }),
                                    list([&](PyObject* each) { return members_.at(each).g; }),
                                    list([](PyObject* each) { return get(each, "dim"_name); }));
    for (Py_ssize_t i = 0; i < python::length(weights); ++i) {
      Member& member = members_.at(batch.at(i));
      member.v_stamp = Stamp::of(member.v, grad);
      member.g_stamp = Stamp::of(member.g, grad);
      member.stream = stream_of(member.device);
      member.weight = Ref(PySequence_GetItem(weights.get(), i));
    }
  }

  static inline thread_local Scope* current_ = nullptr;

  PyObject* batching_;
  Ref sources_;
  Scope* outer_;
  bool records_graph_ = is_true(get(batching_, "records_graph"_name).get());
  Ref saving_hooks_ = saved_tensor_hooks();
  std::unordered_map<PyObject*, Member> members_;
};

}  // namespace

Ref call_batched(PyObject* /*self*/, Arguments arguments) {
  const Scope scope(arguments[0]);
  return Ref(PyObject_Call(arguments[1], arguments[2], arguments[3]));
}

Ref batched_weight(PyObject* /*self*/, Arguments arguments) {
  const Ref weight = Scope::current() != nullptr ? Scope::current()->take(arguments[0]) : Ref();
  return weight ? weight : python::none();
}

}  // namespace ridgeline::pytorch
