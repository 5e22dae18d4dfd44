#ifdef __x86_64__
#define FA_NAME "avx2"
#define FA_LOOPS kAvx2Loops
#define FA_TARGET "avx2,fma,f16c"
#define FA_VECTOR_BYTES 32
#include "instruction_set.h"
#endif
