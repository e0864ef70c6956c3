#include "tracer.h"

namespace ridgeline::python {
namespace {

using profiler::kNoSite;
using profiler::Site;
using profiler::Timeline;

// CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR, which the limited API leaves out.
constexpr int kResumableFlags = 0x20 | 0x80 | 0x200;
// One line may run a whole model, of several kinds of layer.
constexpr int kSamplesPerLine = 64;

PyObject* or_current(PyObject* frame) {
  return frame != nullptr ? frame : reinterpret_cast<PyObject*>(PyEval_GetFrame());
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

ProfileStats Tracer::stats() {
  ProfileStats found = [this] {
    const Unlocked unlocked;
    return recorder_.stats();
  }();
  std::ranges::copy(origins_.doubts(), std::back_inserter(found.warnings));
  if (!first_error_.empty()) found.warnings.push_back("Some figures are missing: " + first_error_);
  return found;
}

bool Tracer::enter(PyObject* code, PyObject* frame) {
  Code& known = find(code, frame);
  if (known.watch == Watch::at_first) sample(known, frame);
  if (known.watch == Watch::always) tell("entered", frame);
  if (known.file.get() == nullptr) return known.watch != Watch::never;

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
  timeline->hit(code, site, !shares_line || (known.lambda && timeline->innermost() != site));
  return true;
}

bool Tracer::leave(PyObject* code, PyObject* frame) {
  const Code& known = find(code, frame);
  const bool followed = known.file.get() != nullptr;
  if (Timeline* timeline = followed ? recorder_.timeline() : nullptr) timeline->leave(code);
  if (known.watch == Watch::always) tell("left", frame);
  return followed || known.watch == Watch::always;
}

Ref Tracer::current_line() {
  Timeline* timeline = recorder_.timeline();
  const auto place = places_.find(timeline == nullptr ? kNoSite : timeline->innermost());
  return place == places_.end() ? none() : place->second;
}

void Tracer::note_nodes(std::uint64_t first, std::uint64_t end) {
  if (Timeline* timeline = recorder_.timeline()) origins_.note(first, end, timeline->innermost());
}

std::vector<Site> Tracer::origins_of(std::span<const std::uint64_t> nodes) {
  std::vector<Site> sites = origins_.find(nodes);
  if (Timeline* timeline = recorder_.timeline()) {
    std::ranges::replace(sites, kNoSite, timeline->innermost());
  }
  return sites;
}

Tracer::Code& Tracer::find(PyObject* code, PyObject* frame) {
  Code& known = codes_[code];
  if (known.weak.get() == nullptr || Ref(PyObject_CallNoArgs(known.weak.get())).get() != code) {
    known = describe(code, frame);
  }
  return known;
}

Tracer::Code Tracer::describe(PyObject* code, PyObject* frame) {
  const Ref verdict = tell("classify", frame);
  if (verdict.get() == Py_None) return {};
  PyObject* file = nullptr;
  int watch = 0;
  if (PyArg_ParseTuple(verdict.get(), "Oi", &file, &watch) == 0) throw Raised{};
  Code known{Ref(PyWeakref_NewRef(code, nullptr)), {}, static_cast<Watch>(watch)};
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

void Tracer::sample(Code& code, PyObject* frame) {
  Timeline* timeline = recorder_.timeline();
  if (timeline == nullptr) return;
  int& taken = code.samples[timeline->innermost()];
  if (taken == kSamplesPerLine) return;
  ++taken;
  tell("sampled", frame);
}

// Other threads run meanwhile, and one of them may disable the profile.
Ref Tracer::tell(const char* method, PyObject* frame) {
  const Ref observer = observer_;
  if (observer.get() == nullptr) return none();
  const std::int64_t began = profiler::now_ns();
  PyObject* answer = PyObject_CallMethod(observer.get(), method, "(O)", or_current(frame));
  if (Timeline* timeline = recorder_.timeline()) timeline->discount(began);
  if (answer != nullptr || PyErr_ExceptionMatches(PyExc_Exception) == 0) return Ref(answer);
  // Ctrl-C is the program's, but the profiler's own troubles are not.
  const std::string error = take_error();
  if (first_error_.empty()) first_error_ = error;
  return none();
}

}  // namespace ridgeline::python
