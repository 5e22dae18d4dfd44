// One file for each element type, so that they compile in parallel.
#include "elementwise.cuh"

template void fused_act::cuda::run_elementwise<float>(const Launch&, Stream);
