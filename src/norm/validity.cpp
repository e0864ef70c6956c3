#include "norm/validity.h"

#include "norm/each.h"

namespace ridgeline::norm {

MaskStaging::MaskStaging(const ConstTensorView& valid, const Dims& sizes, const Dims& strides,
                         WorkspaceLayout& workspace)
    : given_{valid.data, valid.dtype, sizes, Dims(sizes.size()), valid.device},
      dense_strides_(strides),
      inner_(sizes[1] > 1 ? strides[1] : element_count(sizes)),
      block_(sizes[1] * inner_),
      outer_(element_count(sizes) / block_) {
  given_.sizes[1] = 1;
  const std::size_t missing = sizes.size() - valid.sizes.size();
  for (std::size_t axis = 0; axis < valid.sizes.size(); ++axis) {
    if (valid.sizes[axis] > 1) given_.strides[missing + axis] = valid.strides[axis];
  }
  for (int64_t& stride : dense_strides_) {
    if (stride >= block_) stride /= sizes[1];
  }
  const int64_t places = element_count(given_.sizes);
  if (!same_layout(given_.sizes, given_.strides, dense_strides_)) copy_ = workspace.reserve(places);
  windows_ = workspace.reserve(outer_ * pitch() * sizeof(Validity::Window));
}

Validity MaskStaging::validity(const Context& context) const {
  return {static_cast<Validity::Window*>(in_workspace(context, windows_)), inner_, block_, pitch()};
}

void MaskStaging::fill_windows(const Context& context) const {
  const void* flags = given_.data;
  if (copy_) {
    const TensorView dense{in_workspace(context, *copy_), given_.dtype, given_.sizes,
                           dense_strides_, given_.device};
    copy(given_, dense, context);
    flags = dense.data;
  }
  for_each_index(FillWindow{static_cast<const std::uint8_t*>(flags), validity(context)},
                 outer_ * pitch(), given_.device, context);
}

}  // namespace ridgeline::norm
