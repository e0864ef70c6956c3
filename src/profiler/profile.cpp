#include <iomanip>
#include <sstream>

#include "profiler/recorder.h"

namespace ridgeline {

Profile::Profile() : recorder_(std::make_shared<profiler::Recorder>()) {}
Profile::~Profile() = default;

void Profile::enable() { recorder_->enable(); }
void Profile::disable() { recorder_->disable(); }
ProfileStats Profile::stats() const { return recorder_->summary(); }

std::string Profile::dump_string() const {
  const ProfileStats found = stats();
  if (found.lines.empty()) return {};
  std::ostringstream out;
  out << std::fixed << std::setprecision(3);
  const auto cells = [&](const auto&... cell) { ((out << std::setw(12) << cell), ...); };
  cells("Hits", "Time (ms)", "Self (ms)", "GPU (ms)", "Wait (ms)");
  out << "  Line\n";
  for (const LineStats& line : found.lines) {
    cells(line.hits, line.time_ns / 1e6, line.self_ns / 1e6, line.gpu_ns / 1e6, line.wait_ns / 1e6);
    out << "  " << line.file << ':' << line.line << "  " << line.function << '\n';
  }
  if (found.gpu_ns_without_line > 0) {
    cells("", "", "", found.gpu_ns_without_line / 1e6, "");
    out << "  (no line)\n";
  }
  for (const std::string& warning : found.warnings) out << warning << '\n';
  return out.str();
}

void Span::begin(const std::source_location& where) {
  const auto line = static_cast<int>(where.line());
  for (profiler::Seat& seat : profiler::seats()) {
    profiler::Site& site = seat.span_sites[{where.file_name(), line}];
    if (site == profiler::kNoSite) {
      site = seat.sites->find(where.file_name(), line, where.function_name());
    }
    seat.timeline->hit(this, site);
  }
}

void Span::end() {
  for (const profiler::Seat& seat : profiler::seats()) seat.timeline->leave(this);
}

}  // namespace ridgeline
