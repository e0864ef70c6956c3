#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace ridgeline::profiler {

/// The last `kCapacity` values. It takes all of its memory with the first.
template <class T, std::size_t kCapacity>
class Ring {
 public:
  void push(const T& value) {
    values_.resize(kCapacity);
    values_[pushed_++ % kCapacity] = value;
  }

  std::size_t size() const { return std::min(pushed_, kCapacity); }
  bool has_forgotten() const { return pushed_ > kCapacity; }

  /// The newest has age zero.
  T& at_age(std::size_t age) { return values_[(pushed_ - 1 - age) % kCapacity]; }

  /// That of the newest value that `is_old`, as all older ones must be. `size()` if there is none.
  std::size_t first_age(const auto& is_old) {
    std::size_t newer = 0, older = size();
    while (newer < older) {
      const std::size_t age = (newer + older) / 2;
      is_old(at_age(age)) ? older = age : newer = age + 1;
    }
    return newer;
  }

 private:
  std::vector<T> values_;
  std::size_t pushed_ = 0;
};

}  // namespace ridgeline::profiler
