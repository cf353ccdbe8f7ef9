# The command over a library that makes mistakes, to show that its verification can fail.
add_executable(kvferry_faulty faulty_copy.c $<TARGET_OBJECTS:kvferry_cli_objects>)
target_link_libraries(kvferry_faulty PRIVATE kvferry::kvferry_static Threads::Threads)
target_link_options(kvferry_faulty PRIVATE LINKER:--wrap=kvf_copy)
