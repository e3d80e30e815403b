// Reuses large buffers. Taking them fresh from the system costs a page fault every 4 kB, which
// would be much of a training step.
//
// Any thread may free a tensor, even after the interpreter has shut down, so nothing here touches
// Python.
#pragma once

#include <cstddef>
#include <list>
#include <mutex>

namespace sdc {

// Holds at most twice the bytes that were ever lent at once.
class BufferPool {
 public:
  struct Mapping {
    char* data;
    size_t capacity;
    size_t size;  // What its borrower asked for.
  };
  using Lease = std::list<Mapping>::iterator;

  // In bytes.
  struct PoolUsage {
    size_t lent = 0;
    size_t idle = 0;
    size_t peak = 0;  // The most that was lent at once since the last release.
  };

  // The process's one pool. It is never destroyed, since tensors may outlive static objects.
  static BufferPool& instance();

  // Page-aligned. Throws bad_alloc only after returning every spare page to the system.
  Lease take(size_t size);
  void give_back(Lease lease) noexcept;
  // Returns the idle buffers to the system.
  void release();
  PoolUsage usage();

 private:
  BufferPool();
  Lease best_idle_fit(size_t size);
  Lease add_idle(size_t size);
  void shrink_idle(size_t most);
  void trim_lent();

  std::mutex mutex_;
  std::list<Mapping> idle_;  // Longest idle first.
  std::list<Mapping> lent_;
  PoolUsage usage_;
};

}  // namespace sdc
