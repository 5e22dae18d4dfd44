// All that includes torch's headers, as one unit: they take longer to read than the rest to
// compile.
#include "ops/call.cpp"
#include "ops/elementwise.cpp"
#include "ops/layout.cpp"
#include "ops/norm.cpp"
#include "ops/operators.cpp"
#include "ops/replay.cpp"
#include "ops/seed.cpp"
#include "python/backends.cpp"
#include "python/module.cpp"
#include "python/plain.cpp"
#include "python/replay.cpp"
#include "python/triton.cpp"
