// Programmatic dependent launch (PDL): a kernel starts while the one before it drains.
#pragma once

#include "common/plan.h"

namespace gemm_dispatch {

// The previous kernel may still be writing any operand, weights included, so a kernel must touch
// none before this. Only a decode step's second GEMM, which knows the kernel before it, reads some.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this or left. Call it only after the wait, so
// that at most two kernels ever overlap.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_previous_kernel() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

// A launch configuration for a kernel that calls wait_for_previous_kernel().
class Launch {
 public:
  Launch(const void* kernel, int threads, int shared_bytes = 0, int cluster = 1)
      : kernel_(kernel), threads_(threads), shared_bytes_(shared_bytes), cluster_(cluster) {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kernel), "loading a kernel");
    // Not the card's generation: older PTX runs on a newer card, and has no wait in it.
    overlaps_ = compiled.ptxVersion >= 90;
    if (shared_bytes == 0) return;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  }

  // How many clusters run at once. A block on its own is a cluster of one.
  int resident_clusters(int device) const {
    int count = 0;
    if (cluster_ > 1) {
      cudaLaunchAttribute attributes[2];
      const cudaLaunchConfig_t config = configure(1, nullptr, attributes);
      check(cudaOccupancyMaxActiveClusters(&count, kernel_, &config), "reading occupancy");
    } else {
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel_, threads_, shared_bytes_),
            "reading occupancy");
      count *= device_attribute(cudaDevAttrMultiProcessorCount, device);
    }
    if (count > 0) return count;
    throw std::runtime_error("this device has no room for a cluster of " +
                             std::to_string(cluster_) + " blocks");
  }

  template <class Params>
  void operator()(int clusters, cudaStream_t stream, const Params& params) const {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure(clusters, stream, attributes);
    void* argument = const_cast<Params*>(&params);
    check(cudaLaunchKernelExC(&config, kernel_, &argument), "launching a kernel");
  }

 private:
  cudaLaunchConfig_t configure(int clusters, cudaStream_t stream,
                               cudaLaunchAttribute (&attributes)[2]) const {
    unsigned count = 0;
    if (cluster_ > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {unsigned(cluster_), 1, 1};
    }
    if (overlaps_) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    return {dim3(clusters * cluster_),
            dim3(threads_),
            size_t(shared_bytes_),
            stream,
            attributes,
            count};
  }

  const void* kernel_;
  int threads_, shared_bytes_, cluster_;
  bool overlaps_;
};

}  // namespace gemm_dispatch
