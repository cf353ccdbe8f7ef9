file(GLOB codec ${PROJECT_SOURCE_DIR}/src/codec/*.c)
add_library(fake_device OBJECT control.c kernel.c memory.c stream.c ${codec})
target_include_directories(fake_device PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fake_device PUBLIC Threads::Threads)
set_target_properties(fake_device PROPERTIES C_VISIBILITY_PRESET hidden)
# GCC 12's LeakSanitizer misjudges the bounds of a loaded library's dynamic TLS, and then crashes.
if(KVF_SANITIZE)
  target_compile_options(fake_device PUBLIC -ftls-model=initial-exec)
endif()
