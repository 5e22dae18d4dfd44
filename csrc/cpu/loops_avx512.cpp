#ifdef __x86_64__
#define FA_NAME "avx512"
#define FA_LOOPS kAvx512Loops
#define FA_TARGET "avx512f,avx512bw,avx512vl,avx512dq,fma,f16c"
#define FA_VECTOR_BYTES 64
#include "instruction_set.h"
#endif
