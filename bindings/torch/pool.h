#pragma once

#include <vector>

#include "tensors.h"

namespace ridgeline::pytorch {

/// Allocates an op's many results. If `shared`, the contiguous ones of the first one's dtype are
/// carved out of one allocation, for a fraction of the host time. They are tensors, not views.
class Pool {
 public:
  explicit Pool(bool shared) : shared_(shared) {}

  /// Asks for a result like `like`, whose view is `view`. All three must last until `allocate_all`.
  void request(const Tensor& like, const ConstTensorView& view, TensorView& result) {
    const ConstTensorView& first = requests_.empty() ? view : *requests_.front().view;
    const bool carved =
        shared_ && view.dtype == first.dtype && view.device == first.device && like.is_contiguous();
    requests_.push_back({&like, &view, &result, carved ? std::optional(elements_) : std::nullopt});
    if (carved) elements_ += (like.numel() + kAlignment - 1) / kAlignment * kAlignment;
  }

  std::vector<Tensor> allocate_all() const {
    constexpr Viewer kView{"allocate"};
    std::vector<Tensor> results;
    if (requests_.empty()) return results;
    const ConstTensorView& first = *requests_.front().view;
    MaybeTensor memory;
    if (shared_) memory.emplace(allocate({elements_}, first.dtype, first.device));
    const std::optional<TensorView> all = kView.write("memory", memory);

    results.reserve(requests_.size() + 1);
    for (const auto& [like, view, result, offset] : requests_) {
      if (!offset || !memory || !all) {
        *result = kView.write("result", results.emplace_back(allocate_like(*like)));
        continue;
      }
      AtenTensorHandle handle = nullptr;
      TORCH_ERROR_CODE_CHECK(
          aoti_torch__reinterpret_tensor(memory->get(), std::ssize(view->sizes), view->sizes.data(),
                                         view->strides.data(), *offset, &handle));
      results.emplace_back(handle);
      *result = {advance(*all, *offset), view->dtype, view->sizes, view->strides, view->device};
    }
    return results;
  }

 private:
  // Elements. Libraries pick their fastest kernels for well-aligned tensors.
  static constexpr std::int64_t kAlignment = 128;

  struct Request {
    const Tensor* like;
    const ConstTensorView* view;
    TensorView* result;
    std::optional<std::int64_t> offset;
  };

  bool shared_;
  std::vector<Request> requests_;
  std::int64_t elements_ = 0;
};

}  // namespace ridgeline::pytorch
