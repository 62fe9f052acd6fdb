#include "common/upload.h"

#include "common/gemm.h"
#include "common/loading.h"

namespace gemm_dispatch {
namespace {

constexpr int kPerLaunch = 512;

struct Values {
  int32_t at[kPerLaunch];
};

__global__ void upload_counts_kernel(Values values, int64_t* device) {
  device[threadIdx.x] = values.at[threadIdx.x];
}

}  // namespace

void upload_counts(const int64_t* host, int size, int64_t* device, cudaStream_t stream) {
  load_kernel(upload_counts_kernel);
  for (int first = 0; first < size; first += kPerLaunch) {
    const int count = lesser(kPerLaunch, size - first);
    Values values{};
    for (int i = 0; i < count; ++i) values.at[i] = static_cast<int32_t>(host[first + i]);
    upload_counts_kernel<<<1, count, 0, stream>>>(values, device + first);
    check(cudaGetLastError(), "uploading expert counts");
  }
}

void load_common() { load_kernel(upload_counts_kernel); }

}  // namespace gemm_dispatch
