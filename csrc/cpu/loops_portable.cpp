// SSE2 on x86-64, NEON on aarch64.
#define FA_NAME "portable"
#define FA_LOOPS kPortableLoops
#define FA_VECTOR_BYTES 16
#include "instruction_set.h"
