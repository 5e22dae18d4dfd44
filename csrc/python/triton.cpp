// The Triton back end: it plans here, and its kernels are in fused_act/_triton.
#include <map>

#include "../kernel/gpu_plan.h"
#include "../ops/formula.h"
#include "backends.h"
#include "triton_launch.h"

namespace fused_act {
namespace {

// A program takes this many steps of its tile side by side, at 16 bytes a thread.
constexpr int kTurns = 4;

int64_t next_power_of_2(int64_t n) { return int64_t(1) << ceil_log2(n); }

// The multiplier, and above it the shift.
int64_t packed(const Divisor& divisor) { return int64_t(divisor.shift) << 32 | divisor.multiplier; }

// Two bits for each slot: 1 for a strided operand, and 2 for a repeated one.
int64_t operand_layouts(const Launch& launch) {
  int64_t layouts = 0;
  for (int slot = 0; slot < kSlots; ++slot) {
    const Operand& operand = launch.operands[slot];
    layouts |= (operand.repeated ? 2 : operand.gap != 0) << 2 * slot;
  }
  return layouts;
}

void start_elementwise(const Launch& launch, const Plan& plan, Stream stream) {
  const int warps = std::min(8, kTurns * size_of(launch.dtype) / 2);
  TritonLaunch call("elementwise", warps, stream);
  for (const Operand& operand : launch.operands) call.pointer(operand.data, launch.dtype);
  for (const PerChannel& table : launch.tables) call.pointer(table.data, table.dtype);
  for (const uint8_t* mask : launch.masks) call.pointer(mask, at::kByte);
  call.pointer(launch.seed.generator_seed, at::kLong);
  call.pointer(launch.seed.generator_offset, at::kLong);
  call.pointer(launch.partials, launch.sum_dtype());
  const Scalars<double>& s = launch.scalars;
  call.reals({s.a, s.b, s.c, s.gain, s.clamp, s.keep_scale});
  for (const Operand& operand : launch.operands) call.integers({operand.gap});
  call.integers({int64_t(launch.seed.value), launch.drop_below, launch.tables[kCenter].stride});
  const GpuTiling& tiling = plan.tiling;
  call.integers({plan.first_tile, tiling.width, tiling.tile_rows, tiling.tile_columns,
                 tiling.steps_per_row, plan.whole_rows, plan.last_row_width});
  for (const Divisor& divisor :
       {plan.column_tiles, plan.row_tiles, plan.inner, plan.channels, plan.row}) {
    call.integers({divisor.value, packed(divisor)});
  }
  call.integers({plan.partials, plan.pieces, launch.box.size});
  call.constants({launch.activation, /*MORE=*/0, int(kActivationTraits[launch.activation].shape),
                  launch.box.samples > 1, int(launch.pass), launch.features,
                  operand_layouts(launch), int(form_of(launch, plan)),
                  launch.sum_count() > 0 && sums_by_plane(launch.box), size_of(launch.dtype),
                  kTurns});
  call.start(plan.tiles());
}

// A program holds `lines` x `chunk` elements. See csrc/cuda/softmax.cuh for rounds and shares.
struct SoftmaxPlan {
  int64_t lines, chunk, rounds, shares;
};

SoftmaxPlan plan(const SoftmaxLaunch& launch) {
  // Elements in a program.
  constexpr int64_t kRound = 8192, kFitting = 16384;
  const int64_t smallest = launch.inner % 8 ? 2048 : 4096;
  const int64_t fewest_lines = std::min<int64_t>(32, next_power_of_2(launch.inner));
  int64_t chunk = next_power_of_2(launch.length);
  if (chunk * fewest_lines > kFitting) chunk = kRound / fewest_lines;
  const int64_t lines = std::max(fewest_lines, smallest / chunk);
  const int64_t chunks = ceil_div(launch.length, chunk);
  if (launch.outer * launch.inner / lines >= kFewestWholeLines) return {lines, chunk, chunks, 1};
  return {lines, chunk, 1, chunks};
}

class TritonKernels final : public Kernels {
 public:
  // A program adds up the partial sums of `channels_at_once` channels.
  TritonKernels(int multiprocessors, int channels_at_once)
      : cut_{kTurns, multiprocessors}, channels_at_once_(channels_at_once) {}

  bool widens_softmax() const override { return true; }

  Partials partials(const Launch& launch) const override {
    return tile_partials(launch.box, tile_for_gpu(launch, cut_));
  }

  void run(const Launch& launch, Stream stream) const override {
    each_plan(launch, cut_, [&](const Plan& plan) { start_elementwise(launch, plan, stream); });
  }

  void run(const ChannelLaunch& n, Stream stream) const override {
    TritonLaunch call(n.group > 0 ? "groups" : "channels", n.group > 0 ? 1 : 8, stream);
    call.pointer(n.sums.data, n.sums.dtype);
    for (const PerChannel& values :
         {n.statistics[0], n.pivot, n.running_mean, n.running_var, n.weight, n.bias, n.grad_bias,
          n.grad_weight, n.grad_linear, n.grad_constant}) {
      call.pointer(values.data, values.dtype);
    }
    call.reals({n.count, n.momentum, n.eps});
    call.integers({n.pivot.stride, n.running_mean.stride, n.running_var.stride, n.weight.stride,
                   n.bias.stride, n.channels});
    if (n.group > 0) {
      call.integers({n.group, n.parameters});
      call.constants({int(n.step), 16 * channels_at_once_});
      return call.start(n.channels / n.group);
    }
    call.integers({n.sums.channels, n.sums.shape.per_channel(), n.sums.shape.pieces});
    call.constants({int(n.step), channels_at_once_});
    call.start(ceil_div<int64_t>(n.channels, channels_at_once_));
  }

  int64_t workspace_bytes(const SoftmaxLaunch& launch) const override {
    const int64_t shares = plan(launch).shares;
    return shares == 1 ? 0 : 2 * launch.outer * launch.inner * shares * size_of(wide(launch.dtype));
  }

  void run(const SoftmaxLaunch& launch, Stream stream) const override {
    const SoftmaxPlan planned = plan(launch);
    const int64_t lines = launch.outer * launch.inner;
    const bool forward = launch.pass == Pass::kForward, as_rows = launch.inner == 1;
    const auto run_stage = [&](Stage stage) {
      TritonLaunch call("softmax", std::max(4, int(planned.lines * planned.chunk / 1024)), stream);
      call.pointer(launch.input, forward ? launch.input_dtype : launch.dtype);
      call.pointer(launch.grad, launch.dtype);
      call.pointer(launch.output, forward ? launch.dtype : launch.input_dtype);
      call.pointer(launch.workspace, wide(launch.dtype));
      call.integers({lines, launch.length, launch.inner, planned.shares, planned.rounds});
      call.constants({launch.logarithm, launch.sign, int(stage), as_rows, planned.rounds > 1,
                      (as_rows ? launch.length : launch.inner) % 8 ? 1 : 8, planned.lines,
                      planned.chunk});
      call.start(ceil_div(lines, planned.lines) * planned.shares);
    };
    if (planned.shares == 1) return run_stage(Stage::kWhole);
    run_stage(Stage::kSummarise);
    TritonLaunch merge("merge_summaries", 1, stream);
    merge.pointer(launch.workspace, wide(launch.dtype));
    merge.integers({planned.shares});
    merge.start(lines);
    run_stage(Stage::kApply);
  }

 private:
  Cut cut_;
  int channels_at_once_;
};

// The interpreter's time goes by the number of programs.
const TritonKernels kCompiled(kH100Multiprocessors, 2), kInterpreted(1, 64);

}  // namespace

const Kernels* triton_kernels(c10::Device device) {
  static std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, const Kernels*> known;
  const std::pair key(device.type(), device.index());
  if (const auto found = known.find(key); found != known.end()) return found->second;
  const py::module_ package = py::module_::import("fused_act._triton");
  const Kernels* kernels = !package.attr("obstacle")(device).is_none()     ? nullptr
                           : package.attr("is_interpreted")().cast<bool>() ? &kInterpreted
                                                                           : &kCompiled;
  return known[key] = kernels;
}

bool is_triton(const Kernels* kernels) { return kernels == &kCompiled; }

}  // namespace fused_act
