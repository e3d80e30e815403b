// Reads a schedule from Python's objects, by the declarations in plan/graph.h.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

#include "plan/graph.h"

namespace sdc {

// `name` is that of the field, for messages.
template <class Type>
Type read(pybind11::handle object, const char* name) {
  Type result{};
  if constexpr (std::is_arithmetic_v<Type>) {
    result = object.cast<Type>();
  } else if constexpr (std::is_enum_v<Type>) {
    const int number = object.cast<int>();
    if (number < 0 || number >= kMemberCount<Type>)
      throw std::invalid_argument(std::string("bad schedule: unknown ") + name);
    result = Type(number);
  } else if constexpr (requires { result.begin(); }) {
    for (pybind11::handle item : object)
      result.push_back(read<typename Type::value_type>(item, name));
  } else {
    result.for_each_field([&]<class Field>(const char* field_name, Field& field) {
      field = read<Field>(object.attr(field_name), field_name);
    });
  }
  return result;
}

// The names of each enum's members, in the order of their numbers.
inline pybind11::dict enum_members() {
  pybind11::dict members;
  members["OpKind"] = member_names(OpKind{});
  members["NormKind"] = member_names(NormKind{});
  members["Activation"] = member_names(Activation{});
  return members;
}

}  // namespace sdc
