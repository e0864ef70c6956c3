// Turns the interpreter's events into those of one profile. All of it runs under the GIL.
#pragma once

#include <unordered_map>

#include "object.h"
#include "profiler/backward.h"
#include "profiler/recorder.h"

namespace ridgeline::python {

/// The events return whether the profile has any use for the code. Their `frame` may be null, for
/// the current one, which is then only made if it is needed.
class Tracer {
 public:
  enum class Watch : std::uint8_t {
    never,
    /// `observer.sampled(frame)` on the first calls from each line.
    at_first,
    /// `observer.entered(frame)` and `.left(frame)` on every call.
    always
  };

  /// `observer.classify(frame)` is asked once per code object. It returns the file's name if its
  /// lines are followed, and a `Watch`.
  void enable(Ref observer, const std::vector<std::string>& cupti_paths);
  void disable();

  bool enter(PyObject* code, PyObject* frame);
  bool line(PyObject* code, PyObject* frame, int line);
  bool leave(PyObject* code, PyObject* frame);

  /// The file and line that this thread is in, or None.
  Ref current_line();
  /// This thread made autograd's nodes [first, end) since its last event.
  void note_nodes(std::uint64_t first, std::uint64_t end);
  /// Those of unknown origin are the current line's.
  std::vector<profiler::Site> origins_of(std::span<const std::uint64_t> nodes);

  /// Waits for the device, while other threads run.
  ProfileStats stats();

  profiler::Recorder& recorder() { return recorder_; }

 private:
  struct Code {
    Ref weak;  // a later code object may get the same address
    Ref file;  // null if it is not followed
    Watch watch = Watch::never;
    std::string function{};
    int first_line = 0;
    /// A lambda or a comprehension: its first line belongs to the statement around it.
    bool anonymous = false;
    bool lambda = false;
    bool resumable = false;
    std::vector<profiler::Site> sites{};  // from the first line on
    std::unordered_map<profiler::Site, int> samples{};
  };

  Code& find(PyObject* code, PyObject* frame);
  Code describe(PyObject* code, PyObject* frame);
  profiler::Site site_of(Code& code, int line);
  void sample(Code& code, PyObject* frame);
  Ref tell(const char* method, PyObject* frame);

  profiler::Recorder recorder_;
  profiler::Origins origins_;
  std::string first_error_;
  Ref observer_;  // only while enabled, since it owns the tracer
  std::unordered_map<PyObject*, Code> codes_;
  std::unordered_map<profiler::Site, Ref> places_;
};

}  // namespace ridgeline::python
