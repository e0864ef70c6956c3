// Python objects, errors and functions through the limited API.
#pragma once

#include <Python.h>

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace ridgeline::python {

/// Python's own error is set.
struct Raised {};

class Ref {
 public:
  Ref() = default;
  /// Takes over a new reference, which is null if the call that made it has raised.
  explicit Ref(PyObject* fresh) : object_(fresh) {
    if (fresh == nullptr) throw Raised{};
  }
  static Ref to(PyObject* borrowed) { return Ref(Py_XNewRef(borrowed)); }

  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  PyObject* get() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Ref none() { return Ref::to(Py_None); }

inline Ref attribute(PyObject* object, const char* name) {
  return Ref(PyObject_GetAttrString(object, name));
}

inline Ref attribute(PyObject* object, PyObject* name) {
  return Ref(PyObject_GetAttr(object, name));
}

/// A name for quick, repeated lookups.
inline Ref intern(const char* text) { return Ref(PyUnicode_InternFromString(text)); }

template <std::size_t N>
struct Literal {
  char text[N];
  constexpr Literal(const char (&literal)[N]) { std::copy_n(literal, N, text); }
};

/// `"weight"_name` is interned once, and never freed.
template <Literal kName>
PyObject* operator""_name() {
  static PyObject* const name = intern(kName.text).release();
  return name;
}

/// For the functions that return a negative number when they raise.
inline bool checked(Py_ssize_t result) {
  if (result < 0) throw Raised{};
  return result > 0;
}

inline bool is_true(PyObject* object) { return checked(PyObject_IsTrue(object)); }

inline PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }

inline bool is_instance(PyObject* object, PyObject* type) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type)) != 0;
}

inline bool is_number(PyObject* object) { return PyFloat_Check(object) || PyLong_Check(object); }

/// Borrowed, and null if it is absent.
inline PyObject* entry(PyObject* dict, PyObject* key) {
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (value == nullptr && PyErr_Occurred() != nullptr) throw Raised{};
  return value;
}

inline PyObject* pointer(PyObject* object) { return object; }
inline PyObject* pointer(const Ref& object) { return object.get(); }

/// These take `Ref`s and pointers alike.
Ref call(const auto& function, const auto&... arguments) {
  return Ref(PyObject_CallFunctionObjArgs(pointer(function), pointer(arguments)..., nullptr));
}

Ref call_method(const auto& object, PyObject* name, const auto&... arguments) {
  return Ref(PyObject_CallMethodObjArgs(pointer(object), name, pointer(arguments)..., nullptr));
}

Ref get(const auto& object, PyObject* name) { return attribute(pointer(object), name); }

void set(const auto& object, PyObject* name, const auto& value) {
  checked(PyObject_SetAttr(pointer(object), name, pointer(value)));
}

Ref pack(const auto&... items) { return Ref(PyTuple_Pack(sizeof...(items), pointer(items)...)); }

/// Borrowed.
PyObject* item(const auto& tuple, Py_ssize_t index) {
  PyObject* value = PyTuple_GetItem(pointer(tuple), index);
  if (value == nullptr) throw Raised{};
  return value;
}

Py_ssize_t length(const auto& object) {
  const Py_ssize_t size = PyObject_Size(pointer(object));
  checked(size);
  return size;
}

bool equal(const auto& first, const auto& second) {
  return checked(PyObject_RichCompareBool(pointer(first), pointer(second), Py_EQ));
}

/// Calls `visit` with each item, until it returns false.
void for_each(const auto& iterable, const auto& visit) {
  const Ref iterator(PyObject_GetIter(pointer(iterable)));
  while (PyObject* next = PyIter_Next(iterator.get())) {
    if (!visit(Ref(next).get())) return;
  }
  if (PyErr_Occurred() != nullptr) throw Raised{};
}

inline Ref from_integer(std::int64_t value) { return Ref(PyLong_FromLongLong(value)); }
inline Ref from_real(double value) { return Ref(PyFloat_FromDouble(value)); }
inline PyObject* from_bool(bool value) { return value ? Py_True : Py_False; }

inline std::int64_t to_integer(PyObject* object) {
  const std::int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw Raised{};
  return value;
}

inline double to_real(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw Raised{};
  return value;
}

/// In the encoding of file names, which loses no byte.
inline std::string to_string(PyObject* text) {
  return PyBytes_AsString(Ref(PyUnicode_EncodeFSDefault(text)).get());
}

inline Ref from_string(const std::string& text) {
  return Ref(PyUnicode_DecodeFSDefault(text.c_str()));
}

/// Clears the error, and describes it.
inline std::string take_error() {
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* text = PyObject_ASCII(value);
  PyErr_Clear();
  for (PyObject* part : {type, value, traceback}) Py_XDECREF(part);
  return text == nullptr ? "an unprintable error" : to_string(Ref(text).get());
}

template <class Convert>
auto to_vector(PyObject* list, Convert convert) {
  if (PyList_Size(list) < 0) throw Raised{};
  std::vector<decltype(convert(list))> values(PyList_Size(list));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = convert(PyList_GetItem(list, i));
  return values;
}

Ref from_vector(const auto& values, const auto& convert) {
  Ref list(PyList_New(0));
  for (const auto& value : values) {
    if (PyList_Append(list.get(), convert(value).get()) != 0) throw Raised{};
  }
  return list;
}

/// Gives Python a C++ value to own.
template <class Value>
Ref box(Value value) {
  auto owned = std::make_unique<Value>(std::move(value));
  Ref capsule(PyCapsule_New(owned.get(), nullptr, [](PyObject* self) {
    delete static_cast<Value*>(PyCapsule_GetPointer(self, nullptr));
  }));
  std::ignore = owned.release();
  return capsule;
}

template <class Value>
Value& unbox(PyObject* capsule) {
  void* value = PyCapsule_GetPointer(capsule, nullptr);
  if (value == nullptr) throw Raised{};
  return *static_cast<Value*>(value);
}

using Arguments = std::span<PyObject* const>;

template <class Convert>
Ref make_tuple(Arguments objects, Convert convert) {
  Ref tuple(PyTuple_New(std::ssize(objects)));
  for (Py_ssize_t i = 0; i < std::ssize(objects); ++i) {
    PyTuple_SetItem(tuple.get(), i, convert(objects[i]).release());
  }
  return tuple;
}

/// Describes `kBody(self, arguments)` to Python, and turns its exceptions into Python's. It gets
/// `kLeast` arguments or more.
template <Ref (*kBody)(PyObject*, Arguments), int kLeast = 0>
PyMethodDef function(const char* name) {
  const auto call = +[](PyObject* self, PyObject* const* first, Py_ssize_t count) -> PyObject* {
    try {
      if (count < kLeast) throw std::invalid_argument("too few arguments");
      return kBody(self, Arguments(first, count)).release();
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
      return nullptr;
    }
  };
  const auto untyped = reinterpret_cast<void (*)()>(call);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

/// Sets Python's error aside, so that other calls can be made. It replaces any that they raise.
class HeldError {
 public:
  HeldError() { PyErr_Fetch(&type_, &value_, &traceback_); }
  HeldError(const HeldError&) = delete;
  HeldError& operator=(const HeldError&) = delete;
  ~HeldError() { PyErr_Restore(type_, value_, traceback_); }

 private:
  PyObject *type_ = nullptr, *value_ = nullptr, *traceback_ = nullptr;
};

/// Lets other threads run.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace ridgeline::python
