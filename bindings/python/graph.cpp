#include "graph.h"

#include <queue>

namespace ridgeline::python {
namespace {

using profiler::BackwardPass;
using profiler::Place;
using profiler::Timeline;

constexpr std::uint64_t kUnnumbered = ~std::uint64_t{0};
// PyTorch 2.16 frees a chain of nodes that Python has seen by recursion. 70,000 overflow the stack.
constexpr int kMostDepth = 20'000;

struct Graph {
  std::vector<Ref> nodes;
  std::vector<std::uint64_t> numbers;
  bool is_complete = true;
};

// A node without a number, which adds into `.grad`, is left out and so goes with the one before it.
Graph nodes_behind(PyObject* roots) {
  Graph graph;
  std::unordered_map<PyObject*, int> depths;
  // The latest first, so that a node's longest path is known when its turn comes.
  std::priority_queue<std::pair<std::uint64_t, PyObject*>> waiting;
  const auto reach = [&](PyObject* node, int depth) {
    if (const auto known = depths.find(node); known != depths.end()) {
      known->second = std::max(known->second, depth);
    } else if (node != Py_None) {
      const std::uint64_t number =
          PyLong_AsUnsignedLongLongMask(call_method(node, "_sequence_nr"_name).get());
      if (number == kUnnumbered) return;
      graph.nodes.push_back(Ref::to(node));
      graph.numbers.push_back(number);
      depths.emplace(node, depth);
      waiting.emplace(number, node);
    }
  };
  for_each(roots, [&](PyObject* node) { return reach(node, 0), true; });
  while (!waiting.empty() && graph.is_complete) {
    PyObject* node = waiting.top().second;
    waiting.pop();
    const int depth = depths[node] + 1;
    graph.is_complete = depth <= kMostDepth;
    const Ref edges = get(node, "next_functions"_name);
    for (Py_ssize_t i = 0; graph.is_complete && i < length(edges); ++i) {
      reach(item(item(edges, i), 0), depth);
    }
  }
  return graph;
}

struct RunningPass {
  SharedTracer tracer;
  std::shared_ptr<BackwardPass> pass;
  std::vector<Ref> handles{}, hook_dicts{};
};

struct NodeHook {
  SharedTracer tracer;
  std::weak_ptr<BackwardPass> pass;
  Place place;
};

Ref reach_node(PyObject* self, Arguments /*gradients*/) {
  const auto& hook = unbox<NodeHook>(self);
  const auto pass = hook.pass.lock();
  Timeline* timeline = hook.tracer->recorder().timeline();
  if (pass != nullptr && timeline != nullptr) pass->reach(*timeline, hook.place);
  return none();
}

// As `Tensor.register_hook` does it, which is far quicker than `register_prehook`. The node keeps
// the dict for good, so it must get no more than one.
Ref add_hook_dict(const Ref& node, const Ref& hook, PyObject* spare_tensor) {
  Ref hooks(PyDict_New());
  checked(PyDict_SetItem(hooks.get(), Py_None, hook.get()));
  set(spare_tensor, "_backward_hooks"_name, hooks);
  call_method(node, "_register_hook_dict"_name, spare_tensor);
  return hooks;
}

}  // namespace

Ref begin_backward(PyObject* /*module*/, Arguments args) {
  static PyMethodDef hook_function = function<reach_node>("reach_node");
  // Nodes from this number on have not been in any pass. Each thread has its own numbers, so some
  // below it are new too, and only take the slower way.
  static std::uint64_t first_unseen = 0;

  const auto& tracer = unbox<SharedTracer>(args[0]);
  const Graph graph = nodes_behind(args[1]);
  const std::vector<Place> places = tracer->origins_of(graph.numbers);
  Timeline* timeline = tracer->recorder().timeline();
  RunningPass run{tracer, timeline ? std::make_shared<BackwardPass>(*timeline) : nullptr};
  const std::uint64_t first_new = first_unseen;
  for (std::size_t i = 0; i < places.size(); ++i) {
    const Ref hook(
        PyCFunction_New(&hook_function, box(NodeHook{tracer, run.pass, places[i]}).get()));
    if (graph.numbers[i] >= first_new) {
      run.hook_dicts.push_back(add_hook_dict(graph.nodes[i], hook, args[2]));
    } else {
      run.handles.push_back(call_method(graph.nodes[i], "register_prehook"_name, hook));
    }
    first_unseen = std::max(first_unseen, graph.numbers[i] + 1);
  }
  return pack(box(std::move(run)), from_bool(graph.is_complete));
}

Ref end_backward(PyObject* /*module*/, Arguments args) {
  const RunningPass run = std::move(unbox<RunningPass>(args[0]));
  Timeline* timeline = run.pass == nullptr ? nullptr : run.tracer->recorder().timeline();
  if (timeline != nullptr) run.pass->end(*timeline);
  for (const Ref& hooks : run.hook_dicts) PyDict_Clear(hooks.get());
  for (const Ref& handle : run.handles) call_method(handle, "remove"_name);
  return none();
}

}  // namespace ridgeline::python
