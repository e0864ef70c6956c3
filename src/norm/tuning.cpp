#include "norm/tuning.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <stdexcept>

#include "core/text.h"
#include "norm/split.h"

namespace ridgeline::norm {
namespace {

constexpr std::array kStrategyNames{"rows", "columns", "resident", "tile", "block", "held"};

struct Field {
  std::string_view name;
  int Tuning::* member;
  int min, max;
};

constexpr int kLarge = 1 << 20;
constexpr Field kFields[] = {
    {"vectors", &Tuning::vectors, 0, 1},
    {"hopper", &Tuning::hopper, 0, 1},
    {"short_run_bytes", &Tuning::short_run_bytes, 0, kLarge},
    {"row_reduce_packs", &Tuning::row_reduce_packs, 1, kLarge},
    {"row_apply_packs", &Tuning::row_apply_packs, 1, kLarge},
    {"column_reduce_width", &Tuning::column_reduce_width, 1, kMaxTilePacks},
    {"column_apply_width", &Tuning::column_apply_width, 1, kMaxTilePacks},
    {"column_apply_batches", &Tuning::column_apply_batches, 1, kLarge},
    {"column_brief_waves", &Tuning::column_brief_waves, 0, kLarge},
    {"resident_run_bytes", &Tuning::resident_run_bytes, 256, kMaxResidentBytes},
    {"resident_thread_bytes", &Tuning::resident_thread_bytes, 16, kLarge},
    {"resident_min_bytes", &Tuning::resident_min_bytes, 0, kLarge},
    {"pipeline_tile_bytes", &Tuning::pipeline_tile_bytes, 256, kLarge},
    {"pipeline_thread_bytes", &Tuning::pipeline_thread_bytes, 1, kLarge},
    {"pipeline_loading", &Tuning::pipeline_loading, 0, 3},
    {"pipeline_prefetch", &Tuning::pipeline_prefetch, 0, 16},
    {"pipeline_min_bytes", &Tuning::pipeline_min_bytes, 0, kLarge},
    {"pipeline_slack", &Tuning::pipeline_slack, 0, kMaxSlots},
    {"pipeline_min_steps", &Tuning::pipeline_min_steps, 0, kLarge},
    {"held_min_kilobytes", &Tuning::held_min_kilobytes, 0, kLarge},
    {"held_round_percent", &Tuning::held_round_percent, 0, kLarge},
    {"held_width", &Tuning::held_width, 1, kHeldThreads},
    {"held_min_steps", &Tuning::held_min_steps, 0, kLarge},
    {"held_slots", &Tuning::held_slots, kRingSlots, kLarge},
    {"tile_batches", &Tuning::tile_batches, 0, kLarge},
    {"block_batches", &Tuning::block_batches, 0, kLarge},
};

bool apply_item(std::string_view item, Tuning& tuning) {
  const auto* strategy = std::ranges::find(kStrategyNames, item);
  if (strategy != kStrategyNames.end()) {
    tuning.forced = static_cast<Strategy>(strategy - kStrategyNames.begin());
    return true;
  }
  const auto equals = item.find('=');
  const Field* field = std::ranges::find(kFields, item.substr(0, equals), &Field::name);
  if (equals == std::string_view::npos || field == std::end(kFields)) return false;
  int& value = tuning.*field->member;
  const auto [stop, error] = std::from_chars(item.begin() + equals + 1, item.end(), value);
  return error == std::errc{} && stop == item.end() && value >= field->min && value <= field->max;
}

}  // namespace

const char* name_of(Strategy strategy) { return kStrategyNames.at(static_cast<int>(strategy)); }

Tuning parse_tuning(std::string_view text) {
  Tuning tuning;
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    if (!apply_item(item, tuning)) {
      throw std::invalid_argument(concat(
          "RIDGELINE_PLAN must list rows, columns, resident, tile, block, held or field=value in"
          " range, got '",
          item, "'"));
    }
    text.remove_prefix(std::min(text.size(), item.size() + 1));
  }
  return tuning;
}

Tuning tuning_from_environment() {
  const char* text = std::getenv("RIDGELINE_PLAN");
  return text != nullptr ? parse_tuning(text) : Tuning{};
}

}  // namespace ridgeline::norm
