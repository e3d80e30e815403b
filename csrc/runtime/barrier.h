// OpenMP's own barrier costs a system call, and cannot span part of its threads.
#pragma once

#include <atomic>
#include <thread>

#include "kernels/simd.h"
#include "runtime/arguments.h"

namespace sdc {

class alignas(kAlignment) Barrier {
 public:
  void wait(int threads) {
    finish_uncached_stores();
    const unsigned round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == threads) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
      return;
    }
    for (int64_t spins = 0; round_.load(std::memory_order_acquire) == round; ++spins) {
      if (spins < kPatience) {
        relax();
      } else {
        std::this_thread::yield();
      }
    }
  }

 private:
  static constexpr int kPatience = 2000;
  std::atomic<int> arrived_{0};
  std::atomic<unsigned> round_{0};
};

}  // namespace sdc
