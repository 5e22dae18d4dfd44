// The innermost loops, which are all that is compiled once for each instruction set.
#pragma once

#include "../kernel/launch.h"

namespace fused_act::cpu {

// Runs are processed this many elements at a time, or a divisor of it.
constexpr int kPack = 32;
constexpr int kWidestTile = 16384;

// How many elements ahead to prefetch: 4 KiB of them, and any gaps among those.
template <class T>
FA_INLINE int64_t prefetch_distance(int64_t row, int64_t gap) {
  constexpr int64_t kElements = 4096 / sizeof(T);
  return gap == 0 || row > kElements ? kElements : kElements / row * (row + gap);
}

// `rows` contiguous stretches of every operand, each with room for `count` rounded up to kPack.
struct Run {
  int64_t count, rows;
  int64_t width;  // From one row's first element to the next's, in the masks.
  void* operands[kSlots];
  int64_t strides[kSlots];
  bool prefetches;
  int64_t ahead[kSlots];
  int64_t before_gap, row, gaps[kSlots];  // If the loop reads across gaps.
  uint8_t* masks[kMasks];
  int64_t first_bit;  // In them. Rows that are written start at a whole byte.
  const uint8_t* kept;
  const uint16_t* entries;  // Where each pack of a row starts in the tables and the sums.
  const void* tables[kTables];
  void* sums[2];
};

inline bool has_channels(const Launch& launch) {
  return launch.pass == Pass::kMoments ||
         launch.features & (kWithBias | kWithNorm | kWithLearned | kWantSums);
}

inline bool has_bits(const Launch& launch) {
  return launch.features & (kWithPassed | kWithPositive | kWithDropout);
}

inline bool gathers(const Launch& launch) {
  return std::any_of(launch.operands, launch.operands + kFirstWritten,
                     [](const Operand& operand) { return operand.strides; });
}

constexpr Features kGappedFeatures = kLoneFeatures | kWithBias | kWithResidual | kWithGain;

inline bool can_read_across_gaps(const Launch& launch) {
  return launch.box.row >= kShortestRow && launch.box.row % kPack != 0 &&
         launch.pass == Pass::kForward && !(launch.features & ~kGappedFeatures) &&
         launch.is_common && launch.operands[kInput].gap >= 0 &&
         launch.operands[kResidual].gap >= 0 && launch.operands[kOutput].gap == 0;
}

// Whether each strided row's last pack moves back to end with the row, which spares a buffer. Some
// elements are then computed twice, so nothing may count them, or overwrite what they come from.
inline bool overlaps_last_pack(const Launch& launch) {
  if (!launch.features && can_read_across_gaps(launch)) return false;
  const int64_t row = launch.box.row;
  const auto is_overwritten = [&](const Operand& read) {
    return read.data && read.data == launch.operands[kOutput].data;
  };
  // Short rows waste much of that pack, which pays only if the output needs a buffer too.
  const int64_t shortest = launch.operands[kOutput].gap ? kPack : 6 * kPack;
  const int64_t longest = has_repeated_operand(launch) ? kRepeatedLength : kWidestTile;
  return row % kPack != 0 && row > shortest && row <= longest && !has_channels(launch) &&
         !has_bits(launch) && !gathers(launch) &&
         std::none_of(launch.operands, launch.operands + kFirstWritten, is_overwritten);
}

// A light forward pass is too short to hide the cost of a buffer.
inline bool reads_across_gaps(const Launch& launch) {
  return can_read_across_gaps(launch) && !overlaps_last_pack(launch);
}

using RunLoop = void (*)(const Launch&, const Run&);

// The widest vector's lanes. A softmax loop needs that many contiguous elements.
constexpr int kShortestSoftmaxRun = 16;
// Columns are fetched a page at a time. A quarter of that cost log-softmax 25% on 21 classes.
constexpr int kWidestSoftmaxRun = 1024;

// `lines` softmaxes of `length` elements. As rows, each line is contiguous and `stride` from the
// next. As columns, the lines are side by side, and each one's elements are `stride` apart.
struct SoftmaxRun {
  const void* input;
  const void* grad;
  void* output;
  int64_t lines;
  int64_t length;
  int64_t stride;
  // Wide elements, for forward: `length` for 16-bit rows, and for columns that times `lines`
  // rounded up to kShortestSoftmaxRun.
  void* scratch;
  int sign;
};

using SoftmaxLoop = void (*)(const SoftmaxRun&);

// `count` elements: `first` of them up to a gap, then rows of `row`, each followed by `gap` others.
template <class T>
struct StridedRows {
  T* data;
  int64_t first, row, gap, count;
};

struct Loops {
  const char* instruction_set;
  RunLoop (*elementwise)(const Launch&, bool prefetches);
  SoftmaxLoop (*softmax)(const SoftmaxLaunch&, bool as_rows);
  void (*draw_kept)(const Launch&, int64_t first_byte, int count, uint8_t* bytes);
  void (*finish_channels)(const ChannelLaunch&, int64_t begin, int64_t end);
  void (*gather)(const StridedRows<char>&, char* buffer);
};

extern const Loops kPortableLoops;
#ifdef __x86_64__
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;
#endif

}  // namespace fused_act::cpu
