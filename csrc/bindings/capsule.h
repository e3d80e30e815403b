// Checked views of tensors that arrive as DLPack capsules.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <stdexcept>
#include <string>

#include "bindings/dlpack.h"
#include "runtime/arguments.h"

namespace sdc {

// Each view throws, with the tensor's name, unless it suits the kernels.
class Capsule {
 public:
  // None stands for an absent tensor.
  explicit Capsule(pybind11::handle capsule)
      : owner_(pybind11::reinterpret_borrow<pybind11::object>(capsule)) {
    if (capsule.is_none())
      return;
    if (!PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName))
      throw pybind11::type_error("expected an unconsumed DLPack capsule");
    tensor_ = static_cast<const dlpack::ManagedTensor*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  }

  bool present() const { return tensor_ != nullptr; }

  // A contiguous float32 tensor of exactly this many elements.
  float* floats(int64_t count, const char* name) const {
    require(has_type(dlpack::kFloat, 32), name, "must be a float32 tensor");
    require(dense_size(name) == count, name, "has the wrong size");
    return count ? static_cast<float*>(address(alignof(float), name)) : nullptr;
  }

  // A contiguous, aligned uint8 tensor of at least this many bytes.
  void* bytes(int64_t count, const char* name) const {
    require(has_type(dlpack::kUnsigned, 8), name, "must be a uint8 tensor");
    require(dense_size(name) >= count, name, "is too small");
    return count ? address(kAlignment, name) : nullptr;
  }

  ImageTensor images(std::array<int64_t, 4> shape, bool channels_last, const char* name) const {
    require(has_type(dlpack::kFloat, 32) || has_type(dlpack::kBfloat, 16), name,
            "must be a float32 or bfloat16 tensor");
    require(tensor_->dimensions == 4 && std::equal(shape.begin(), shape.end(), tensor_->shape),
            name, "has the wrong shape");
    require(tensor_->strides, name, "must have strides");
    require(!channels_last || is_dense_channels_last(), name, "must be dense and channels-last");
    ImageTensor view{.data = address(tensor_->bits / 8, name),
                     .bfloat16 = tensor_->bits == 16,
                     .image_stride = tensor_->strides[0],
                     .channel_stride = tensor_->strides[1],
                     .row_stride = tensor_->strides[2],
                     .column_stride = tensor_->strides[3]};
    // The stride of an axis of one element means nothing, so it is set to suit the kernels.
    if (shape[1] == 1)
      view.channel_stride = view.column_stride == 1 ? 0 : 1;
    if (shape[3] == 1)
      view.column_stride = view.channel_stride == 1 ? view.row_stride : 1;
    require(view.channel_stride == 1 || view.column_stride == 1, name,
            "must have adjacent channels or columns");
    return view;
  }

 private:
  static void require(bool holds, const char* name, const char* what) {
    if (!holds)
      throw std::invalid_argument(std::string(name) + " " + what);
  }

  bool has_type(dlpack::TypeCode type, int bits) const {
    return present() && tensor_->type == type && tensor_->bits == bits && tensor_->lanes == 1;
  }

  bool is_dense_channels_last() const {
    int64_t size = 1;
    for (int axis : {1, 3, 2, 0}) {
      if (tensor_->shape[axis] > 1 && tensor_->strides[axis] != size)
        return false;
      size *= tensor_->shape[axis];
    }
    return true;
  }

  int64_t dense_size(const char* name) const {
    int64_t size = 1;
    for (int axis = tensor_->dimensions - 1; axis >= 0; --axis) {
      const bool follows =
          !tensor_->strides || tensor_->shape[axis] <= 1 || tensor_->strides[axis] == size;
      require(follows || size == 0, name, "must be contiguous");
      size *= tensor_->shape[axis];
    }
    return size;
  }

  void* address(int alignment, const char* name) const {
    require(tensor_->device_type == dlpack::kCpu || tensor_->device_type == dlpack::kPinnedCpu,
            name, "must be on the CPU");
    require(tensor_->data, name, "has no storage");
    char* data = static_cast<char*>(tensor_->data) + tensor_->byte_offset;
    require(reinterpret_cast<uintptr_t>(data) % alignment == 0, name, "is not aligned");
    return data;
  }

  pybind11::object owner_;
  const dlpack::ManagedTensor* tensor_ = nullptr;
};

// Holds a list of tensors for as long as kernels may use them. Frozen weights keep theirs.
class Capsules {
 public:
  explicit Capsules(const pybind11::iterable& capsules) {
    for (pybind11::handle capsule : capsules)
      items_.emplace_back(capsule);
  }

  // One of a list that must be `count` long.
  const Capsule& at(size_t index, size_t count, const char* name) const {
    if (items_.size() != count)
      throw std::invalid_argument(std::string("wrong number of ") + name + "s");
    return items_[index];
  }

 private:
  std::vector<Capsule> items_;
};

}  // namespace sdc
