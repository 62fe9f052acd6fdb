// Programmatic dependent launch (PDL): a kernel starts while the one before it drains.
#pragma once

#include <atomic>

#include "common/context.h"
#include "common/loading.h"
#include "common/plan.h"

namespace gemm_dispatch {

// The previous kernel may still be writing any operand, weights included, so a kernel must touch
// none before this. Only a layer's later kernels, which know those before them, read its inputs.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this or left. Call it only after the wait, so
// that at most two kernels overlap. The one exception is the quantiser beside a layer's sort.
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
    // Not the card's generation: older PTX runs on a newer card, and has no wait in it.
    overlaps_ = load_kernel(kernel).ptxVersion >= 90;
    if (shared_bytes == 0) return;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  }

  template <class Params>
  void operator()(int clusters, cudaStream_t stream, const Params& params) const {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure(clusters, stream, attributes);
    void* argument = const_cast<Params*>(&params);
    check(cudaLaunchKernelExC(&config, kernel_, &argument), "launching a kernel");
  }

 protected:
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

// For a kernel whose blocks stay until no tile is left.
class PersistentLaunch : public Launch {
 public:
  PersistentLaunch(const Launch& launch, int device)
      : Launch(launch), on_card_(card_multiprocessors(device)) {}

  // As many clusters as run at once on `stream`, up to `wanted`. A lone block is a cluster of one.
  int clusters(cudaStream_t stream, int64_t wanted) const {
    const int multiprocessors = multiprocessors_of(stream, on_card_);
    Residency known = last_.load(std::memory_order_relaxed);
    if (known.multiprocessors != multiprocessors) {
      known = {multiprocessors, resident_clusters(stream, multiprocessors)};
      last_.store(known, std::memory_order_relaxed);
    }
    return int(lesser<int64_t>(wanted, known.clusters));
  }

 private:
  struct alignas(8) Residency {
    int multiprocessors, clusters;
  };

  int resident_clusters(cudaStream_t stream, int multiprocessors) const {
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel_, threads_, shared_bytes_),
          "reading occupancy");
    int count = blocks * multiprocessors / cluster_;
    if (cluster_ > 1) {  // each must also fit in one part of the chip
      int fitting = 0;
      cudaLaunchAttribute attributes[2];
      const cudaLaunchConfig_t config = configure(1, stream, attributes);
      check(cudaOccupancyMaxActiveClusters(&fitting, kernel_, &config), "reading occupancy");
      count = lesser(count, fitting);
    }
    if (count > 0) return count;
    throw std::runtime_error("this device has no room for a cluster of " +
                             std::to_string(cluster_) + " blocks");
  }

  int on_card_;
  mutable std::atomic<Residency> last_{};
};

}  // namespace gemm_dispatch
