// Turns a plan into launches.
#pragma once

#include "cuda/launch.cuh"
#include "norm/cuda/block.cuh"
#include "norm/cuda/columns.cuh"
#include "norm/cuda/held.cuh"
#include "norm/cuda/merge.cuh"
#include "norm/cuda/pipeline.cuh"
#include "norm/cuda/resident.cuh"
#include "norm/cuda/rows.cuh"
#include "norm/cuda/run.h"

namespace ridgeline::norm {

template <class T, class Pass>
struct GpuRun {
  Pass pass;
  const Plan& plan;
  cuda::Launcher& launcher;

  void run() {
    clear_mask();
    // Misaligned tensors and float64 get the fewest kernels that will do.
    if (plan.pack == 1) return run_in_stages<Elements<T, Pass, AnyFusion<true>>, 1>();
    if constexpr (!std::is_same_v<T, double>) run_on_packs();
  }

 private:
  void run_on_packs() {
    if (plan.strategy == Strategy::block) {
      // It waits on latency, so kernels for each fusion would gain nothing.
      using General = Elements<T, Pass, AnyFusion<false>>;
      launcher.launch(normalise_in_block<General>, {pass.problem.statistics(), kThreads}, pass,
                      plan.reduce_rows, plan.finishes);
      merge(false, !plan.finishes);
    } else {
      with_fusion<T>(pass, plan.stages, [&]<class Fusion>(Fusion) {
        using E = Elements<T, Pass, Fusion>;
        if (run_in_one_kernel<E>()) return merge(false, !plan.finishes);
        run_in_stages<E, kFullPack<T>>();
      });
    }
  }

  bool reads_columns() const {
    return plan.strategy == Strategy::columns || plan.strategy == Strategy::held;
  }

  // Edge elements set their bits one at a time, and nothing else writes the padding.
  void clear_mask() {
    if constexpr (!Pass::kBackward) {
      const Problem& problem = pass.problem;
      const int64_t bytes = mask_bytes(problem.size(), problem.dtype);
      const int64_t span = reads_columns() ? problem.slab_size() : int64_t{problem.run};
      const bool edges =
          plan.pack == 1 || (plan.strategy != Strategy::tile && span % plan.pack != 0);
      if (pass.mask != nullptr && (edges || bytes * plan.pack != problem.size())) {
        launcher.fill(pass.mask, 0, bytes);
      }
    }
  }

  template <class E>
  bool run_in_one_kernel() {
    if constexpr (!E::kMayMask || !E::kGeneral) {
      if (plan.strategy == Strategy::resident) return run_resident<E>();
      if (plan.strategy == Strategy::held) return run_held<E>();
    }
    if constexpr (!E::kMayMask) {
      if (plan.strategy != Strategy::tile) return false;
      const ColumnSplit& split = plan.reduce_columns;
      launcher.launch(normalise_tile<E>, {split.blocks(pass.problem), kThreads}, pass, split);
    }
    return plan.strategy == Strategy::tile;
  }

  template <class E>
  bool run_held() {
    const HeldSplit& split = plan.held;
    pass.parts = 1;
    const cuda::Grid grid{split.blocks(), kHeldThreads, split.shared_bytes};
    return launcher.launch_together<normalise_held<E>>(grid, pass, split, plan.finishes);
  }

  template <class E>
  bool run_resident() {
    const ResidentSplit& split = plan.resident;
    pass.parts = split.rows.parts(pass.problem);
    if (split.team == 1) {
      launcher.launch(normalise_run<E>, {split.blocks, split.rows.lanes, split.tile_bytes}, pass,
                      split.rows, plan.finishes);
      return true;
    }
    const int64_t pieces = pass.problem.cells() * pass.parts;
    auto* boxes = mailboxes(pass, pieces);
    launcher.fill(boxes, cuda::Mailbox<typename Pass::Total>::kEmptyByte, pieces * sizeof(*boxes));
    const cuda::Grid grid{split.blocks, split.rows.lanes + split.slots * cuda::kWarp,
                          split.slots * split.tile_bytes};
    return launcher.launch_together<normalise_in_pipeline<E>>(grid, pass, split, pieces);
  }

  template <class E, int V>
  void run_in_stages() {
    if (plan.stages.reduce) {
      const Problem& problem = pass.problem;
      pass.parts =
          reads_columns() ? plan.reduce_columns.parts(problem) : plan.reduce_rows.parts(problem);
      using Reducing = typename E::Reducing;
      launch_stage(reduce_rows<Reducing, V>, plan.reduce_rows, reduce_columns<Reducing, V>,
                   plan.reduce_columns);
    }
    merge(plan.stages.merge, !Pass::kFinishesLast);
    if (plan.stages.apply) {
      launch_stage(apply_rows<E, V>, plan.apply_rows, apply_columns<E, V>, plan.apply_columns);
    }
    merge(false, Pass::kFinishesLast);
  }

  void launch_stage(auto row_kernel, const RowSplit& rows, auto column_kernel,
                    const ColumnSplit& columns) {
    if (reads_columns()) {
      launcher.launch(column_kernel, {columns.blocks(pass.problem), kThreads}, pass, columns);
    } else {
      const int64_t pieces = pass.problem.cells() * rows.parts(pass.problem);
      launcher.launch(row_kernel, {ceil_div(pieces * rows.lanes, kThreads), kThreads}, pass, rows,
                      pieces);
    }
  }

  void merge(bool statistics, bool finishing) {
    const Jobs first{statistics ? pass.problem.statistics() : 0,
                     lanes_for_terms(pass.problem.group_size * pass.parts)};
    const Jobs second{finishing ? pass.finish_jobs() : 0, lanes_for_terms(pass.finish_terms(0))};
    launcher.launch(merge_and_finish<Pass>, {first.blocks() + second.blocks(), kThreads}, pass,
                    first, second);
  }
};

template <class T, class AnyCall>
void run_on_gpu(const AnyCall& call, const Plan& plan, int device, void* stream) {
  cuda::Launcher launcher(device, stream, plan.chained);
  with_pass<T>(call, plan.stages,
               [&]<class Pass>(const Pass& pass) { GpuRun<T, Pass>{pass, plan, launcher}.run(); });
}

}  // namespace ridgeline::norm
