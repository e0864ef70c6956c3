// The public entry points: validate, arrange the tensors as matrices, plan and run.
#include "ridgeline/row_norm.h"

#include <limits>

#include "core/trace.h"
#include "cuda/runtime.h"
#include "row_norm/arrangement.h"
#include "row_norm/run.h"

namespace ridgeline {
namespace row_norm {
namespace {

/// By the shape alone, so that the number of threads never changes a sum.
int64_t chunks_on_cpu(const Problem& call) {
  constexpr int64_t kMostChunks = 128, kLeastRows = 32, kLeastElements = 32768;
  const int64_t rows = std::max(kLeastRows, kLeastElements / call.width);
  return std::min(ceil_div(call.segment_rows, rows), ceil_div(kMostChunks, call.segments));
}

template <class Args>
class Prepared {
 public:
  static constexpr bool kForward = std::is_same_v<Args, RowNormForwardArgs>;

  static const char* op(RowNormKind kind) {
    if (kForward) return norm_name(kind);
    return kind == RowNormKind::layer ? "layer_norm_backward" : "rms_norm_backward";
  }

  Prepared(const Args& args, const RowNormOptions& options)
      : input_(args.input),
        check_{op(options.kind), input_.device},
        tensors_(leader(args), validate(check_, args, options)) {
    const bool on_gpu = check_.device.type == DeviceType::cuda;
    const Gpu* gpu = on_gpu ? &cuda::gpu(check_.device.index) : nullptr;
    if (!on_gpu) isa_ = cpu::chosen_isa();
    read(options);
    tensors_.add(call_.input, args.input);
    tensors_.add(call_.weight, args.weight);
    tensors_.add(call_.bias, args.bias);
    tensors_.add(call_.input_bias, args.input_bias);
    tensors_.add(call_.scale, args.scale);
    tensors_.add(call_.shift, args.shift);
    add_others(args);
    const auto& modulation = args.scale ? args.scale : args.shift;
    tensors_.arrange(call_, modulation ? &modulation->sizes : nullptr, workspace_);

    if (call_.rows == 0 || call_.width == 0) return;
    if (on_gpu) plan_ = make_plan(call_, *gpu);
    if constexpr (!kForward) {
      const int bytes = element_bytes(wide_dtype(input_.dtype));
      call_.chunks = on_gpu ? plan_.chunks : chunks_on_cpu(call_);
      partials_ =
          workspace_.reserve(call_.segments * call_.chunks * call_.sums * call_.width * bytes);
      if (plan_.strategy == Strategy::split) row_sums_ = workspace_.reserve(2 * call_.rows * bytes);
    }
  }

  std::size_t workspace_bytes() const { return workspace_.bytes(); }

  void run(const Context& context) {
    check_.workspace(context, workspace_bytes());
    // With no rows, backward still has gradients to set to zero.
    if (call_.width == 0 || (kForward && call_.rows == 0)) return;
    if constexpr (!kForward) leave_room(context);
    tensors_.copy_in(context);
    if constexpr (!kForward) call_.partials = in_workspace(context, partials_);
    if (check_.device.type == DeviceType::cpu) {
      cpu::with_isa(isa_, [&](auto isa) { run_on_cpu<isa()>(call_, context.threads); });
    } else if constexpr (cuda::kBuilt && kForward) {
      run_on_gpu(call_, plan_, check_.device.index, context.stream);
    } else if constexpr (cuda::kBuilt) {
      run_on_gpu(call_, plan_, in_workspace(context, row_sums_), check_.device.index,
                 context.stream);
    }
    tensors_.copy_out(context);
  }

  std::string describe() const {
    const std::string plan =
        check_.device.type == DeviceType::cpu
            ? concat(call_.across ? "across" : "rows", " isa=", cpu::name_of(isa_))
            : concat(name_of(plan_.strategy), plan_.packed ? " packed" : " scattered",
                     " blocks=", plan_.grid.blocks, " threads=", plan_.grid.threads);
    return concat(input_.sizes, " ", input_.dtype, " ", check_.device, " plan=", plan,
                  " copies=", tensors_.copies());
  }

 private:
  static const auto& leader(const RowNormForwardArgs& args) { return args.output; }
  static const auto& leader(const RowNormBackwardArgs& args) { return args.input; }

  // Backward is one wave of blocks, which would become two beside another stream's kernel.
  void leave_room(const Context& context) {
    if (check_.device.type == DeviceType::cpu || call_.rows == 0) return;
    const Gpu& gpu = cuda::gpu(check_.device.index);
    const int free = free_multiprocessors(gpu, context);
    if (free == gpu.multiprocessors) return;
    const Plan plan = make_plan(call_, with_multiprocessors(gpu, free));
    // The workspace was sized for the whole card's plan.
    if (plan.strategy != plan_.strategy || plan.chunks > plan_.chunks) return;
    plan_ = plan;
    call_.chunks = plan.chunks;
  }

  void read(const RowNormOptions& options) {
    call_.centred = options.kind == RowNormKind::layer;
    call_.eps = options.eps;
    call_.max_inverse_deviation = options.min_deviation > 0
                                      ? 1 / options.min_deviation
                                      : std::numeric_limits<double>::infinity();
    call_.weight_offset = options.weight_offset;
    call_.scale_offset = options.scale_offset;
    call_.activation = options.activation;
    call_.negative_slope = options.negative_slope;
  }

  void add_others(const RowNormForwardArgs& args) {
    tensors_.add(call_.add, args.add);
    tensors_.add(call_.output, args.output);
    tensors_.add(call_.sum, args.sum);
    call_.sum_dtype = sum_dtype(args);
    if (args.statistics) {
      tensors_.add_statistics(call_, args.statistics->data, args.statistics->dtype, true);
    }
  }

  void add_others(const RowNormBackwardArgs& args) {
    tensors_.add_statistics(call_, args.statistics.data, args.statistics.dtype, false);
    tensors_.add(call_.grad_output, args.grad_output);
    tensors_.add(call_.grad_sum, args.grad_sum);
    tensors_.add(call_.grad_input, args.grad_input);
    tensors_.add(args.grad_input ? call_.grad_add : call_.grad_input, args.grad_add);
    tensors_.add(call_.grad_weight, args.grad_weight);
    tensors_.add(call_.grad_bias, args.grad_bias);
    tensors_.add(call_.grad_input_bias, args.grad_input_bias);
    tensors_.add(call_.grad_scale, args.grad_scale);
    tensors_.add(call_.grad_shift, args.grad_shift);
    const bool needs_dz = args.grad_bias || args.grad_scale || args.grad_shift;
    call_.sums = args.grad_input_bias ? kDx + 1 : needs_dz ? kDz + 1 : args.grad_weight ? 1 : 0;
  }

  const ConstTensorView& input_;
  Checker check_;
  Arrangement tensors_;
  std::conditional_t<kForward, ForwardCall, BackwardCall> call_;
  Plan plan_;
  cpu::Isa isa_ = cpu::Isa::baseline;
  WorkspaceLayout workspace_;
  std::size_t partials_ = 0, row_sums_ = 0;
};

template <class Args>
void run(const Args& args, const RowNormOptions& options, const Context& context) {
  const Trace trace(Prepared<Args>::op(options.kind));
  Prepared prepared(args, options);
  trace.run([&] { prepared.run(context); }, [&] { return prepared.describe(); });
}

}  // namespace
}  // namespace row_norm

Dims row_norm_statistics_sizes(const Dims& input_sizes, const RowNormOptions& options) {
  const auto span = row_norm::row_span({norm_name(options.kind), {}}, input_sizes, options);
  return row_norm::statistics_sizes(input_sizes, span, options.kind);
}

std::size_t row_norm_forward_workspace(const RowNormForwardArgs& args,
                                       const RowNormOptions& options) {
  return row_norm::Prepared(args, options).workspace_bytes();
}

void row_norm_forward(const RowNormForwardArgs& args, const RowNormOptions& options,
                      const Context& context) {
  row_norm::run(args, options, context);
}

std::size_t row_norm_backward_workspace(const RowNormBackwardArgs& args,
                                        const RowNormOptions& options) {
  return row_norm::Prepared(args, options).workspace_bytes();
}

void row_norm_backward(const RowNormBackwardArgs& args, const RowNormOptions& options,
                       const Context& context) {
  row_norm::run(args, options, context);
}

}  // namespace ridgeline
