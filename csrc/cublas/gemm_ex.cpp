// The basic path, which needs nothing that CoreX lacks.
#include <map>
#include <mutex>

#include "common/loading.h"
#include "common/row_tiles.h"
#include "cublas/column_major.h"
#include "cublas/cublas_gemm.h"
#include "cublas/finish.h"

namespace gemm_dispatch::cublas {
namespace {

#ifdef GD_MODERN_CUBLAS
using ComputeType = cublasComputeType_t;
constexpr ComputeType kComputeType = CUBLAS_COMPUTE_32F;
#else
using ComputeType = cudaDataType;
constexpr ComputeType kComputeType = CUDA_R_32F;
#endif

constexpr int kMaxBatch = 65535;  // kernels put the batch on a grid's z axis
constexpr int64_t kMaxStagedSums = 4 << 20;

// The headers overload these two names, so their types are spelt out.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int, ComputeType,
                              cublasGemmAlgo_t);
using GemmStridedBatchedEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t,
                                            int, int, int, const void*, const void*, cudaDataType,
                                            int, long long, const void*, cudaDataType, int,
                                            long long, const void*, void*, cudaDataType, int,
                                            long long, int, ComputeType, cublasGemmAlgo_t);

struct Api {
  GD_CUBLAS_FUNCTION(cublasCreate_v2);
  GD_CUBLAS_FUNCTION(cublasSetStream_v2);
#ifdef GD_MODERN_CUBLAS
  GD_CUBLAS_FUNCTION(cublasSetMathMode);
  GD_CUBLAS_FUNCTION(cublasSetWorkspace_v2);
#endif
  GemmEx* gemm = reinterpret_cast<GemmEx*>(find_symbol("cublasGemmEx"));
  GemmStridedBatchedEx* batched_gemm =
      reinterpret_cast<GemmStridedBatchedEx*>(find_symbol("cublasGemmStridedBatchedEx"));
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

// A handle remembers its stream and workspace, so a launch borrows one for itself alone. Handles
// are never destroyed: that would synchronise the device.
class BorrowedHandle {
 public:
  explicit BorrowedHandle(int device) : device_(device), handle_(take_idle(device)) {
    if (handle_) return;
    require_room_to_load("starting cuBLAS");
    check_status(api().cublasCreate_v2(&handle_), "cublasCreate");
#ifdef GD_MODERN_CUBLAS
    // Apart from this flag it is the default mode, which has no TF32.
    check_status(api().cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
                 "cublasSetMathMode");
#endif
  }

  ~BorrowedHandle() {
    const std::lock_guard lock(mutex_);
    idle_[device_].push_back(handle_);
  }

  BorrowedHandle(const BorrowedHandle&) = delete;
  operator cublasHandle_t() const { return handle_; }

 private:
  static cublasHandle_t take_idle(int device) {
    const std::lock_guard lock(mutex_);
    std::vector<cublasHandle_t>& idle = idle_[device];
    if (idle.empty()) return nullptr;
    const cublasHandle_t handle = idle.back();
    idle.pop_back();
    return handle;
  }

  static inline std::mutex mutex_;
  static inline std::map<int, std::vector<cublasHandle_t>> idle_;
  int device_;
  cublasHandle_t handle_;
};

class GemmExPlan final : public Plan {
 public:
  explicit GemmExPlan(const GemmShape& shape) : shape_(shape), product_(shape) {
    batch_step_ = shape.grouping == Grouping::kUniform ? lesser(shape.groups, kMaxBatch) : 1;
    row_step_ = shape.rows;
    if (!shape.has_bias) return;
    const int staged_rows = int(greater<int64_t>(kMaxStagedSums / shape.n, 1));
    row_step_ = lesser(row_step_, staged_rows);
    batch_step_ = lesser(batch_step_, staged_rows / row_step_);
    product_.out = {int64_t(row_step_) * shape.n, shape.n, 1};
    // Rounded up, so that the workspace behind it is aligned as cuBLAS wants.
    staged_bytes_ = ceil_div<size_t>(batch_step_ * product_.out.group * sizeof(float), 256) * 256;
  }

  size_t scratch_bytes() const override { return staged_bytes_ + workspace_bytes(); }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const RelaxedCapture relaxed;
    const BorrowedHandle handle(shape_.device);
    check_status(api().cublasSetStream_v2(handle, stream), "cublasSetStream");
#ifdef GD_MODERN_CUBLAS
    // Second, because setting the stream resets the workspace.
    char* workspace = static_cast<char*>(operands.scratch) + staged_bytes_;
    check_status(api().cublasSetWorkspace_v2(handle, workspace, workspace_bytes()),
                 "cublasSetWorkspace");
#endif

    if (shape_.grouping == Grouping::kUniform) {
      for (int left = shape_.groups; left > 0; left -= batch_step_) {
        multiply(handle, starting_at(operands, shape_.groups - left, 0), lesser(left, batch_step_),
                 shape_.rows, stream);
      }
      return;
    }
    const Groups groups = Groups::of(shape_, operands.counts);
    int start = 0;
    for (int group = 0; group < groups.size; ++group) {
      const int rows = groups.advance(start, groups.entry(group)) - start;
      if (rows > 0) multiply(handle, starting_at(operands, group, start), 1, rows, stream);
      start += rows;
    }
    if (start < shape_.rows) {
      finish(shape_, 1, shape_.rows - start, nullptr, nullptr, starting_at(operands, 0, start).out,
             stream);
    }
  }

 private:
  size_t workspace_bytes() const {
#ifdef GD_MODERN_CUBLAS
    return workspace_limit(shape_);
#else
    return 0;
#endif
  }

  GemmOperands starting_at(GemmOperands operands, int group, int row) const {
    const int64_t size = size_of(shape_.dtype);
    operands.x = static_cast<const char*>(operands.x) + size * shape_.x.at(group, row, 0);
    operands.w = static_cast<const char*>(operands.w) + size * shape_.w.at(group, 0, 0);
    operands.bias = static_cast<const char*>(operands.bias) + size * shape_.bias.at(group, 0, 0);
    operands.out = static_cast<char*>(operands.out) + size * shape_.out.at(group, row, 0);
    return operands;
  }

  // Passing the bias as C will not do: some of cuBLAS's kernels round the product before they add
  // it. So a product with a bias is staged in fp32, a bounded piece at a time.
  void multiply(cublasHandle_t handle, const GemmOperands& operands, int batch, int rows,
                cudaStream_t stream) const {
    if (shape_.k == 0)
      return finish(shape_, batch, rows, nullptr, shape_.has_bias ? operands.bias : nullptr,
                    operands.out, stream);
    if (!shape_.has_bias) return product(handle, operands, batch, rows, operands.out);
    auto* sums = static_cast<float*>(operands.scratch);
    for (int left = rows; left > 0; left -= row_step_) {
      const GemmOperands piece = starting_at(operands, 0, rows - left);
      product(handle, piece, batch, lesser(left, row_step_), sums);
      finish(shape_, batch, lesser(left, row_step_), sums, piece.bias, piece.out, stream);
    }
  }

  void product(cublasHandle_t handle, const GemmOperands& operands, int batch, int rows,
               void* c) const {
    const ColumnMajorGemm gemm(product_, rows);
    const cudaDataType c_type = shape_.has_bias ? CUDA_R_32F : gemm.type;
    const void* a = gemm.a_is_w ? operands.w : operands.x;
    const void* b = gemm.a_is_w ? operands.x : operands.w;
    const float alpha = 1, beta = 0;
    if (batch == 1) {
      check_status(api().gemm(handle, gemm.op_a, gemm.op_b, gemm.m, gemm.n, gemm.k, &alpha, a,
                              gemm.type, gemm.a.leading, b, gemm.type, gemm.b.leading, &beta, c,
                              c_type, gemm.c.leading, kComputeType, CUBLAS_GEMM_DEFAULT),
                   "cublasGemmEx");
    } else {
      check_status(
          api().batched_gemm(handle, gemm.op_a, gemm.op_b, gemm.m, gemm.n, gemm.k, &alpha, a,
                             gemm.type, gemm.a.leading, gemm.a.batch_stride, b, gemm.type,
                             gemm.b.leading, gemm.b.batch_stride, &beta, c, c_type, gemm.c.leading,
                             gemm.c.batch_stride, batch, kComputeType, CUBLAS_GEMM_DEFAULT),
          "cublasGemmStridedBatchedEx");
    }
  }

  GemmShape shape_, product_;  // the same, but for where cuBLAS writes
  int batch_step_, row_step_;
  size_t staged_bytes_ = 0;
};

}  // namespace

std::string why_missing() {
  try {
    api();
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::unique_ptr<Plan> plan(const GemmShape& shape) { return std::make_unique<GemmExPlan>(shape); }

}  // namespace gemm_dispatch::cublas
