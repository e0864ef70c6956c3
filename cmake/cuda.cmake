# Adds the GPU code to ridgeline_objects, if there is a compiler for it.
include(CheckLanguage)
if(RIDGELINE_CUDA)
  check_language(CUDA)
endif()
if(NOT RIDGELINE_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(WARNING "Building for the CPU only: nvcc was not found, or RIDGELINE_CUDA is off.")
  target_compile_definitions(ridgeline_objects
    PUBLIC RIDGELINE_HAS_CUDA=0
    PRIVATE RIDGELINE_GPU_TARGETS="none: built without nvcc")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real 90-virtual)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 13 REQUIRED)

list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^(.+)-virtual$" "PTX \\1" OUTPUT_VARIABLE targets)
list(TRANSFORM targets REPLACE "^([0-9]+[a-z]?)(-real)?$" "sm_\\1")
list(JOIN targets " + " targets)

target_sources(ridgeline_objects PRIVATE
  src/cuda/copy.cu
  src/cuda/runtime.cu
  src/cuda/tensor_map.cu
  src/norm/cuda/bfloat16.cu
  src/norm/cuda/float16.cu
  src/norm/cuda/float32.cu
  src/norm/cuda/float64.cu
  src/norm/cuda/ranks.cu
  src/sparse/cuda/bfloat16.cu
  src/sparse/cuda/conversion.cu
  src/sparse/cuda/float16.cu
  src/sparse/cuda/float32.cu
  src/sparse/cuda/float8.cu
  src/sparse/cuda/int8.cu
  src/sparse/cuda/quantize.cu
  src/weight_norm/cuda/slices.cu)
set_target_properties(ridgeline_objects PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(ridgeline_objects
  PUBLIC RIDGELINE_HAS_CUDA=1
  PRIVATE RIDGELINE_GPU_TARGETS="${targets}")
target_compile_options(ridgeline_objects PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size>")
target_link_libraries(ridgeline_objects PUBLIC CUDA::cudart_static)
