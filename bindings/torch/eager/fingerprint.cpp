#include "fingerprint.h"

#include <bit>

namespace ridgeline::pytorch {
namespace {

class Fingerprint {
 public:
  explicit Fingerprint(std::size_t likely_words) { words_.reserve(likely_words); }

  void add(std::int64_t word) { words_.push_back(word); }
  void add(const void* address) { add(reinterpret_cast<std::intptr_t>(address)); }
  void add(TensorRef::Axes axes) { words_.insert(words_.end(), axes.begin(), axes.end()); }

  void add_items(PyObject* collection) {
    add(collection);  // so that an item cannot move to the next collection unseen
    if (PyDict_Check(collection)) {
      PyObject *key = nullptr, *value = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(collection, &position, &key, &value) != 0;) {
        add(key);
        add(value);
      }
    } else {
      python::for_each(collection, [&](PyObject* item) {
        add(item);
        return true;
      });
    }
  }

  // False unless it is a dense tensor or a scalar.
  bool add_argument(PyObject* value) {
    add(python::type_of(value));
    if (is_plain_tensor(value)) {
      const Borrowed tensor(value);
      if (!tensor.is_dense()) return false;
      add(tensor->dtype_code());
      add(tensor->sizes());
    } else if (PyFloat_CheckExact(value)) {
      add(std::bit_cast<std::int64_t>(python::to_real(value)));  // each NaN has its own hash
    } else if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
               PyUnicode_CheckExact(value)) {
      add(PyObject_Hash(value));
    } else {
      return false;
    }
    return true;
  }

  Ref bytes() const {
    const auto all = std::as_bytes(std::span(words_));
    return Ref(
        PyBytes_FromStringAndSize(reinterpret_cast<const char*>(all.data()), std::ssize(all)));
  }

 private:
  std::vector<std::int64_t> words_;
};

}  // namespace

Ref fingerprint_objects(PyObject* /*self*/, Arguments arguments) {
  constexpr std::size_t kWordsOfAModule = 96;
  Fingerprint print(kWordsOfAModule * python::length(arguments[0]));
  python::for_each(arguments[0], [&](PyObject* object) {
    print.add(python::type_of(object));
    print.add_items(Ref(PyObject_GenericGetDict(object, nullptr)).get());
    return true;
  });
  python::for_each(arguments[1], [&](PyObject* collection) {
    print.add_items(collection);
    return true;
  });
  return print.bytes();
}

Ref fingerprint_tensors(PyObject* /*self*/, Arguments arguments) {
  constexpr std::size_t kWordsOfATensor = 10;
  Fingerprint print(kWordsOfATensor * python::length(arguments[0]));
  python::for_each(arguments[0], [&](PyObject* object) {
    const Borrowed tensor(object);
    print.add(tensor->data());
    print.add(tensor->dtype_code());
    print.add(tensor->sizes());
    print.add(tensor->strides());
    return true;
  });
  return print.bytes();
}

Ref fingerprint_arguments(PyObject* /*self*/, Arguments arguments) {
  if (is_observed()) return python::none();  // sizes may be symbolic
  constexpr std::size_t kLikelyWords = 32;
  Fingerprint print(kLikelyWords);
  for (Py_ssize_t i = 0; i < python::length(arguments[0]); ++i) {
    if (!print.add_argument(python::item(arguments[0], i))) return python::none();
  }
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(arguments[1], &position, &name, &value) != 0;) {
    if (!print.add_argument(name) || !print.add_argument(value)) return python::none();
  }
  return print.bytes();
}

}  // namespace ridgeline::pytorch
