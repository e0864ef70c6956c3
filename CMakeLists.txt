cmake_minimum_required(VERSION 3.25.2)  # the first that knows C++20 for CUDA

file(STRINGS python/ridgeline/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(ridgeline VERSION ${version} LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "Ridgeline needs GCC 11 or later: name one in CXX and in CUDAHOSTCXX.")
endif()

option(RIDGELINE_CUDA "Build the GPU kernels if nvcc is found" ON)
option(RIDGELINE_PYTHON "Build the libraries of the Python package" OFF)
option(RIDGELINE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(RIDGELINE_SIMULATOR "With the tests, run the GPU kernels on the CPU" ON)
option(RIDGELINE_TESTS "Build the C++ tests" OFF)
option(RIDGELINE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${RIDGELINE_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(RIDGELINE_SANITIZE)
  # AddressSanitizer finds null pointers and overruns too, and UBSan's checks are slow to compile.
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=null,object-size
    -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  # The same checks as calls, which compile faster than inline code.
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=asan-instrumentation-with-call-threshold=0>")
  add_link_options(${sanitizers})
endif()

find_program(RIDGELINE_CCACHE ccache)
foreach(language CXX CUDA)
  if(RIDGELINE_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER
     AND NOT DEFINED ENV{CMAKE_${language}_COMPILER_LAUNCHER})
    set(CMAKE_${language}_COMPILER_LAUNCHER ${RIDGELINE_CCACHE})
  endif()
endforeach()

find_package(Threads REQUIRED)

# The tests link these objects directly, to reach the planner.
add_library(ridgeline_objects OBJECT
  src/core/gpu.cpp
  src/core/info.cpp
  src/core/layout.cpp
  src/core/staging.cpp
  src/core/trace.cpp
  src/cpu/copy.cpp
  src/cpu/isa.cpp
  src/cpu/stages.cpp
  src/frozen_norm/frozen_norm.cpp
  src/norm/cpu/plan.cpp
  src/norm/cpu/run.cpp
  src/norm/held_plan.cpp
  src/norm/norm.cpp
  src/norm/plan.cpp
  src/norm/problem.cpp
  src/norm/sync_norm.cpp
  src/norm/tuning.cpp
  src/norm/validate.cpp
  src/norm/validity.cpp
  src/profiler/backward.cpp
  src/profiler/profile.cpp
  src/profiler/recorder.cpp
  src/profiler/step_clock.cpp
  src/profiler/timeline.cpp
  src/row_norm/arrangement.cpp
  src/row_norm/plan.cpp
  src/row_norm/row_norm.cpp
  src/row_norm/validate.cpp
  src/sparse/conversion.cpp
  src/sparse/cpu/run.cpp
  src/sparse/plan.cpp
  src/sparse/product.cpp
  src/sparse/validate.cpp
  src/weight_norm/slices.cpp
  src/weight_norm/validate.cpp
  src/weight_norm/weight_norm.cpp)
target_include_directories(ridgeline_objects PUBLIC include src)
target_link_libraries(ridgeline_objects PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)
target_compile_definitions(ridgeline_objects PRIVATE RIDGELINE_VERSION="${PROJECT_VERSION}")
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)

# Only the headers are needed: the library is loaded at run time.
find_path(RIDGELINE_CUPTI_HEADERS cupti.h NO_DEFAULT_PATH
  HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/extras/CUPTI/include)
if(RIDGELINE_CUPTI_HEADERS)
  target_sources(ridgeline_objects PRIVATE src/profiler/cupti.cpp)
  set_source_files_properties(src/profiler/cupti.cpp PROPERTIES
    COMPILE_OPTIONS -isystem${RIDGELINE_CUPTI_HEADERS})
else()
  message(WARNING "The profiler will show no GPU time: cupti.h was not found.")
  target_sources(ridgeline_objects PRIVATE src/profiler/no_cupti.cpp)
endif()

add_library(ridgeline SHARED)
add_library(ridgeline::ridgeline ALIAS ridgeline)
target_link_libraries(ridgeline PRIVATE ridgeline_objects)
target_include_directories(ridgeline INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(ridgeline INTERFACE cxx_std_20)
# The CUDA runtime stays hidden, so it cannot clash with a framework's.
target_link_options(ridgeline PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

if(RIDGELINE_PYTHON)
  # Bindings lend their framework's threads, so the package loads no second OpenMP.
  add_subdirectory(bindings)
else()
  target_link_libraries(ridgeline PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
endif()
include(cmake/install.cmake)

if(RIDGELINE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
