// Host and GPU time by span. Kernels that a thread launches go to its innermost one.
#include <ridgeline/profiler.h>

#include <algorithm>
#include <iostream>
#include <random>

int main() {
  std::vector<unsigned> values(100'000);
  ridgeline::Profile profile;
  profile.enable();
  for (int step = 0; step < 3; ++step) {
    const ridgeline::Span whole_step;
    std::ranges::generate(values, std::mt19937(step));
    const ridgeline::Span sorting;
    std::ranges::sort(values);
  }
  profile.disable();
  std::cout << profile.dump_string();
}
