// The part of DLPack's ABI that we use. Tensors cross in it, which spares us linking to libtorch.
#pragma once

#include <cstdint>

namespace sdc::dlpack {

// A capsule has this name until a framework takes over its tensor.
constexpr const char* kCapsuleName = "dltensor";

enum DeviceType : int32_t { kCpu = 1, kPinnedCpu = 3 };
enum TypeCode : uint8_t { kUnsigned = 1, kFloat = 2, kBfloat = 4 };

// DLManagedTensor, with its nested structs spelt out.
struct ManagedTensor {
  void* data;
  DeviceType device_type;
  int32_t device_index;
  int32_t dimensions;
  TypeCode type;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
  void* owner;
  void (*deleter)(ManagedTensor*);
};

}  // namespace sdc::dlpack
