# The GPU kernels' own source, compiled for the CPU. The headers here hide those of the same name.
set(sources
  core/gpu.cpp core/layout.cpp core/staging.cpp core/trace.cpp cpu/copy.cpp cpu/default_threads.cpp
  cpu/isa.cpp cpu/stages.cpp sparse/conversion.cpp sparse/cpu/run.cpp sparse/plan.cpp
  sparse/product.cpp sparse/validate.cpp)
set(tests ../sparse_test.cpp)
set(kernels sparse_kernels.cpp)
# Sanitized, the norms and the longest products would take minutes.
if(RIDGELINE_SANITIZE)
  set(skipped *ManyTiles*:*LongRows*:*SumsOfOneSign*)
else()
  list(APPEND sources norm/cpu/plan.cpp norm/cpu/run.cpp norm/held_plan.cpp norm/norm.cpp norm/plan.cpp
    norm/problem.cpp norm/sync_norm.cpp norm/tuning.cpp norm/validate.cpp norm/validity.cpp)
  list(APPEND tests ../norm_test.cpp ../sync_norm_test.cpp)
  list(APPEND kernels norm_kernels.cpp)
  add_test(NAME simulated_norms COMMAND simulated_tests --gtest_filter=*Norm*cuda*:-*BFloat16*)
endif()
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)

add_library(simulated_host OBJECT ${sources} ${tests})
target_include_directories(simulated_host PUBLIC . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(simulated_host PUBLIC RIDGELINE_HAS_CUDA=1 RIDGELINE_SIMULATED)
target_compile_options(simulated_host PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(simulated_host PUBLIC ${RIDGELINE_CPU_KERNELS} GTest::gtest_main)
# clang-tidy would read each of these a second time.
set_target_properties(simulated_host PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${tests} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(simulated_tests fiber.cpp machine.cpp runtime.cpp ${kernels})
target_link_libraries(simulated_tests PRIVATE simulated_host)
# Hundreds of kernels, each of which runs for a moment. They compare `threadIdx.x` with ints.
set_source_files_properties(norm_kernels.cpp PROPERTIES COMPILE_OPTIONS "-Og;-Wno-sign-compare")
if(RIDGELINE_SANITIZE)
  target_compile_options(simulated_tests PRIVATE -fno-sanitize-address-use-after-scope)  # as in cpu.cmake
endif()
add_test(NAME simulated_sparse COMMAND simulated_tests --gtest_filter=*Sparse*cuda*:-${skipped})
