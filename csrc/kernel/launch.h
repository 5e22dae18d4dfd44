// What a back end is asked to do. Plain structs: no tensor gets past this line.
#pragma once

#include <algorithm>

#include "../math/scalar.h"

namespace fused_act {

// Elements are numbered in the output's memory order. Element i has channel i / inner % channels.
// Dense operands may hold several `samples` of `size` elements, each with channels of its own in
// the tables and the sums. Only a norm with no masks has those.
struct Box {
  int64_t size = 0;
  int64_t channels = 1;
  int64_t inner = 1;
  int64_t row = 0;  // Elements between the gaps of row-strided operands; 0 if there are none.
  int64_t samples = 1;
};

constexpr int kShortestRow = 16;
constexpr int kRepeatedLength = 2048;

// Any layout, with the dimensions in the output's order, innermost first.
struct Strides {
  struct Dimension {
    int64_t size = 1, stride = 0;
  } dimensions[6];
};

// Element i is at data[i + i / box.row * gap].
struct Operand {
  void* data = nullptr;
  int64_t gap = 0;
  // Instead, `data` is kRepeatedLength copies of every element's value. What is written is lost.
  bool repeated = false;
  const Strides* strides = nullptr;  // Instead, for a back end that `gathers`.
};

// In backward, kInput holds the output where that was saved, and kOutput the input's gradient.
enum Slot { kInput, kResidual, kGate, kGrad, kOutput, kGradResidual, kGradGate, kSlots };
constexpr int kFirstWritten = kOutput;
// Double backward has no residual. It reads the gradient of a gradient, and writes that of kGrad.
constexpr Slot kUpstream = kResidual, kGradGrad = kGradResidual;
// Only forward reads the skip, and only it has no gradient to read.
constexpr Slot kSkip = kGrad;

// Channel c is at data[c * stride].
struct PerChannel {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 1;
};

// A table has the launch's dtype or its wide form, and is contiguous unless it is the moments'
// center. See pipeline.h for what each one means.
enum Table { kCenter, kScale, kBias, kGradLinear, kGradConstant, kTables };
// An activation with learned parameters has no norm.
constexpr Table kLearnedA = kCenter, kLearnedB = kScale;

// Element i is bit i % 8 of byte i / 8.
enum Mask {
  kPassed,    // The gradient is not replaced by 0.
  kPositive,  // The gradient is not multiplied by Leaky ReLU's slope.
  kMasks
};

using Features = uint32_t;
enum Feature : Features {
  kWithBias = 1 << 0,
  kWithNorm = 1 << 1,
  kWithResidual = 1 << 2,
  kWithGate = 1 << 3,
  kWithSigmoidGate = 1 << 4,
  kWithGain = 1 << 5,
  kWithClamp = 1 << 6,
  kWithDropout = 1 << 7,
  kWithPassed = 1 << 8,
  kWithPositive = 1 << 9,
  // Where backward finds the slope, if not from the operands. Forward needs the first too.
  kFromMasks = 1 << 10,
  kFromOutput = 1 << 11,
  // What backward produces.
  kWantInput = 1 << 12,
  kWantResidual = 1 << 13,
  kWantGate = 1 << 14,
  kWantSums = 1 << 15,
  kThroughStatistics = 1 << 16,
  // Double backward differentiates the gate's gradient, and not the input's.
  kOfGate = 1 << 17,
  kWantGrad = 1 << 18,
  // Of forward alone. With the second, dropout keeps what kPassed says, and draws nothing.
  kWithSkip = 1 << 19,
  kKeptFromMask = 1 << 20,
  kWithLearned = 1 << 21,
  // For two learned parameters. Backward's sums are usually the bias's gradient and the total of
  // theirs, which serves if they are one tensor. With this, they are b's and a's.
  kSumsApart = 1 << 22,
};

// The feature sets that kernels are compiled for. Within a set, features are tested at run time;
// leaving some out spares their branches and, above all, their registers.
constexpr Features kLoneFeatures =
    kWithPassed | kWithPositive | kFromMasks | kFromOutput | kWantInput;
constexpr Features kUngatedFeatures = kLoneFeatures | kWithBias | kWithResidual | kWithGain |
                                      kWithDropout | kKeptFromMask | kWithSkip | kWantSums;
constexpr Features kChainFeatures =
    ~(kWithNorm | kWantResidual | kThroughStatistics | kOfGate | kWantGrad);
constexpr Features kNormFeatures = (kLoneFeatures & ~kFromOutput) | kWithNorm | kWithResidual |
                                   kWantResidual | kWantSums | kThroughStatistics;
constexpr Features kLearnedFeatures =
    kWithLearned | kWithBias | kWantInput | kWantSums | kSumsApart;
constexpr Features kDoubleBackwardFeatures = kWithGate | kWithSigmoidGate | kWithGain |
                                             kFromOutput | kOfGate | kWantInput | kWantGate |
                                             kWantGrad;

template <class S>
struct Scalars {
  S a = 0, b = 0, c = 0;  // The activation's parameters.
  S gain = 1;
  S clamp = 0;
  S keep_scale = 1;

  template <class To>
  FA_INLINE Scalars<To> as() const {
    return {To(a), To(b), To(c), To(gain), To(clamp), To(keep_scale)};
  }
};

// The 64 bits that tell one call's dropout mask from another's. A CUDA graph finds its generator's
// seed and offset in device memory, where torch advances them before each replay.
struct Seed {
  static constexpr uint64_t kOffsetWeight = 0xA24BAED4963EE407;  // Odd, so offsets never collide.

  uint64_t value = 0;
  const int64_t* generator_seed = nullptr;
  const int64_t* generator_offset = nullptr;

  FA_INLINE uint64_t read() const {
    return generator_seed ? value + *generator_seed + *generator_offset * kOffsetWeight : value;
  }
};

enum class Pass {
  kForward,
  kBackward,
  kMoments,  // Sums x - center and its square by channel, into fp64.
  kDoubleBackward,
};

struct Launch {
  Pass pass = Pass::kForward;
  DType dtype = DType::kFloat32;
  int activation = 0;     // A position in `Activations`.
  bool is_common = true;  // The activation's `kIsCommon`.
  Features features = 0;
  Scalars<double> scalars;
  Box box;
  Operand operands[kSlots];
  PerChannel tables[kTables];
  uint8_t* masks[kMasks] = {};
  Seed seed;
  uint32_t drop_below = 0;   // Out of 65536.
  void* partials = nullptr;  // sum_count() arrays of the back end's `Partials` shape.

  FA_INLINE int sum_count() const {
    if (pass == Pass::kMoments) return 2;
    return !(features & kWantSums) ? 0 : features & (kWithNorm | kWithLearned) ? 2 : 1;
  }
  bool reads_masks() const { return pass != Pass::kForward || features & kKeptFromMask; }
  FA_INLINE DType sum_dtype() const {
    return pass == Pass::kMoments ? DType::kFloat64 : wide(dtype);
  }
};

inline bool has_repeated_operand(const Launch& launch) {
  return std::any_of(launch.operands, launch.operands + kSlots,
                     [](const Operand& operand) { return operand.repeated; });
}

// A pass leaves each of its channel sums as samples x groups x channels x pieces.
struct Partials {
  int64_t groups = 1;
  int64_t pieces = 1;

  FA_INLINE int64_t per_channel() const { return groups * pieces; }
};

// A `ChannelLaunch` adds up no more than this for each channel.
constexpr int kMostPartials = 16384;

struct Sums {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int count = 0;
  Partials shape;
  int64_t channels = 0;  // In one sample.
};

// What a norm keeps by channel between forward and backward.
enum Statistic { kMean, kMeanError, kInvStd, kNormScale, kNormShift, kStatistics };

// kTotals writes the two sums, as they are, to `grad_bias` and `grad_weight`.
enum class ChannelStep { kTotals, kNormForward, kNormBackward };

// Adds up a pass's sums, and does the arithmetic by channel that follows it. See channels.h.
struct ChannelLaunch {
  ChannelStep step = ChannelStep::kTotals;
  int64_t channels = 0;
  // For group norm: this many consecutive channels share their statistics, and the weight and the
  // bias repeat after `parameters` channels. The sums must have been added up already.
  int64_t group = 0, parameters = 0;
  Sums sums;
  double count = 0;  // Elements in a channel.
  double momentum = 0;
  double eps = 0;
  PerChannel pivot, running_mean, running_var, weight, bias;
  PerChannel statistics[kStatistics];
  PerChannel grad_weight, grad_bias, grad_linear, grad_constant;
};

// Contiguous outer x length x inner tensors. In backward, `input` is the softmax's output.
struct SoftmaxLaunch {
  Pass pass = Pass::kForward;
  DType dtype = DType::kFloat32;
  // Of the softmax's input, and so of its gradient. `dtype` is this or, for a back end that
  // `widens_softmax`, may be its wide form.
  DType input_dtype = DType::kFloat32;
  bool logarithm = false;  // Log-softmax.
  int sign = 1;            // Multiplies the input. It is -1 for softmin, which has no logarithm.
  // For a back end that `gathers`: the operand's lines are contiguous, as in channels_last.
  bool input_is_transposed = false, grad_is_transposed = false;
  int64_t outer = 0;
  int64_t length = 0;
  int64_t inner = 0;
  const void* input = nullptr;
  const void* grad = nullptr;
  void* output = nullptr;
  void* workspace = nullptr;
};

struct Stream {
  int device = -1;  // Negative for the CPU.
  void* handle = nullptr;
};

class Kernels {
 public:
  virtual ~Kernels() = default;
  // Whether it can read an operand that has `strides`.
  virtual bool gathers() const { return false; }
  virtual bool widens_softmax() const { return false; }
  // Whether it can do without the memory of a written operand that is `repeated`.
  virtual bool discards() const { return false; }
  virtual Partials partials(const Launch& launch) const = 0;
  virtual void run(const Launch& launch, Stream stream) const = 0;
  virtual void run(const ChannelLaunch& launch, Stream stream) const = 0;
  // A norm's three steps, a few channels at a time, so that the last finds its operands in the
  // cache. False, with nothing done, where that is not possible.
  virtual bool run_in_slabs(const Launch& /*summing*/, const ChannelLaunch&,
                            const Launch& /*applying*/) const {
    return false;
  }
  virtual int64_t workspace_bytes(const SoftmaxLaunch& launch) const = 0;
  virtual void run(const SoftmaxLaunch& launch, Stream stream) const = 0;
};

}  // namespace fused_act
