add_executable(round_trip round_trip.c)
target_link_libraries(round_trip PRIVATE kvferry::kvferry_static)

add_test(NAME example_round_trip COMMAND round_trip round_trip.bin)
add_test(NAME example_round_trip_fake_driver COMMAND round_trip round_trip_fake_driver.bin)
set_tests_properties(
  example_round_trip_fake_driver
  PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/fake_cuda;KVF_FAKE_ABORT=1")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(STATUS "kvferry: no TensorRT-LLM example (a C++ compiler is missing)")
  return()
endif()
enable_language(CXX)
get_directory_property(options COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX "-prototypes$") # warnings for C alone
add_executable(trtllm_copies trtllm_copies.cpp)
target_link_libraries(trtllm_copies PRIVATE kvferry::kvferry_static)
set_target_properties(trtllm_copies PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS "${options}")

add_test(NAME example_trtllm_copies COMMAND trtllm_copies trtllm_copies.bin)
add_test(NAME example_trtllm_copies_fake_driver COMMAND trtllm_copies trtllm_copies_fake_driver.bin)
set_tests_properties(
  example_trtllm_copies_fake_driver
  PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/fake_cuda;KVF_FAKE_ABORT=1")
