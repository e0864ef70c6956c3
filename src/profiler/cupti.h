// GPU time from CUPTI, which is loaded at run time. Launches go to the launching thread's
// timelines, and their durations to `deliver`. One thread at a time calls these.
#pragma once

#include <string>
#include <vector>

namespace ridgeline::profiler::cupti {

/// Returns why it cannot, or nothing. A machine without NVIDIA's driver has nothing to miss.
std::string start(const std::vector<std::string>& paths);

/// Work that is under way still reports.
void stop();

void wait_for_records();

}  // namespace ridgeline::profiler::cupti
