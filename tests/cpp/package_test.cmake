# Installs the build in BUILD, then builds and runs a copy of the examples against that alone.
set(work ${BUILD}/package)
file(REMOVE_RECURSE ${work})
file(COPY ${EXAMPLES}/ DESTINATION ${work}/source)

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
  set(printed "${printed}" PARENT_SCOPE)
endfunction()

function(expect example pattern)
  run(${work}/build/${example})
  if(NOT printed MATCHES "${pattern}")
    message(FATAL_ERROR "${example} printed: ${printed}")
  endif()
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${work}/installed)
file(RENAME ${work}/installed ${work}/moved)
run(${CMAKE_COMMAND} -S ${work}/source -B ${work}/build -G ${GENERATOR}
  -DCMAKE_PREFIX_PATH=${work}/moved -DCMAKE_CXX_COMPILER=${COMPILER} "-DCMAKE_CXX_FLAGS=${FLAGS}")
run(${CMAKE_COMMAND} --build ${work}/build)

expect(norm "^0.00 0.00 0.45 1.34 ")
expect(profile " 3 .*profile.cpp:15")
expect(row_norm "^0.20 1.40 ")
expect(sparse "^7.00 2.00 ")
expect(weight_norm "^0.60 0.80 10.00 24.00 ")
