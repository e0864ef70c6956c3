// Shows the profiler a layer that is run without `Module.__call__`.
#pragma once

#include "module.h"
#include "profiler/layer_hooks.h"

namespace ridgeline::pytorch {

/// Charges its lifetime to `callee`, if that is a module and a profile is enabled.
class LayerSpan {
 public:
  using Entry = profiler::Timeline::Entry;

  explicit LayerSpan(PyObject* callee, Entry entry = Entry::stand_in)
      : hooks_(profiler::layer_hooks != nullptr && is_module(callee) ? profiler::layer_hooks
                                                                     : nullptr) {
    if (hooks_ != nullptr && !hooks_->begin(this, callee, entry)) throw python::Raised{};
  }
  ~LayerSpan() {
    if (hooks_ != nullptr) hooks_->end(this);
  }
  LayerSpan(const LayerSpan&) = delete;
  LayerSpan& operator=(const LayerSpan&) = delete;

 private:
  const profiler::LayerHooks* const hooks_;
};

}  // namespace ridgeline::pytorch
