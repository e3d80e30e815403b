// Declares the types that Python hands over in such a way that the bindings can read them without
// spelling them out again.
#pragma once

#include <algorithm>
#include <string_view>

// An enum whose names Python compares with its own when it loads the module.
#define SDC_ENUM(Name, ...)        \
  enum class Name { __VA_ARGS__ }; \
  constexpr std::string_view member_names(Name) { return #__VA_ARGS__; }

// A struct's fields, from a list of FIELD(type, name). Each is read from the attribute of its name.
#define SDC_FIELDS(LIST)             \
  LIST(SDC_DECLARE_FIELD)            \
  template <class Visit>             \
  void for_each_field(Visit visit) { \
    LIST(SDC_VISIT_FIELD)            \
  }
#define SDC_DECLARE_FIELD(Type, name) Type name{};
#define SDC_VISIT_FIELD(Type, name) visit(#name, name);

namespace sdc {

template <class Enum>
constexpr int kMemberCount = int(std::ranges::count(member_names(Enum{}), ',')) + 1;

}  // namespace sdc
