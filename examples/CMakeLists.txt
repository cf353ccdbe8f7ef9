add_executable(round_trip round_trip.c)
target_link_libraries(round_trip PRIVATE kvferry::kvferry_static)

add_test(NAME example_round_trip COMMAND round_trip round_trip.bin)
add_test(NAME example_round_trip_fake_driver COMMAND round_trip round_trip_fake_driver.bin)
set_tests_properties(
  example_round_trip_fake_driver
  PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/fake_cuda;KVF_FAKE_ABORT=1")
