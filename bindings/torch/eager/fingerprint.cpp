#include "fingerprint.h"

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

}  // namespace ridgeline::pytorch
