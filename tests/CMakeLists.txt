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

add_library(test_support STATIC support/ascend.c support/buffer.c support/checks.c support/gate.c
                                support/layout.c support/model.c support/rig.c support/scenario.c
                                support/ways.c)
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(test_support SYSTEM PUBLIC ${KVF_CMOCKA_INCLUDE})
target_link_libraries(test_support PUBLIC kvferry::kvferry_static ${KVF_CMOCKA_LIBRARY}
                                          Threads::Threads ${CMAKE_DL_LIBS})

# A folder that runs the real-driver suites on any machine: see run_on_gpu.
set(gpu_tests ${PROJECT_BINARY_DIR}/gpu_tests)
get_filename_component(cmocka_file ${KVF_CMOCKA_LIBRARY} REALPATH)
add_custom_target(
  gpu_tests
  COMMAND ${CMAKE_COMMAND} -E make_directory ${gpu_tests}
  COMMAND ${CMAKE_COMMAND} -E copy ${cmocka_file} ${gpu_tests}/libcmocka.so.0
  COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/run_on_gpu ${gpu_tests})

# Sanitizers are slow, so each gets fewer random cases, and others than the plain build.
if(KVF_SANITIZE MATCHES thread)
  set(chance KVF_TEST_SEED=3 KVF_TEST_ROUNDS=100)
elseif(KVF_SANITIZE)
  set(chance KVF_TEST_SEED=2 KVF_TEST_ROUNDS=200)
elseif(CMAKE_CROSSCOMPILING_EMULATOR)
  set(chance KVF_TEST_SEED=3 KVF_TEST_ROUNDS=100 KVF_TEST_QEMU=1)
endif()

function(kvf_skip name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${name}: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endfunction()

# The loader takes the first file of a name, so an empty one hides a machine's real driver.
file(WRITE ${PROJECT_BINARY_DIR}/no_driver/libcuda.so.1 "")

# Builds test_<name>, and registers it once for each driver that follows: none, fake or gpu.
# The library's calls to the functions after WRAP go to the suite's __wrap_ functions.
function(kvf_add_suite name)
  cmake_parse_arguments(suite "" "" "SOURCES;WRAP" ${ARGN})
  add_executable(test_${name} test_${name}.c ${suite_SOURCES})
  target_link_libraries(test_${name} PRIVATE test_support)
  foreach(function ${suite_WRAP})
    target_link_options(test_${name} PRIVATE LINKER:--wrap=${function})
  endforeach()
  foreach(driver ${suite_UNPARSED_ARGUMENTS})
    add_test(NAME ${name}.${driver} COMMAND test_${name})
    set_tests_properties(${name}.${driver} PROPERTIES LABELS ${driver} TIMEOUT 300
                                                      ENVIRONMENT "${chance}")
    if(driver STREQUAL "none")
      set_property(TEST ${name}.none APPEND PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/no_driver)
    elseif(driver STREQUAL "fake")
      add_dependencies(test_${name} fake_cufile)
      set_property(TEST ${name}.fake APPEND PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${KVF_FAKE_CUDA_DIR})
    elseif(driver STREQUAL "gpu")
      set_tests_properties(${name}.gpu PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
      add_dependencies(gpu_tests test_${name})
      add_custom_command(TARGET gpu_tests POST_BUILD COMMAND ${CMAKE_STRIP} --strip-debug -o
                         ${gpu_tests}/test_${name} $<TARGET_FILE:test_${name}>)
    endif()
  endforeach()
endfunction()

kvf_add_suite(bad_input none)
kvf_add_suite(host none)
kvf_add_suite(overlap none)
kvf_add_suite(codec none SOURCES codec/fuzz.c codec/samples.c)
kvf_add_suite(new_files none WRAP fsync fdatasync ftruncate64 pwritev64 fallocate64 fstatvfs64
              fsetxattr)
kvf_add_suite(shared_files none)
kvf_add_suite(plan none)
kvf_add_suite(layout none)
kvf_add_suite(routes fake gpu)
kvf_add_suite(streams fake gpu)
kvf_add_suite(progress fake gpu SOURCES store/support.c)
kvf_add_suite(limits fake gpu)
kvf_add_suite(pinning fake gpu WRAP fopen64 syscall)
kvf_add_suite(driver_faults fake)
kvf_add_suite(devices fake)
kvf_add_suite(interrupt fake)
kvf_add_suite(resources none WRAP fopen64 madvise)
kvf_add_suite(numa none WRAP fopen64 syscall)
kvf_add_suite(files fake gpu)
kvf_add_suite(packed fake gpu SOURCES codec/samples.c)
kvf_add_suite(extents fake gpu SOURCES codec/samples.c)
kvf_add_suite(cufile fake gpu)
set(allocators malloc calloc realloc aligned_alloc posix_memalign mmap64 munmap pthread_create)
kvf_add_suite(exhaustion fake SOURCES support/shortage.c WRAP ${allocators})
set(faulty_disk SOURCES support/disk.c WRAP preadv64 pwritev64 fdatasync fallocate64 open64 fcntl64
                close io_uring_queue_init io_uring_submit_and_wait)
kvf_add_suite(disk_faults fake gpu ${faulty_disk})
kvf_add_suite(write_back none ${faulty_disk})
kvf_add_suite(order none ${faulty_disk} kvf_footprint_meets)
kvf_add_suite(cache none SOURCES store/cache_checks.c store/cache_clients.c store/cache_fixture.c
              store/cache_model.c store/cache_tiers.c)
kvf_add_suite(cache_jobs none SOURCES store/cache_fixture.c)
kvf_add_suite(speed none)
kvf_add_suite(s3 none)
kvf_add_suite(store_input none SOURCES store/support.c store/fuzz.c WRAP malloc calloc preadv64)
set(daemon SOURCES store/daemon.c store/support.c)
kvf_add_suite(store_model none ${daemon})
kvf_add_suite(daemon_faults none ${daemon} store/relay.c)
kvf_add_suite(daemon_input none ${daemon})
kvf_add_suite(store_torn none SOURCES store/support.c WRAP pwritev64)
set(faulty_files SOURCES store/faulty_files.c store/shelf.c store/support.c WRAP preadv64 pwritev64
                 fdatasync fsync fstat64 fallocate64 ftruncate64 renameat flock)
kvf_add_suite(store_faults none ${faulty_files} getaddrinfo freeaddrinfo)
kvf_add_suite(store_streams fake gpu SOURCES store/support.c)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  kvf_skip(store_steps.none "its hundreds of forks take minutes under qemu")
  kvf_skip(soak.fake "its forks need madvise, which qemu ignores, and its epochs have time limits")
else()
  kvf_add_suite(store_steps none ${faulty_files})
  target_compile_definitions(test_store_steps PRIVATE KVF_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/python/store")
  kvf_add_suite(soak fake gpu SOURCES soak/relay.c store/support.c support/shortage.c
                WRAP ${allocators} preadv64 pwritev64)
endif()

# Runs the tests of a suite that match `filter` against fake_<fake>, one of the CANN runtimes.
# With no kernels every piece is a call, so there are fewer random cases.
function(kvf_run_on_ascend name suite fake filter)
  add_dependencies(test_${suite} fake_${fake})
  add_test(NAME ${name}.${fake} COMMAND test_${suite})
  set(environment KVF_TEST_ROUNDS=150 ${chance} KVF_TEST_ASCEND=$<TARGET_FILE:fake_${fake}> KVF_TEST_FILTER=${filter}
                  LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_${fake}>)
  set_tests_properties(${name}.${fake} PROPERTIES LABELS ascend TIMEOUT 300 ENVIRONMENT "${environment}")
endfunction()

kvf_add_suite(ascend WRAP uname)
kvf_run_on_ascend(ascend ascend ascend *)
kvf_run_on_ascend(ascend ascend ascend_old *)
kvf_run_on_ascend(streams streams ascend *)
kvf_run_on_ascend(progress progress ascend each_layer_*)
kvf_run_on_ascend(lost_device driver_faults ascend a_lost_device*)
if(NOT CMAKE_CROSSCOMPILING_EMULATOR) # slow there
  kvf_run_on_ascend(extents extents ascend *)
  kvf_run_on_ascend(failing_calls driver_faults ascend any_one_*)
endif()
# Slow where they are left out, and the tests above reach the same code of the back end.
if(NOT KVF_SANITIZE AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  kvf_run_on_ascend(routes routes ascend *)
  kvf_run_on_ascend(routes routes ascend_old random_*)
  kvf_run_on_ascend(files files ascend *)
endif()

function(kvf_forbid_calls name library calls)
  add_test(NAME ${name} COMMAND ${CMAKE_NM} --undefined-only $<TARGET_FILE:${library}>)
  set_tests_properties(${name} PROPERTIES LABELS none PASS_REGULAR_EXPRESSION " U dlopen"
                                          FAIL_REGULAR_EXPRESSION " U (${calls})[@\n]")
endfunction()

# The shared library also holds hiredis's reader, which asserts its own invariants.
set(calls "abort|_?exit|stdout|stderr|(__)?printf(_chk)?|puts|perror|f?chdir|signal|sigaction")
kvf_forbid_calls(library_never_prints_exits_or_aborts kvferry_static "${calls}|__assert_fail")
kvf_forbid_calls(nor_does_what_it_links kvferry "${calls}")
