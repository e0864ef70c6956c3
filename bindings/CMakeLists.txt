# Plain shared libraries, none tied to a Python version. They find the core beside them.
function(add_binding name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE ridgeline)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${name} DESTINATION ridgeline/_lib)
endfunction()

install(TARGETS ridgeline DESTINATION ridgeline/_lib)
add_binding(ridgeline_python python/info.cpp)

find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "Python's headers were not found. Debian and Ubuntu have them in python3-dev.")
endif()
function(use_python binding)
  target_link_libraries(${binding} PRIVATE Python::Module ${CMAKE_DL_LIBS})
  # The stable ABI of Python 3.11.
  target_compile_definitions(${binding} PRIVATE Py_LIMITED_API=0x030b0000)
endfunction()

add_binding(ridgeline_profiler python/allocator.cpp python/graph.cpp python/profiler.cpp
  python/tracer.cpp)
use_python(ridgeline_profiler)
target_include_directories(ridgeline_profiler PRIVATE ${PROJECT_SOURCE_DIR}/src)

# pip hides what is installed from a build, so that folder is named: see the backend's requirements.
function(ask_python result expression)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata, importlib.util, sys, sysconfig
sys.path.append(sysconfig.get_path('platlib'))
print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

# Without importing the package, which takes seconds.
macro(find_python_package name)
  ask_python(${name}_root "importlib.util.find_spec('${name}').submodule_search_locations[0]")
endmacro()

find_python_package(torch)
if(EXISTS "${torch_root}/include/torch/csrc/stable/c/shim.h")
  set(eager chain fingerprint formula frozen_norm_call init internals layer module norm_call
    pending row_norm_call rules weight_batch)
  list(TRANSFORM eager REPLACE ".+" "torch/eager/\\0.cpp")
  add_binding(ridgeline_torch torch/collectives.cpp torch/frozen_norm.cpp torch/norm.cpp
    torch/norm_ops.cpp torch/row_norm.cpp torch/sparse.cpp torch/tensors.cpp torch/weight_norm.cpp
    ${eager})
  use_python(ridgeline_torch)
  target_include_directories(ridgeline_torch PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(ridgeline_torch SYSTEM PRIVATE ${torch_root}/include)
  # The stable ABI of PyTorch 2.10.
  target_compile_definitions(ridgeline_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_link_libraries(ridgeline_torch PRIVATE ${torch_root}/lib/libtorch_cpu.so)
else()
  message(WARNING "Skipping the PyTorch binding: it needs the headers of PyTorch 2.10 or later.")
endif()

find_python_package(jaxlib)
if(EXISTS "${jaxlib_root}/include/xla/ffi/api/ffi.h")
  ask_python(jaxlib_version "importlib.metadata.version('jaxlib')")
  add_binding(ridgeline_jax jax/call.cpp jax/handlers.cpp)
  target_include_directories(ridgeline_jax SYSTEM PRIVATE ${jaxlib_root}/include)
  target_compile_definitions(ridgeline_jax PRIVATE RIDGELINE_JAXLIB_VERSION="${jaxlib_version}")
else()
  message(WARNING "Skipping the JAX binding: it needs jaxlib's headers.")
endif()

# TensorFlow's C++ ABI differs between builds, so its binding ships as source.
install(DIRECTORY tensorflow ${PROJECT_SOURCE_DIR}/include/ridgeline DESTINATION ridgeline/_lib/source)
install(FILES activations.h DESTINATION ridgeline/_lib/source)
