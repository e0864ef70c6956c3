// The profiler's extension module. Its hooks serve all enabled profiles, since the interpreter has
// few slots. Only `ridgeline._profiler` calls it, so arguments are not counted.
#include <dlfcn.h>

#include "allocator.h"
#include "graph.h"
#include "profiler/layer_hooks.h"
#include "tracer.h"

namespace ridgeline::python {
namespace {

using profiler::Period;
using profiler::Place;
using profiler::Timeline;

struct State {
  std::vector<SharedTracer> enabled;
  /// `sys.monitoring.DISABLE`; or on 3.11, what takes the hook off a thread.
  Ref dismissal;
  Ref trace, join_thread;
  /// The number that this thread's next autograd node will get.
  std::uint64_t (*next_node)() = nullptr;
};

// Never destroyed, since the interpreter is gone by then.
State& state() {
  static auto* const only = new State;
  return *only;
}

template <class Function>
Function* symbol(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// Charges the autograd nodes that this thread has made since its last event to its current line.
void note_nodes() {
  const State& own = state();
  if (own.next_node == nullptr) return;
  thread_local std::uint64_t noted = 0;
  const std::uint64_t next = own.next_node(), first = std::exchange(noted, next);
  if (next == first) return;
  for (const SharedTracer& tracer : own.enabled) tracer->note_nodes(first, next);
}

// Whether any profile has a use for the event. The list can change during one.
template <class Event>
bool dispatch(Event event) {
  note_nodes();
  const std::vector<SharedTracer>& enabled = state().enabled;
  bool wanted = false;
  for (std::size_t i = 0; i < enabled.size(); ++i) wanted |= event(*SharedTracer(enabled[i]));
  return wanted;
}

// For `sys.monitoring`, whose events of exceptions cannot be dismissed.
template <bool (Tracer::*kEvent)(PyObject*, PyObject*), bool kCanDismiss>
Ref on_frame(PyObject* /*module*/, Arguments args) {
  const bool wanted = dispatch([&](Tracer& tracer) { return (tracer.*kEvent)(args[0], nullptr); });
  return wanted || !kCanDismiss ? none() : state().dismissal;
}

Ref on_line(PyObject* /*module*/, Arguments args) {
  const int line = to_integer(args[1]);
  const bool wanted = dispatch([&](Tracer& tracer) { return tracer.line(args[0], nullptr, line); });
  return wanted ? none() : state().dismissal;
}

Ref code_of(PyObject* frame) {
  return Ref(reinterpret_cast<PyObject*>(PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame))));
}

int line_of(PyObject* frame) {
  return PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame));
}

// For `sys.settrace`.
Ref trace(PyObject* /*module*/, Arguments args) {
  const State& own = state();
  PyObject* frame = args[0];
  const Py_UCS4 event = PyUnicode_ReadChar(args[1], 0);  // of "call", "line", "return" and others
  if (own.enabled.empty()) return Ref(PyObject_CallNoArgs(own.dismissal.get()));
  const Ref code = code_of(frame);
  const bool wanted = dispatch([&](Tracer& tracer) {
    if (event == 'l') return tracer.line(code.get(), frame, line_of(frame));
    if (event == 'c') return tracer.enter(code.get(), frame);
    return event == 'r' && tracer.leave(code.get(), frame);
  });
  // None leaves a frame with the hook that it has.
  return wanted && event == 'c' ? own.trace : none();
}

// Python 3.11 has no public way to hook another thread, but its private ones no longer change.
// This gives each a hook that has it call `join_thread`.
Ref wake_threads(PyObject* /*module*/, Arguments args) {
  using Hook = int (*)(PyObject*, PyObject*, int, PyObject*);
  const Hook wake = [](PyObject*, PyObject* frame, int event, PyObject*) {
    constexpr int kLineEvent = 2;
    PyObject* done =
        PyObject_CallFunction(state().join_thread.get(), "Oi", frame, event == kLineEvent);
    Py_XDECREF(done);
    return done == nullptr ? -1 : 0;
  };
  using Thread = PyThreadState*;
  const auto first =
      symbol<Thread(PyInterpreterState*)>(RTLD_DEFAULT, "PyInterpreterState_ThreadHead");
  const auto next = symbol<Thread(Thread)>(RTLD_DEFAULT, "PyThreadState_Next");
  const auto set_hook = symbol<int(Thread, Hook, PyObject*)>(RTLD_DEFAULT, "_PyEval_SetTrace");
  if (first == nullptr || next == nullptr || set_hook == nullptr) return none();
  state().join_thread = Ref::to(args[0]);
  for (Thread thread = first(PyInterpreterState_Get()); thread != nullptr; thread = next(thread)) {
    if (thread != PyThreadState_Get() && set_hook(thread, wake, nullptr) != 0) throw Raised{};
  }
  return none();
}

Ref set_dismissal(PyObject* module, Arguments args) {
  state().dismissal = Ref::to(args[0]);
  state().trace = attribute(module, "trace");
  return none();
}

// The interpreter sends no events while one of its own hooks runs. This does the same for ours.
class Untraced {
 public:
  Untraced() { switch_events<"PyThreadState_EnterTracing">(); }
  ~Untraced() { switch_events<"PyThreadState_LeaveTracing">(); }
  Untraced(const Untraced&) = delete;
  Untraced& operator=(const Untraced&) = delete;

 private:
  // Both are public since Python 3.11, but not in the limited API.
  template <Literal kName>
  static void switch_events() {
    static auto* const function = symbol<void(PyThreadState*)>(RTLD_DEFAULT, kName.text);
    if (function != nullptr) function(PyThreadState_Get());
  }
};

// For an accelerated model, whose C++ is none of the interpreter's frames.
constexpr profiler::LayerHooks kLayerHooks{
    [](const void* owner, void* module, Timeline::Entry entry) {
      const Untraced untraced;
      try {
        dispatch([&](Tracer& tracer) {
          tracer.begin_layer(owner, static_cast<PyObject*>(module), entry);
          return true;
        });
        return true;
      } catch (const Raised&) {
        return false;
      }
    },
    [](const void* owner) {
      dispatch([&](Tracer& tracer) {
        if (Timeline* timeline = tracer.recorder().timeline()) timeline->end_scope(owner);
        return true;
      });
    }};

Ref new_tracer(PyObject* /*module*/, Arguments /*args*/) { return box(std::make_shared<Tracer>()); }

Ref enable(PyObject* /*module*/, Arguments args) {
  const auto& tracer = unbox<SharedTracer>(args[0]);
  note_nodes();
  tracer->enable(Ref::to(args[1]), to_vector(args[2], to_string));
  if (std::ranges::count(state().enabled, tracer) == 0) state().enabled.push_back(tracer);
  profiler::layer_hooks = &kLayerHooks;
  return none();
}

Ref disable(PyObject* /*module*/, Arguments args) {
  const auto& tracer = unbox<SharedTracer>(args[0]);
  note_nodes();
  std::erase(state().enabled, tracer);
  if (state().enabled.empty()) profiler::layer_hooks = nullptr;
  tracer->disable();
  return none();
}

// Counts the line that a frame is in the middle of.
Ref join(PyObject* /*module*/, Arguments args) {
  unbox<SharedTracer>(args[0])->line(code_of(args[1]).get(), args[1], line_of(args[1]));
  return none();
}

// For a thread whose events have stopped coming: its open lines end at the last one.
Ref lose_thread(PyObject* /*module*/, Arguments args) {
  if (Timeline* timeline = unbox<SharedTracer>(args[0])->recorder().timeline())
    timeline->discount(0);
  return none();
}

Ref current_line(PyObject* /*module*/, Arguments args) {
  Tracer& tracer = *unbox<SharedTracer>(args[0]);
  Timeline* timeline = tracer.recorder().timeline();
  return timeline == nullptr ? none() : tracer.describe_site(timeline->innermost().site);
}

Ref mark_data_line(PyObject* /*module*/, Arguments args) {
  unbox<SharedTracer>(args[0])->mark_data_line(to_string(args[1]), to_integer(args[2]),
                                               to_string(args[3]));
  return none();
}

Ref forget_modules(PyObject* /*module*/, Arguments args) {
  unbox<SharedTracer>(args[0])->forget_modules();
  return none();
}

Ref end_step(PyObject* /*module*/, Arguments args) {
  unbox<SharedTracer>(args[0])->recorder().end_step();
  return none();
}

Ref restart(PyObject* /*module*/, Arguments args) {
  unbox<SharedTracer>(args[0])->recorder().restart(static_cast<Period>(to_integer(args[1])));
  return none();
}

// In the order of `_FIGURES` in _profiler/summary.py.
Ref figures_of(const LineCounts& counts, std::int64_t wait_ns, std::int64_t peak_bytes) {
  return Ref(Py_BuildValue("LLLLLLLL", counts.hits, counts.time_ns, counts.self_ns, counts.gpu_ns,
                           counts.backward_ns, counts.backward_gpu_ns, wait_ns, peak_bytes));
}

Ref summary(PyObject* /*module*/, Arguments args) {
  const auto found =
      unbox<SharedTracer>(args[0])->summary(static_cast<Period>(to_integer(args[1])));
  const Ref lines = from_vector(found.lines, [](const LineStats& line) {
    return pack(from_string(line.file), from_integer(line.line), from_string(line.function),
                figures_of(line, line.wait_ns, line.peak_bytes));
  });
  const Ref layers = from_vector(found.layers, [](const profiler::Counts& counts) {
    return figures_of(counts, counts.wait_ns, counts.peak_bytes);
  });
  const Ref times =
      pack(from_vector(found.times.gpu_ns, from_integer),
           from_vector(found.times.idle_ns, from_integer), from_integer(found.times.wait_ns));
  return pack(lines, layers, from_integer(found.gpu_ns_without_line), times,
              from_vector(found.warnings, from_string));
}

Ref callers(PyObject* /*module*/, Arguments args) {
  Tracer& tracer = *unbox<SharedTracer>(args[0]);
  return from_vector(tracer.callers(), [&](Place place) {
    return pack(tracer.describe_site(place.site), from_integer(place.layer));
  });
}

Ref follow_memory(PyObject* /*module*/, Arguments args) {
  return Ref::to(from_bool(follow_allocator(to_vector(args[0], to_integer))));
}

// PyTorch has no stable name for the counter, and reading it from Python costs more than a line.
Ref count_nodes(PyObject* /*module*/, Arguments /*args*/) {
  if (void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) {
    state().next_node = symbol<std::uint64_t()>(torch, "_ZN2at15sequence_number4peekEv");
  }
  return Ref(PyBool_FromLong(state().next_node != nullptr));
}

}  // namespace
}  // namespace ridgeline::python

// NOLINTNEXTLINE(readability-identifier-naming)
PyMODINIT_FUNC PyInit_tracing() {
  using namespace ridgeline::python;
  static PyMethodDef functions[] = {function<on_frame<&Tracer::enter, true>>("on_start"),
                                    function<on_frame<&Tracer::enter, false>>("on_throw"),
                                    function<on_frame<&Tracer::leave, true>>("on_return"),
                                    function<on_frame<&Tracer::leave, false>>("on_unwind"),
                                    function<on_line>("on_line"),
                                    function<trace>("trace"),
                                    function<wake_threads>("wake_threads"),
                                    function<lose_thread>("lose_thread"),
                                    function<set_dismissal>("set_dismissal"),
                                    function<new_tracer>("new_tracer"),
                                    function<enable>("enable"),
                                    function<disable>("disable"),
                                    function<join>("join"),
                                    function<current_line>("current_line"),
                                    function<mark_data_line>("mark_data_line"),
                                    function<forget_modules>("forget_modules"),
                                    function<end_step>("end_step"),
                                    function<restart>("restart"),
                                    function<summary>("summary"),
                                    function<callers>("callers"),
                                    function<follow_memory>("follow_memory"),
                                    function<count_nodes>("count_nodes"),
                                    function<begin_backward>("begin_backward"),
                                    function<end_backward>("end_backward"),
                                    {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "tracing", nullptr, -1, functions};
  return PyModule_Create(&module);
}
