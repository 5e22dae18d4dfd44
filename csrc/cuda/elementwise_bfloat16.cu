// One file for each element type, so that they compile in parallel.
#include "elementwise.cuh"

template void fused_act::cuda::run_elementwise<fused_act::BFloat16>(const Launch&, Stream);
