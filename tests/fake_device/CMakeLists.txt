add_library(fake_device OBJECT control.c kernel.c memory.c stream.c)
target_include_directories(fake_device PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fake_device PUBLIC Threads::Threads)
set_target_properties(fake_device PROPERTIES C_VISIBILITY_PRESET hidden)
