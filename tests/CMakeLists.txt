# The folder to put in LD_LIBRARY_PATH for a run against the fake driver.
set(KVF_FAKE_CUDA_DIR ${PROJECT_BINARY_DIR}/fake_cuda)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  get_filename_component(part ${part} DIRECTORY)
  add_subdirectory(${part})
endforeach()

find_library(KVF_CMOCKA_LIBRARY cmocka)
find_path(KVF_CMOCKA_INCLUDE cmocka.h)
if(NOT KVF_CMOCKA_LIBRARY OR NOT KVF_CMOCKA_INCLUDE)
  message(STATUS "kvferry: no C tests (cmocka is missing)")
  return()
endif()

add_library(test_support STATIC support/buffer.c support/checks.c support/gate.c support/layout.c
                                support/model.c support/rig.c support/scenario.c)
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(test_support SYSTEM PUBLIC ${KVF_CMOCKA_INCLUDE})
target_link_libraries(test_support PUBLIC kvferry::kvferry_static ${KVF_CMOCKA_LIBRARY}
                                          Threads::Threads ${CMAKE_DL_LIBS})

# Builds test_<name>, and registers it once for each driver that follows: none, fake or gpu.
function(kvf_add_suite name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE test_support)
  foreach(driver ${ARGN})
    add_test(NAME ${name}.${driver} COMMAND test_${name})
    set_tests_properties(${name}.${driver} PROPERTIES LABELS ${driver} TIMEOUT 300)
    if(driver STREQUAL "fake")
      add_dependencies(test_${name} fake_cufile)
      set_tests_properties(${name}.fake PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${KVF_FAKE_CUDA_DIR})
    elseif(driver STREQUAL "gpu")
      set_tests_properties(${name}.gpu PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
    endif()
  endforeach()
endfunction()

kvf_add_suite(bad_input none)
kvf_add_suite(host none)
kvf_add_suite(routes fake gpu)
kvf_add_suite(streams fake gpu)
kvf_add_suite(pinning fake gpu)
kvf_add_suite(driver_faults fake)
