// Which elements of a masked call are valid, in a form that a kernel reads with one load.
#pragma once

#include "core/divisor.h"
#include "core/staging.h"

namespace ridgeline::norm {

/// In the working layout a tensor is [outer][channels][inner], and its mask is [outer][inner].
/// Every 16th place of a mask's row starts a *window*: a bit for each of the 32 elements from there
/// on in memory. Those may be of later channels, but not of the next outer index.
struct Validity {
  using Window = std::uint32_t;
  static constexpr int kSpacing = 16;
  static constexpr int64_t kSmallElements = int64_t{1} << 31;

  /// A load that may still be on its way.
  struct Bits {
    Window window;
    unsigned skipped;

    /// At least `kSpacing` of them.
    RIDGELINE_INLINE unsigned get() const { return window >> skipped; }
  };

  Window* windows = nullptr;
  Divisor inner, block;  // the block is channels * inner
  Divisor pitch;         // the windows of a row

  RIDGELINE_INLINE explicit operator bool() const { return windows != nullptr; }

  /// An element's window, and its bit in that.
  struct Place {
    const Window* window;
    unsigned bit;
  };

  /// `kSmall` is for tensors below `kSmallElements`, where a GPU divides in a fifth of the time.
  template <bool kSmall = false>
  RIDGELINE_INLINE Place find(int64_t offset) const {
    if constexpr (kSmall) {
      const auto low = static_cast<unsigned>(offset);
      const unsigned place = low - inner.divide_small(low) * static_cast<unsigned>(inner);
      const unsigned row = block.divide_small(low) * static_cast<unsigned>(pitch);
      return {windows + (row + place / kSpacing), place % kSpacing};
    } else {
      const std::uint64_t place = offset % inner;
      return {windows + offset / block * pitch + place / kSpacing,
              static_cast<unsigned>(place % kSpacing)};
    }
  }

  template <bool kSmall = false>
  RIDGELINE_INLINE Bits at(int64_t offset) const {
    const Place place = find<kSmall>(offset);
    return {*place.window, place.bit};
  }
};

/// Makes one window from a dense mask.
struct FillWindow {
  const std::uint8_t* flags;
  Validity validity;

  RIDGELINE_INLINE void operator()(int64_t index) const {
    const int64_t inner = validity.inner;
    const std::uint8_t* row = flags + index / validity.pitch * inner;
    int64_t place = index % validity.pitch * Validity::kSpacing;
    Validity::Window bits = inner == 1 && *row != 0 ? ~0U : 0U;
    for (int bit = 0; inner > 1 && bit < 2 * Validity::kSpacing; ++bit) {
      bits |= (row[place] != 0 ? 1U : 0U) << bit;
      place = place + 1 < inner ? place + 1 : 0;
    }
    validity.windows[index] = bits;
  }
};

/// The way from a caller's mask, in any layout, to the windows.
class MaskStaging {
 public:
  /// `sizes` and `strides` are the working layout, which must not be empty.
  MaskStaging(const ConstTensorView& valid, const Dims& sizes, const Dims& strides,
              WorkspaceLayout& workspace);

  int64_t block() const { return block_; }
  Validity validity(const Context& context) const;
  void fill_windows(const Context& context) const;

 private:
  int64_t pitch() const { return ceil_div(inner_, Validity::kSpacing); }

  ConstTensorView given_;  // broadcast to (N, 1, spatial...)
  Dims dense_strides_;
  int64_t inner_, block_, outer_;
  std::optional<std::size_t> copy_;
  std::size_t windows_;
};

}  // namespace ridgeline::norm
