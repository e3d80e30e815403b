// Spreads the prefetches for the next patch over the gemms of this one. A 1x1 conv's backward walks
// too many planes at once for the hardware to follow, and its copying passes have no arithmetic to
// hide a miss.
#pragma once

#include <span>

#include "runtime/worker.h"

namespace sdc {

class Upcoming {
 public:
  // Some planes, and the position from which to fetch as many vectors as this patch has.
  struct Share {
    std::span<const Vec* const> planes;
    int64_t position = 0;
  };

  explicit Upcoming(const Vec** table) : table_(table) {}

  void add(Rows planes, int count) {
    for (int i = 0; i < count; ++i)
      table_[size_++] = planes[i];
  }

  // `work` is the number of multiply-adds for each pixel of this patch.
  void start(Range patch, bool is_last, int64_t work) {
    position_ = patch.end;
    taken_ = is_last ? size_ : 0;
    work_ = work;
  }

  // The planes that fall to so much of the work.
  Share take(int64_t work, int most) {
    const int left = size_ - taken_;
    const int64_t due = work < work_ ? ceil_div(left * work, work_) : left;
    const size_t count = std::min<int64_t>(due, most);
    work_ -= work;
    taken_ += int(count);
    return {.planes = {table_ + taken_ - count, count}, .position = position_};
  }

 private:
  const Vec** table_;
  int size_ = 0;
  int taken_ = 0;
  int64_t position_ = 0;
  int64_t work_ = 0;
};

}  // namespace sdc
