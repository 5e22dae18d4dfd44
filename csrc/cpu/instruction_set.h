// Compiles the loops for FA_TARGET, with vectors of FA_VECTOR_BYTES, and names them FA_LOOPS.
//
// Headers that the rest of the extension shares come before the target changes, and all that
// follows it is inlined or has internal linkage. So the linker can never hand a baseline caller a
// copy of a function that needs a newer processor.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernel/one_channel.h"
#include "loops.h"

#define FA_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define FA_BEGIN_TARGET(name) \
  FA_PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define FA_END_TARGET FA_PRAGMA(clang attribute pop)
#else
#define FA_BEGIN_TARGET(name) FA_PRAGMA(GCC target(name))
#define FA_END_TARGET
#endif

#ifdef FA_TARGET
FA_BEGIN_TARGET(FA_TARGET)
#endif

#include "channel_loop.h"
#include "dropout_loop.h"
#include "elementwise_loops.h"
#include "gather_loop.h"
#include "softmax_loops.h"

#ifdef FA_TARGET
FA_END_TARGET
#endif

namespace fused_act::cpu {
const Loops FA_LOOPS = {FA_NAME,   choose_run_loop, choose_softmax_loop,
                        draw_kept, finish_channels, gather};
}
