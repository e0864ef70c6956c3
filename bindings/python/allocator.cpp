// PyTorch's own peak cannot be read for a line without resetting it, which would change what the
// program sees, and reading it costs as much as several launches. But its allocator calls a
// function of another library after each change. That call is sent through here, as memory
// profilers do.
#include "allocator.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <string_view>

#include "profiler/recorder.h"

namespace ridgeline::python {
namespace {

// c10::reportMemoryUsageToProfiler. Its signature is part of the name, so a changed one is not
// found.
constexpr char kReportName[] = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

struct Device {
  std::int8_t type;
  std::uint8_t index;
};
using Report = void(void*, std::int64_t, std::size_t, std::size_t, Device);

Report* pytorchs_report = nullptr;
std::array<std::atomic<std::int64_t>, 256> bytes_by_device;

void set_bytes(std::size_t device, std::int64_t bytes) {
  profiler::memory_in_use += bytes - bytes_by_device[device].exchange(bytes);
}

void report(void* block, std::int64_t change, std::size_t in_use, std::size_t reserved,
            Device device) {
  set_bytes(device.index, static_cast<std::int64_t>(in_use));
  if (change > 0 && profiler::any_enabled) {
    for (const profiler::Seat& seat : profiler::seats()) {
      seat.timeline->note_memory(profiler::memory_in_use);
    }
  }
  pytorchs_report(block, change, in_use, reserved, device);
}

// NOLINTBEGIN(performance-no-int-to-ptr): ELF keeps addresses as integers

// Where a library keeps the address of a function that it imports. Null if it imports none such.
void** import_slot(const link_map& library, std::string_view name) {
  const auto entry = [&](std::int64_t tag) -> std::uintptr_t {
    const auto* each = library.l_ld;
    while (each->d_tag != DT_NULL && each->d_tag != tag) ++each;
    return each->d_tag == tag ? each->d_un.d_ptr : 0;
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(entry(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  // Calls through stubs, and those of a build without stubs.
  for (const auto& [table, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const auto* first = reinterpret_cast<const Elf64_Rela*>(entry(table));
    for (const Elf64_Rela& each : std::span(first, entry(bytes) / sizeof(Elf64_Rela))) {
      if (names + symbols[ELF64_R_SYM(each.r_info)].st_name != name) continue;
      return reinterpret_cast<void**>(library.l_addr + each.r_offset);
    }
  }
  return nullptr;
}

bool make_writable(void** slot) {
  const auto page = static_cast<std::uintptr_t>(getpagesize());
  void* start = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(slot) / page * page);
  return mprotect(start, page, PROT_READ | PROT_WRITE) == 0;
}

// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

bool follow_allocator(std::span<const std::int64_t> bytes_in_use) {
  if (pytorchs_report != nullptr) return true;
  void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  const link_map* map = nullptr;
  if (library == nullptr || dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    return false;
  }
  void* original = dlsym(library, kReportName);
  void** slot = import_slot(*map, kReportName);
  if (original == nullptr || slot == nullptr || !make_writable(slot)) return false;
  for (std::size_t device = 0; device < bytes_in_use.size(); ++device) {
    set_bytes(device, bytes_in_use[device]);
  }
  pytorchs_report = reinterpret_cast<Report*>(original);
  std::atomic_ref<void*>(*slot).store(reinterpret_cast<void*>(&report));
  return true;
}

}  // namespace ridgeline::python
