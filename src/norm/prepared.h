// From valid arguments to a run: plan, lay out the workspace, bind the pointers.
#pragma once

#include "core/check.h"
#include "core/staging.h"
#include "cuda/runtime.h"
#include "norm/cpu/run.h"
#include "norm/cuda/run.h"

namespace ridgeline::norm {

template <class View>
const View* pointer_to(const std::optional<View>& view) {
  return view ? &*view : nullptr;
}

template <class Void>
Table table_of(const BasicTensorView<Void>& view) {
  const bool one_column = view.sizes.empty() || view.sizes.back() == 1;
  return {const_cast<void*>(view.data), view.dtype, view.sizes.size() == 2 ? view.strides[0] : 0,
          one_column ? 0 : view.strides.back()};
}

template <class View>
Table table_of(const std::optional<View>& view) {
  return view ? table_of(*view) : Table{};
}

template <class Element, class View>
Element* data_of(const std::optional<View>& view) {
  return view ? static_cast<Element*>(view->data) : nullptr;
}

inline Stages stages_of(const NormForwardArgs& /*args*/, const NormOptions& options,
                        const Problem& /*problem*/) {
  return {.reduce = options.use_input_stats, .merge = options.use_input_stats, .apply = true};
}

inline Stages stages_of(const NormBackwardArgs& args, const NormOptions& options,
                        const Problem& problem) {
  const bool input_bias = args.grad_input_bias && !bias_cancels(problem, !options.use_input_stats);
  const bool merge = (args.grad_input || input_bias) && options.use_input_stats;
  return {.backward = true,
          .reduce = merge || input_bias || args.grad_weight || args.grad_bias || args.grad_slope,
          .merge = merge,
          .apply = args.grad_input || args.grad_residual,
          .extra_sums = input_bias || options.activation == Activation::prelu};
}

/// Synchronised batch norm splits a pass in two, and publishes the summaries itself.
enum class Work : std::uint8_t { all, sums, apply };

inline Stages part_of(Stages stages, Work work) {
  if (work == Work::sums) stages.apply = false;
  if (work == Work::apply) stages.reduce = stages.merge = false;
  return stages;
}

// Everything about a call that is settled before its workspace exists.
template <class Args>
class Prepared {
 public:
  static constexpr bool kBackward = std::is_same_v<Args, NormBackwardArgs>;

  /// `args` and `options` must outlive it.
  Prepared(const Checker& check, Description description, const Args& args,
           const NormOptions& options, Scaling scaling, Work work = Work::all)
      : args_(args),
        options_(options),
        scaling_(scaling),
        check_(check),
        description_(std::move(description)),
        stages_(part_of(stages_of(args, options, description_.problem), work)),
        staging_(description_.strides) {
    const Problem& problem = description_.problem;
    if (problem.size() == 0) {
      // No element is touched, but saved statistics and parameter gradients still get their zeros.
      stages_ = {.backward = kBackward,
                 .merge = !kBackward && stages_.merge,
                 .extra_sums = stages_.extra_sums};
    }
    stage_tensors();
    if (on_gpu()) {
      gpu_ = &cuda::gpu(check_.device.index);
      plan_ = make_plan(problem, stages_, staging_.aligned(), *gpu_, tuning_from_environment());
    } else {
      cpu_plan_ = make_cpu_plan(problem, stages_);
    }
    if (stages_.reduce) {
      parts_ = on_gpu() ? plan_.parts : cpu_plan_.parts;
      scratch_ = workspace_.reserve(cpu_plan_.scratch_bytes);
    }
    const int64_t number = element_bytes(wide_dtype(problem.dtype));
    // A small forward pass then needs no workspace, which saves its caller an allocation.
    const int64_t parts_in_memory = kBackward || !merges_on_chip() ? parts_ : 0;
    partials_ = workspace_.reserve(problem.cells() * parts_in_memory * stages_.numbers() * number);
    summarised_ = (stages_.merge || work == Work::apply);
    if constexpr (!kBackward) summarised_ = summarised_ && !args.variance;
    summaries_ = workspace_.reserve(summarised_ ? problem.statistics() * kSummary * number : 0);
  }

  std::size_t workspace_bytes() const { return workspace_.bytes(); }

  auto call(const Context& context) const { return bind(args_, context); }

  /// Throws what `run` would, before anything is written.
  void check(const Context& context) const {
    check_.workspace(context, workspace_bytes());
    if (on_gpu()) free_multiprocessors(*gpu_, context);
  }

  void run(const Context& context) const {
    check_.workspace(context, workspace_bytes());
    if (description_.problem.channels == 0) return;
    const auto call = this->call(context);
    const Plan plan = on_gpu() ? gpu_plan(context) : Plan{};
    staging_.copy_in(context);
    if (mask_) mask_->fill_windows(context);
    if (!on_gpu()) {
      run_on_cpu(call, {cpu_plan_, stages_, in_workspace(context, scratch_), context.threads});
    } else if constexpr (cuda::kBuilt) {
      with_floating(call.problem.dtype, [&]<class T>(T) {
        run_on_gpu<T>(call, plan, check_.device.index, context.stream);
      });
    }
    staging_.copy_out(context);
  }

  std::string describe(const Context& context) const {
    return concat(args_.input.sizes, " ", args_.input.dtype, " ", check_.device,
                  " plan=", on_gpu() ? to_string(gpu_plan(context)) : to_string(cpu_plan_),
                  " copies=", staging_.copies(), " workspace=", workspace_bytes());
  }

 private:
  static constexpr int kSummary = kBackward ? 2 : 3;  // numbers

  bool on_gpu() const { return check_.device.type == DeviceType::cuda; }

  bool adds() const {
    if constexpr (kBackward) return args_.mask || args_.residual || args_.grad_residual;
    return args_.residual.has_value();
  }

  Plan gpu_plan(const Context& context) const {
    const int free = free_multiprocessors(*gpu_, context);
    if (free == gpu_->multiprocessors) return plan_;
    return leave_room(plan_, description_.problem, with_multiprocessors(*gpu_, free),
                      tuning_from_environment());
  }

  bool merges_on_chip() const {
    return on_gpu() && (plan_.strategy == Strategy::tile ||
                        (plan_.strategy == Strategy::resident && plan_.resident.team == 1));
  }

  void stage_tensors() {
    staging_.add(&args_.input, workspace_);
    staging_.add(pointer_to(args_.residual), workspace_);
    if constexpr (kBackward) {
      staging_.add(&args_.grad_output, workspace_);
      staging_.add(pointer_to(args_.grad_input), workspace_);
      staging_.add(pointer_to(args_.grad_residual), workspace_);
    } else if (stages_.apply) {
      staging_.add(&args_.output, workspace_);
    }
    if (args_.valid && description_.problem.size() > 0) {
      stages_.mask_block =
          mask_.emplace(*args_.valid, args_.input.sizes, description_.strides, workspace_).block();
      stages_.unusual = stages_.extra_sums ||
                        !is_usual_with_mask(description_.problem, options_.activation, adds());
    }
  }

  Call bind_common(const Context& context) const {
    return {.problem = description_.problem,
            .scaling = scaling_,
            .activation = options_.activation,
            .adds = adds(),
            .frozen = !options_.use_input_stats,
            .eps = options_.eps,
            .negative_slope = options_.negative_slope,
            .input = staging_.data(&args_.input, context),
            .residual = staging_.data(pointer_to(args_.residual), context),
            .weight = table_of(args_.weight),
            .bias = table_of(args_.bias),
            .input_bias = table_of(args_.input_bias),
            .slope = table_of(args_.slope),
            .mean = table_of(args_.mean),
            .variance = table_of(args_.variance),
            .count = table_of(args_.count),
            .valid = mask_ ? mask_->validity(context) : Validity{},
            .partials = in_workspace(context, partials_),
            .parts = parts_};
  }

  ForwardCall bind(const NormForwardArgs& args, const Context& context) const {
    ForwardCall call{bind_common(context)};
    call.output = staging_.data(&args.output, context);
    call.mask = data_of<std::uint8_t>(args.mask);
    call.running_mean = table_of(args.running_mean);
    call.running_var = table_of(args.running_var);
    call.num_batches_tracked = data_of<int64_t>(args.num_batches_tracked);
    call.momentum = options_.momentum;
    if (!args.variance && stages_.merge) {  // nothing is saved, so they live in the workspace
      const DType dtype = wide_dtype(call.problem.dtype);
      const auto field = [&](int index) {
        return Table{in_workspace(context, summaries_ + index * element_bytes(dtype)), dtype,
                     kSummary * call.problem.groups, kSummary};
      };
      call.mean = field(0);
      call.variance = field(1);
      if (mask_) call.count = field(2);
    }
    return call;
  }

  BackwardCall bind(const NormBackwardArgs& args, const Context& context) const {
    BackwardCall call{bind_common(context)};
    call.grad_output = staging_.data(&args.grad_output, context);
    call.mask = data_of<const std::uint8_t>(args.mask);
    call.grad_input = staging_.data(pointer_to(args.grad_input), context);
    call.grad_residual = staging_.data(pointer_to(args.grad_residual), context);
    call.grad_weight = table_of(args.grad_weight);
    call.grad_bias = table_of(args.grad_bias);
    call.grad_input_bias = table_of(args.grad_input_bias);
    call.grad_slope = table_of(args.grad_slope);
    if (summarised_) call.corrections = in_workspace(context, summaries_);
    return call;
  }

  const Args& args_;
  const NormOptions& options_;
  Scaling scaling_;
  Checker check_;
  Description description_;
  Stages stages_;
  Staging staging_;
  std::optional<MaskStaging> mask_;
  const Gpu* gpu_ = nullptr;
  Plan plan_;
  CpuPlan cpu_plan_;
  int64_t parts_ = 0;
  bool summarised_ = false;
  WorkspaceLayout workspace_;
  std::size_t partials_ = 0, summaries_ = 0, scratch_ = 0;
};

}  // namespace ridgeline::norm
