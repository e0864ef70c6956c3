// The shapes that the GPU kernels are compiled for, and how each lays out shared memory.
#pragma once

#include <array>

#include "sparse/packing.h"

namespace ridgeline::sparse {

/// Who issues the instruction: one warp (`mma.sp`, from sm_80 on) or four (`wgmma.sp`, Hopper).
enum class Engine : std::uint8_t { warp, warpgroup };

/// The part of the result that a thread block computes at a time.
struct Tile {
  Engine engine;
  /// Sets of 128 computing threads. The warp engine's divide the tokens, the other's the bands.
  int groups;
  int bands, tokens;
  /// Blocks of each band in a stage of the pipeline.
  int depth;
  /// With few tokens, whole bands are too few to fill a card. A tile can instead be one warp's rows
  /// of a band. Its warps then divide the columns into this many slices.
  int slices = 1;

  constexpr int rows() const { return bands * kBandRows / slices; }
  constexpr int group_bands() const { return engine == Engine::warp ? bands : bands / groups; }
  constexpr int group_tokens() const { return engine == Engine::warp ? tokens / groups : tokens; }
  constexpr int band_sums() const { return group_tokens() * kBandRows / kGroupThreads; }
  constexpr int thread_sums() const { return group_bands() * band_sums(); }
  constexpr int computing_threads() const { return groups * kGroupThreads; }

  /// Registers move only between whole warpgroups, so two that compute need a third that loads.
  constexpr int threads() const {
    const int loading = engine == Engine::warp ? 0 : groups == 1 ? 32 : kGroupThreads;
    return computing_threads() + loading;
  }

  /// Narrow tiles wait for memory, which two blocks on a multiprocessor hide better than one.
  constexpr int resident() const { return tokens <= 32 ? 2 : 1; }
  /// Whether it can compute half of its rows alone. The largest has no registers to spare for that.
  constexpr bool can_halve() const {
    return engine == Engine::warpgroup && group_bands() == 2 && tokens <= 160;
  }
  /// Whether the kernel can add up partial sums from the other blocks of a cluster.
  constexpr bool can_split() const { return engine == Engine::warpgroup && thread_sums() <= 64; }
};

inline constexpr std::array kTiles{
    Tile{Engine::warpgroup, 1, 1, 8, 4},   Tile{Engine::warpgroup, 1, 1, 16, 4},
    Tile{Engine::warpgroup, 1, 1, 32, 2},  Tile{Engine::warpgroup, 1, 1, 64, 2},
    Tile{Engine::warpgroup, 1, 1, 128, 2}, Tile{Engine::warpgroup, 2, 2, 128, 2},
    Tile{Engine::warpgroup, 2, 2, 256, 1}, Tile{Engine::warpgroup, 2, 4, 128, 1},
    Tile{Engine::warpgroup, 2, 4, 160, 1}, Tile{Engine::warpgroup, 2, 4, 208, 1},
    Tile{Engine::warpgroup, 2, 2, 208, 1}, Tile{Engine::warp, 1, 1, 8, 4},
    Tile{Engine::warp, 1, 1, 32, 2},       Tile{Engine::warp, 1, 2, 64, 1},
    Tile{Engine::warp, 2, 4, 128, 1},      Tile{Engine::warp, 1, 1, 8, 1, 4},
    Tile{Engine::warp, 1, 1, 16, 1, 4}};

/// Hopper adds float8 products with 14 bits only, so its sums restart after this many blocks.
inline constexpr int kFloat8Run = 2;

/// A tile as it is compiled for one dtype, with a stage's layout: the panels, then the blocks.
struct Kernel : Tile {
  DType dtype;
  BlockShape block;

  constexpr Kernel(int index, DType of) : Tile(kTiles[index]), dtype(of), block{element_bytes(of)} {
    if (restarts_sums()) depth = std::max(depth, int{kFloat8Run});
  }

  constexpr bool restarts_sums() const {
    return engine == Engine::warpgroup && dtype == DType::float8_e4m3fn;
  }

  /// float32 needs its operands in registers, to split them. Those and float8's second set of sums
  /// leave no room for the largest tiles.
  constexpr bool exists() const {
    const bool widens = dtype == DType::float32 || dtype == DType::float8_e4m3fn;
    if (engine == Engine::warp) return !widens || thread_sums() <= 64;
    if (bands == 2 && tokens == 208) return block.element_bytes == 1;  // 16 bits gain too little
    return dtype != DType::float32 && thread_sums() + (widens ? band_sums() : 0) <= 208;
  }

  constexpr int panel_bytes() const { return slices * tokens * block.token_bytes(); }
  constexpr int panel_at(int level) const { return level * panel_bytes(); }
  constexpr int block_at(int band, int level) const {
    return panel_at(depth) + (band * depth + level) * block.bytes();
  }
  /// What one block of every band, and their panel, bring in.
  constexpr int level_bytes() const { return panel_bytes() + bands * block.bytes(); }
  /// The panels' swizzle repeats every 1024 bytes.
  constexpr int stage_bytes() const { return round_up(depth * level_bytes(), 1024); }
  constexpr int sums_bytes() const { return rows() * tokens * 4; }
};

template <class T, int kTile>
consteval Kernel kernel_of() {
  return {kTile, kDTypeOf<T>};
}

}  // namespace ridgeline::sparse
