// The public products: validate, bring the input into the form that kernels read, plan, and run.
#include <array>
#include <chrono>

#include "core/staging.h"
#include "core/trace.h"
#include "cuda/runtime.h"
#include "cuda/support.h"
#include "sparse/cpu/run.h"
#include "sparse/cuda/run.h"
#include "sparse/validate.h"

namespace ridgeline {
namespace sparse {
namespace {

Device device_of(const SparseLinearArgs& args) { return args.weight.device; }
Device device_of(const SparseMatmulArgs& args) { return args.a.device; }

const Gpu& sparse_gpu(Device device) {
  const Gpu& gpu = cuda::gpu(device.index);
  if (const auto problem = cuda::sparse_problem(gpu))
    throw std::runtime_error("ridgeline: " + *problem);
  return gpu;
}

int count_algorithms(DType dtype, Device device) {
  if (device.type == DeviceType::cpu) return kCpuAlgorithms;
  return algorithm_count(dtype, sparse_gpu(device));
}

class Prepared {
 public:
  template <class Args>
  Prepared(const char* op, const Args& args, const SparseOptions& options)
      : check_{op, device_of(args)}, problem_(validate(check_, args, options)) {
    if (check_.device.type == DeviceType::cuda) {
      gpu_ = &sparse_gpu(check_.device);
    } else {
      isa_ = cpu::chosen_isa();
    }
    if (options.algorithm != 0) {
      check_.require(options.algorithm > 0 && options.algorithm <= algorithms(),
                     "alg_id must be from 0 to ", algorithms(), " for ", problem_.weight.dtype,
                     " on ", check_.device, ", got ", options.algorithm);
    }
    if (is_empty()) return;
    if (!reads_in_place()) staged_ = reserve_tokens(problem_.input.dtype);
    if (options.quantize_input) {
      quantized_ = reserve_tokens(problem_.weight.dtype);
      scales_ = workspace_.reserve(tokens() * sizeof(float));
    }
    if (gpu_ == nullptr) scratch_ = workspace_.reserve(cpu_scratch_bytes(packing(), tokens()));
  }

  std::size_t workspace_bytes() const { return workspace_.bytes(); }

  void run(int algorithm, const Trace& trace, const Context& context) const {
    check_.workspace(context, workspace_bytes());
    if (is_empty()) return;
    const Plan plan = plan_for(algorithm, context);
    trace.run([&] { launch(plan, context); }, [&] { return describe_call(plan); });
  }

  /// A search overwrites this much before each try, to empty the cache as other layers would.
  std::size_t eviction_bytes() const {
    return gpu_ != nullptr ? std::size_t{2} * gpu_->l2_bytes : 0;
  }

  int search(const Context& context) const {
    check_.workspace(context, workspace_bytes() + eviction_bytes());
    std::pair<double, int> best{INFINITY, 1};
    for (int algorithm = 1; !is_empty() && algorithm <= algorithms(); ++algorithm) {
      const Plan plan = plan_for(algorithm, context);
      std::array<double, 9> times{};
      std::ranges::generate(times, [&] { return seconds(plan, context); });
      std::ranges::sort(times);
      best = std::min(best, {times[times.size() / 2], algorithm});
    }
    return best.second;
  }

 private:
  int64_t tokens() const { return problem_.epilogue.tokens; }
  int64_t columns() const { return problem_.weight.columns; }
  bool is_empty() const { return tokens() == 0 || problem_.weight.rows == 0; }
  int algorithms() const { return count_algorithms(problem_.weight.dtype, check_.device); }
  Packing packing() const { return {problem_.weight.rows, columns(), problem_.weight.dtype}; }

  int64_t padded_pitch(DType dtype) const {
    return round_up(columns() * element_bytes(dtype), kPackBytes);
  }
  std::size_t reserve_tokens(DType dtype) {
    return workspace_.reserve(tokens() * padded_pitch(dtype));
  }
  Tokens tokens_at(std::size_t offset, DType dtype, const Context& context) const {
    return {in_workspace(context, offset), dtype, tokens(), columns(), padded_pitch(dtype)};
  }

  Tokens given_tokens() const {
    const ConstTensorView& input = problem_.input;
    const int64_t pitch = problem_.token_stride.value_or(0) * element_bytes(input.dtype);
    return {const_cast<void*>(input.data), input.dtype, tokens(), columns(),
            tokens() == 1 ? padded_pitch(input.dtype) : pitch};
  }

  bool reads_in_place() const {
    if (columns() == 0) return true;
    if (!problem_.token_stride || problem_.input.strides.back() != 1) return false;
    const Tokens given = given_tokens();
    // A token's last copy addresses a whole pack, which must lie within the input.
    return gpu_ == nullptr ||
           (is_aligned(given.data, kPackBytes) && given.token_bytes() % kPackBytes == 0 &&
            given.pitch % kPackBytes == 0 && given.pitch >= given.token_bytes());
  }

  Tokens stage(std::size_t offset, const Context& context) const {
    const ConstTensorView& input = problem_.input;
    const Tokens staged = tokens_at(offset, input.dtype, context);
    Dims padded = input.sizes;
    padded.back() = staged.pitch / element_bytes(input.dtype);
    copy(input, {staged.data, input.dtype, input.sizes, contiguous_strides(padded), input.device},
         context);
    return staged;
  }

  void quantize(std::size_t offset, Product& product, const Context& context) const {
    const Quantization job{product.input, tokens_at(offset, problem_.weight.dtype, context),
                           static_cast<float*>(in_workspace(context, scales_))};
    if (gpu_ == nullptr) {
      quantize_on_cpu(job, isa_, context.threads);
    } else if constexpr (cuda::kBuilt) {
      quantize_on_gpu(job, check_.device.index, context.stream);
    }
    product.input = job.to;
    product.epilogue.token_scale = job.scales;
    product.epilogue.token_scale_stride = 1;
  }

  Plan plan_for(int algorithm, const Context& context) const {
    if (gpu_ == nullptr) return {.algorithm = cpu_algorithm(tokens(), algorithm, isa_)};
    return make_plan({problem_.weight.rows, columns(), tokens(), problem_.weight.dtype}, algorithm,
                     with_multiprocessors(*gpu_, free_multiprocessors(*gpu_, context)));
  }

  void launch(const Plan& plan, const Context& context) const {
    Product product{static_cast<const std::byte*>(problem_.weight.data), packing(),
                    staged_ ? stage(*staged_, context) : given_tokens(), problem_.epilogue};
    if (quantized_) quantize(*quantized_, product, context);
    if (gpu_ == nullptr) {
      run_on_cpu(product, plan.algorithm, isa_, in_workspace(context, scratch_), context.threads);
    } else if constexpr (cuda::kBuilt) {
      with_element(problem_.weight.dtype, [&]<class T>(T) {
        run_on_gpu<T>(product, plan, check_.device.index, context.stream);
      });
    }
  }

  double seconds(const Plan& plan, const Context& context) const {
    if constexpr (cuda::kBuilt) {
      if (gpu_ != nullptr) {
        return cuda::time_cold([&] { launch(plan, context); },
                               in_workspace(context, workspace_bytes()), eviction_bytes(),
                               check_.device.index, context.stream);
      }
    }
    const auto start = std::chrono::steady_clock::now();
    launch(plan, context);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  std::string describe_call(const Plan& plan) const {
    return concat(Dims{problem_.weight.rows, columns()}, " ", problem_.weight.dtype, " ",
                  check_.device, " tokens=", tokens(), " plan=",
                  gpu_ != nullptr ? describe(plan) : describe_cpu_plan(plan.algorithm, isa_),
                  " copies=", staged_ ? 1 : 0);
  }

  Checker check_;
  Problem problem_;
  const Gpu* gpu_ = nullptr;
  cpu::Isa isa_ = cpu::Isa::baseline;
  WorkspaceLayout workspace_;
  std::optional<std::size_t> staged_, quantized_;
  std::size_t scales_ = 0, scratch_ = 0;
};

template <class Args>
void run(const char* op, const Args& args, const SparseOptions& options, const Context& context) {
  const Trace trace(op);
  Prepared(op, args, options).run(options.algorithm, trace, context);
}

}  // namespace
}  // namespace sparse

std::size_t sparse_linear_workspace(const SparseLinearArgs& args, const SparseOptions& options) {
  return sparse::Prepared("sparse_linear", args, options).workspace_bytes();
}

void sparse_linear(const SparseLinearArgs& args, const SparseOptions& options,
                   const Context& context) {
  sparse::run("sparse_linear", args, options, context);
}

std::size_t sparse_matmul_workspace(const SparseMatmulArgs& args, const SparseOptions& options) {
  return sparse::Prepared("sparse_matmul", args, options).workspace_bytes();
}

void sparse_matmul(const SparseMatmulArgs& args, const SparseOptions& options,
                   const Context& context) {
  sparse::run("sparse_matmul", args, options, context);
}

int sparse_algorithm_count(DType dtype, Device device) {
  sparse::check_dtype({"sparse_algorithm_count", device}, "dtype", dtype);
  return sparse::count_algorithms(dtype, device);
}

std::size_t sparse_search_workspace(const SparseMatmulArgs& args, const SparseOptions& options) {
  const sparse::Prepared prepared("sparse_search", args, options);
  return prepared.workspace_bytes() + prepared.eviction_bytes();
}

int sparse_search(const SparseMatmulArgs& args, const SparseOptions& options,
                  const Context& context) {
  return sparse::Prepared("sparse_search", args, options).search(context);
}

}  // namespace ridgeline
