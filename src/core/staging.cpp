#include "core/staging.h"

#include "core/check.h"
#include "cpu/copy.h"
#include "cuda/runtime.h"

namespace ridgeline {
namespace {

template <class View, class StandIns>
auto locate(const View* view, const StandIns& stand_ins, const Context& context)
    -> decltype(view->data) {
  for (const auto& stand_in : stand_ins) {
    if (stand_in.view == view) return in_workspace(context, stand_in.offset);
  }
  return view != nullptr ? view->data : nullptr;
}

}  // namespace

void copy(const ConstTensorView& from, const TensorView& to, const Context& context) {
  if (to.device.type == DeviceType::cpu) {
    cpu::copy(describe_copy(from, to), context.threads);
  } else if constexpr (cuda::kBuilt) {
    cuda::copy(describe_copy(from, to), to.device.index, context.stream);
  }
}

template <class View>
void Staging::add(const View* view, std::vector<StandIn<View>>& stand_ins,
                  WorkspaceLayout& workspace) {
  if (view == nullptr) return;
  const int64_t bytes = element_count(view->sizes) * element_bytes(view->dtype);
  if (bytes == 0 || same_layout(view->sizes, view->strides, strides_)) {
    aligned_ = aligned_ && is_aligned(view->data, kPackBytes);
  } else {
    stand_ins.push_back({view, workspace.reserve(bytes)});
  }
}

template <class View>
TensorView Staging::dense_view(const StandIn<View>& stand_in, const Context& context) const {
  const View& view = *stand_in.view;
  return {in_workspace(context, stand_in.offset), view.dtype, view.sizes, strides_, view.device};
}

void Staging::add(const ConstTensorView* input, WorkspaceLayout& workspace) {
  add(input, inputs_, workspace);
}

void Staging::add(const TensorView* output, WorkspaceLayout& workspace) {
  add(output, outputs_, workspace);
}

const void* Staging::data(const ConstTensorView* input, const Context& context) const {
  return locate(input, inputs_, context);
}

void* Staging::data(const TensorView* output, const Context& context) const {
  return locate(output, outputs_, context);
}

void Staging::copy_in(const Context& context) const {
  for (const auto& input : inputs_) copy(*input.view, dense_view(input, context), context);
}

void Staging::copy_out(const Context& context) const {
  for (const auto& output : outputs_) copy(dense_view(output, context), *output.view, context);
}

}  // namespace ridgeline
