#include "weight_norm/validate.h"

namespace ridgeline::weight_norm {
namespace {

// Checks the tensors that come with one v.
class Companions {
 public:
  Companions(const Checker& check, const ConstTensorView& v, const ConstTensorView& g,
             std::optional<int64_t> axis)
      : check_(check), v_(v) {
    check.view("v", v);
    check.require(is_floating(v.dtype), "v must be float16, bfloat16, float32 or float64, got ",
                  v.dtype);
    if (axis) {
      const int64_t rank = std::ssize(v.sizes);
      check.require(*axis >= -rank && *axis < rank, "dim must be an axis of v, whose shape is ",
                    v.sizes, ", got ", *axis);
      axis_ = static_cast<int>(*axis < 0 ? *axis + rank : *axis);
    }
    per_slice("g", g);
    check.require(g.dtype == v.dtype || g.dtype == DType::float32,
                  "g must be float32 or match v, which is ", v.dtype, ", got ", g.dtype);
  }

  int axis() const { return axis_; }

  template <class View>
  void like_v(const char* name, const View& view) const {
    check_.tensor(name, view, v_.sizes, v_.dtype);
  }

  template <class View>
  void norms(const View& view) const {
    per_slice("norms", view);
    check_.require(view.dtype == wide_dtype(v_.dtype), "norms must be ", wide_dtype(v_.dtype),
                   ", got ", view.dtype);
  }

 private:
  template <class View>
  void per_slice(const char* name, const View& view) const {
    check_.view(name, view);
    if (axis_ == kWhole) {
      return check_.require(element_count(view.sizes) == 1, name,
                            " must have one element for a norm of the whole tensor, got the shape ",
                            view.sizes);
    }
    const int64_t slices = v_.sizes[axis_];
    bool fits = view.sizes.size() == v_.sizes.size();
    for (int i = 0; fits && i < std::ssize(view.sizes); ++i) {
      fits = view.sizes[i] == (i == axis_ ? slices : 1);
    }
    if (fits || (view.sizes.size() == 1 && view.sizes[0] == slices)) return;
    Dims kept(v_.sizes.size(), 1);
    kept[axis_] = slices;
    check_.require(false, name, " must have the shape ", kept, " or ", Dims{slices}, " for dim ",
                   axis_, ", got ", view.sizes);
  }

  const Checker& check_;
  const ConstTensorView& v_;
  int axis_ = kWhole;
};

}  // namespace

int validate(const Checker& check, const WeightNormForwardArgs& args) {
  const Companions with(check, args.v, args.g, args.axis);
  with.like_v("output", args.output);
  if (args.norms) with.norms(*args.norms);
  return with.axis();
}

int validate(const Checker& check, const WeightNormBackwardArgs& args) {
  const Companions with(check, args.v, args.g, args.axis);
  with.like_v("grad_output", args.grad_output);
  with.norms(args.norms);
  if (args.grad_v) with.like_v("grad_v", *args.grad_v);
  if (args.grad_g) check.tensor("grad_g", *args.grad_g, args.g.sizes, args.g.dtype);
  return with.axis();
}

}  // namespace ridgeline::weight_norm
