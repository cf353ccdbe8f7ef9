# Writes to PTX the compute_80 code that nvcc left in PARTS, as PTX 8.0, the version of CUDA 12.0.
# nvcc stamps its own version on whatever it emits, and an older driver refuses that unread.

file(GLOB candidates ${PARTS}/*.ptx)
foreach(candidate ${candidates})
  file(READ ${candidate} text)
  if(text MATCHES "\n\\.version ([0-9.]+)\n\\.target sm_80\n")
    if(CMAKE_MATCH_1 VERSION_GREATER 8.0)
      string(REPLACE "\n.version ${CMAKE_MATCH_1}\n" "\n.version 8.0\n" text "${text}")
    endif()
    # A hint of PTX 8.3 that some bytes of a load are padding.
    string(REGEX REPLACE "\\.pragma \"used_bytes_mask [^\"]*\";" "" text "${text}")
    file(WRITE ${PARTS}/portable.ptx "${text}")
  endif()
endforeach()

# The assembler refuses whatever is newer than the declared version, as a driver would.
execute_process(COMMAND ${NVCC} -cubin -arch=sm_80 -Xptxas -O0 -o ${PARTS}/portable.cubin
                        ${PARTS}/portable.ptx RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "kvferry: the code of ${NVCC} would not load on a driver for CUDA 12.0")
endif()
file(RENAME ${PARTS}/portable.ptx ${PTX})
