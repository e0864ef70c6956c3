include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  EXCLUDE_FROM_ALL
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

set(CMAKE_UNITY_BUILD OFF)  # the tests' helpers share names
add_compile_options(-O1)  # they take longer to compile than to run
add_executable(ridgeline_tests core_test.cpp cpu_test.cpp norm_test.cpp plan_test.cpp
  row_norm_test.cpp sparse_plan_test.cpp sparse_test.cpp support_test.cpp sync_norm_test.cpp weight_norm_test.cpp)
target_link_libraries(ridgeline_tests PRIVATE ridgeline_objects GTest::gtest_main
  $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
add_test(NAME unit COMMAND ridgeline_tests)

# The narrower instruction sets: forced here, and chosen by emulated processors that have no more.
find_program(RIDGELINE_QEMU qemu-x86_64)
function(test_isa isa processor)
  add_test(NAME ${isa} COMMAND ridgeline_tests)
  set_tests_properties(${isa} PROPERTIES
    ENVIRONMENT "RIDGELINE_CPU_ISA=${isa};EXPECTED_ISA=${isa};CUDA_VISIBLE_DEVICES="
    SKIP_REGULAR_EXPRESSION "goes no further")
  if(RIDGELINE_QEMU AND NOT RIDGELINE_SANITIZE)
    add_test(NAME ${processor} COMMAND ${RIDGELINE_QEMU} -cpu ${processor} $<TARGET_FILE:ridgeline_tests>)
    set_tests_properties(${processor} PROPERTIES
      ENVIRONMENT "RIDGELINE_CPU_ISA=;EXPECTED_ISA=${isa};CUDA_VISIBLE_DEVICES=")
  endif()
endfunction()
if(TARGET ridgeline_avx2)
  test_isa(baseline qemu64)
  test_isa(avx2 Haswell)
endif()

if(RIDGELINE_SIMULATOR)
  add_subdirectory(simulator)
endif()

list(JOIN sanitizers " " flags)
add_test(NAME package COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
  -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples/cpp -DGENERATOR=${CMAKE_GENERATOR}
  -DCOMPILER=${CMAKE_CXX_COMPILER} -DFLAGS=${flags} -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)

# Only so that the linter and the compiler's warnings see them.
file(GLOB examples ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp)
add_library(examples OBJECT ${examples})
target_link_libraries(examples PRIVATE ridgeline::ridgeline)

# The profiler alone, under ThreadSanitizer, and with made-up launches in place of CUPTI's.
set(sources backward.cpp no_cupti.cpp profile.cpp recorder.cpp step_clock.cpp timeline.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/profiler/)
add_executable(profiler_tests ${sources} profiler_test.cpp)
target_include_directories(profiler_tests PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(profiler_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
# clang-tidy would read the sources a second time. It infers the command for the test's own file.
set_target_properties(profiler_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
if(NOT RIDGELINE_SANITIZE)  # they exclude each other
  target_compile_options(profiler_tests PRIVATE -fsanitize=thread -g)
  target_link_options(profiler_tests PRIVATE -fsanitize=thread)
endif()
add_test(NAME profiler COMMAND profiler_tests)
