// TensorFlow's headers, made to agree with its binaries. Include it before any of them.
#pragma once

#include "absl/base/config.h"

// Ridgeline's headers need C++20, under which Abseil would change a type that every Status
// constructor takes, and so call functions that a C++17 build of TensorFlow lacks.
#ifndef RIDGELINE_TENSORFLOW_IS_CXX20
#undef ABSL_USES_STD_SOURCE_LOCATION
#endif

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"
#include "xla/stream_executor/stream.h"

namespace ridgeline::tf_ops {

namespace tf = ::tensorflow;

}  // namespace ridgeline::tf_ops
