// Softmax over contiguous rows, and over columns side by side. With s = Σ exp(x - top):
//
//   softmax       y = exp(x - top) / s      dx = y (dy - Σ y dy)
//   log-softmax   y = x - top - log(s)      dx = dy - exp(y) Σ dy
//
// Neither has a scalar tail: the last vector is moved back to end with the run, so it overlaps its
// neighbour. A NaN need not survive the maximum, since it reaches every output through the sum.
#pragma once

#include "../math/elementary.h"
#include "loops.h"
#include "simd.h"

namespace fused_act::cpu {
namespace {

template <class T, bool kLog>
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
    const S sign = run.sign;
    for (int64_t line = 0; line < run.lines; ++line) {
      const T* x = static_cast<const T*>(run.input) + line * run.stride;
      T* y = static_cast<T*>(run.output) + line * run.stride;
      S* exps = static_cast<S*>(std::is_same_v<T, S> ? y : run.scratch);
      const V top =
          row_maximum(length, [&](int64_t at) FA_LAMBDA { return signed_load(x + at, sign); });
      const V sum = row_sum(length, [&](int64_t at) FA_LAMBDA {
        const V e = M::exp(signed_load(x + at, sign) - top);
        if constexpr (!kLog) M::store(exps + at, e);
        return e;
      });
      const V factor = normaliser(sum);
      if constexpr (kLog) {
        each_vector(length, [&](int64_t at)
                                FA_LAMBDA { M::store(y + at, M::load(x + at) - top - factor); });
      } else {
        const V last = M::load(exps + length - kLanes);  // Before its neighbour is scaled.
        for (int64_t at = 0; at + kLanes < length; at += kLanes)
          M::store(y + at, M::load(exps + at) * factor);
        M::store(y + length - kLanes, last * factor);
      }
    }
  }

  static void backward_rows(const SoftmaxRun& run) {
    const int64_t length = run.length;
    const S sign = run.sign;
    for (int64_t line = 0; line < run.lines; ++line) {
      const T* y = static_cast<const T*>(run.input) + line * run.stride;
      const T* grad = static_cast<const T*>(run.grad) + line * run.stride;
      T* result = static_cast<T*>(run.output) + line * run.stride;
      const V sum = row_sum(length, [&](int64_t at) FA_LAMBDA { return term(y + at, grad + at); });
      each_vector(length, [&](int64_t at) FA_LAMBDA {
        M::store(result + at, gradient(y + at, grad + at, sum, sign));
      });
    }
  }

  static void forward_columns(const SoftmaxRun& given) {
    const SoftmaxRun run = given;
    const S sign = run.sign;
    const T* x = static_cast<const T*>(run.input);
    T* y = static_cast<T*>(run.output);
    const int vectors = int(ceil_div<int64_t>(run.lines, kLanes));
    V top[kMostVectors], factor[kMostVectors];
    std::fill_n(top, vectors, M::splat(-std::numeric_limits<S>::infinity()));
    each_column(run, 0, run.length, [&](int v, int64_t at) FA_LAMBDA {
      top[v] = M::at_least(top[v], signed_load(x + at, sign));
    });
    S* exps = static_cast<S*>(run.scratch);
    column_sums(run, factor, [&](int v, int64_t at) FA_LAMBDA {
      const V e = M::exp(signed_load(x + at, sign) - top[v]);
      if constexpr (!kLog) M::store(std::exchange(exps, exps + kLanes), e);
      return e;
    });
    for (int v = 0; v < vectors; ++v) factor[v] = normaliser(factor[v]);
    exps = static_cast<S*>(run.scratch);
    each_column(run, 0, run.length, [&](int v, int64_t at) FA_LAMBDA {
      M::store(y + at, kLog ? M::load(x + at) - top[v] - factor[v]
                            : M::load(std::exchange(exps, exps + kLanes)) * factor[v]);
    });
  }

  static void backward_columns(const SoftmaxRun& given) {
    const SoftmaxRun run = given;
    const S sign = run.sign;
    const T* y = static_cast<const T*>(run.input);
    const T* grad = static_cast<const T*>(run.grad);
    T* result = static_cast<T*>(run.output);
    V sum[kMostVectors];
    column_sums(run, sum, [&](int, int64_t at) FA_LAMBDA { return term(y + at, grad + at); });
    each_column(run, 0, run.length, [&](int v, int64_t at) FA_LAMBDA {
      M::store(result + at, gradient(y + at, grad + at, sum[v], sign));
    });
  }

 private:
  static FA_INLINE V signed_load(const T* x, S sign) {
    return kLog ? M::load(x) : M::load(x) * sign;
  }
  static FA_INLINE V normaliser(V sum) {
    return kLog ? M::log(M::exponent(sum), M::mantissa(sum)) : 1 / sum;
  }
  static FA_INLINE V term(const T* y, const T* grad) {
    return kLog ? M::load(grad) : M::load(y) * M::load(grad);
  }
  static FA_INLINE V gradient(const T* y, const T* grad, V sum, S sign) {
    if constexpr (kLog) return M::fma(M::exp(M::load(y)), -sum, M::load(grad));
    return signed_load(y, sign) * (M::load(grad) - sum);
  }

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

  template <class Load>
  static FA_INLINE V row_maximum(int64_t length, Load load) {
    V top = load(length - kLanes);
    int64_t at = 0;
    for (; at + 4 * kLanes <= length; at += 4 * kLanes) {
      const V first = M::at_least(load(at), load(at + kLanes));
      const V second = M::at_least(load(at + 2 * kLanes), load(at + 3 * kLanes));
      top = M::at_least(top, M::at_least(first, second));
    }
    for (; at + kLanes < length; at += kLanes) top = M::at_least(top, load(at));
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

template <class Loop>
SoftmaxLoop softmax_loop(Pass pass, bool as_rows) {
  if (pass == Pass::kForward) return as_rows ? Loop::forward_rows : Loop::forward_columns;
  return as_rows ? Loop::backward_rows : Loop::backward_columns;
}

SoftmaxLoop choose_softmax_loop(const SoftmaxLaunch& launch, bool as_rows) {
  return visit_dtype(launch.dtype, [&](auto element) {
    using T = decltype(element);
    return launch.logarithm ? softmax_loop<Softmax<T, true>>(launch.pass, as_rows)
                            : softmax_loop<Softmax<T, false>>(launch.pass, as_rows);
  });
}

}  // namespace
}  // namespace fused_act::cpu
