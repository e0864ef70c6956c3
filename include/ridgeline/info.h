#pragma once

#include <string>

#include "ridgeline/export.h"

namespace ridgeline {

/// What this build contains and which devices it finds, as `name: value` lines for people to read.
RIDGELINE_API std::string describe_build();

}  // namespace ridgeline
