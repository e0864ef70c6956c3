# Plain shared libraries, none tied to a Python version. They find the core beside them.
function(add_binding name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE ridgeline)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${name} DESTINATION ridgeline/_lib)
endfunction()

install(TARGETS ridgeline DESTINATION ridgeline/_lib)
add_binding(ridgeline_python python/info.cpp)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
add_binding(ridgeline_profiler python/profiler.cpp python/tracer.cpp)
target_include_directories(ridgeline_profiler PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ridgeline_profiler PRIVATE Python::Module ${CMAKE_DL_LIBS})
# The stable ABI of Python 3.11.
target_compile_definitions(ridgeline_profiler PRIVATE Py_LIMITED_API=0x030b0000)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${torch_root}/include/torch/csrc/stable/c/shim.h")
  add_binding(ridgeline_torch torch/norm.cpp torch/sparse.cpp torch/tensors.cpp torch/weight_norm.cpp)
  target_include_directories(ridgeline_torch SYSTEM PRIVATE ${torch_root}/include)
  # The stable ABI of PyTorch 2.10.
  target_compile_definitions(ridgeline_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_link_libraries(ridgeline_torch PRIVATE ${torch_root}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
else()
  message(WARNING "Skipping the PyTorch binding: it needs the headers of PyTorch 2.10 or later.")
endif()
