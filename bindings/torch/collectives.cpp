#include "collectives.h"

#include <atomic>
#include <cstdlib>

namespace ridgeline::pytorch {
namespace {

// Never freed, since Python may be gone by then.
std::atomic<PyObject*> process_groups = nullptr;
PyObject* choose_reserve = nullptr;

std::atomic<Py_ssize_t> groups_seen = 0;
std::atomic<int> reserve = 0;

void ask_python(Py_ssize_t groups) {
  const PyGILState_STATE lock = PyGILState_Ensure();
  try {
    reserve = static_cast<int>(python::to_integer(python::call(choose_reserve).get()));
    groups_seen = groups;
  } catch (const python::Raised&) {
    // Another thread is still making the group, or the user has interrupted. The next call asks
    // again.
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0) PyErr_SetInterrupt();
    PyErr_Clear();
  }
  PyGILState_Release(lock);
}

}  // namespace

python::Ref watch_process_groups(PyObject* /*self*/, python::Arguments arguments) {
  choose_reserve = python::Ref::to(arguments[1]).release();
  process_groups = python::Ref::to(arguments[0]).release();
  return python::none();
}

std::optional<int> reserve_for_collectives() {
  if (process_groups == nullptr) return {};
  // PyTorch announces no new group, and compiled code calls the ops with no Python in between. A
  // dict's size is one word, which can be read without the lock.
  if (const Py_ssize_t groups = PyDict_Size(process_groups); groups != groups_seen) {
    ask_python(groups);
  }
  if (reserve == 0) return {};
  const char* setting = std::getenv("RIDGELINE_RESERVED_SMS");
  return setting != nullptr && *setting != '\0' ? std::nullopt : std::optional<int>(reserve);
}

}  // namespace ridgeline::pytorch
