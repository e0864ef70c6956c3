#include "tracer.h"

#include <dlfcn.h>

namespace ridgeline::python {
namespace {

using profiler::kNoLayer;
using profiler::kNoSite;
using profiler::Layer;
using profiler::Phase;
using profiler::Place;
using profiler::Site;
using profiler::Timeline;

// CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR, which the limited API leaves out.
constexpr int kResumableFlags = 0x20 | 0x80 | 0x200;

PyObject* or_current(PyObject* frame) {
  return frame != nullptr ? frame : reinterpret_cast<PyObject*>(PyEval_GetFrame());
}

bool refers_to(const Ref& weak, PyObject* object) {
  return weak && Ref(PyObject_CallNoArgs(weak.get())).get() == object;
}

// One of the frame's variables, and then its attributes. Null if the frame has no such variable.
Ref follow_path(PyObject* frame, const Ref& path) {
  // From Python 3.12 on, this spares making a dict of them all.
  static const auto get_variable =
      reinterpret_cast<PyObject* (*)(PyObject*, PyObject*)>(dlsym(RTLD_DEFAULT, "PyFrame_GetVar"));
  PyObject* variable = get_variable != nullptr
                           ? get_variable(frame, item(path, 0))
                           : PyObject_GetItem(get(frame, "f_locals"_name).get(), item(path, 0));
  if (variable == nullptr) {
    PyErr_Clear();
    return {};
  }
  Ref value(variable);
  for (Py_ssize_t i = 1; i < length(path); ++i) value = get(value, item(path, i));
  return value;
}

}  // namespace

void Tracer::enable(Ref observer, const std::vector<std::string>& cupti_paths) {
  observer_ = std::move(observer);
  const Unlocked unlocked;  // another profile may be waiting for the device
  recorder_.enable(cupti_paths);
}

void Tracer::disable() {
  observer_ = {};
  const Unlocked unlocked;
  recorder_.disable();
}

profiler::Summary Tracer::summary(profiler::Period period) {
  profiler::Summary found = [&] {
    const Unlocked unlocked;
    return recorder_.summary(period);
  }();
  std::ranges::copy(origins_.doubts(), std::back_inserter(found.warnings));
  if (!first_error_.empty()) found.warnings.push_back("Some figures are missing: " + first_error_);
  return found;
}

bool Tracer::enter(PyObject* code, PyObject* frame) {
  Code& known = find(code, frame);
  const Watch& watch = known.watch;
  if (watch.path) {
    const Ref module = follow_path(or_current(frame), watch.path);
    const bool is_layer = module && is_instance(module.get(), watch.layer_class.get());
    begin_layer(code, is_layer ? module.get() : nullptr, watch.entry);
  } else if (watch.phase) {
    if (Timeline* timeline = recorder_.timeline()) timeline->begin_phase(code, *watch.phase);
  }
  if (!watch.on_entry.empty()) tell(watch.on_entry.c_str(), frame);
  if (!known.file) return watch.is_any();

  Site resumes = kNoSite;
  if (known.resumable) {
    const int line = PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(or_current(frame)));
    if (line > known.first_line || known.anonymous) resumes = site_of(known, line);
  }
  if (Timeline* timeline = recorder_.timeline()) timeline->enter(code, resumes);
  return true;
}

bool Tracer::line(PyObject* code, PyObject* frame, int line) {
  Code& known = find(code, frame);
  if (known.file.get() == nullptr) return false;
  const Site site = site_of(known, line);
  Timeline* timeline = recorder_.timeline();
  if (timeline == nullptr) return true;
  const bool shares_line = known.anonymous && line == known.first_line;
  timeline->hit(code, site, !shares_line || (known.lambda && timeline->innermost().site != site),
                data_sites_.contains(site));
  return true;
}

bool Tracer::leave(PyObject* code, PyObject* frame) {
  const Code& known = find(code, frame);
  if (!known.file && !known.watch.is_any()) return false;
  Layer outermost = kNoLayer;
  if (Timeline* timeline = recorder_.timeline()) {
    if (known.file) timeline->leave(code);
    if (known.watch.has_scope()) outermost = timeline->end_scope(code);
  }
  if (!known.watch.on_exit.empty()) tell(known.watch.on_exit.c_str(), frame);
  if (outermost != kNoLayer) tell("layer_returned", frame, from_integer(outermost).get());
  return true;
}

void Tracer::begin_layer(const void* owner, PyObject* module, Timeline::Entry entry) {
  Timeline* timeline = recorder_.timeline();
  if (timeline == nullptr) return;
  const Place outer = timeline->innermost();
  Layer layer = kNoLayer;
  // A data set's transforms are modules too. But a line that seems to load data may run a model.
  const Timeline::Loading loading = timeline->loading();
  if (module != nullptr && loading != Timeline::Loading::by_scope) {
    const Module& known = identify(module, outer.layer);
    if (known.is_model || loading == Timeline::Loading::no) layer = known.layer;
  }
  if (entry != Timeline::Entry::resumption) callers_.insert({outer.site, layer});
  timeline = recorder_.timeline();  // the observer may have let another thread stop the profile
  if (timeline != nullptr) timeline->begin_layer(owner, layer, entry);
}

void Tracer::mark_data_line(const std::string& file, int line, const std::string& function) {
  data_sites_.insert(recorder_.sites().find(file, line, function));
}

Ref Tracer::describe_site(Site site) {
  const auto place = places_.find(site);
  return place == places_.end() ? none() : place->second;
}

void Tracer::note_nodes(std::uint64_t first, std::uint64_t end) {
  if (Timeline* timeline = recorder_.timeline()) origins_.note(first, end, timeline->innermost());
}

std::vector<Place> Tracer::origins_of(std::span<const std::uint64_t> nodes) {
  std::vector<Place> places = origins_.find(nodes);
  if (Timeline* timeline = recorder_.timeline()) {
    const Site current = timeline->innermost().site;
    for (Place& place : places) place.site = place.site == kNoSite ? current : place.site;
  }
  return places;
}

Tracer::Code& Tracer::find(PyObject* code, PyObject* frame) {
  Code& known = codes_[code];
  if (!refers_to(known.weak, code)) known = describe(code, frame);
  return known;
}

Tracer::Code Tracer::describe(PyObject* code, PyObject* frame) {
  const Ref verdict = tell("classify", frame);
  if (verdict.get() == Py_None) return {};
  PyObject *file = item(verdict, 0), *watch = item(verdict, 1);
  Code known{Ref(PyWeakref_NewRef(code, nullptr)), {}};
  known.watch.on_entry = to_string(get(watch, "on_entry"_name).get());
  known.watch.on_exit = to_string(get(watch, "on_exit"_name).get());
  if (const Ref phase = get(watch, "phase"_name); phase.get() != Py_None) {
    known.watch.phase = static_cast<Phase>(to_integer(phase.get()));
  }
  if (const Ref path = get(watch, "path"_name); length(path) > 0) {
    known.watch.path = path;
    known.watch.layer_class = get(watch, "layer_class"_name);
    known.watch.entry = static_cast<Timeline::Entry>(to_integer(get(watch, "entry"_name).get()));
  }
  if (file == Py_None) return known;

  const std::string name = to_string(attribute(code, "co_name").get());
  known.file = Ref::to(file);
  known.function = to_string(attribute(code, "co_qualname").get());
  known.first_line = to_integer(attribute(code, "co_firstlineno").get());
  known.anonymous = name.starts_with('<') && name != "<module>";
  known.lambda = name == "<lambda>";
  known.resumable = (to_integer(attribute(code, "co_flags").get()) & kResumableFlags) != 0;
  return known;
}

Site Tracer::site_of(Code& code, int line) {
  // Rewritten code can have lines before its first.
  line = std::max(line, code.first_line);
  const std::size_t index = line - code.first_line;
  if (index >= code.sites.size()) code.sites.resize(index + 1, kNoSite);
  if (code.sites[index] != kNoSite) return code.sites[index];

  const Site site = recorder_.sites().find(to_string(code.file.get()), line, code.function);
  code.sites[index] = site;
  places_.try_emplace(site, Ref(Py_BuildValue("Oi", code.file.get(), line)));
  return site;
}

const Tracer::Module& Tracer::identify(PyObject* module, Layer outer) {
  const auto known = modules_.find(module);
  if (known != modules_.end() && refers_to(known->second.weak, module)) return known->second;

  const Ref answer = tell("identify", nullptr, pack(module, from_integer(outer)).get());
  Module found{Ref(PyWeakref_NewRef(module, nullptr))};
  if (answer.get() != Py_None) {
    found.layer = to_integer(item(answer, 0));
    found.is_model = is_true(item(answer, 1));
  }
  // Some programs make new modules in every step.
  if (modules_.size() >= modules_at_next_sweep_) {
    std::erase_if(modules_, [](const auto& each) { return refers_to(each.second.weak, Py_None); });
    modules_at_next_sweep_ = 2 * modules_.size() + 1;
  }
  return modules_[module] = std::move(found);
}

// Other threads run meanwhile, and one of them may disable the profile.
Ref Tracer::tell(const char* method, PyObject* frame, PyObject* argument) {
  const Ref observer = observer_;
  if (observer.get() == nullptr) return none();
  const std::int64_t began = profiler::now_ns();
  PyObject* answer = PyObject_CallMethod(observer.get(), method, argument ? "(OO)" : "(O)",
                                         or_current(frame), argument);
  recorder_.discount(began);
  if (answer != nullptr || PyErr_ExceptionMatches(PyExc_Exception) == 0) return Ref(answer);
  // Ctrl-C is the program's, but the profiler's own troubles are not.
  const std::string error = take_error();
  if (first_error_.empty()) first_error_ = error;
  return none();
}

}  // namespace ridgeline::python
