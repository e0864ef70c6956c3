#pragma once

#define RIDGELINE_API __attribute__((visibility("default")))
