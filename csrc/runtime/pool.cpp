#include "runtime/pool.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace sdc {
namespace {

// Null if the system refuses.
char* map_pages(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED)
    return nullptr;
  madvise(data, size, MADV_HUGEPAGE);  // It fails harmlessly on a kernel without huge pages.
  return static_cast<char*>(data);
}

size_t whole_pages(size_t size) {
  const size_t page = sysconf(_SC_PAGESIZE);
  return (size + page - 1) / page * page;
}

}  // namespace

BufferPool& BufferPool::instance() {
  static BufferPool* const pool = new BufferPool;
  return *pool;
}

BufferPool::BufferPool() {
  // A forked child must not inherit a lock that some other thread held.
  const auto lock = [] { instance().mutex_.lock(); };
  const auto unlock = [] { instance().mutex_.unlock(); };
  pthread_atfork(lock, unlock, unlock);
}

BufferPool::Lease BufferPool::take(size_t size) {
  const std::lock_guard lock(mutex_);
  Lease lease = best_idle_fit(size);
  if (lease == idle_.end())
    lease = add_idle(size);
  lease->size = size;
  lent_.splice(lent_.end(), idle_, lease);
  usage_.idle -= lease->capacity;
  usage_.lent += lease->capacity;
  usage_.peak = std::max(usage_.peak, usage_.lent);
  return lease;
}

void BufferPool::give_back(Lease lease) noexcept {
  const std::lock_guard lock(mutex_);
  idle_.splice(idle_.end(), lent_, lease);
  usage_.lent -= lease->capacity;
  usage_.idle += lease->capacity;
}

void BufferPool::release() {
  const std::lock_guard lock(mutex_);
  shrink_idle(0);
  usage_.peak = usage_.lent;
}

BufferPool::PoolUsage BufferPool::usage() {
  const std::lock_guard lock(mutex_);
  return usage_;
}

// The smallest that wastes at most half of itself. Of equals, the latest is likeliest to be cached.
BufferPool::Lease BufferPool::best_idle_fit(size_t size) {
  Lease best = idle_.end();
  for (Lease buffer = idle_.begin(); buffer != idle_.end(); ++buffer) {
    const size_t largest = best == idle_.end() ? 2 * size : best->capacity;
    if (size <= buffer->capacity && buffer->capacity <= largest)
      best = buffer;
  }
  return best;
}

BufferPool::Lease BufferPool::add_idle(size_t size) {
  const size_t lent = usage_.lent + size;
  shrink_idle(2 * std::max(usage_.peak, lent) - lent);
  // The entry comes first, so that no pages leak if there is no memory for it.
  std::list<Mapping> fresh(1);
  char* data = map_pages(size);
  if (!data) {
    shrink_idle(0);
    trim_lent();
    data = map_pages(size);
  }
  if (!data)
    throw std::bad_alloc();
  fresh.front() = {.data = data, .capacity = size, .size = size};
  idle_.splice(idle_.end(), fresh);
  usage_.idle += size;
  return std::prev(idle_.end());
}

void BufferPool::shrink_idle(size_t most) {
  while (usage_.idle > most) {
    const Mapping& oldest = idle_.front();
    munmap(oldest.data, oldest.capacity);
    usage_.idle -= oldest.capacity;
    idle_.pop_front();
  }
}

// Returns the pages that borrowers got beyond what they asked for.
void BufferPool::trim_lent() {
  for (Mapping& buffer : lent_) {
    const size_t needed = whole_pages(buffer.size);
    if (needed >= buffer.capacity)
      continue;
    munmap(buffer.data + needed, buffer.capacity - needed);
    usage_.lent -= buffer.capacity - needed;
    buffer.capacity = needed;
  }
}

}  // namespace sdc
