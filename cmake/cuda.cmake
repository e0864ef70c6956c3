# Adds the GPU code to ridgeline_objects, if there is a compiler for it.
macro(build_for_cpu_only reason)
  message(WARNING "Building for the CPU only: ${reason}.")
  target_compile_definitions(ridgeline_objects
    PUBLIC RIDGELINE_HAS_CUDA=0
    PRIVATE RIDGELINE_GPU_TARGETS="none: built without nvcc")
endmacro()

if(NOT RIDGELINE_CUDA)
  build_for_cpu_only("RIDGELINE_CUDA is off")
  return()
endif()
# A compiler that was named must work. One that is merely found may be passed over.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  include(CheckLanguage)
  check_language(CUDA)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE about)
  string(REGEX MATCH "release ([0-9.]+)" about "${about}")
  if(NOT about OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    unset(CMAKE_CUDA_COMPILER CACHE)
    build_for_cpu_only("no working nvcc of CUDA 12.8 or later was found")
    return()
  endif()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "The cards to build for")
endif()
# CMake's own `all` would take twice as long, and leave out Hopper's own instructions.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^(all)?$")
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90a-real 100-real 120-real 120-virtual)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "Ridgeline needs CUDA 12.8 or later, and ${CMAKE_CUDA_COMPILER} is older.")
endif()

list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^(.+)-virtual$" "PTX \\1" OUTPUT_VARIABLE targets)
list(TRANSFORM targets REPLACE "^([0-9]+[a-z]?)(-real)?$" "sm_\\1")
list(JOIN targets " + " targets)
message(STATUS "Building GPU code for ${targets}, with CUDA ${CMAKE_CUDA_COMPILER_VERSION}")

# The longest first, so that no core waits for one at the end.
set(long_files
  src/norm/cuda/bfloat16_backward.cu
  src/norm/cuda/float16_backward.cu
  src/norm/cuda/float32_backward.cu
  src/sparse/cuda/int8.cu
  src/sparse/cuda/bfloat16.cu
  src/sparse/cuda/float16.cu
  src/norm/cuda/bfloat16_forward.cu
  src/norm/cuda/float16_forward.cu
  src/norm/cuda/float32_forward.cu
  src/norm/cuda/float64.cu
  src/sparse/cuda/float8.cu
  src/sparse/cuda/float32.cu)
set_source_files_properties(${long_files} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(ridgeline_objects PRIVATE
  ${long_files}
  src/row_norm/cuda/run.cu
  src/frozen_norm/gpu_kernels.cu
  src/weight_norm/cuda/slices.cu
  src/sparse/cuda/conversion.cu
  src/sparse/cuda/quantize.cu
  src/norm/cuda/each.cu
  src/cuda/copy.cu
  src/cuda/runtime.cu
  src/cuda/tensor_map.cu)
set_target_properties(ridgeline_objects PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(ridgeline_objects
  PUBLIC RIDGELINE_HAS_CUDA=1
  PRIVATE RIDGELINE_GPU_TARGETS="${targets}")
target_compile_options(ridgeline_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
list(LENGTH CMAKE_CUDA_ARCHITECTURES target_count)
if(target_count GREATER 1)  # the wheel needs it, and a build for one card saves the time
  target_compile_options(ridgeline_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>")
endif()
target_include_directories(ridgeline_objects SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
