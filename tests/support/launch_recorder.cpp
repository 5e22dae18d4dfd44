// Preloaded in front of the CUDA runtime, this hands each launch to a callback and starts nothing.
#include <map>

struct Dim3 {
  unsigned x, y, z;
};

static auto& names() {
  static std::map<const void*, const char*> by_address;
  return by_address;
}

extern "C" {

void (*on_launch)(const char* name, unsigned blocks, unsigned threads, const void* arguments);

void __cudaRegisterFunction(void*, const void* kernel, const char*, const char* name) {
  names()[kernel] = name;
}

int cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3 block, void** arguments) {
  on_launch(names().at(kernel), grid.x, block.x, arguments[0]);
  return 0;
}
}
