// Softmax over contiguous rows, and over columns side by side.
//
// Neither has a scalar tail: the last vector is moved back to end with the run, so it overlaps its
// neighbour. A NaN need not survive the maximum, since it reaches every output through the sum.
#pragma once

#include "../math/elementary.h"
#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

template <class T>
struct Softmax {
  using S = Wide<T>;
  using M = Math<Simd<S>>;
  using V = typename M::V;
  static constexpr int kLanes = M::kLanes;
  static constexpr int kMostVectors = kWidestSoftmaxRun / kLanes;
  // Sums go through a subtotal of this many terms, so that long lines lose no accuracy.
  static constexpr int64_t kSubtotalTerms = 128;

  static void forward_rows(const SoftmaxRun& run) {
    const int64_t length = run.length;
    for (int64_t line = 0; line < run.lines; ++line) {
      const T* x = static_cast<const T*>(run.input) + line * run.stride;
      T* y = static_cast<T*>(run.output) + line * run.stride;
      S* exps = static_cast<S*>(std::is_same_v<T, S> ? y : run.scratch);
      const V top = row_maximum(x, length);
      const V scale = 1 / row_sum(length, [&](int64_t at) FA_LAMBDA {
                        const V e = M::exp(M::load(x + at) - top);
                        M::store(exps + at, e);
                        return e;
                      });
      const V last = M::load(exps + length - kLanes);  // Before its neighbour is scaled.
      for (int64_t at = 0; at + kLanes < length; at += kLanes)
        M::store(y + at, M::load(exps + at) * scale);
      M::store(y + length - kLanes, last * scale);
    }
  }

  static void backward_rows(const SoftmaxRun& run) {
    const int64_t length = run.length;
    for (int64_t line = 0; line < run.lines; ++line) {
      const T* y = static_cast<const T*>(run.input) + line * run.stride;
      const T* grad = static_cast<const T*>(run.grad) + line * run.stride;
      T* result = static_cast<T*>(run.output) + line * run.stride;
      const V dot = row_sum(
          length, [&](int64_t at) FA_LAMBDA { return M::load(y + at) * M::load(grad + at); });
      each_vector(length, [&](int64_t at) FA_LAMBDA {
        M::store(result + at, M::load(y + at) * (M::load(grad + at) - dot));
      });
    }
  }

  static void forward_columns(const SoftmaxRun& given) {
    const SoftmaxRun run = given;
    const T* x = static_cast<const T*>(run.input);
    T* y = static_cast<T*>(run.output);
    const int vectors = int(ceil_div<int64_t>(run.lines, kLanes));
    V top[kMostVectors], scale[kMostVectors];
    std::fill_n(top, vectors, M::splat(-std::numeric_limits<S>::infinity()));
    each_column(run, 0, run.length, [&](int v, int64_t at) FA_LAMBDA {
      top[v] = M::at_least(top[v], M::load(x + at));
    });
    S* exps = static_cast<S*>(run.scratch);
    column_sums(run, scale, [&](int v, int64_t at) FA_LAMBDA {
      const V e = M::exp(M::load(x + at) - top[v]);
      M::store(std::exchange(exps, exps + kLanes), e);
      return e;
    });
    for (int v = 0; v < vectors; ++v) scale[v] = 1 / scale[v];
    exps = static_cast<S*>(run.scratch);
    each_column(run, 0, run.length, [&](int v, int64_t at) FA_LAMBDA {
      M::store(y + at, M::load(std::exchange(exps, exps + kLanes)) * scale[v]);
    });
  }

  static void backward_columns(const SoftmaxRun& given) {
    const SoftmaxRun run = given;
    const T* y = static_cast<const T*>(run.input);
    const T* grad = static_cast<const T*>(run.grad);
    T* result = static_cast<T*>(run.output);
    V dot[kMostVectors];
    column_sums(run, dot,
                [&](int, int64_t at) FA_LAMBDA { return M::load(y + at) * M::load(grad + at); });
    each_column(run, 0, run.length, [&](int v, int64_t at) FA_LAMBDA {
      M::store(result + at, M::load(y + at) * (M::load(grad + at) - dot[v]));
    });
  }

 private:
  template <class Visit>
  static FA_INLINE void each_vector(int64_t length, Visit visit) {
    for (int64_t at = 0; at + kLanes < length; at += kLanes) visit(at);
    visit(length - kLanes);
  }

  // Leaves the combination of all lanes in every lane.
  template <int kDistance = kLanes / 2, class Combine>
  static FA_INLINE V across_lanes(V x, Combine combine) {
    if constexpr (kDistance == 0) {
      return x;
    } else {
      V partner;
      FA_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) partner[lane] = x[lane ^ kDistance];
      return across_lanes<kDistance / 2>(combine(x, partner), combine);
    }
  }

  static FA_INLINE V row_maximum(const T* x, int64_t length) {
    V top = M::load(x + length - kLanes);
    int64_t at = 0;
    for (; at + 4 * kLanes <= length; at += 4 * kLanes) {
      const V first = M::at_least(M::load(x + at), M::load(x + at + kLanes));
      const V second = M::at_least(M::load(x + at + 2 * kLanes), M::load(x + at + 3 * kLanes));
      top = M::at_least(top, M::at_least(first, second));
    }
    for (; at + kLanes < length; at += kLanes) top = M::at_least(top, M::load(x + at));
    return across_lanes(top, [&](V a, V b) FA_LAMBDA { return M::at_least(a, b); });
  }

  template <class Term>
  static FA_INLINE V row_sum(int64_t length, Term term) {
    const int64_t last = length - kLanes;
    V total{};
    int64_t at = 0;
    while (at < last) {
      V subtotal{};
      for (const int64_t end = std::min(last, at + kSubtotalTerms * kLanes); at < end;
           at += kLanes) {
        subtotal += term(at);
      }
      total += subtotal;
    }
    const V last_terms = term(last);
    total += M::from_bits(~0u << (at - last), 0) ? last_terms : V{};
    return across_lanes(total, [&](V a, V b) FA_LAMBDA { return a + b; });
  }

  template <class Visit>
  static FA_INLINE void each_column(const SoftmaxRun& run, int64_t begin, int64_t end,
                                    Visit visit) {
    for (int64_t step = begin; step < end; ++step) {
      int v = 0;
      each_vector(run.lines, [&](int64_t at) FA_LAMBDA { visit(v++, step * run.stride + at); });
    }
  }

  template <class Term>
  static FA_INLINE void column_sums(const SoftmaxRun& run, V* totals, Term term) {
    const int vectors = int(ceil_div<int64_t>(run.lines, kLanes));
    std::fill_n(totals, vectors, V{});
    for (int64_t begin = 0; begin < run.length; begin += kSubtotalTerms) {
      V subtotals[kMostVectors];
      std::fill_n(subtotals, vectors, V{});
      each_column(run, begin, std::min(run.length, begin + kSubtotalTerms),
                  [&](int v, int64_t at) FA_LAMBDA { subtotals[v] += term(v, at); });
      for (int v = 0; v < vectors; ++v) totals[v] += subtotals[v];
    }
  }
};

SoftmaxLoop choose_softmax_loop(const SoftmaxLaunch& launch, bool as_rows) {
  return visit_dtype(launch.dtype, [&](auto element) -> SoftmaxLoop {
    using Loop = Softmax<decltype(element)>;
    if (launch.pass == Pass::kForward) return as_rows ? Loop::forward_rows : Loop::forward_columns;
    return as_rows ? Loop::backward_rows : Loop::backward_columns;
  });
}

}  // namespace
}  // namespace fused_act::cpu
