#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ridgeline::norm {

enum class Strategy : std::uint8_t { rows, columns, resident, tile };

const char* name_of(Strategy strategy);

/// The numbers behind a GPU plan. The defaults were measured on an H100 80GB HBM3.
struct Tuning {
  /// Used wherever the problem allows it, even if another would be faster.
  std::optional<Strategy> forced;
  int vectors = 1;  // 0 takes the path for misaligned tensors
  int hopper = 1;   // 0 leaves out what sm_80 lacks

  // Repeated runs shorter than this, as in batch norm on 7x7 images, are read as columns.
  int short_run_bytes = 512;
  int row_reduce_packs = 32;  // per thread
  int row_apply_packs = 8;

  int column_reduce_width = 8;  // packs; narrow tiles keep the partial results few
  int column_apply_width = 32;
  int column_apply_batches = 1;
  int column_waves = 1;

  int resident_tile_bytes = 32768;
  int resident_thread_bytes = 256;
  int resident_min_bytes = 1024;
  int resident_prefetch_percent = 0;

  int tile_batches = 4;
};

/// Reads a comma-separated list of a strategy and of `field=value` pairs, as in RIDGELINE_PLAN.
Tuning parse_tuning(std::string_view text);

Tuning tuning_from_environment();

}  // namespace ridgeline::norm
