// The grid of shim.h. Kernel threads run one after another, and each that has to wait for the
// others keeps a real thread while it does.
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../../csrc/cuda/kernels.h"

thread_local ShimIndex threadIdx, blockIdx;

namespace shim {
namespace {

void require(bool condition, const char* complaint) {
  if (condition) return;
  fprintf(stderr, "CUDA shim: %s (block %u, thread %u)\n", complaint, blockIdx.x, threadIdx.x);
  abort();
}

struct Meeting {
  std::vector<double> values;
  int arrived = 0;
  std::condition_variable complete;
};

// Never destroyed: idle workers still wait on it at exit.
struct Grid {
  std::mutex mutex;
  std::condition_variable wanted, block_done;
  const std::function<void()>* kernel = nullptr;
  uint32_t block = 0;
  int threads = 0, started = 0, finished = 0, vacancies = 0, idle = 0;
  std::map<int, std::shared_ptr<Meeting>> meetings;
  std::unordered_map<uintptr_t, uint64_t> writers;
  size_t bytes_written = 0;
}& grid = *new Grid;

thread_local bool in_kernel = false;
thread_local std::shared_ptr<Meeting> last_meeting;

void run_threads(std::unique_lock<std::mutex>& lock) {
  while (grid.started < grid.threads) {
    blockIdx.x = grid.block;
    threadIdx.x = grid.started++;
    lock.unlock();
    in_kernel = true;
    (*grid.kernel)();
    in_kernel = false;
    lock.lock();
    if (++grid.finished == grid.threads) grid.block_done.notify_one();
  }
}

void recruit_worker() {
  if (++grid.vacancies <= grid.idle) return grid.wanted.notify_one();
  ++grid.idle;
  std::thread([] {
    std::unique_lock lock(grid.mutex);
    for (;; ++grid.idle) {
      grid.wanted.wait(lock, [] { return grid.vacancies > 0; });
      --grid.vacancies, --grid.idle;
      run_threads(lock);
    }
  }).detach();
}

// Called for every store that the sanitizer checks.
void note_store(uintptr_t address, size_t size) {
  const auto stack = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  if (!in_kernel || (address >= stack && address < stack + (1 << 15))) return;
  in_kernel = false;
  {
    const std::lock_guard lock(grid.mutex);
    const uint64_t writer = uint64_t(blockIdx.x) << 32 | threadIdx.x;
    for (size_t i = 0; i < size; ++i) {
      require(grid.writers.emplace(address + i, writer).first->second == writer,
              "a byte has two writers");
    }
  }
  in_kernel = true;
}

}  // namespace

void run_grid(int64_t blocks, int threads, const std::function<void()>& kernel) {
  require(blocks > 0 && blocks < int64_t(1) << 31 && threads % 32 == 0 && threads <= 1024,
          "no GPU accepts this grid");
  std::unique_lock lock(grid.mutex);
  grid.kernel = &kernel;
  grid.threads = threads;
  grid.writers = {};
  for (grid.block = 0; grid.block < blocks; ++grid.block) {
    grid.started = grid.finished = 0;
    run_threads(lock);
    grid.block_done.wait(lock, [] { return grid.finished == grid.threads; });
  }
  grid.bytes_written = grid.writers.size();
}

const double* exchange(const double* values, int count, bool whole_block, int most_threads) {
  in_kernel = false;
  std::unique_lock lock(grid.mutex);
  require(grid.threads <= most_threads, "the block outgrows its shared memory");
  const int place = whole_block ? -1 : threadIdx.x / 32, expected = whole_block ? grid.threads : 32;
  std::shared_ptr<Meeting>& open = grid.meetings[place];
  if (!open) open = std::make_shared<Meeting>();
  Meeting& meeting = *(last_meeting = open);
  meeting.values.resize(grid.threads * count);
  std::copy_n(values, count, meeting.values.begin() + threadIdx.x * count);
  if (++meeting.arrived == expected) {
    open.reset();
    meeting.complete.notify_all();
  } else {
    if (grid.started < grid.threads) recruit_worker();
    const auto all_here = [&] { return meeting.arrived == expected; };
    require(meeting.complete.wait_for(lock, std::chrono::seconds(120), all_here),
            "some threads skipped a reduction");
  }
  in_kernel = true;
  return meeting.values.data();
}

}  // namespace shim

extern "C" {

const fused_act::Kernels* kernels() { return &fused_act::cuda::kernels(); }

// By the last launch.
size_t bytes_written() { return shim::grid.bytes_written; }

#define WRAP_STORE(size)                              \
  void __real___asan_store##size(uintptr_t);          \
  void __wrap___asan_store##size(uintptr_t address) { \
    __real___asan_store##size(address);               \
    shim::note_store(address, size);                  \
  }
WRAP_STORE(1)
WRAP_STORE(2)
WRAP_STORE(4)
WRAP_STORE(8)
WRAP_STORE(16)

void __real___asan_storeN(uintptr_t, size_t);
void __wrap___asan_storeN(uintptr_t address, size_t size) {
  __real___asan_storeN(address, size);
  shim::note_store(address, size);
}
}
