#pragma once

#include <cstddef>
#include <vector>

#include "core/layout.h"
#include "ridgeline/context.h"

namespace ridgeline {

/// Hands out places in a workspace that may not exist yet.
class WorkspaceLayout {
 public:
  std::size_t reserve(int64_t bytes) {
    const std::size_t offset = bytes_;
    bytes_ += round_up(bytes, kAlignment);
    return offset;
  }

  std::size_t bytes() const { return bytes_; }

 private:
  static constexpr int kAlignment = 256;
  std::size_t bytes_ = 0;
};

inline void* in_workspace(const Context& context, std::size_t offset) {
  return static_cast<std::byte*>(context.workspace) + offset;
}

/// Between any two layouts of one shape and dtype.
void copy(const ConstTensorView& from, const TensorView& to, const Context& context);

/// Kernels want all their large tensors in one dense layout. Any that differs gets a stand-in in
/// the workspace. The views must outlive this object.
class Staging {
 public:
  explicit Staging(Dims strides) : strides_(std::move(strides)) {}

  /// Null views are ignored.
  void add(const ConstTensorView* input, WorkspaceLayout& workspace);
  void add(const TensorView* output, WorkspaceLayout& workspace);

  /// Whether every tensor that kernels will see starts on a pack boundary.
  bool aligned() const { return aligned_; }
  std::size_t copies() const { return inputs_.size() + outputs_.size(); }

  /// The memory that kernels use for a view that was added.
  const void* data(const ConstTensorView* input, const Context& context) const;
  void* data(const TensorView* output, const Context& context) const;

  void copy_in(const Context& context) const;
  void copy_out(const Context& context) const;

 private:
  template <class View>
  struct StandIn {
    const View* view;
    std::size_t offset;
  };

  template <class View>
  void add(const View* view, std::vector<StandIn<View>>& stand_ins, WorkspaceLayout& workspace);
  template <class View>
  TensorView dense_view(const StandIn<View>& stand_in, const Context& context) const;

  Dims strides_;
  std::vector<StandIn<ConstTensorView>> inputs_;
  std::vector<StandIn<TensorView>> outputs_;
  bool aligned_ = true;
};

}  // namespace ridgeline
