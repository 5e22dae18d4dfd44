// Arranges softmax lines as the rows or the columns that the loops take.
#include <c10/util/SmallBuffer.h>

#include <algorithm>

#include "kernels.h"
#include "parallel.h"

namespace fused_act::cpu {
namespace {

constexpr int64_t kElementsPerThread = 8192;
constexpr int64_t kCachedElements = 32768;

template <class T>
class SoftmaxRunner {
  using Scratch = c10::SmallBuffer<Wide<T>, 4096>;

 public:
  SoftmaxRunner(const SoftmaxLaunch& launch, const Loops& loops)
      : launch_(launch), loops_(loops), length_(launch.length), inner_(launch.inner) {}

  void run() const {
    if (inner_ >= kShortestSoftmaxRun) return run_columns();
    if (inner_ == 1 && length_ >= kShortestSoftmaxRun) return run_rows();
    run_gathered();
  }

 private:
  void run_rows() const {
    const SoftmaxLoop loop = loops_.softmax(launch_, true);
    parallel_for(launch_.outer, grain(1), [&](int64_t begin, int64_t end) {
      Scratch scratch(sizeof(T) == 2 ? scratch_size(1) : 0);
      loop(in_place(begin * length_, end - begin, length_, scratch));
    });
  }

  void run_columns() const {
    const SoftmaxLoop loop = loops_.softmax(launch_, false);
    const int64_t packs = inner_ / kShortestSoftmaxRun;
    // The last block also takes the columns that fill no pack, so the others leave room for them.
    const int64_t block_packs = std::clamp<int64_t>(kCachedElements / length_ / kShortestSoftmaxRun,
                                                    2, kWidestSoftmaxRun / kShortestSoftmaxRun - 1);
    const int64_t blocks = ceil_div(packs, block_packs);
    const int64_t width = ceil_div(packs, blocks) * kShortestSoftmaxRun;
    parallel_for(launch_.outer * blocks, grain(width), [&](int64_t begin, int64_t end) {
      Scratch scratch(scratch_size(width + kShortestSoftmaxRun));
      const bool transposes = launch_.input_is_transposed || launch_.grad_is_transposed;
      c10::SmallBuffer<T, 64> copies(transposes * 3 * length_ * (width + kShortestSoftmaxRun));
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task % blocks * width;
        const int64_t lines = task % blocks + 1 == blocks ? inner_ - column : width;
        const int64_t start = task / blocks * length_ * inner_;
        if (transposes) {
          run_copied_columns(loop, start, column, lines, copies.data(), scratch);
        } else {
          loop(in_place(start + column, lines, inner_, scratch));
        }
      }
    });
  }

  // The block is turned in the cache, which spares a contiguous copy of the whole tensor.
  void run_copied_columns(SoftmaxLoop loop, int64_t start, int64_t column, int64_t lines, T* input,
                          Scratch& scratch) const {
    T *output = input + lines * length_, *grad = output + lines * length_;
    const auto copy = [&](const void* operand, bool is_transposed, T* to) {
      const T* from = static_cast<const T*>(operand) + start;
      if (is_transposed) return transpose(from + column * length_, lines, to);
      for (int64_t i = 0; i < length_; ++i)
        std::copy_n(from + i * inner_ + column, lines, to + i * lines);
    };
    copy(launch_.input, launch_.input_is_transposed, input);
    if (launch_.grad) copy(launch_.grad, launch_.grad_is_transposed, grad);
    loop({input, grad, output, lines, length_, lines, scratch.data(), launch_.sign});
    T* const result = static_cast<T*>(launch_.output) + start + column;
    for (int64_t i = 0; i < length_; ++i)
      std::copy_n(output + i * lines, lines, result + i * inner_);
  }

  // The last band of lines is moved back to end with the block.
  void transpose(const T* from, int64_t lines, T* to) const {
    constexpr int kBand = 8;
    const int64_t length = length_;
    for (int64_t next = 0; next < lines; next += kBand) {
      const int64_t first = std::min(next, lines - kBand);
      for (int64_t i = 0; i < length; ++i) {
        T band[kBand];
        FA_UNROLL
        for (int line = 0; line < kBand; ++line) band[line] = from[(first + line) * length + i];
        std::copy_n(band, kBand, to + i * lines + first);
      }
    }
  }

  // No direction has a vector's worth of contiguous elements, so lines are copied until one does.
  void run_gathered() const {
    const bool as_rows = length_ > 4 * kShortestSoftmaxRun;
    const SoftmaxLoop loop = loops_.softmax(launch_, as_rows);
    const int64_t total = launch_.outer * inner_;
    const int64_t batch = as_rows ? 1 : 4 * kShortestSoftmaxRun;
    parallel_for(ceil_div(total, batch), grain(batch), [&](int64_t begin, int64_t end) {
      Scratch scratch(scratch_size(batch));
      const int64_t size = batch * length_;
      c10::SmallBuffer<T, 3072> copies(3 * size);
      T *input = copies.data(), *grad = input + size, *output = grad + size;
      for (int64_t first = begin * batch; first < end * batch; first += batch) {
        const int64_t lines = std::min(batch, total - first);
        if (lines < batch) std::fill(input, output, T(0));
        const auto gather = [&](const void* from, bool is_transposed, T* to) {
          each_element(first, lines, batch, is_transposed, [&](int64_t copy, int64_t original) {
            to[copy] = static_cast<const T*>(from)[original];
          });
        };
        gather(launch_.input, launch_.input_is_transposed, input);
        if (launch_.grad) gather(launch_.grad, launch_.grad_is_transposed, grad);
        loop({input, grad, output, batch, length_, batch, scratch.data(), launch_.sign});
        each_element(first, lines, batch, false, [&](int64_t copy, int64_t original) {
          static_cast<T*>(launch_.output)[original] = output[copy];
        });
      }
    });
  }

  template <class Visit>
  void each_element(int64_t first_line, int64_t lines, int64_t batch, bool is_transposed,
                    Visit visit) const {
    const int64_t step = is_transposed ? 1 : inner_;
    int64_t column = first_line % inner_;
    int64_t start = first_line / inner_ * length_ * inner_;
    for (int64_t line = 0; line < lines; ++line) {
      const int64_t first = start + (is_transposed ? column * length_ : column);
      for (int64_t i = 0; i < length_; ++i) visit(i * batch + line, first + i * step);
      if (++column == inner_) column = 0, start += length_ * inner_;
    }
  }

  SoftmaxRun in_place(int64_t offset, int64_t lines, int64_t stride, Scratch& scratch) const {
    return {static_cast<const T*>(launch_.input) + offset,
            launch_.grad ? static_cast<const T*>(launch_.grad) + offset : nullptr,
            static_cast<T*>(launch_.output) + offset,
            lines,
            length_,
            stride,
            scratch.data(),
            launch_.sign};
  }

  int64_t scratch_size(int64_t lines) const {
    return launch_.pass == Pass::kForward && !launch_.logarithm ? lines * length_ : 0;
  }

  int64_t grain(int64_t lines) const { return ceil_div(kElementsPerThread, lines * length_); }

  const SoftmaxLaunch& launch_;
  const Loops& loops_;
  const int64_t length_;
  const int64_t inner_;
};

}  // namespace

void CpuKernels::run(const SoftmaxLaunch& launch, Stream) const {
  visit_dtype(launch.dtype,
              [&](auto element) { SoftmaxRunner<decltype(element)>(launch, loops_).run(); });
}

}  // namespace fused_act::cpu
