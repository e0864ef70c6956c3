// The extension module `ridgeline.eager`, which Python knows as `native`.
#include "../collectives.h"
#include "chain.h"
#include "fingerprint.h"
#include "frozen_norm_call.h"
#include "norm_call.h"
#include "pending.h"
#include "row_norm_call.h"
#include "rules.h"
#include "weight_batch.h"

// NOLINTNEXTLINE(readability-identifier-naming)
PyMODINIT_FUNC PyInit_eager() try {
  using namespace ridgeline::pytorch;
  using ridgeline::python::function;
  static PyMethodDef functions[] = {function<run_norm, 3>("run_norm"),
                                    function<ridgeline::pytorch::norm_forward, 2>("norm_forward"),
                                    function<bind_autograd, 3>("bind_autograd"),
                                    function<rows::run, 2>("run_row_norm"),
                                    function<rows::save, 2>("row_norm_forward"),
                                    function<rows::bind_autograd, 3>("bind_row_autograd"),
                                    function<frozen::save, 4>("frozen_norm_forward"),
                                    function<frozen::bind_autograd, 3>("bind_frozen_autograd"),
                                    function<bind_rules, 2>("bind_rules"),
                                    function<bind_chain, 4>("bind_chain"),
                                    function<chain::run, 3>("run"),
                                    function<chain::enter, 4>("enter"),
                                    function<chain::call, 6>("call"),
                                    function<chain::call_each, 6>("call_each"),
                                    function<chain::call_with, 6>("call_with"),
                                    function<chain::call_tensor_method, 5>("call_method"),
                                    function<chain::multiply, 4>("multiply"),
                                    function<chain::share, 4>("share"),
                                    function<chain::add, 5>("add"),
                                    function<chain::settle, 3>("settle"),
                                    function<chain::flush, 2>("flush"),
                                    function<chain::leave, 3>("leave"),
                                    function<chain::attribute, 4>("attribute"),
                                    function<chain::attribute, 4>("method"),
                                    function<chain::expect, 4>("expect"),
                                    function<chain::iterate, 3>("iterate"),
                                    function<call_batched, 4>("call_batched"),
                                    function<batched_weight, 1>("batched_weight"),
                                    function<fingerprint_objects, 2>("fingerprint_objects"),
                                    function<fingerprint_tensors, 1>("fingerprint_tensors"),
                                    function<fingerprint_arguments, 2>("fingerprint_arguments"),
                                    function<watch_process_groups, 2>("watch_process_groups"),
                                    {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "eager", nullptr, -1, functions};
  find_internals();
  return PyModule_Create(&module);
} catch (const ridgeline::python::Raised&) {
  return nullptr;
}
