// The module for what all instruction sets share: the CPU's features, and the pool of buffers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <numeric>

#include "bindings/dlpack.h"
#include "runtime/pool.h"

namespace py = pybind11;

namespace sdc {
namespace {

// Those that this CPU has, of the features that the build lists.
std::set<std::string> cpu_features() {
  std::set<std::string> found;
#define SDC_FEATURE(name)           \
  if (__builtin_cpu_supports(name)) \
    found.insert(name);
  SDC_FEATURES
  return found;
}

int64_t byte_count(const std::vector<int64_t>& shape, int bits) {
  if (bits != 8 && bits != 16 && bits != 32)
    throw py::value_error("bits must be 8, 16 or 32");
  int64_t bytes = bits / 8;
  for (int64_t size : shape) {
    if (size < 1)
      throw py::value_error("sizes must be positive");
    if (__builtin_mul_overflow(bytes, size, &bytes))
      throw std::bad_alloc();
  }
  return bytes;
}

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape, bool channels_last) {
  if (channels_last && shape.size() != 4)
    throw py::value_error("channels-last needs 4 sizes");
  std::vector<int> innermost_first(shape.size());
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  if (channels_last)
    innermost_first = {1, 3, 2, 0};
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (int axis : innermost_first) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

// Owns a lease until its tensor's deleter is called.
class PooledTensor {
 public:
  PooledTensor(const std::vector<int64_t>& shape, uint8_t type, uint8_t bits, bool channels_last)
      : shape_(shape),
        bytes_(byte_count(shape, bits)),
        strides_(dense_strides(shape, channels_last)),
        lease_(BufferPool::instance().take(bytes_)),
        tensor_{.data = lease_->data,
                .device_type = dlpack::kCpu,
                .device_index = 0,
                .dimensions = int(shape.size()),
                .type = dlpack::TypeCode(type),
                .bits = bits,
                .lanes = 1,
                .shape = shape_.data(),
                .strides = strides_.data(),
                .byte_offset = 0,
                .owner = this,
                .deleter = destroy} {}
  PooledTensor(const PooledTensor&) = delete;
  ~PooledTensor() { BufferPool::instance().give_back(lease_); }

  dlpack::ManagedTensor* tensor() { return &tensor_; }

 private:
  static void destroy(dlpack::ManagedTensor* tensor) {
    delete static_cast<PooledTensor*>(tensor->owner);
  }

  const std::vector<int64_t> shape_;
  const int64_t bytes_;
  const std::vector<int64_t> strides_;
  const BufferPool::Lease lease_;
  dlpack::ManagedTensor tensor_;
};

void free_unless_taken_over(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, dlpack::kCapsuleName))
    return;
  auto* tensor =
      static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule, dlpack::kCapsuleName));
  tensor->deleter(tensor);
}

py::capsule lend(const std::vector<int64_t>& shape, uint8_t type, uint8_t bits,
                 bool channels_last) {
  auto pooled = std::make_unique<PooledTensor>(shape, type, bits, channels_last);
  py::capsule capsule(pooled->tensor(), dlpack::kCapsuleName, free_unless_taken_over);
  pooled.release();
  return capsule;
}

std::tuple<size_t, size_t, size_t> pool_usage() {
  const BufferPool::PoolUsage usage = BufferPool::instance().usage();
  return {usage.lent, usage.idle, usage.peak};
}

}  // namespace
}  // namespace sdc

PYBIND11_MODULE(_host, module) {
  using namespace sdc;
  module.def("cpu_features", cpu_features);
  module.def("lend", lend);
  module.def("release", [] { BufferPool::instance().release(); });
  module.def("usage", pool_usage);
}
