#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace gemm_dispatch {

// Copies host counts to the device as kernel arguments. Unlike a memcpy, that neither waits for
// the stream nor leaves a captured graph pointing at host memory that is gone by the replay.
void upload_counts(const int64_t* host, int size, int64_t* device, cudaStream_t stream);

// Loads a kernel of the files that are built for every target, to show that the card runs them.
void load_common();

}  // namespace gemm_dispatch
