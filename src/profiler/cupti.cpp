#include "profiler/cupti.h"

#include <cupti.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <stdexcept>
#include <utility>

#include "core/text.h"
#include "profiler/recorder.h"

namespace ridgeline::profiler::cupti {
namespace {

constexpr std::size_t kBufferBytes = 1 << 18;
// Attaching takes about 15 ms, which sections that follow each other more closely pay only once.
constexpr std::int64_t kLoopPauseNs = 1'000'000'000;
// Plain KERNEL would make kernels run one at a time.
constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                         CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2,
                                         CUPTI_ACTIVITY_KIND_MEMSET};

enum class Call : std::uint8_t {
  other,
  launch,
  device_copy,
  host_copy,
  synchronise,
  begin_capture,
  end_capture
};

// By name, which also covers the variants that later drivers add. The runtime calls these too.
Call classify(std::string_view name) {
  if (name.starts_with("cuLaunchHostFunc")) return Call::other;
  if (name.starts_with("cuLaunch") || name.starts_with("cuGraphLaunch")) return Call::launch;
  if (name.starts_with("cuMemcpyDtoD") || name.starts_with("cuMemset")) return Call::device_copy;
  if (name.starts_with("cuMemcpy")) return Call::host_copy;
  if (name.find("Synchronize") != std::string_view::npos) return Call::synchronise;
  if (name.starts_with("cuStreamBeginCapture")) return Call::begin_capture;
  return name.starts_with("cuStreamEndCapture") ? Call::end_capture : Call::other;
}

struct Session {
  const pid_t process = getpid();
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* library = nullptr;
  CUpti_SubscriberHandle subscriber = nullptr;
  std::vector<Call> calls;  // by callback id
  std::atomic<int> captures = 0;
  std::atomic<int> buffers_out = 0;
  std::atomic<bool> has_records = false;  // in this section
  bool attached = false, in_a_loop = false;
  std::int64_t stopped_ns = 0;
  /// From CUPTI's clock to that of `now_ns`.
  std::atomic<std::int64_t> clock_offset = 0;
  std::mutex mutex;
  std::set<CUcontext> contexts;  // that have launched anything
  /// Fresh memory would cost the launching thread a page fault every few kernels.
  std::vector<std::uint8_t*> spare_buffers;
};

// Never destroyed, since CUPTI's thread may outlive `main`.
Session& session() {
  static auto* const only = new Session;
  return *only;
}

template <class Function>
Function* symbol(void* library, const char* name) {
  void* found = dlsym(library, name);
  if (found == nullptr) throw std::runtime_error(concat("this CUPTI or driver lacks ", name));
  return reinterpret_cast<Function*>(found);
}

#define RIDGELINE_CUPTI(name) symbol<decltype(name)>(session().library, #name)
#define RIDGELINE_DRIVER(name) symbol<decltype(name)>(session().driver, #name)

void check(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return;
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    throw std::runtime_error("another profiler holds CUPTI, such as torch.profiler or Nsight");
  }
  const char* name = "an unknown error";
  RIDGELINE_CUPTI(cuptiGetResultString)(result, &name);
  throw std::runtime_error(concat("CUPTI failed with ", name));
}

// The fields that are read here lie in the same places in both major versions.
void* load_library(const std::vector<std::string>& paths) {
  const std::vector<std::string> names{"libcupti.so.13", "libcupti.so.12"};
  const std::vector<std::string> toolkit{"/usr/local/cuda/lib64/libcupti.so",
                                         "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so"};
  using Attempt = std::pair<const std::vector<std::string>&, int>;
  for (const auto& [candidates, flags] :
       {Attempt{names, RTLD_NOLOAD}, Attempt{paths, 0}, Attempt{names, 0}, Attempt{toolkit, 0}}) {
    for (const std::string& path : candidates) {
      if (void* library = dlopen(path.c_str(), RTLD_LAZY | flags)) return library;
    }
  }
  throw std::runtime_error("libcupti was not found; `pip install nvidia-cuda-cupti` provides it");
}

void note_context(CUcontext context) {
  thread_local CUcontext last = nullptr;
  if (std::exchange(last, context) == context) return;
  const std::scoped_lock lock(session().mutex);
  session().contexts.insert(context);
}

void time_wait(const CUpti_CallbackData& data) {
  // Zero if the call began before the subscription did.
  thread_local std::int64_t began = 0;
  if (data.callbackSite == CUPTI_API_ENTER) {
    began = now_ns();
  } else if (began != 0) {
    const std::int64_t ns = now_ns() - std::exchange(began, 0);
    for (const Seat& seat : seats()) seat.timeline->add_wait(ns);
  }
}

void CUPTIAPI on_call(void* /*user*/, CUpti_CallbackDomain /*domain*/, CUpti_CallbackId id,
                      const void* untyped) {
  const auto& data = *static_cast<const CUpti_CallbackData*>(untyped);
  const Call call = session().calls[id];
  if (call == Call::host_copy || call == Call::synchronise) time_wait(data);
  if (data.callbackSite != CUPTI_API_ENTER || call == Call::synchronise) return;
  if (call == Call::begin_capture || call == Call::end_capture) {
    session().captures += call == Call::begin_capture ? 1 : -1;
    return;
  }
  note_context(data.context);
  // What is captured into a graph does not run.
  const bool must_report = call == Call::launch && session().captures <= 0;
  for (const Seat& seat : seats()) seat.timeline->launch(data.correlationId, must_report);
}

void CUPTIAPI lend_buffer(std::uint8_t** buffer, std::size_t* bytes, std::size_t* max_records) {
  const std::scoped_lock lock(session().mutex);
  std::vector<std::uint8_t*>& spare = session().spare_buffers;
  if (spare.empty()) spare.push_back(static_cast<std::uint8_t*>(std::malloc(kBufferBytes)));
  *buffer = spare.back();
  spare.pop_back();
  *bytes = *buffer == nullptr ? 0 : kBufferBytes;
  *max_records = 0;
  session().buffers_out += *buffer != nullptr;
}

void keep_buffer(std::uint8_t* buffer) {
  const std::scoped_lock lock(session().mutex);
  session().spare_buffers.push_back(buffer);
}

template <class Record>
void append(const CUpti_Activity* untyped, std::vector<GpuRecord>& records) {
  const auto& record = *reinterpret_cast<const Record*>(untyped);
  if (record.start == 0 || record.end < record.start) return;  // it was not timed
  records.push_back({record.correlationId, static_cast<std::int64_t>(record.end - record.start),
                     static_cast<std::int64_t>(record.start) + session().clock_offset});
}

void CUPTIAPI take_buffer(CUcontext context, std::uint32_t stream, std::uint8_t* buffer,
                          std::size_t /*bytes*/, std::size_t filled) {
  const auto next = RIDGELINE_CUPTI(cuptiActivityGetNextRecord);
  std::vector<GpuRecord> records;
  for (CUpti_Activity* record = nullptr; next(buffer, filled, &record) == CUPTI_SUCCESS;) {
    if (record->kind == kKinds[0]) append<CUpti_ActivityKernel9>(record, records);
    if (record->kind == kKinds[1]) append<CUpti_ActivityMemcpy6>(record, records);
    if (record->kind == kKinds[2]) append<CUpti_ActivityMemcpyPtoP4>(record, records);
    if (record->kind == kKinds[3]) append<CUpti_ActivityMemset4>(record, records);
  }
  keep_buffer(buffer);
  std::size_t dropped = 0;
  RIDGELINE_CUPTI(cuptiActivityGetNumDroppedRecords)(context, stream, &dropped);
  deliver(records, static_cast<std::int64_t>(dropped));
  if (!records.empty()) session().has_records = true;
  session().buffers_out -= 1;
}

std::vector<Call> list_calls() {
  std::vector<Call> calls(2 * CUPTI_DRIVER_TRACE_CBID_SIZE);
  const auto get_name = RIDGELINE_CUPTI(cuptiGetCallbackName);
  for (CUpti_CallbackId id = 1; id < calls.size(); ++id) {
    const char* name = nullptr;
    const bool named = get_name(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) == CUPTI_SUCCESS;
    if (named && name != nullptr) calls[id] = classify(name);
  }
  return calls;
}

void subscribe(Session& own) {
  if (own.calls.empty()) own.calls = list_calls();
  own.captures = 0;
  own.has_records = false;
  own.in_a_loop = now_ns() - own.stopped_ns < kLoopPauseNs;
  CUpti_SubscriberHandle subscriber = nullptr;
  check(RIDGELINE_CUPTI(cuptiSubscribe)(&subscriber, on_call, nullptr));
  own.subscriber = subscriber;
  own.attached = true;
  for (CUpti_CallbackId id = 0; id < own.calls.size(); ++id) {
    if (own.calls[id] == Call::other) continue;
    check(RIDGELINE_CUPTI(cuptiEnableCallback)(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id));
  }
  check(RIDGELINE_CUPTI(cuptiActivityRegisterCallbacks)(lend_buffer, take_buffer));
  for (const CUpti_ActivityKind kind : kKinds) check(RIDGELINE_CUPTI(cuptiActivityEnable)(kind));
  std::uint64_t timestamp = 0;
  check(RIDGELINE_CUPTI(cuptiGetTimestamp)(&timestamp));
  own.clock_offset = now_ns() - static_cast<std::int64_t>(timestamp);
}

// An attached CUPTI slows every CUDA call, subscriber or not. All records must have come.
void detach() {
  const Session& own = session();
  thread_local bool finalizes = false;
  // The one safe place with other threads about is the end of a CUDA call.
  const auto finalize = [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void* data) {
    if (static_cast<const CUpti_CallbackData*>(data)->callbackSite != CUPTI_API_EXIT) return;
    if (finalizes && RIDGELINE_CUPTI(cuptiFinalize)() == CUPTI_SUCCESS) session().attached = false;
  };
  CUpti_SubscriberHandle subscriber = nullptr;
  if (!own.attached || own.captures > 0 ||
      RIDGELINE_CUPTI(cuptiSubscribe)(&subscriber, finalize, nullptr) != CUPTI_SUCCESS) {
    return;  // or it is another profiler's by now
  }
  RIDGELINE_CUPTI(cuptiEnableCallback)(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                                       CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount);
  int devices = 0;
  finalizes = true;
  RIDGELINE_DRIVER(cuDeviceGetCount)(&devices);
  finalizes = false;
  if (own.attached) RIDGELINE_CUPTI(cuptiUnsubscribe)(subscriber);
}

bool is_usable() { return session().library != nullptr && session().process == getpid(); }

}  // namespace

std::string start(const std::vector<std::string>& paths) {
  Session& own = session();
  if (own.driver == nullptr) return {};
  if (own.process != getpid()) return "CUPTI does not survive a fork";
  try {
    if (own.library == nullptr) own.library = load_library(paths);
    if (own.subscriber == nullptr) subscribe(own);
    return {};
  } catch (const std::runtime_error& error) {
    stop();
    return error.what();
  }
}

void stop() {
  Session& own = session();
  if (!is_usable() || own.subscriber == nullptr) return;
  for (const CUpti_ActivityKind kind : kKinds) RIDGELINE_CUPTI(cuptiActivityDisable)(kind);
  // Without waiting. The next profiler would get what is left in the buffers.
  RIDGELINE_CUPTI(cuptiActivityFlushAll)(0);
  RIDGELINE_CUPTI(cuptiUnsubscribe)(std::exchange(own.subscriber, nullptr));
  // Where the host is what limits a program, the device has caught up. Elsewhere, the cost is
  // hidden.
  if (own.buffers_out > 0) RIDGELINE_CUPTI(cuptiActivityFlushAll)(0);
  if (own.has_records && own.buffers_out == 0 && !own.in_a_loop) detach();
  own.stopped_ns = now_ns();
}

void wait_for_records() {
  if (!is_usable() || !session().attached) return;
  const std::set<CUcontext> contexts = [] {
    const std::scoped_lock lock(session().mutex);
    return session().contexts;
  }();
  for (CUcontext context : contexts) {
    if (RIDGELINE_DRIVER(cuCtxPushCurrent_v2)(context) != CUDA_SUCCESS) continue;
    RIDGELINE_DRIVER(cuCtxSynchronize)();
    RIDGELINE_DRIVER(cuCtxPopCurrent_v2)(&context);
  }
  // Forcing would spoil the unfinished records of a profile that is still enabled.
  const bool idle = session().subscriber == nullptr;
  RIDGELINE_CUPTI(cuptiActivityFlushAll)(idle ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
  if (idle) detach();
}

}  // namespace ridgeline::profiler::cupti
