#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ridgeline::norm {

enum class Strategy : std::uint8_t { rows, columns, resident, tile, block, held };

const char* name_of(Strategy strategy);

/// The numbers behind a GPU plan. The defaults were measured on an H100 80GB HBM3.
struct Tuning {
  /// Used wherever the problem allows it, even if another would be faster.
  std::optional<Strategy> forced;
  int vectors = 1;  // 0 takes the path for misaligned tensors
  int hopper = 1;   // 0 leaves out what sm_80 lacks

  // Repeated runs shorter than this are read as columns: 1.7 S against 4.9 S on 7x7 images.
  int short_run_bytes = 2048;
  int row_reduce_packs = 32;  // per thread
  int row_apply_packs = 8;

  int column_reduce_width = 8;  // packs; 16 cost 8% on a 17 MB tensor, in partial results
  int column_apply_width = 32;
  int column_apply_batches = 2;  // up to so many waves of blocks; beyond, one batch gains 1%
  int column_brief_waves = 12;

  int resident_run_bytes = 48128;
  int resident_thread_bytes = 128;
  int resident_min_bytes = 1024;

  int pipeline_tile_bytes = 32768;
  int pipeline_thread_bytes = 48;
  int pipeline_slack = 2;     // steps for the exchange; with one, backward took 15% longer
  int pipeline_loading = 2;   // tiles on their way in
  int pipeline_prefetch = 2;  // further steps on their way to L2; gains 7 to 15%
  int pipeline_min_bytes = 12288;
  int pipeline_min_steps = 8;

  // Of what both stages read. On less, the exchange costs more than a second read from L2.
  int held_min_kilobytes = 10000;
  int held_round_percent = 100;  // of the chip; 300 costs an instance norm's backward 14%
  int held_width = 8;            // packs; 4 cost 12%, and twice as many pay on large tensors
  int held_min_steps = 8;        // of a round, if there are several
  int held_slots = 16;

  int tile_batches = 4;
  int block_batches = 2;  // one after another, over all waves of blocks
};

/// Reads a comma-separated list of a strategy and of `field=value` pairs, as in RIDGELINE_PLAN.
Tuning parse_tuning(std::string_view text);

Tuning tuning_from_environment();

}  // namespace ridgeline::norm
