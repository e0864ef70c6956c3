# The sparse kernels' own source, compiled for the CPU. The headers here hide those of the same name.
set(sources
  core/layout.cpp core/staging.cpp core/trace.cpp cpu/copy.cpp cpu/default_threads.cpp cpu/isa.cpp
  cpu/stages.cpp sparse/conversion.cpp sparse/cpu/run.cpp sparse/plan.cpp sparse/product.cpp
  sparse/validate.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)

add_library(simulated_host OBJECT ${sources} ../sparse_test.cpp)
target_include_directories(simulated_host PUBLIC . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(simulated_host PUBLIC RIDGELINE_HAS_CUDA=1 RIDGELINE_SIMULATED)
target_compile_options(simulated_host PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(simulated_host PUBLIC ${RIDGELINE_CPU_KERNELS} GTest::gtest_main)
# clang-tidy would read each of these a second time.
set_target_properties(simulated_host PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(simulated_tests kernels.cpp machine.cpp runtime.cpp)
target_link_libraries(simulated_tests PRIVATE simulated_host)
set(filter *cuda*)
if(RIDGELINE_SANITIZE)
  string(APPEND filter :-*ManyTiles*:*LongRows*:*SumsOfOneSign*)  # they would take minutes
  target_compile_options(simulated_tests PRIVATE -fno-sanitize-address-use-after-scope)  # as in cpu.cmake
endif()
add_test(NAME simulated COMMAND simulated_tests --gtest_filter=${filter})
