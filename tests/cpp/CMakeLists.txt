include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  EXCLUDE_FROM_ALL
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(ridgeline_tests core_test.cpp norm_test.cpp plan_test.cpp
  sparse_plan_test.cpp sparse_test.cpp weight_norm_test.cpp)
target_link_libraries(ridgeline_tests PRIVATE ridgeline_objects GTest::gtest_main)
add_test(NAME unit COMMAND ridgeline_tests)

add_subdirectory(simulator)

add_executable(norm_example ${PROJECT_SOURCE_DIR}/examples/norm.cpp)
target_link_libraries(norm_example PRIVATE ridgeline::ridgeline)
add_test(NAME example COMMAND norm_example)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^0.00 0.00 0.45 1.34 ")
