// The formula and its two derivatives for one pack of elements, once for the CPU and for CUDA:
//
//   z = (input - center) * scale + bias + residual
//   y = skip + dropout(clamp(gain * act(z) * gate))
//
// A pack is `Io::kVectors` vectors: SIMD registers on the CPU, one thread's scalars on a GPU. `Io`
// moves packs and bit masks to and from memory.
#pragma once

#include "../math/activations.h"
#include "../math/elementary.h"
#include "launch.h"

namespace fused_act {

// One bit for each element of a pack.
using Bits = uint32_t;

template <class V, int N>
struct Pack {
  V vectors[N];

  FA_INLINE V& operator[](int i) { return vectors[i]; }
  FA_INLINE const V& operator[](int i) const { return vectors[i]; }
};

template <class Act>
constexpr bool kIsSmooth = Act::kShape == Shape::kSmooth || Act::kShape == Shape::kSmoothRectified;

// Whether backward is sure to need nothing but masks.
template <class Act, Features kPossible>
constexpr bool kOnlyMasks = !kIsSmooth<Act> && !(kPossible & (kWithGate | kWithNorm));

#define FA_EACH(i) \
  FA_UNROLL        \
  for (int i = 0; i < Io::kVectors; ++i)

template <class Act, class Io, Features kPossible>
class Pipeline {
  using Lanes = typename Io::Lanes;
  using S = typename Lanes::S;
  using V = typename Lanes::V;
  using Values = Pack<V, Io::kVectors>;

  static constexpr Shape kShape = Act::kShape;
  static constexpr bool kSmooth = kIsSmooth<Act>;

  struct Parameters : Math<Lanes> {
    V a, b, c;
  };

 public:
  FA_INLINE Pipeline(Features features, const Scalars<S>& scalars)
      : features_(features),
        scalars_(scalars),
        m_{{}, Lanes::splat(scalars.a), Lanes::splat(scalars.b), Lanes::splat(scalars.c)} {}

  template <Pass kPass>
  FA_INLINE void run(Io& io) const {
    if constexpr (kPass == Pass::kForward) {
      forward(io);
    } else if constexpr (kPass == Pass::kBackward) {
      backward(io);
    } else {
      double_backward(io);
    }
  }

 private:
  FA_INLINE void forward(Io& io) const {
    Values y = pre_activation(io);
    Bits passed = ~Bits(0);
    if constexpr (kShape == Shape::kRectified) {
      if (has(kFromMasks)) passed = active_bits(y);
    } else if constexpr (kShape == Shape::kLeaky) {
      if (has(kWithPositive)) io.store_mask(kPositive, active_bits(y));
    }
    FA_EACH(i) y[i] = Act::value(parameters(io, i), y[i]);
    if (has(kWithGain)) scale(y, scalars_.gain);
    if (has(kWithGate)) multiply(y, load_gate(io));
    if (has(kWithClamp)) {
      const V limit = Lanes::splat(scalars_.clamp);
      if (!kSmooth && has(kFromMasks)) {
        Bits inside = 0;
        FA_EACH(i) inside |= Lanes::to_bits(m_.abs(y[i]) <= limit, i);
        passed &= inside;
      }
      FA_EACH(i) y[i] = m_.at_most(m_.at_least(y[i], -limit), limit);
    }
    if (has(kWithDropout)) {
      const Bits kept = has(kKeptFromMask) ? io.load_mask(kPassed) : io.draw_kept();
      scale(y, scalars_.keep_scale);
      keep_only(y, kept);
      passed &= kept;
    }
    if (has(kWithPassed)) io.store_mask(kPassed, passed);
    if (has(kWithSkip)) add(y, io.load(kSkip));
    io.store(kOutput, y);
  }

  FA_INLINE void backward(Io& io) const {
    Values grad = io.load(kGrad);
    if (has(kWithDropout)) scale(grad, scalars_.keep_scale);
    if constexpr (kOnlyMasks<Act, kPossible>) {
      through_masks(io, grad);
    } else if (!kSmooth && has(kFromMasks)) {
      through_masks(io, grad);
    } else if (Act::kFromOutput != FromOutput::kNever && has(kFromOutput)) {
      through_output(io, grad);
    } else {
      through_operands(io, grad);
    }
    if (has(kWithPassed)) keep_only(grad, io.load_mask(kPassed));
    if (has(kWantSums) && !(Act::kLearned > 1 && has(kSumsApart))) io.accumulate(0, grad);
    if (has(kWithNorm)) through_norm(io, grad);
    if (has(kWantInput)) io.store(kOutput, grad);
  }

  // Differentiates one of backward's results. `both` is the product of the two gradients.
  FA_INLINE void double_backward(Io& io) const {
    Values upstream = io.load(kUpstream), both = io.load(kGrad);
    if (has(kWithGain)) scale(upstream, scalars_.gain);
    multiply(both, upstream);
    if (has(kOfGate)) return double_backward_of_gate(io, upstream, both);
    double_backward_of_input(io, upstream, both);
  }

  // Of grad * derivative(z) * gate.
  FA_INLINE void double_backward_of_input(Io& io, Values& upstream, Values& both) const {
    const Values z = io.load(kInput);
    Values derivative, second;
    if constexpr (Act::kFromOutput != FromOutput::kNever) {
      if (has(kFromOutput)) {
        FA_EACH(i) derivative[i] = Act::derivative_at_output(m_, z[i]);
        FA_EACH(i) second[i] = Act::second_derivative_at_output(m_, z[i]);
      }
    }
    if constexpr (kSmooth) {
      if (Act::kFromOutput == FromOutput::kNever || !has(kFromOutput)) {
        FA_EACH(i) {
          derivative[i] = Act::derivative(m_, z[i]);
          second[i] = Act::second_derivative(m_, z[i]);
        }
      }
    }
    if (has(kWithGate)) {
      const Values gate = load_gate(io);
      Values crossed = both;
      multiply(upstream, gate);
      multiply(both, gate);
      if (has(kWithSigmoidGate))
        FA_EACH(i) crossed[i] *= Sigmoid::derivative_at_output(m_, gate[i]);
      if (has(kWantGate)) io.store(kGradGate, through_activation(z, derivative, crossed));
    }
    if (has(kWantGrad)) io.store(kGradGrad, through_activation(z, derivative, upstream));
    if (has(kWantInput))
      io.store(kOutput, kSmooth ? through_activation(z, second, both) : Values{});
  }

  // Of grad * act(z), times the gate's derivative if that is a sigmoid.
  FA_INLINE void double_backward_of_gate(Io& io, Values& upstream, Values& both) const {
    const Values z = io.load(kInput);
    Values value, derivative;
    FA_EACH(i) {
      value[i] = Act::value(m_, z[i]);
      if constexpr (kSmooth) derivative[i] = Act::derivative(m_, z[i]);
    }
    multiply(upstream, value);
    if (has(kWithSigmoidGate)) {
      const Values gate = load_gate(io);
      FA_EACH(i) {
        upstream[i] *= Sigmoid::derivative_at_output(m_, gate[i]);
        both[i] *= Sigmoid::derivative_at_output(m_, gate[i]);
        value[i] *= both[i] * Sigmoid::second_derivative_at_output(m_, gate[i]);
      }
      if (has(kWantGate)) io.store(kGradGate, value);
    }
    if (has(kWantGrad)) io.store(kGradGrad, upstream);
    if (has(kWantInput)) io.store(kOutput, through_activation(z, derivative, both));
  }

  FA_INLINE bool has(Features any) const { return (kPossible & any) && (features_ & any); }

  FA_INLINE Parameters parameters(Io& io, int vector) const {
    Parameters m = m_;
    if constexpr (Act::kLearned > 0) m.a = io.table(kLearnedA, vector);
    if constexpr (Act::kLearned > 1) m.b = io.table(kLearnedB, vector);
    return m;
  }

  static FA_INLINE void scale(Values& values, S factor) { FA_EACH(i) values[i] *= factor; }
  static FA_INLINE void add(Values& values, const Values& to) { FA_EACH(i) values[i] += to[i]; }
  static FA_INLINE void multiply(Values& values, const Values& by) {
    FA_EACH(i) values[i] *= by[i];
  }

  // A selection, not a product: what it removes may be NaN or infinite.
  static FA_INLINE void keep_only(Values& values, Bits bits) {
    FA_EACH(i) values[i] = Lanes::from_bits(bits, i) ? values[i] : V{};
  }

  FA_INLINE Bits active_bits(const Values& z) const {
    Bits bits = 0;
    if constexpr (kShape == Shape::kRectified) {
      // These conditions are negations, so that NaN passes. Bits are cheaper to negate than
      // vectors.
      FA_EACH(i) bits |= Lanes::to_bits(!Act::active(m_, z[i]), i);
      return ~bits;
    } else {
      FA_EACH(i) bits |= Lanes::to_bits(Act::active(m_, z[i]), i);
      return bits;
    }
  }

  static FA_INLINE Values centered(Io& io) {
    Values x = io.load(kInput);
    FA_EACH(i) x[i] -= io.table(kCenter, i);
    return x;
  }

  FA_INLINE Values pre_activation(Io& io) const {
    Values z;
    if (has(kWithNorm)) {
      z = centered(io);
      FA_EACH(i) z[i] = m_.fma(z[i], io.table(kScale, i), io.table(kBias, i));
    } else {
      z = io.load(kInput);
      if (has(kWithBias)) FA_EACH(i) z[i] += io.table(kBias, i);
    }
    if (has(kWithResidual)) add(z, io.load(kResidual));
    return z;
  }

  FA_INLINE Values load_gate(Io& io) const {
    Values gate = io.load(kGate);
    if (has(kWithSigmoidGate)) FA_EACH(i) gate[i] = Sigmoid::value(m_, gate[i]);
    return gate;
  }

  // Each `through_` function takes `grad` one step back.

  FA_INLINE void through_masks(Io& io, Values& grad) const {
    if (has(kWithGain)) scale(grad, scalars_.gain);
    if constexpr (kShape == Shape::kFlat) {
      FA_EACH(i) grad[i] = V{};
    } else if constexpr (kShape == Shape::kLeaky) {
      const Bits positive = io.load_mask(kPositive);
      FA_EACH(i) grad[i] = Lanes::from_bits(positive, i) ? grad[i] : grad[i] * m_.a;
    }
  }

  FA_INLINE void through_output(Io& io, Values& grad) const {
    if constexpr (Act::kFromOutput != FromOutput::kNever) {
      const Values y = io.load(kInput);
      FA_EACH(i) grad[i] *= Act::derivative_at_output(m_, y[i]);
    }
  }

  FA_INLINE void through_operands(Io& io, Values& grad) const {
    const Values z = pre_activation(io);
    if constexpr (Act::kLearned > 0) return through_learned(io, z, grad);
    Values derivative;
    if (has(kWithGate | kWithClamp)) {
      // Side by side, so that they share an exponential and nothing of it stays in registers.
      Values y;
      FA_EACH(i) {
        if constexpr (kSmooth) derivative[i] = Act::derivative(m_, z[i]);
        y[i] = Act::value(m_, z[i]) * scalars_.gain;
      }
      through_clamp_and_gate(io, y, grad);
    } else if constexpr (kSmooth) {
      FA_EACH(i) derivative[i] = Act::derivative(m_, z[i]);
    }
    if (has(kWithGain)) scale(grad, scalars_.gain);
    grad = through_activation(z, derivative, grad);
  }

  FA_INLINE void through_learned(Io& io, const Values& z, Values& grad) const {
    if (has(kWithGate | kWithClamp)) {
      Values y;
      FA_EACH(i) y[i] = Act::value(parameters(io, i), z[i]) * scalars_.gain;
      through_clamp_and_gate(io, y, grad);
    }
    if (has(kWithGain)) scale(grad, scalars_.gain);
    Values of_a, of_b;
    FA_EACH(i) {
      const Parameters m = parameters(io, i);
      of_a[i] = Act::gradient_of_a(m, z[i], grad[i]);
      if constexpr (Act::kLearned > 1) of_b[i] = Act::gradient_of_b(m, z[i], grad[i]);
      grad[i] *= Act::derivative(m, z[i]);
    }
    if (!has(kWantSums)) return;
    const auto accumulate = [&](int which, Values& terms) FA_LAMBDA {
      if (has(kWithPassed)) keep_only(terms, io.load_mask(kPassed));
      io.accumulate(which, terms);
    };
    if constexpr (Act::kLearned > 1) has(kSumsApart) ? accumulate(0, of_b) : add(of_a, of_b);
    accumulate(1, of_a);
  }

  // Only a smooth activation has a `derivative`.
  FA_INLINE Values through_activation(const Values& z, const Values& derivative,
                                      Values grad) const {
    if constexpr (kSmooth) multiply(grad, derivative);
    if constexpr (kShape == Shape::kFlat) {
      FA_EACH(i) grad[i] = V{};
    } else if constexpr (kShape == Shape::kLeaky) {
      FA_EACH(i) grad[i] = Act::active(m_, z[i]) ? grad[i] : grad[i] * m_.a;
    } else if constexpr (kShape == Shape::kRectified || kShape == Shape::kSmoothRectified) {
      FA_EACH(i) grad[i] = Act::active(m_, z[i]) ? grad[i] : V{};
    }
    return grad;
  }

  FA_INLINE void through_clamp_and_gate(Io& io, const Values& y, Values& grad) const {
    Values gate;
    FA_EACH(i) gate[i] = m_.constant(1);
    if (has(kWithGate)) gate = load_gate(io);
    if (has(kWithClamp)) {
      FA_EACH(i) grad[i] = m_.abs(y[i] * gate[i]) <= scalars_.clamp ? grad[i] : V{};
    }
    if (has(kWantGate)) {
      Values grad_gate;
      FA_EACH(i) grad_gate[i] = grad[i] * y[i];
      if (has(kWithSigmoidGate))
        FA_EACH(i) grad_gate[i] *= Sigmoid::derivative_at_output(m_, gate[i]);
      if (has(kWithPassed)) keep_only(grad_gate, io.load_mask(kPassed));
      io.store(kGradGate, grad_gate);
    }
    multiply(grad, gate);
  }

  // The batch's own mean and variance add a term that is linear in the input: see channels.h.
  FA_INLINE void through_norm(Io& io, Values& grad) const {
    if (has(kWantResidual)) io.store(kGradResidual, grad);
    const Values x = centered(io);
    if (has(kWantSums)) {
      Values weighted;
      FA_EACH(i) weighted[i] = grad[i] * x[i];
      io.accumulate(1, weighted);
    }
    if (has(kThroughStatistics)) {
      FA_EACH(i) {
        const V line = m_.fma(x[i], io.table(kGradLinear, i), io.table(kGradConstant, i));
        grad[i] = m_.fma(grad[i], io.table(kScale, i), line);
      }
    } else if (has(kWantInput)) {
      FA_EACH(i) grad[i] *= io.table(kScale, i);
    }
  }

  Features features_;
  Scalars<S> scalars_;
  Parameters m_;
};

#undef FA_EACH

}  // namespace fused_act
