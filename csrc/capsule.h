// Checked views of tensors that arrive as DLPack capsules, which spares us linking to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <stdexcept>
#include <string>

#include "tensor.h"

namespace sdc {

class Capsule {
 public:
  // None stands for an absent tensor.
  explicit Capsule(pybind11::object owner) : owner_(std::move(owner)) {
    if (owner_.is_none()) return;
    if (!PyCapsule_IsValid(owner_.ptr(), "dltensor"))
      throw pybind11::type_error("expected an unconsumed DLPack capsule");
    tensor_ = static_cast<const Header*>(PyCapsule_GetPointer(owner_.ptr(), "dltensor"));
  }

  bool present() const { return tensor_ != nullptr; }

  // A contiguous float32 tensor of exactly this many elements.
  float* floats(int64_t count, const char* name) const {
    require(present() && has_type(kFloat, 32), name, "must be a float32 tensor");
    require(dense_size(name) == count, name, "has the wrong size");
    return static_cast<float*>(address(count, alignof(float), name));
  }

  // A contiguous uint8 tensor of at least this many bytes.
  void* bytes(int64_t count, int alignment, const char* name) const {
    require(present() && has_type(kUnsigned, 8), name, "must be a uint8 tensor");
    require(dense_size(name) >= count, name, "is too small");
    return address(count, alignment, name);
  }

  Images images(std::array<int64_t, 4> shape, bool channels_last, const char* name) const {
    require(present() && (has_type(kFloat, 32) || has_type(kBfloat, 16)), name,
            "must be a float32 or bfloat16 tensor");
    require(tensor_->dimensions == 4 && std::equal(shape.begin(), shape.end(), tensor_->shape),
            name, "has the wrong shape");
    require(tensor_->strides, name, "must have strides");
    const int64_t* strides = tensor_->strides;
    int64_t dense = 1;
    for (int axis : {1, 3, 2, 0}) {
      require(!channels_last || shape[axis] == 1 || strides[axis] == dense, name,
              "must be dense and channels-last");
      dense *= shape[axis];
    }
    Images view{address(1, tensor_->bits / 8, name),
                tensor_->bits == 16,
                strides[0],
                strides[1],
                strides[2],
                strides[3]};
    // The stride of an axis of one element means nothing, so it is set to suit the kernels.
    if (shape[1] == 1) view.channel_stride = view.column_stride == 1 ? 0 : 1;
    if (shape[3] == 1) view.column_stride = view.channel_stride == 1 ? view.row_stride : 1;
    require(view.channel_stride == 1 || view.column_stride == 1, name,
            "must have adjacent channels or columns");
    return view;
  }

 private:
  // The start of DLPack's DLManagedTensor.
  struct Header {
    void* data;
    int32_t device_type, device_index, dimensions;
    uint8_t type, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
  };
  static constexpr int kUnsigned = 1, kFloat = 2, kBfloat = 4, kCpu = 1, kPinnedCpu = 3;

  static void require(bool holds, const char* name, const char* what) {
    if (!holds) throw std::invalid_argument(std::string(name) + " " + what);
  }

  bool has_type(int type, int bits) const {
    return tensor_->type == type && tensor_->bits == bits && tensor_->lanes == 1;
  }

  int64_t dense_size(const char* name) const {
    int64_t size = 1;
    for (int axis = tensor_->dimensions - 1; axis >= 0; size *= tensor_->shape[axis--]) {
      const bool follows =
          !tensor_->strides || tensor_->shape[axis] <= 1 || tensor_->strides[axis] == size;
      require(follows || size == 0, name, "must be contiguous");
    }
    return size;
  }

  void* address(int64_t count, int alignment, const char* name) const {
    if (count == 0) return nullptr;
    require(tensor_->device_type == kCpu || tensor_->device_type == kPinnedCpu, name,
            "must be on the CPU");
    require(tensor_->data, name, "has no storage");
    char* data = static_cast<char*>(tensor_->data) + tensor_->byte_offset;
    require(reinterpret_cast<uintptr_t>(data) % alignment == 0, name, "is not aligned");
    return data;
  }

  pybind11::object owner_;
  const Header* tensor_ = nullptr;
};

}  // namespace sdc
