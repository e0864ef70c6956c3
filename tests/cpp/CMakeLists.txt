include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  EXCLUDE_FROM_ALL
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(ridgeline_tests core_test.cpp norm_test.cpp plan_test.cpp
  sparse_plan_test.cpp sparse_test.cpp weight_norm_test.cpp)
target_link_libraries(ridgeline_tests PRIVATE ridgeline_objects GTest::gtest_main
  $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
add_test(NAME unit COMMAND ridgeline_tests)

add_subdirectory(simulator)

add_executable(norm_example ${PROJECT_SOURCE_DIR}/examples/norm.cpp)
target_link_libraries(norm_example PRIVATE ridgeline::ridgeline)
add_test(NAME example COMMAND norm_example)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^0.00 0.00 0.45 1.34 ")

add_executable(profile_example ${PROJECT_SOURCE_DIR}/examples/profile.cpp)
target_link_libraries(profile_example PRIVATE ridgeline::ridgeline)
add_test(NAME profile_example COMMAND profile_example)
set_tests_properties(profile_example PROPERTIES PASS_REGULAR_EXPRESSION " 3 .*profile.cpp:15")

# The profiler alone, under ThreadSanitizer, and with made-up launches in place of CUPTI's.
set(sources backward.cpp no_cupti.cpp profile.cpp recorder.cpp timeline.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/profiler/)
add_executable(profiler_tests ${sources} profiler_test.cpp)
target_include_directories(profiler_tests PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(profiler_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
if(NOT RIDGELINE_SANITIZE)  # they exclude each other
  target_compile_options(profiler_tests PRIVATE -fsanitize=thread -O1 -g)
  target_link_options(profiler_tests PRIVATE -fsanitize=thread)
endif()
add_test(NAME profiler COMMAND profiler_tests)
