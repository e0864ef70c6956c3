// Turns the interpreter's events into those of one profile. All of it runs under the GIL.
#pragma once

#include <optional>
#include <set>
#include <unordered_map>

#include "object.h"
#include "profiler/backward.h"
#include "profiler/recorder.h"

namespace ridgeline::python {

/// The events return whether the profile has any use for the code. Their `frame` may be null, for
/// the current one, which is then only made if it is needed.
///
/// The observer is `_profiler/observer.py`'s. It is asked about each code object and each module
/// once, and told of a few events in each step.
class Tracer {
 public:
  void enable(Ref observer, const std::vector<std::string>& cupti_paths);
  void disable();

  bool enter(PyObject* code, PyObject* frame);
  bool line(PyObject* code, PyObject* frame, int line);
  bool leave(PyObject* code, PyObject* frame);

  /// `module` may be null, for a scope that changes nothing.
  void begin_layer(const void* owner, PyObject* module, profiler::Timeline::Entry entry);
  /// Makes the observer be asked about each module again.
  void forget_modules() { modules_.clear(); }
  /// From now on, this line's time is spent waiting for data.
  void mark_data_line(const std::string& file, int line, const std::string& function);

  /// The file and line, or None.
  Ref describe_site(profiler::Site site);
  /// Each line, with each layer that has been run from it.
  const std::set<profiler::Place>& callers() const { return callers_; }

  /// This thread made autograd's nodes [first, end) since its last event.
  void note_nodes(std::uint64_t first, std::uint64_t end);
  /// Those of unknown origin are the current line's.
  std::vector<profiler::Place> origins_of(std::span<const std::uint64_t> nodes);

  /// Waits for the device, while other threads run.
  profiler::Summary summary(profiler::Period period);

  profiler::Recorder& recorder() { return recorder_; }

 private:
  /// As `Watch` in _profiler/pytorch.py.
  struct Watch {
    /// The observer's methods to call with the frame, if any.
    std::string on_entry{}, on_exit{};
    std::optional<profiler::Phase> phase{};
    /// For a function that runs a layer: its argument, and then any attributes that lead there.
    Ref path{};
    Ref layer_class{};
    profiler::Timeline::Entry entry{};

    bool has_scope() const { return phase.has_value() || path; }
    bool is_any() const { return has_scope() || !on_entry.empty() || !on_exit.empty(); }
  };
  struct Code {
    Ref weak;  // a later code object may get the same address
    Ref file;  // null if it is not followed
    Watch watch{};
    std::string function{};
    int first_line = 0;
    /// A lambda or a comprehension: its first line belongs to the statement around it.
    bool anonymous = false;
    bool lambda = false;
    bool resumable = false;
    std::vector<profiler::Site> sites{};  // from the first line on
  };
  struct Module {
    Ref weak;
    profiler::Layer layer = profiler::kNoLayer;
    bool is_model = false;
  };

  Code& find(PyObject* code, PyObject* frame);
  Code describe(PyObject* code, PyObject* frame);
  profiler::Site site_of(Code& code, int line);
  const Module& identify(PyObject* module, profiler::Layer outer);
  Ref tell(const char* method, PyObject* frame, PyObject* argument = nullptr);

  profiler::Recorder recorder_;
  profiler::Origins origins_;
  std::string first_error_;
  Ref observer_;  // only while enabled, since it owns the tracer
  std::unordered_map<PyObject*, Code> codes_;
  std::unordered_map<PyObject*, Module> modules_;
  std::size_t modules_at_next_sweep_ = 0;
  std::unordered_map<profiler::Site, Ref> places_;
  std::set<profiler::Place> callers_;
  std::set<profiler::Site> data_sites_;
};

using SharedTracer = std::shared_ptr<Tracer>;

}  // namespace ridgeline::python
