// The innermost loops, which are all that is compiled once for each instruction set.
#pragma once

#include "../launch.h"

namespace fused_act::cpu {

// Runs are processed this many elements at a time, or a divisor of it.
constexpr int kPack = 32;

// Contiguous stretches of every operand, with room for `count` rounded up to kPack.
struct Run {
  int64_t count;
  int64_t ahead;  // From each element to one that is worth fetching now.
  void* operands[kSlots];
  uint8_t* masks[kMasks];
  const uint8_t* kept;
  // One entry for each element, from `entry` on, and again from 0 after `table_length`. Both are
  // multiples of kPack.
  int64_t entry, table_length;
  const void* tables[kTables];
  void* sums[2];
};

using RunLoop = void (*)(const Launch&, const Run&);

// The widest vector's lanes. A softmax loop needs that many contiguous elements.
constexpr int kShortestSoftmaxRun = 16;
constexpr int kWidestSoftmaxRun = 256;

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
};

using SoftmaxLoop = void (*)(const SoftmaxRun&);

struct Loops {
  const char* instruction_set;
  RunLoop (*elementwise)(const Launch&);
  SoftmaxLoop (*softmax)(const SoftmaxLaunch&, bool as_rows);
  void (*draw_kept)(const Launch&, int64_t first_byte, int count, uint8_t* bytes);
};

extern const Loops kPortableLoops;
#ifdef __x86_64__
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;
#endif

}  // namespace fused_act::cpu
