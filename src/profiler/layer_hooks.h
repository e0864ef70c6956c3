// Tells enabled profiles of the layers that an accelerated model runs without calling them.
#pragma once

#include "profiler/timeline.h"

namespace ridgeline::profiler {

/// A module is a Python object. These are called, and set, under the interpreter's lock.
struct LayerHooks {
  /// False if it has raised.
  bool (*begin)(const void* owner, void* module, Timeline::Entry entry);
  void (*end)(const void* owner);
};

/// Null unless a profile is enabled. It is kept here since two bindings share it.
RIDGELINE_API extern const LayerHooks* layer_hooks;

}  // namespace ridgeline::profiler
